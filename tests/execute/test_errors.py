"""Whatever goes wrong, the user gets a clear error and their tensors stay usable."""

import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.errors import (
    CompileError,
    ExecutionError,
    FallbackError,
    FallbackWarning,
    LazyTPUError,
)
from lazytpu.execute import in_flight
from lazytpu.hlo.builder import Builder
from lazytpu.record import fallback
from lazytpu.runtime import executables
from tests.forked import output_of
from tests.support import DEVICE


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


BAD_CALLS = {
    "broadcast": lambda new: new(3) + new(4),
    "matmul shapes": lambda new: new(2, 3) @ new(2, 3),
    "matmul dtypes": lambda new: new(2, 2) @ new(2, 2).double(),
    "linear shapes": lambda new: F.linear(new(2, 3), new(4, 5)),
    "linear dtypes": lambda new: F.linear(new(2, 3), new(4, 3).double()),
    "dim": lambda new: new(3).sum(4),
    "view": lambda new: new(2, 3).t().view(-1),
    "select": lambda new: new(3)[10**9],
    "cat": lambda new: torch.cat([new(2, 3), new(2, 4)]),
    "bitwise on floats": lambda new: new(3) & new(3),
    "negated bool": lambda new: -new(3).bool(),
    "mean of ints": lambda new: new(3).long().mean(),
    "overflow": lambda new: new(3).half().masked_fill(new(3).bool(), -1e9),
    "float labels": lambda new: F.nll_loss(new(3, 2), new(3)),
    "float indices": lambda new: F.embedding(new(3), new(3, 2)),
    "channels": lambda new: F.conv1d(new(1, 3, 8), new(2, 4, 2)),
    "norm shape": lambda new: F.layer_norm(new(2, 3), [7]),
    "norm dtypes": lambda new: F.layer_norm(new(2, 3), [3], new(3).double()),
}


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_raises_at_once_with_pytorchs_type(name, size, monkeypatch):
    if size == "large":
        monkeypatch.setattr("lazytpu.record.signatures.trials.SMALL_ELEMENTS", 0)
    with pytest.raises(Exception) as on_cpu:
        BAD_CALLS[name](torch.ones)
    with pytest.raises(Exception) as on_device:
        BAD_CALLS[name](lambda *shape: torch.ones(shape).to(DEVICE))
    assert on_device.type is on_cpu.type
    assert lazytpu.metrics().executions == 0


def test_mixing_devices_is_refused_but_for_a_cpu_scalar():
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    assert (x + torch.tensor(2.0)).tolist() == [3, 3]


def test_a_bad_label_raises_once_at_its_line_even_if_the_loss_is_dropped():
    state, labels = torch.zeros(2).to(DEVICE), torch.tensor([0, 7]).to(DEVICE)
    state.add_(1)
    line = next_line()
    F.cross_entropy(torch.ones(2, 3, device=DEVICE), labels)
    state.add_(1)
    with pytest.raises(IndexError, match="Target 7 is out of bounds") as caught:
        lazytpu.mark_step()
        state.cpu()
    assert line in str(caught.value)
    assert state.tolist() == [1, 1]


def test_a_step_too_large_names_its_op_and_spares_the_rest():
    weights, counter = torch.ones(2).to(DEVICE), torch.zeros(()).to(DEVICE)
    line = next_line()
    huge = torch.ones(10**6, 10**6, device=DEVICE)
    weights.mul_(3).add_(huge[0, :2])
    counter.add_(1)
    with pytest.raises(CompileError, match=r"aten\.ones.*GiB") as caught:
        lazytpu.mark_step()
    assert line in str(caught.value)
    assert (weights.tolist(), counter.item()) == ([3, 3], 1)
    with pytest.raises(LazyTPUError, match="no value"):
        huge + 1


def test_a_refused_program_names_the_op_at_fault(monkeypatch):
    x = torch.ones(7, 11).to(DEVICE)
    good = x.exp()
    line = next_line()
    bad = (x + 1).erfinv()
    later = bad * 2
    emit = Builder.emit
    monkeypatch.setattr(
        Builder,
        "emit",
        lambda b, name, *args, **rest: emit(b, name.replace("erf_inv", "nonsense"), *args, **rest),
    )
    with pytest.raises(CompileError, match="erfinv") as caught:
        later.cpu()
    assert line in str(caught.value)
    assert good[0, 0].item() == pytest.approx(2.71828, abs=1e-4)


def test_a_failed_run_names_the_barrier_and_its_largest_op(monkeypatch):
    def fail(buffer):
        raise RuntimeError("the chip halted")

    monkeypatch.setattr("lazytpu.runtime.buffers.wait", fail)
    line = next_line()
    total = torch.ones(9, 9, device=DEVICE).sum()
    with pytest.raises(ExecutionError, match=r"(?s)chip halted.*aten\.ones") as caught:
        total.item()
    assert line in str(caught.value)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(executables, "get"), (executables, "results"), (in_flight, "add")],
    ids=["compiling", "launched", "bound"],
)
def test_ctrl_c_in_a_barrier_applies_each_update_once(owner, name, monkeypatch):
    tensors = [torch.zeros(2).to(DEVICE) for _ in range(3)]
    for tensor in tensors:
        tensor.add_(1)
    original = getattr(owner, name)

    def interrupt(*args):
        monkeypatch.setattr(owner, name, original)
        original(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, interrupt)
    with pytest.raises(KeyboardInterrupt):
        lazytpu.mark_step()
    assert [tensor.tolist() for tensor in tensors] == [[1, 1]] * 3


def test_an_exception_in_backward_leaves_the_process_alive():
    output = output_of("""
        import os, signal, time, torch
        torch.ones(1, requires_grad=True).sum().backward()
        import lazytpu
        from torch.utils.checkpoint import checkpoint
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

        class Faulty(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad @ torch.ones(9, 9, device=grad.device))

        def ctrl_c(grad):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(5)

        def hooked(hook):
            y = x * 2
            y.register_hook(hook)
            return y

        def overwritten():
            y = x.exp()
            return y.add_(1)

        x = torch.ones(2).to("lazytpu").requires_grad_()
        for make in (
            lambda: hooked(lambda grad: {}[0]),
            lambda: hooked(ctrl_c),
            lambda: Faulty.apply(x),
            lambda: checkpoint(Faulty.apply, x, use_reentrant=True),
            overwritten,
        ):
            try:
                make().sum().backward()
            except BaseException as error:
                print(type(error).__name__)
        (x * 3).sum().backward()
        print(x.grad.tolist())
    """)
    names = ["KeyError", "KeyboardInterrupt", *["RuntimeError"] * 3]
    assert output.splitlines() == [*names, "[3.0, 3.0]"]


@torch.library.custom_op("lazytpu_tests::tripled", mutates_args=())
def tripled(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 3)


def test_a_fallback_is_counted_and_warns_once_at_the_users_line(monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    x = torch.ones(2, device=DEVICE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = tripled(tripled(x))
    assert [(w.category, w.filename) for w in caught] == [(FallbackWarning, __file__)]
    assert (y.device.type, y.tolist()) == (DEVICE, [9, 9])
    assert lazytpu.metrics().fallbacks == {"lazytpu_tests.tripled.default": 2}


def test_strict_makes_a_fallback_an_error(monkeypatch):
    monkeypatch.setenv("LAZYTPU_STRICT", "1")
    with pytest.raises(FallbackError, match=r"tripled.*test_errors\.py"):
        tripled(torch.ones(2, device=DEVICE))
