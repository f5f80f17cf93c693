"""SOAP and L-BFGS magnify rounding, so they drift from eager as eager does from itself."""

import functools

import pytest
import torch
from torch import nn

import lazytpu
from tests.soap import SOAP
from tests.support import DEVICE

OPTIMIZERS = {
    "SOAP": functools.partial(SOAP, frequency=5),
    "L-BFGS": functools.partial(
        torch.optim.LBFGS, max_iter=1, max_eval=9, history_size=3, line_search_fn="strong_wolfe"
    ),
}


def losses(name, device, dtype):
    """The weight is square, since the eigenvectors of a singular preconditioner are arbitrary."""
    torch.manual_seed(0)
    x, y = torch.randn(2, 64, 6).to(device, dtype)
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Tanh()).to(device, dtype)
    optimizer = OPTIMIZERS[name](model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        return loss

    found = []
    for _ in range(12):
        found.append(optimizer.step(closure).item())
        lazytpu.mark_step()
    return torch.tensor(found, dtype=torch.float64)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_in_float64_they_follow_eager(name):
    expected = losses(name, "cpu", torch.float64)
    assert expected[-1] < expected[0]
    torch.testing.assert_close(losses(name, DEVICE, torch.float64), expected, rtol=1e-10, atol=0)
    assert not lazytpu.metrics().fallbacks


def test_in_float32_their_ops_are_as_accurate_as_eagers():
    def ops(a, x, y):
        return *torch.linalg.qr(a), a @ a, x.sum(1), x.norm(dim=1), x @ y, x[0].dot(y)

    inputs = torch.randn(24, 24) + 8 * torch.eye(24), torch.rand(16, 5000), torch.rand(5000)
    exact, eager = ops(*[x.double() for x in inputs]), ops(*inputs)
    for got, rival, want in zip(ops(*[x.to(DEVICE) for x in inputs]), eager, exact, strict=True):
        error, allowed = ((x.cpu() - want).norm() / want.norm() for x in (got, rival))
        assert error <= 3 * allowed + torch.finfo(torch.float32).eps
