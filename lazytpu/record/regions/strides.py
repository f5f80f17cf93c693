"""Gives the tensors of an FX graph the strides that it was traced with.

A fake kernel's strides may differ from the real one's, as batch norm's do. The trace has by then
made `reshape` a `view`, and dropped `contiguous()`, so the graph is right only for its own.
"""

import functools
import operator
from typing import Any

import torch
from torch import fx

from lazytpu.ir.types import strides_in_order

aten = torch.ops.aten
#: These depend on their operand's strides, although their schemas name no alias.
_LIKE_VIEWS = (aten._unsafe_view.default, aten.as_strided_scatter.default)


def pin_strides(module: fx.GraphModule, of_inputs: bool) -> None:
    """Puts `in_order` behind each tensor that the graph takes a view of."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in list(part.graph.nodes):
                is_base = of_inputs if node.op == "placeholder" else not _is_view(node)
                if is_base and any(map(_is_view, node.users)) and (order := _traced_order(node)):
                    with part.graph.inserting_before(min(node.users)):
                        pinned = part.graph.call_function(in_order, (node, order))
                    node.replace_all_uses_with(pinned, functools.partial(operator.is_not, pinned))
            part.recompile()


def in_order(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """With dense strides, where `order` lists its dimensions from the outermost."""
    if _is_dense(x.shape, x.stride(), order):
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target in _LIKE_VIEWS


def _traced_order(node: fx.Node) -> tuple[int, ...] | None:
    """That of a dense tensor of several dimensions, whose sizes do not depend on values."""
    x = node.meta.get("val")
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.ndim < 2:
        return None
    # A comparison of symbolic sizes would add a guard.
    shape, strides = (
        [n.node.hint if isinstance(n, torch.SymInt) else n for n in sizes]
        for sizes in (x.shape, x.stride())
    )
    if None in (*shape, *strides):
        return None
    order = tuple(sorted(range(x.ndim), key=lambda dim: -strides[dim]))
    return order if _is_dense(shape, strides, order) else None


def _is_dense(shape: Any, strides: Any, order: tuple[int, ...]) -> bool:
    packed = zip(shape, strides, strides_in_order(shape, order), strict=True)
    return all(size <= 1 or stride == expected for size, stride, expected in packed)
