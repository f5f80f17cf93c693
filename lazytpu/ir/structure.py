"""Splits an op into its sizes, and a structure that it shares with ops of other sizes."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from lazytpu.ir import dtypes
from lazytpu.ir.bodies import Loop, Scan, Tiles
from lazytpu.ir.function import Function, Node
from lazytpu.ir.op import Literal, NumberRef, Op, OperandRef, PassedNumber, ResultRef
from lazytpu.ir.sizes import Size, lift
from lazytpu.ir.types import Layout, TensorType


class Structure:
    """Equal ones are one object, which hashes quickly."""

    __slots__ = ("__weakref__",)


#: The fields that may hold sizes.
_BODIES = {Function: ("nodes",), Loop: ("forward", "backward"), Scan: ("body",), Tiles: ("body",)}
_SEQUENCES = {list, tuple, torch.Size}
_REFS = {NumberRef, OperandRef, ResultRef}
_interned: weakref.WeakValueDictionary[Hashable, Structure] = weakref.WeakValueDictionary()


def split(op: Op) -> tuple[Structure, tuple[Any, ...]]:
    """Sizes are dimensions, strides, integer arguments, and a body's numbers and constants."""
    if op.split is None:
        sizes: list[Any] = []
        parts = _hollow((op.types, op.args, op.kwargs, op.body, op.returns), sizes)
        traits = op.writes, op.specializes, op.precision, op.default_dtype, op.random, op.can_fail
        key = op.name, op.target, len(op.operands), len(op.validators), parts, traits
        op.split = _interned.setdefault(key, Structure()), tuple(sizes)
    return op.split


def _hollow(x: Any, sizes: list[Any]) -> Any:
    """A key for all of `x` but its sizes, which go into the list."""
    kind = type(x)
    if kind in _REFS:
        return kind, x.index
    if kind is TensorType:
        sizes += x.shape
        return len(x.shape), x.dtype
    if kind in _SEQUENCES:
        return kind is list, *[_hollow(item, sizes) for item in x]
    if kind is int or kind is Size or (kind is float and x and x == x):
        sizes.append(x)
        return x.__class__
    if kind is Layout:
        sizes += x.shape + x.strides
        return x.order, x.dtype, x.conj, x.neg
    if kind is dict:
        return *x, _hollow([*x.values()], sizes)
    if kind is Node:
        structure, inner = split(x.op)
        sizes += inner
        return x.value, structure, x.operands, _hollow([*x.numbers], sizes)
    if isinstance(x, PassedNumber):
        return kind, x.slot
    if isinstance(x, torch.Tensor):
        sizes += dtypes.tensor_bytes(x), *x.shape
        return kind, x.dim(), x.dtype
    if kind in _BODIES:
        fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
        return _hollow([fields.pop(name) for name in _BODIES[kind]], sizes), repr(fields)
    try:
        hash(x)
    except TypeError:
        return object()  # which equals nothing
    return repr(x) if kind in (float, complex, Literal) else x


def with_sizes(op: Op, sizes: list[Any]) -> Op:
    """The op with these, which may be symbolic, in place of its own. It is only for lowering."""
    return _filled(op, iter(sizes).__next__)


def _filled(x: Any, take: Callable[[], Any]) -> Any:
    """It takes the sizes in the order in which `_hollow` gives them."""

    def several(like: Any) -> tuple[Any, ...]:
        return tuple([take() for _ in like])

    kind = type(x)
    if kind is Op:
        operands = _filled(x.operands, take)
        results = tuple([layout.resized(several(layout.shape)) for layout in x.results])
        rest = {name: getattr(x, name) for name in ("args", "kwargs", "body", "returns")}
        return dataclasses.replace(x, operands=operands, results=results, **_filled(rest, take))
    if kind is TensorType:
        return TensorType(several(x.shape), x.dtype)
    if kind in _SEQUENCES:
        return (list if kind is list else tuple)([_filled(item, take) for item in x])
    if kind is int or (kind is float and x and x == x):
        return take()
    if kind is Layout:
        return x.resized(several(x.shape), several(x.strides))
    if kind is dict:
        return {key: _filled(value, take) for key, value in x.items()}
    if kind is Node:
        return Node(x.value, _filled(x.op, take), x.operands, _filled([*x.numbers], take), x.source)
    if isinstance(x, torch.Tensor):
        return lift(dtypes.tensor_of, take(), x.dtype, *several(x.shape))
    if kind in _BODIES:
        return dataclasses.replace(x, **_filled({n: getattr(x, n) for n in _BODIES[kind]}, take))
    return x
