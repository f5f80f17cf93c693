"""Ops that make or fill a tensor."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.ir import Layout
from lazytpu.lowering import private_ops
from lazytpu.lowering.registry import aten
from lazytpu.record import geometry
from lazytpu.record.dispatch import call
from lazytpu.record.dispatch_table import handler
from lazytpu.record.tensor import DEVICE, LazyTPUTensor, wrap


@handler(aten.arange)
def arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    like = torch.arange(start, end, step, dtype=dtype, device="meta")
    return call(private_ops.ramp, like.numel(), start, step, dtype=like.dtype, device=DEVICE)


@handler(aten.full.default)
def full(size: list[int], fill: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """A bool would be part of the signature, and a flag that flips would then cost a compile."""
    if type(fill) is not bool:
        return NotImplemented
    return call(aten.full.default, size, int(fill), dtype=dtype or torch.bool, **options)


@handler(aten._efficientzerotensor)
def zero_tensor(size: list[int], **options: Any) -> torch.Tensor:
    return call(aten.zeros.default, size, **options)


def _by_factory(factory: Any) -> Any:
    """Records `x.new_zeros(shape)` and its kin without `x`, whose shape may be changing."""

    def make(x: torch.Tensor, shape: Sequence[int], *fill: Any, **options: Any) -> torch.Tensor:
        return call(factory, shape, *fill, dtype=options.get("dtype") or x.dtype, device=x.device)

    return make


handler(aten.new_zeros)(_by_factory(aten.zeros.default))
handler(aten.new_ones)(_by_factory(aten.ones.default))
handler(aten.new_full)(_by_factory(aten.full.default))


@handler(aten.empty.memory_format)
def empty(size: Sequence[int], **options: Any) -> LazyTPUTensor:
    return _unset(aten.empty.memory_format(size, **_on_meta(options)))


@handler(aten.empty_strided.default)
def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> LazyTPUTensor:
    return _unset(aten.empty_strided.default(size, stride, **_on_meta(options)))


@handler(aten.new_empty.default)
def new_empty(x: torch.Tensor, size: Sequence[int], *, dtype: Any = None, **_: Any) -> Any:
    return empty(size, dtype=dtype or x.dtype)


@handler(aten.new_empty_strided.default)
def new_empty_strided(x: torch.Tensor, *layout: Sequence[int], dtype: Any = None, **_: Any) -> Any:
    return empty_strided(*layout, dtype=dtype or x.dtype)


@handler(aten.empty_like.default)
def empty_like(x: torch.Tensor, **options: Any) -> Any:
    """Where nothing is filled in, the rule is better: it shards the result as `x` is."""
    if not geometry.marks_new_memory():
        return NotImplemented
    like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return _unset(aten.empty_like.default(like, **_on_meta(options)))


def _on_meta(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"device": torch.device("meta"), "pin_memory": None}


def _unset(like: torch.Tensor) -> LazyTPUTensor:
    """It reads as zeros, or under deterministic algorithms as what PyTorch fills in."""
    layout = Layout.of(like)
    tensor = wrap((geometry.unset_storage(layout), layout, 0))
    geometry.mark_new_memory(tensor, 0)
    return tensor


def _bernoulli(func: Any, x: torch.Tensor, p: float | None = None, **options: Any) -> Any:
    """The dispatcher leaves out a `p` that equals the default, which the functional op lacks."""
    return call(func, x, 0.5, **options) if p is None else NotImplemented


for _func in (aten.bernoulli_.float, aten.bernoulli.float_out):
    handler(_func)(functools.partial(_bernoulli, _func))
