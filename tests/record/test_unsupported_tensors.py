"""Nested and quantized tensors are refused by name."""

import pytest
import torch

from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def quantized(x):
    return torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)


ATTEMPTS = {
    "nested": [
        lambda x: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]).to(DEVICE),
        lambda x: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], device=DEVICE) + 1,
        lambda x: torch.nested.as_nested_tensor([x, x[:1]]),
    ],
    "quantized": [
        quantized,
        lambda x: quantized(torch.ones(2)).to(DEVICE),
        lambda x: torch.empty(2, dtype=torch.qint8, device=DEVICE),
    ],
}


@pytest.mark.parametrize(
    ("kind", "index"), [(kind, i) for kind in ATTEMPTS for i in range(len(ATTEMPTS[kind]))]
)
def test_refused_by_name(kind, index):
    x = torch.eye(2).to(DEVICE)
    with pytest.raises(NotImplementedError, match=f"lazytpu does not support {kind} tensors"):
        ATTEMPTS[kind][index](x)
    assert x.tolist() == [[1, 0], [0, 1]]


def test_a_jagged_tensor_is_only_a_wrapper_around_ours():
    x = torch.eye(2).to(DEVICE)
    jagged = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    assert [part.tolist() for part in (jagged * 2).unbind()] == [[[2, 0], [0, 2]], [[2, 0]]]
