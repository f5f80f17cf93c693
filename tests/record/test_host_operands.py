"""With a CPU tensor in any position, a call gives eager's result or names the two devices."""

import itertools

import pytest
import torch

from tests.support import DEVICE, assert_same

X, SCALAR, TRUE = torch.arange(6.0).view(2, 3), torch.tensor(2.0), torch.tensor(True)
INDEX = torch.tensor([1, 0])

CALLS = {
    "masked_select": (torch.masked_select, X, X > 2),
    "masked_select by a scalar": (torch.masked_select, X, TRUE),
    "masked_select of a scalar": (torch.masked_select, SCALAR, X > 2),
    "masked_select into": (lambda x, m, out: torch.masked_select(x, m, out=out), X, X > 2, X[0]),
    "nonzero into": (lambda x, out: torch.nonzero(x, out=out), X, INDEX[:0]),
    "equal": (torch.equal, X, X),
    "bincount": (torch.bincount, INDEX, X[0, :2]),
    "repeat_interleave": (torch.repeat_interleave, X[0, :2], INDEX),
    "index by a mask": (lambda x, mask: x[mask], X, X > 2),
    "index_put": (lambda x, i, values: x.index_put((i,), values), X, INDEX, X),
    "index_put by a scalar mask": (lambda x, m, value: x.index_put((m,), value), X, TRUE, SCALAR),
    "resize_as_": (torch.Tensor.resize_as_, X, X.t()),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_placement(name):
    call, *args = CALLS[name]
    expected = call(*[x.clone() for x in args])
    for devices in itertools.product([DEVICE, "cpu"], repeat=len(args)):
        try:
            result = call(*[x.to(d, copy=True) for x, d in zip(args, devices, strict=True)])
        except RuntimeError as error:
            assert "same device" in str(error) and "cpu" in devices
        else:
            assert_same(result, expected)


def test_a_mask_may_stay_on_the_host():
    x = X.to(DEVICE).requires_grad_()
    selected = x.masked_select(X > 2)
    selected.sum().backward()
    assert_same([selected, x.grad], [X[1], (X > 2).float()])


def test_batch_sizes_must_stay_on_the_host():
    x, weight = X.to(DEVICE), torch.ones(9, 3, device=DEVICE)
    with pytest.raises(RuntimeError, match="batch_sizes should always be on the CPU"):
        torch.gru(x, INDEX[:1].to(DEVICE) + 1, x[None], [weight] * 2, False, 1, 0.0, False, False)
