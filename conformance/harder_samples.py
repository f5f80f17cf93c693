"""Samples that the database lacks: extreme values, mixed dtypes and other memory orders."""

import itertools
import math

import torch
from torch.testing._internal.opinfo.core import (
    BinaryUfuncInfo,
    OpInfo,
    ReductionOpInfo,
    SampleInput,
    UnaryUfuncInfo,
)

from conformance import entries

# No subnormal numbers: XLA flushes them to zero.
_MAGNITUDES = (0.0, 1e-30, 1e-7, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 20.0, 100.0, 1e10, 1e30, math.inf)
_WHOLE = (0, 1, 2, 3, 7, 64, 2**24 + 1, 2**31, 2**53 + 1, 2**63 - 1)
_MIXED = (torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float32, torch.float64)


def is_elementwise(entry: OpInfo) -> bool:
    return isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo)


def takes_extremes(entry: OpInfo) -> bool:
    return is_elementwise(entry) or isinstance(entry, ReductionOpInfo)


def is_binary(entry: OpInfo) -> bool:
    return isinstance(entry, BinaryUfuncInfo)


def extremes(entry: OpInfo, dtype: torch.dtype) -> list[SampleInput]:
    """Each extreme value, or each pair of them."""
    numbers = (*_MAGNITUDES, math.nan) if dtype.is_floating_point else _WHOLE
    values = torch.tensor([sign * number for number in numbers for sign in (1, -1)], dtype=dtype)
    like = entries.samples(entry, dtype)[0]
    if isinstance(entry, UnaryUfuncInfo):
        return [SampleInput(values, args=like.args, kwargs=like.kwargs)]
    if not is_binary(entry):
        return [SampleInput(torch.cartesian_prod(values, values), kwargs={"dim": 1})]
    others = (values, values[values != 0], values[values > 0])  # CPU refuses some of them
    return [SampleInput(values[:, None], args=(y,), kwargs=like.kwargs) for y in others]


def mixed_dtypes(entry: OpInfo, _: torch.dtype) -> list[SampleInput]:
    """Tensors of two dtypes, with dimensions and without, and Python numbers."""
    kwargs = entries.samples(entry, torch.float32)[0].kwargs
    firsts = [torch.tensor([1.25, 3.5, 200.75]).to(dtype) for dtype in _MIXED]
    seconds = [torch.tensor([2.5, 1.125, 3]).to(dtype) for dtype in _MIXED]
    seconds += [torch.tensor(300.3).to(dtype) for dtype in (torch.int64, torch.float64)]
    pairs = itertools.product(firsts, [*seconds, True, 300, -3, 0.1])
    return [SampleInput(x, args=(y,), kwargs=kwargs) for x, y in pairs]


def reordered(entry: OpInfo, dtype: torch.dtype) -> list[SampleInput]:
    """The samples as they are, and with dimension 1 innermost, as in `channels_last`."""

    def reorder(x: object) -> object:
        if not isinstance(x, torch.Tensor) or x.dim() < 2:
            return x
        return x.movedim(1, -1).contiguous().movedim(-1, 1)

    samples = entries.samples(entry, dtype)
    return samples + [sample.transform(reorder) for sample in samples]
