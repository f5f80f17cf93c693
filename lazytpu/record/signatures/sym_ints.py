"""Runs a meta kernel on symbolic sizes, by wrapping each `Size` in one of PyTorch's `SymInt`s.

PyTorch's own nodes simplify with sympy, which takes longer than a hundred steps would save.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher

from lazytpu.ir import TensorType, sizes
from lazytpu.ir.op import substitute
from lazytpu.ir.types import Shape, contiguous_strides
from lazytpu.record.arguments import tensors_in
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.host import silently, unobserved


def _operation(fn: Any) -> Callable[..., "_Node"]:
    return lambda *nodes: _Node(fn(*(node.value for node in nodes)))


def _lifted(fn: Any) -> Callable[..., "_Node"]:
    return _operation(lambda *values: sizes.lift(fn, *values))


def _constantly(answer: Any) -> Callable[..., Any]:
    return lambda *_: answer


class _Node:
    """The protocol of `torch.SymNode`. What it lacks raises, and the op then has no spec."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def is_int(self) -> bool:
        return self.value.__class__ is int

    def is_float(self) -> bool:
        return self.value.__class__ is float

    def is_bool(self) -> bool:
        return self.value.__class__ is bool

    def is_constant(self) -> bool:
        return type(self.value) is not sizes.Size

    def sym_sum(self, nodes: list["_Node"]) -> "_Node":
        return _Node(sum(node.value for node in nodes))

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def guard_int(self, *_: Any) -> Any:
        return sizes.pinned(self.value)

    def wrap_int(self, value: Any) -> "_Node":
        return _Node(value)

    def str(self) -> Any:
        return repr(self.value)

    def is_contiguous(self, shape: list["_Node"], strides: list["_Node"]) -> "_Node":
        """Strides do not decide a result's shape, so the answer needs no guard."""
        plain = [[sizes.example(node.value) for node in nodes] for nodes in (shape, strides)]
        rows = zip(*plain, contiguous_strides(plain[0]), strict=True)
        return _Node(all(size == 1 or stride == packed for size, stride, packed in rows))

    # A node that is symbolic would be asked for its sympy expression.
    is_symbolic = is_nested_int = _constantly(False)
    has_hint = _constantly(True)
    is_non_overlapping_and_dense = is_contiguous
    wrap_float = wrap_bool = wrap_int
    # A comparison has left its guard already, and is a plain bool.
    guard_float = guard_bool = guard_or_false = guard_or_true = guard_size_oblivious = guard_int
    expect_true = statically_known_true = bool_ = int_ = guard_int
    add, sub, mul, neg = map(_operation, (operator.add, operator.sub, operator.mul, operator.neg))
    eq, ne, lt = map(_operation, (operator.eq, operator.ne, operator.lt))
    le, gt, ge = map(_operation, (operator.le, operator.gt, operator.ge))
    sym_and, sym_or, sym_not = map(_operation, (operator.and_, operator.or_, operator.not_))
    floordiv = int_floordiv = _operation(operator.floordiv)
    truediv = int_truediv = float_truediv = _operation(operator.truediv)
    mod, clone = _operation(operator.mod), _operation(lambda value: value)
    sym_min, sym_max, sym_float = map(_lifted, (min, max, float))
    ceil, floor, trunc = map(_lifted, (math.ceil, math.floor, math.trunc))


for _name in ("contiguous_2d", "contiguous_3d", "strides_2d", "strides_3d"):
    setattr(_Node, f"is_channels_last_{_name}", _constantly(_Node(False)))


def _wrapped(x: Any) -> Any:
    if type(x) is TensorType:
        return torch.empty([*map(_wrapped, x.shape)], dtype=x.dtype, device="meta")
    return torch.SymInt(_Node(x)) if type(x) is sizes.Size else x


def result_shapes(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> list[Shape]:
    """Of the results that are new tensors. The arguments have a `TensorType` for each tensor."""

    def run() -> list[Shape]:
        given = substitute(args, _wrapped)
        named = {name: substitute(value, _wrapped) for name, value in kwargs.items()}
        named |= entry.placed(len(args), "meta")
        operands = {*map(id, tensors_in(given, *named.values()))}
        with enable_python_dispatcher():
            results: list[Any] = tensors_in(entry.func(*given, **named))
        return [
            tuple([size if type(size) is int else size.node.value for size in x.shape])
            for x in results
            if not (entry.schema.is_mutable and id(x) in operands)
        ]

    with unobserved():
        return silently(run)[0]
