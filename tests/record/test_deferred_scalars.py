"""A device tensor as `alpha=`, `beta=` or `value=` gives eager's results, with no host read."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lazytpu
from lazytpu.record import deferred_scalars
from tests.support import DEVICE, assert_same, to_device

CALLS = {
    "add": lambda x, y, a: x.add(y, alpha=a),
    "add_": lambda x, y, a: x.clone().add_(y[0], alpha=-a),
    "add a number": lambda x, y, a: torch.add(x, 2, alpha=a),
    "add a 0-d": lambda x, y, a: torch.add(x, y[0, 0].double(), alpha=a),
    "sub": lambda x, y, a: torch.sub(x, y, alpha=a),
    "subtract_": lambda x, y, a: x.clone().subtract_(y, alpha=a),
    "rsub": lambda x, y, a: torch.rsub(x, y, alpha=a) + torch.rsub(x, 2, alpha=a),
    "out": lambda x, y, a: torch.add(x.detach(), y.detach(), alpha=a, out=x.new_empty(0)),
    "addcmul": lambda x, y, a: torch.addcmul(x, y, x, value=a),
    "addcdiv_": lambda x, y, a: x.clone().addcdiv_(x, y, value=a),
    "addmm": lambda x, y, a: torch.addmm(x[0], x, y, beta=a, alpha=a + 1),
    "addmm_": lambda x, y, a: x.clone().addmm_(x, y, beta=0.5, alpha=a),
    "beta of 0": lambda x, y, a: torch.addmm(x.detach() * torch.nan, x, y, beta=a * 0),
    "addmv": lambda x, y, a: x[0].addmv(x, y[0], alpha=a),
    "addr": lambda x, y, a: x.addr(x[0], y[0], beta=a),
    "baddbmm": lambda x, y, a: torch.baddbmm(x, x[None], y[None], alpha=a),
    "addbmm": lambda x, y, a: torch.addbmm(x, x[None], y[None], alpha=a),
    "foreach": lambda x, y, a: torch.cat(torch._foreach_sub([x, y], [y, y], alpha=a)),
    "foreach 0-d": lambda x, y, a: torch._foreach_add([x], y[0, 0], alpha=a)[0],
    "foreach_": lambda x, y, a: (torch._foreach_addcmul_([z := x * 1], [x], [y], value=a), z)[1],
    "kwargs": lambda x, y, a: (lambda **kwargs: x.add(y, **kwargs))(alpha=a),
}


def operands(dtype=torch.float32, scalar=torch.float32):
    x, y = (torch.rand(3, 3).add(1).to(dtype).requires_grad_(dtype.is_floating_point) for _ in "xy")
    return x, y, torch.tensor(2.5).to(scalar)


def results_and_gradients(x, y, a):
    results = {name: call(x, y, a) for name, call in CALLS.items()}
    a.add_(1)  # backward must not see it
    flowing = [each for each in results.values() if each.requires_grad]
    return results, [torch.autograd.grad(each.sum(), (x, y), allow_unused=True) for each in flowing]


@pytest.mark.parametrize(
    ("dtype", "scalar"),
    [
        (torch.float32, torch.float32),
        (torch.float32, torch.float64),
        (torch.float64, torch.int64),
        (torch.bfloat16, torch.float32),
    ],
)
def test_a_scalar_on_the_device_is_not_read(dtype, scalar):
    given = operands(dtype, scalar)
    results = results_and_gradients(*to_device(given))
    assert lazytpu.metrics().host_reads == 0
    loose = {"rtol": 0.03, "atol": 0.1} if dtype == torch.bfloat16 else {}
    assert_same(results, results_and_gradients(*given), **loose)


def outcome(call, *args):
    try:
        return call(*args).cpu()
    except (RuntimeError, TypeError) as error:
        return type(error).__name__


@pytest.mark.parametrize("scalar", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_integers_give_eagers_results_and_errors(dtype, scalar):
    given = operands(dtype, scalar)
    for name in ("add", "sub", "addcmul", "addcdiv_", "foreach"):
        assert_same(outcome(CALLS[name], *to_device(given)), outcome(CALLS[name], *given))


def test_bad_calls_raise_and_leave_the_key_off():
    x, y, a = to_device(operands())
    for call in (
        lambda: x.add_(y, alpha=a),
        lambda: x.add(y[:2], alpha=a),
        lambda: x[0].clone().addmm_(x, y, alpha=a),
        lambda: x.add(torch.ones(3), alpha=a),
        lambda: torch._foreach_add([x], [y, y], alpha=a),
        lambda: x.add(y, alpha=a.double() * 1e300).cpu(),
    ):
        with pytest.raises(RuntimeError):
            call()
        assert not torch._C._dispatch_tls_is_dispatch_key_included(deferred_scalars._KEY)


def test_other_uses_get_a_number():
    x, y, a = operands()
    ours = a.to(DEVICE)
    assert_same([call(x, y, ours) for call in CALLS.values()], [f(x, y, a) for f in CALLS.values()])
    softplus = torch.nn.functional.softplus
    assert_same(softplus(x.to(DEVICE), beta=ours), softplus(x, beta=a))
    assert_same(torch.scalar_tensor(1).add(y[0, 0], alpha=ours).device, y.device)
    assert torch.constant_pad_nd(x, (0, ours.long()), value=1).shape == (3, 5)
    with torch.device("cpu"):  # a mode, which calls `func(*args, **kwargs)`
        assert [type(each) for each in dict(value=ours.item(), b=float(ours)).values()] == [
            float
        ] * 2


def test_backward_can_run_twice():
    _, y, a = to_device(operands())
    total = y.detach().add(y, alpha=a).sum()
    total.backward()
    total.backward()
    assert_same(y.grad, torch.full((3, 3), 5.0))


def mixed(x, y, a):
    return torch.addmm(x, x, y, alpha=a).sub(y, alpha=a).addcmul(x, y, value=a)


@pytest.mark.parametrize(
    "wrap",
    [
        lazytpu.jit,
        lambda f: torch.compile(f, backend="aot_eager"),
        lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False),
        torch.inference_mode(),
        lambda f: lambda x, y, a: torch.func.grad(lambda x: f(x, y, a).sum())(x),
        lambda f: lambda x, y, a: torch.vmap(lambda _: f(x, y, a))(x),
    ],
    ids=["jit", "compile", "checkpoint", "inference", "grad", "vmap"],
)
def test_under_transforms_each_call_uses_its_own_scalar(wrap):
    x, y, _ = (each.detach() for each in operands())
    wrapped, plain = wrap(mixed), mixed if wrap is lazytpu.jit else wrap(mixed)
    for a in torch.arange(1.0, 5):
        assert_same(wrapped(*to_device((x, y, a))), plain(x, y, a))
    assert lazytpu.metrics().replays > 0 or wrap is not lazytpu.jit


def test_lbfgs_reads_no_more_as_its_history_grows():
    weights = torch.arange(1.0, 9).to(DEVICE)
    x = torch.ones(8).to(DEVICE).requires_grad_()
    optimizer, reads = torch.optim.LBFGS([x], lr=0.5, max_iter=1), []

    def closure():
        optimizer.zero_grad()
        (loss := (weights * x * x).sum()).backward()
        return loss.detach()

    for _ in range(4):
        lazytpu.reset_metrics()
        optimizer.step(closure)
        reads.append(lazytpu.metrics().host_reads)
    assert len(optimizer.state[x]["old_dirs"]) == 3
    assert reads[1] == reads[3]


def test_under_autocast():
    x, y, a = to_device(operands())
    with torch.autocast("lazytpu", torch.bfloat16):
        results = mixed(x, y, a), x.addmm(x, y, beta=a)
        expected = mixed(x, y, 2.5), x.addmm(x, y, beta=2.5)
    assert lazytpu.metrics().host_reads == 0
    assert_same(results, expected)
