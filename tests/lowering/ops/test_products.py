import pytest
import torch
import torch.nn.functional as F

import lazytpu
from tests.support import DEVICE, assert_matches_cpu, assert_same, to_device


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


@pytest.mark.parametrize(
    ("left", "right", "ends"),
    [
        ((12, 4), (3, 4, 8), offsets(0, 9, 12)),
        ((2, 4), (5, 4, 4), offsets(0, 0, 1, 1, 2)),
        ((3, 4, 8), (8, 12), offsets(4, 4, 12)),
        ((4, 12), (12, 8), offsets(4, 12, 12)),
        ((2, 4, 4), (2, 4, 8), None),
    ],
)
def test_grouped_mm(left, right, ends):
    x, y = torch.randn(left, requires_grad=True), torch.randn(right, requires_grad=True)
    assert_matches_cpu(lambda x, y, ends: F.grouped_mm(x, y, offs=ends), x, y, ends)


def test_grouped_mm_keeps_groups_apart_and_compiles_once():
    x, weights = torch.randn(8, 4), torch.randn(3, 4, 4)
    weights[1] = torch.nan
    for ends in (offsets(8, 8, 8), offsets(1, 2, 8), offsets(0, 7, 8)):
        moved = to_device((x, weights, ends))
        assert_same(F.grouped_mm(*moved[:2], offs=moved[2]), F.grouped_mm(x, weights, offs=ends))
    assert lazytpu.metrics().compiles == 1


def test_grouped_mm_refuses_bad_offsets():
    x, weights = to_device((torch.randn(8, 4), torch.randn(2, 4, 4)))
    with pytest.raises(RuntimeError, match="one offset for each matrix"):
        F.grouped_mm(x, weights, offs=offsets(8).to(DEVICE))
    with pytest.raises(RuntimeError, match="must not decrease"):
        F.grouped_mm(x, weights, offs=offsets(8, 2).to(DEVICE)).cpu()


def test_products_of_halves_in_float32():
    def products(x, bias, **dtype):
        return (
            torch.mm(x[0], x[1], **dtype),
            torch.bmm(x, x, **dtype),
            torch.addmm(bias, x[0], x[1], alpha=2, **dtype),
            torch.baddbmm(bias, x, x, beta=3, **dtype),
        )

    x, bias = torch.randn(2, 3, 3).bfloat16(), torch.randn(3, 3)
    actual = products(*to_device((x, bias)), out_dtype=torch.float32)
    assert_same(actual, products(x.float(), bias))
    assert not lazytpu.metrics().fallbacks
