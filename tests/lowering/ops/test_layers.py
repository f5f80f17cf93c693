"""The layers that have rules of their own for speed, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from tests.support import DEVICE, assert_matches_cpu, assert_same

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("rows", [(), (3,), (2, 3), (0, 2)])
@pytest.mark.parametrize("bias", [None, (5,), (1,)])
def test_linear(rows, bias):
    assert_matches_cpu(F.linear, leaf(*rows, 4), leaf(5, 4), bias and leaf(*bias), **CLOSE)


@pytest.mark.parametrize("frozen", [0, 1, 2, None])
@pytest.mark.parametrize("rows", [(3,), (2, 3)])
def test_linear_differentiates_twice(rows, frozen):
    def slopes(*inputs):
        wanted = [x for x in inputs if x.requires_grad]
        return torch.autograd.grad(F.linear(*inputs).sin().sum(), wanted, create_graph=True)

    inputs = [
        x.requires_grad_(i != frozen) for i, x in enumerate([leaf(*rows, 4), leaf(5, 4), leaf(5)])
    ]
    assert_matches_cpu(slopes, *inputs, **CLOSE)
    assert_matches_cpu(lambda *xs: slopes(*xs)[-1], *inputs, **CLOSE)


def test_linear_under_transforms_and_modes():
    def program(x, weight):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x), weight)).tangent
        with FlopCounterMode(display=False) as counter:
            F.linear(x, weight)
        by_func = torch.func.jacrev(F.linear)(x, weight), torch.func.jacfwd(F.linear)(x, weight)
        batched = torch.autograd.functional.jacobian(F.linear, (x, weight), vectorize=True)
        return tangent, counter.get_total_flops(), by_func, batched

    assert_matches_cpu(program, torch.randn(2, 3), torch.randn(4, 3))


@pytest.mark.parametrize("case", ["plain", "causal", "bool mask", "float mask", "grouped", "3-d"])
def test_attention(case):
    heads = 2 if case == "grouped" else 4
    q, k, v = leaf(2, 4, 3, 8), leaf(2, heads, 5, 8), leaf(2, heads, 5, 8)
    mask = {"bool mask": torch.rand(3, 5) > 0.4, "float mask": torch.randn(2, 1, 3, 5)}.get(case)
    if case == "bool mask":
        mask[1] = False
    if case == "3-d":
        q, k, v = leaf(2, 3, 8), leaf(2, 5, 8), leaf(2, 5, 6)

    def attend(*inputs):
        options = {"is_causal": case == "causal", "enable_gqa": case == "grouped", "scale": 0.3}
        return F.scaled_dot_product_attention(*inputs, **options)

    assert_matches_cpu(attend, q, k, v, mask, **CLOSE)


def test_division_by_a_scalar_is_exact():
    x = torch.arange(1.0, 2000.0)
    assert_matches_cpu(lambda x: (x / 49, x / x[48], x / x.sum()), x, rtol=0, atol=0)


def test_a_round_trip_through_bfloat16_rounds():
    assert_matches_cpu(lambda x: x.bfloat16().float() * 2, torch.randn(9), rtol=0, atol=0)


def test_nan_survives_large_reductions():
    x = torch.randn(300, 700)
    x[5, 333] = torch.nan
    assert_matches_cpu(lambda x: (x.max(), x.amin(0), x.softmax(1), x.log_softmax(0)), x, **CLOSE)
    assert_matches_cpu(lambda x: (x.relu().mean(1), x.clamp(-1, 1).mean(0)), x, **CLOSE)
    assert_matches_cpu(lambda x: F.max_pool2d(x[None], 4), x)


def test_a_large_sum_adds_values_that_were_rounded():
    x = torch.full((16, 4096), 1.001)
    assert_matches_cpu(lambda x: x.bfloat16().float().sum(1), x, rtol=0, atol=0)


def test_foreach_keeps_the_order_of_aliased_writes_and_bumps_versions():
    def program(device):
        x, y = torch.ones(4).to(device), torch.ones(2).to(device)
        torch._foreach_add_([x, x[1:], y], [1.0, 2.0, 3.0])
        torch._foreach_mul_([x[:2], y], [y, x[:2]])
        before = y._version
        torch._foreach_neg_([y])
        return x, y, y._version > before

    assert_same(program(DEVICE), program("cpu"))
