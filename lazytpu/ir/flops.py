"""Model FLOPs: the products that a step's mathematics needs, however they are lowered.

Padding, emulation and recomputation add none. Formulas are `torch.utils.flop_counter`'s.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import flop_registry

from lazytpu.ir import bodies, primitives
from lazytpu.ir.function import Function
from lazytpu.ir.op import Literal, NumberRef, Op, OperandRef, substitute


class Counter:
    """It remembers each signature's count."""

    def __init__(self) -> None:
        self._known: dict[Op, int] = {}

    def of_function(self, function: Function) -> int:
        """A recomputation is the run of nodes after a fence that read only it, and each other."""
        total, repeated, is_in_run = 0, set[int](), False
        for node in function.nodes:
            if node.op.target == primitives.INPUT:
                continue
            is_fence = node.op.target == primitives.FENCE
            is_in_run = is_fence or (is_in_run and repeated.issuperset(node.operands))
            if is_in_run:
                repeated.update(node.results)
            else:
                if node.op not in self._known:
                    self._known[node.op] = self.of_op(node.op)
                total += self._known[node.op]
        return total

    def of_op(self, op: Op) -> int:
        """Only the device knows which bodies of `cond` and `while_loop` run, so none counts."""
        if op.target == bodies.SCAN:
            return op.args[-1].layers * self.of_function(op.args[-1].body)
        if op.body is not None:
            return self.of_function(op.body)
        packet = getattr(op.target, "overloadpacket", None)
        name = packet.__name__ if packet else op.name
        if name not in _FORMULAS and packet not in flop_registry:
            return 0
        args = substitute(op.args, lambda arg: _stand_in(op, arg))
        results = [_meta(layout.shape) for layout in op.results]
        if name in _FORMULAS:
            return _FORMULAS[name](args, results[0])
        out = substitute(op.returns, lambda x: x and results[x.index])
        return flop_registry[packet](*args, out_val=out)


def _meta(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _stand_in(op: Op, arg: Any) -> Any:
    if isinstance(arg, OperandRef):
        return _meta(op.operands[arg.index].shape)
    return arg.value if isinstance(arg, Literal) else 1 if isinstance(arg, NumberRef) else arg


def _attention(q: Any, k: Any, v: Any, before: int | None, after: int | None) -> int:
    """Of the pairs within the window. What a mask hides is known only on the device."""
    rows, keys = np.arange(q.shape[2]), k.shape[2]
    stops = np.minimum(rows + (keys if after is None else after + 1), keys)
    starts = 0 if before is None else np.maximum(rows - before, 0)
    pairs = int(np.maximum(stops - starts, 0).sum())
    return 2 * math.prod(q.shape[:2]) * pairs * (q.shape[3] + v.shape[3])


def _of_aten_attention(args: Any) -> int:
    return _attention(*args[:3], None, 0 if args[-1] else None)  # type: ignore[call-arg]


def _of_own_attention(args: Any) -> int:
    """A `diagonal` moves the window by an amount that only the device knows."""
    return _attention(*args[:3], *(args[8:10] if args[6] is None else (None, None)))


def _of_recurrence(x: Any, weights: Any) -> int:
    return 2 * math.prod(x.shape[:2]) * sum(w.numel() for w in weights if w.dim() == 2)


def _of_deformable(weight: Any, out: Any) -> int:
    return 2 * out.numel() * math.prod(weight.shape[1:])


def _by_columns(args: Any, out: Any) -> int:
    return 2 * args[0].numel() * out.shape[-1]


#: For the ops that PyTorch does not count. A backward pass has two products for each forward one.
_FORMULAS: dict[str, Callable[[Any, Any], int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": lambda args, _: _of_aten_attention(args),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        lambda args, _: 2 * _of_aten_attention(args[1:])
    ),
    "tiled_attention": lambda args, _: _of_own_attention(args),
    "tiled_attention_backward": lambda args, _: 2 * _of_own_attention(args[3:]),
    "flex_attention": lambda args, _: _of_own_attention(args[0]),
    "flex_attention_backward": lambda args, _: 2 * _of_own_attention(args[0]),
    "recurrence": lambda args, _: _of_recurrence(args[0], args[2]),
    "recurrence_backward": lambda args, _: 2 * _of_recurrence(args[1], args[3]),
    "linear": _by_columns,
    "linear_backward": lambda args, _: sum(args[3][:2]) * _by_columns(args, args[1]),
    "deformable_convolution": lambda args, out: _of_deformable(args[1], out),
    "deformable_convolution_backward": lambda args, _: 2 * _of_deformable(args[2], args[0]),
    "addbmm": lambda args, out: _by_columns(args[1:], out),
    "addmv": lambda args, _: 2 * args[1].numel(),
    **dict.fromkeys(("mv", "dot", "vdot"), lambda args, _: 2 * args[0].numel()),
    **dict.fromkeys(("grouped_product", "grouped_outer_product", "scaled_product"), _by_columns),
    **dict.fromkeys(("_int_mm", "_weight_int8pack_mm", "int4_product"), _by_columns),
}
