"""Each way into float8 gives the installed PyTorch's values, at each tie and beyond the range."""

import math

import pytest
import torch

from tests.support import assert_matches_cpu

pytestmark = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
SOURCES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int16 uint8 complex128"


def hard_values(dtype):
    each = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    finite = each[each.isfinite()].sort().values
    ties = (finite[1:] + finite[:-1]) / 2
    large = torch.tensor([449, 464, 465, 480, 61439, 61440, 1e30, math.inf]).double()
    return torch.cat([each, ties, ties * (1 + 1e-12), ties * (1 - 1e-12), large, -large])


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_from_each_dtype(dtype, tpu_lint):
    sources = [hard_values(dtype).to(getattr(torch, name)) for name in SOURCES.split()]
    assert_matches_cpu(lambda xs: [x.to(dtype).float() for x in xs], sources, rtol=0, atol=0)


@pytest.mark.optimized  # XLA's quick code generator makes zero of 496, which is out of range
def test_by_each_way(dtype):
    def ways(x):
        def new():
            return torch.zeros_like(x, dtype=dtype)

        results = [
            new().copy_(x),
            new().slice_scatter(x),
            torch.add(x, x, out=new()),
            x.to(dtype) * x.to(dtype),
            torch.where(x > 0, new(), 1000.0),
            new().fill_(x[-2]),
            torch.scalar_tensor(-math.inf, dtype=dtype, device=x.device),
        ]
        return [result.float() for result in results]

    assert_matches_cpu(ways, hard_values(dtype).float(), rtol=0, atol=0)
