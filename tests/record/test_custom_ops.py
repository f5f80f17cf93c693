"""`torch.library` ops run their own Python on the device, or else through the CPU fallback."""

import ctypes
import itertools

import numpy as np
import pytest
import torch

import lazytpu
from lazytpu.errors import FallbackError
from tests.support import DEVICE, assert_matches_cpu, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::lazytpu.errors.FallbackWarning")


@torch.library.custom_op("lazytpu_tests::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    values = x.numpy()
    return torch.from_numpy(values / (1 + abs(values)))


softsign.register_autograd(
    lambda ctx, grad: grad / (1 + ctx.saved_tensors[0].abs()) ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("lazytpu_tests::accumulate", mutates_args=("totals",), device_types="cpu")
def accumulate(totals: list[torch.Tensor], x: torch.Tensor, scale: float) -> None:
    for total in totals:
        total.add_(x, alpha=scale)


@torch.library.custom_op("lazytpu_tests::sum_runs", mutates_args=())
def sum_runs(x: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, int]:
    return torch.stack([run.sum() for run in x.split(lengths.tolist())]), len(lengths)


library = torch.library.Library("lazytpu_tests", "FRAGMENT")
library.define("last_row(Tensor(a) x) -> Tensor(a)")
library.impl("last_row", lambda x: x[-1], "CompositeExplicitAutograd")


def test_functional_op_with_autograd():
    def run(device):
        x = torch.linspace(-2, 2, 5).to(device).requires_grad_()
        y = softsign(x * 2)
        assert y.device.type == device
        return y, torch.autograd.grad(y.sum(), x)

    assert_same(run(DEVICE), run("cpu"))
    assert lazytpu.metrics().fallbacks == {"lazytpu_tests.softsign.default": 1}


def test_mutating_op_writes_through_views():
    def run(device):
        table = torch.arange(12.0, device=device).view(3, 4)
        accumulate([table[:, 1], table[0, :3]], torch.ones(3, device=device), 0.5)
        return table + 1, table._version > 0

    assert_same(run(DEVICE), run("cpu"))


def test_an_argument_may_stay_on_the_host():
    x, lengths = torch.arange(5.0), torch.tensor([2, 3])
    assert_same(sum_runs(x.to(DEVICE), lengths), sum_runs(x, lengths))


def test_a_kernel_for_the_device_takes_the_place_of_the_fallback():
    @torch.library.custom_op("lazytpu_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    double.register_kernel(DEVICE)(lambda x: x * 2)
    assert double(torch.ones(2, device=DEVICE)).tolist() == [2, 2]
    assert lazytpu.metrics().fallbacks == {}


def test_a_view_stays_a_view():
    x = torch.zeros(2, 3, device=DEVICE)
    torch.ops.lazytpu_tests.last_row(x).fill_(7)
    assert x.tolist() == [[0, 0, 0], [7, 7, 7]]


def test_an_error_in_the_kernel_leaves_the_arguments_as_they_were():
    good, bad = torch.ones(3, device=DEVICE), torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="must match the size"):
        accumulate([good, bad], good, 1.0)
    assert good.tolist() == [1, 1, 1]


_numbers = itertools.count()


def custom(kernel, mutates=(), **options):
    name = f"lazytpu_tests::op{next(_numbers)}"
    return torch.library.custom_op(name, kernel, mutates_args=mutates, **options)


def fallbacks():
    return sum(lazytpu.metrics().fallbacks.values())


@torch.library.custom_op("lazytpu_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


project.register_fake(lambda x, weight: x @ weight)
project.register_autograd(
    lambda ctx, grad: (grad @ ctx.saved_tensors[1].T, ctx.saved_tensors[0].T @ grad),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("lazytpu_tests::decay", mutates_args=("x",))
def decay(x: torch.Tensor, rate: float) -> None:
    x.mul_(rate) if rate > 0 else x.add_(rate)


def matrices(device="cpu"):
    return tuple(torch.randn(3, 3).to(device).requires_grad_() for _ in range(2))


def test_a_kernel_of_torch_ops_is_recorded():
    project(*matrices(DEVICE))
    assert lazytpu.metrics().compiles == lazytpu.metrics().host_reads == 0
    assert_matches_cpu(project, *matrices())
    assert_matches_cpu(lambda x: (decay(x[1:], 0.5), x, x._version > 0), torch.randn(3))


def test_without_a_formula_autograd_sees_the_kernel():
    library.define("cube(Tensor x) -> Tensor")
    library.impl("cube", lambda x: x**3, "CompositeExplicitAutograd")
    with pytest.warns(UserWarning, match="autograd kernel was not registered"):
        assert_matches_cpu(torch.ops.lazytpu_tests.cube, torch.randn(3, requires_grad=True))


@pytest.mark.parametrize("device_types", [None, "cpu", ("cpu", DEVICE)])
@pytest.mark.parametrize("has_rule", [False, True])
def test_autocast_reaches_a_kernel_unless_its_op_has_a_rule(device_types, has_rule):
    def square(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    op = custom(square, device_types=device_types)
    if has_rule:
        op.register_autocast("cpu", torch.float32)

    def run(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            inside = op(x)
        return inside, op(x)

    x = torch.randn(3, 3)
    assert_same(run(x.to(DEVICE)), run(x))


def test_a_kernel_sees_conjugate_views():
    def norm(x: torch.Tensor) -> torch.Tensor:
        return torch.view_as_real(x * x.conj()).clone()

    assert_matches_cpu(custom(norm), torch.randn(3, dtype=torch.complex64))


def by_address(x):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.untyped_storage().data_ptr(), x.nbytes)
    return out


def by_address_or_nothing(x):
    try:
        return by_address(x)
    except Exception:
        return torch.zeros_like(x)


def as_an_extension_would(x):
    out = torch.empty_like(x)
    ctypes.memmove(*map(torch._C.TensorBase.data_ptr, (out, x)), x.nbytes)
    return out


def asserting(x):
    assert x.is_cpu
    return x + 1


NEEDS_THE_HOST = {
    "numpy": lambda x: torch.from_numpy(np.cumsum(x.numpy())),
    "asarray": lambda x: torch.tensor(np.asarray(x) * 2),
    "round trip": lambda x: torch.from_numpy(x.cpu().numpy() * 2).to(x.device),
    "result on the host": lambda x: x.cpu() * 2,
    "random factory with no device": lambda x: x + torch.rand(3),
    "apply_": lambda x: x.clone().apply_(abs),
    "address": by_address,
    "address in a try": by_address_or_nothing,
    "address in C++": as_an_extension_would,
    "assertion": asserting,
}


@pytest.mark.parametrize("name", NEEDS_THE_HOST)
def test_a_kernel_that_needs_the_host_is_a_fallback(name):
    def kernel(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        total.add_(x)
        calls.add_(1)
        assert calls.item() <= 2  # a barrier, which must not keep the writes from being undone
        return NEEDS_THE_HOST[name](x)

    def run(device):
        torch.manual_seed(0)
        x, total = torch.arange(3.0, device=device), torch.ones(3, device=device)
        results = [op(x, total), op(x, total)]
        assert all(result.device.type == device for result in results)
        return results, total, calls

    op, calls = custom(kernel, ["total"]), torch.zeros(())
    expected, calls = run("cpu"), torch.zeros((), device=DEVICE)
    assert_same(run(DEVICE), expected)
    assert fallbacks() == 2


@pytest.mark.parametrize("name", ["numpy", "round trip"])
def test_strict_refuses_a_kernel_that_needs_the_host(name, monkeypatch):
    def kernel(x: torch.Tensor) -> torch.Tensor:
        return NEEDS_THE_HOST[name](x)

    monkeypatch.setenv("LAZYTPU_STRICT", "1")
    with pytest.raises(FallbackError, match="its kernel"):
        custom(kernel)(torch.ones(3, device=DEVICE))


def test_reading_lengths_is_no_fallback():
    sum_runs(torch.arange(5.0, device=DEVICE), torch.tensor([2, 3], device=DEVICE))
    assert fallbacks() == 0


def test_a_kernels_own_error_is_raised_once():
    def positive(x: torch.Tensor, n: int) -> torch.Tensor:
        calls.append(n)
        if n < 0:
            raise ValueError("n is negative")
        return x * x[n].item()

    op, calls, x = custom(positive), [], torch.ones(3, device=DEVICE)
    with pytest.raises(ValueError, match="negative"):
        op(x, -1)
    _pending = x[torch.tensor([7], device=DEVICE)]
    with pytest.raises(IndexError, match="7"):
        op(x, 0)
    assert (op(x, 1).tolist(), calls, fallbacks()) == ([1, 1, 1], [-1, 0, 1], 0)


def test_jit_follows_a_kernels_closure_and_arguments():
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + state["offset"]

    def step(x, rate):
        decay(y := op(x), rate)
        return y

    op, state, x = custom(shift), {}, torch.ones(2, device=DEVICE)
    replayed = lazytpu.jit(step)
    for offset, rate in [(1, 0.5)] * 5 + [(2, 0.25), (2, 0.75), (2, -0.5), (3, -0.5)]:
        state["offset"] = torch.full((2,), offset).to(DEVICE)
        assert_same(replayed(x, rate), step(x, rate))
    assert lazytpu.metrics().replays > 0


def test_a_compiled_function_keeps_it_on_the_device():
    def layer(x, weight):
        return project(x, weight).tanh()

    compiled = torch.compile(layer, fullgraph=True)
    assert_matches_cpu(lambda x, w: (layer if x.is_cpu else compiled)(x, w), *matrices())


@pytest.mark.parametrize("way", ["scan", "recompute", "checkpoint"])
def test_a_kernel_draws_alike_in_loops_and_recomputation(way):
    def kernel(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    def gradient(run):
        torch.manual_seed(0)
        return torch.autograd.grad(run(x).sum(), x)[0].cpu()

    def loop(y):
        return layer(layer(layer(y)))

    def layer(y):
        return y * noise(y.detach())

    def other_way(y):
        if way == "checkpoint":
            return torch.utils.checkpoint.checkpoint(loop, y, use_reentrant=False)
        return lazytpu.scan_layers([layer] * 3, y, recompute=way == "recompute")

    noise, x = custom(kernel), torch.ones(8).to(DEVICE).requires_grad_()
    assert_same(gradient(other_way), gradient(loop))
    assert fallbacks() == 0


def test_a_branch_may_call_it():
    x, weight = (each.detach() for each in matrices(DEVICE))
    result = torch.cond(x.sum() < torch.inf, project, torch.add, (x, weight))
    assert_same(result, x @ weight)


def test_opcheck_passes():
    x, weight = matrices(DEVICE)
    torch.library.opcheck(project, (x, weight))
    torch.library.opcheck(decay, (x.detach(), 0.5))


def test_opcheck_finds_faults():
    def sneaky(x: torch.Tensor) -> torch.Tensor:
        return x.add_(1) * 2

    with pytest.raises(Exception, match="not defined as mutable"):
        torch.library.opcheck(custom(sneaky), (torch.ones(2, device=DEVICE),))
    library.define("head(Tensor x) -> Tensor")
    library.impl("head", lambda x: x[:1], "CompositeExplicitAutograd")
    with pytest.raises(Exception, match="not defined to alias"):
        torch.library.opcheck(torch.ops.lazytpu_tests.head, (torch.ones(2, device=DEVICE),))
    library.define("square(Tensor x) -> Tensor")
    library.impl("square", lambda x: x**2, "CompositeExplicitAutograd")
    with pytest.raises(Exception, match="does not have an autograd kernel"):
        torch.library.opcheck(torch.ops.lazytpu_tests.square, matrices(DEVICE)[:1])
