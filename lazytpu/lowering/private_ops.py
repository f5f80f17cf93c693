"""Ops of our own that are recorded in place of an aten op."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lazytpu.ir import dtypes
from lazytpu.ir.sizes import lift

_library = torch.library.Library("lazytpu", "FRAGMENT")


def define(
    schema: str, key: str = "CompositeExplicitAutograd", tags: Sequence[torch.Tag] = ()
) -> Callable[[Callable[..., Any]], Any]:
    """Turns a function that works on CPU and meta tensors into an op, which then needs a rule.

    With the key `"Meta"`, the function only gives the result types.
    """

    def register(reference: Callable[..., Any]) -> Any:
        _library.define(schema, tags=tags)
        _library.impl(name := schema.partition("(")[0], reference, key)
        packet, _, overload = name.partition(".")
        return getattr(getattr(torch.ops.lazytpu, packet), overload or "default")

    return register


@define(
    "ramp(SymInt length, Scalar start, Scalar step, *, ScalarType dtype, Device device) -> Tensor"
)
def ramp(length: int, start: Any, step: Any, *, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """`arange` by its length, so that its start can move without a recompile."""
    return (torch.arange(length, device=device) * step + start).to(dtype)


@define("masked_put(Tensor x, Tensor mask, Tensor values, int dim, bool accumulate) -> Tensor")
def masked_put(
    x: torch.Tensor, mask: torch.Tensor, values: torch.Tensor, dim: int, accumulate: bool
) -> torch.Tensor:
    """`index_put` by one mask that starts at `dim`. `values` has the rank of the selection."""
    merged = x.flatten(dim, dim + mask.dim() - 1)
    if merged.numel() == 0 or values.numel() == 0:
        return x.clone()
    places = (mask.flatten().cumsum(0) - 1).clamp(0, values.shape[dim] - 1)
    new = values.index_select(dim, places).to(x.dtype)
    chosen = mask.reshape(-1, *[1] * (merged.dim() - dim - 1))
    return torch.where(chosen, merged + new if accumulate else new, merged).reshape(x.shape)


@define(
    "sparse_product(Tensor rows, Tensor columns, Tensor values, Tensor dense, SymInt height)"
    " -> Tensor",
    "Meta",
)
def sparse_product(*args: Any) -> torch.Tensor:
    """A matrix with these entries and `height` rows, times a dense one."""
    dense, height = args[3:]
    return dense.new_empty(height, dense.shape[1])


@define("row_order(Tensor rows) -> Tensor")
def row_order(rows: torch.Tensor) -> torch.Tensor:
    """The permutation that puts a matrix's rows in dictionary order."""
    order = torch.arange(len(rows), device=rows.device)
    for column in () if rows.is_meta else reversed(rows.unbind(1)):
        order = order[column[order].argsort(stable=True)]
    return order


def _groups(ends: torch.Tensor) -> Iterator[tuple[int, slice]]:
    stops = [] if ends.is_meta else ends.tolist()
    return enumerate(map(slice, [0, *stops], stops))


def _zeros_for_sums(x: torch.Tensor, *shape: int) -> torch.Tensor:
    return x.new_zeros(shape, dtype=torch.float32 if x.itemsize == 1 else x.dtype)


@define("grouped_product(Tensor x, Tensor weights, Tensor ends, int dim) -> Tensor")
def grouped_product(
    x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor, dim: int
) -> torch.Tensor:
    """Each group of rows times its matrix, summed over `dim` of `weights`. Other rows give zero."""
    out = _zeros_for_sums(x, x.shape[0], weights.shape[3 - dim])
    for group, rows in _groups(ends):
        out[rows] = x[rows] @ weights.movedim(dim, 1)[group]
    return out


@define("grouped_outer_product(Tensor x, Tensor y, Tensor ends) -> Tensor")
def grouped_outer_product(x: torch.Tensor, y: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`x.T @ y` for each group of rows."""
    out = _zeros_for_sums(x, ends.shape[0], x.shape[1], y.shape[1])
    for group, rows in _groups(ends):
        out[group] = x[rows].T @ y[rows]
    return out


@define(
    "scaled_product(Tensor x, Tensor y, Tensor x_scales, Tensor y_scales, int block, bool is_fast)"
    " -> Tensor",
    "Meta",
)
def scaled_product(x: torch.Tensor, y: torch.Tensor, *_: object) -> torch.Tensor:
    """`x @ y.T` in float32, where each `block` elements of a row have a scale, or with 0 all do.

    Scales are (row, block), and one row of them may serve all rows.
    """
    return x.new_empty((x.shape[0], y.shape[0]), dtype=torch.float32)


@define("int4_product(Tensor x, Tensor words, Tensor scales_and_zeros) -> Tensor", "Meta")
def int4_product(x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`_weight_int4pack_mm`, whose meta kernel takes only fake tensors."""
    return x.new_empty((x.shape[0], scales.shape[1]))


@define("nibble_values(Tensor packed, Tensor table) -> Tensor")
def nibble_values(packed: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Which of 16 values the high and the low half of each byte stand for, as a last dimension."""
    return table[torch.stack([packed >> 4, packed & 15], -1).long()]


#: With this many queries and this many keys, attention goes tile by tile.
LONG = 512

_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? q_segments, Tensor? k_segments, "
    "Tensor? diagonal, float? dropout, int? before, int? after, float scale, str kernel"
)


def is_long(queries: int, keys: int) -> bool:
    return lift(min, queries, keys) >= LONG


def tile_side(platform: str, block: int | None = None) -> int:
    """A CPU wants a tile that stays in its cache, and an accelerator few turns of the loop.

    `block` is the side of what a sparse mask can rule out.
    """
    return 512 if platform != "cpu" else 128 if block and block <= 128 else 256


def _attention_results(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object
) -> tuple[torch.Tensor, ...]:
    """The output; each row's largest score and sum of weights; and the seed of the dropout.

    `lowering/math/attention.py` describes the arguments. `kernel` is `LAZYTPU_ATTENTION`.
    """
    rows = q.shape[:3]
    out = torch.empty_like(q) if q.shape[3] == v.shape[3] else q.new_empty(*rows, v.shape[3])
    top, total = (q.new_empty(rows, dtype=dtypes.widened(q.dtype)) for _ in range(2))
    return out, top, total, q.new_empty(3, dtype=torch.int32)


_FORWARD = f"({_ATTENTION}) -> (Tensor, Tensor, Tensor, Tensor)"
tiled_attention = define(f"tiled_attention{_FORWARD}", "Meta")(_attention_results)
#: The same op, tagged as random, so that a compiled checkpoint draws the same bits again.
tiled_attention_with_dropout = define(
    f"tiled_attention.dropout{_FORWARD}", "Meta", [torch.Tag.nondeterministic_seeded]
)(_attention_results)


@define(
    "tiled_attention_backward(Tensor grad, Tensor? total_grad, Tensor[] results, "
    f"{_ATTENTION}, bool mask_learns) -> Tensor[]",
    "Meta",
)
def tiled_attention_backward(*args: torch.Tensor) -> list[torch.Tensor]:
    """The gradients of `q`, `k` and `v`, and of a mask that learns."""
    return [torch.empty_like(x) for x in args[3 : 7 if args[-1] else 6]]


Tensors = list[torch.Tensor]

_RECURRENCE = "str cell, bool has_biases, bool reverse"


@define(
    f"recurrence(Tensor x, Tensor? mask, Tensor[] weights, Tensor[] state, {_RECURRENCE})"
    " -> (Tensor[], Tensor[])",
    "Meta",
)
def recurrence(
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Tensors,
    state: Tensors,
    cell: str,
    has_biases: bool,
    reverse: bool,
) -> tuple[Tensors, Tensors]:
    """One direction of one layer: the output and the last state, and what backward needs.

    Each step saves its old state, its workspace and the input of any projection. Sequences are
    (time, batch, feature). Where the (time, batch) mask is false, the state is carried over and
    the output is zero. `cell` is the name of the layer's aten op.
    """
    sizes = [part.shape[1] for part in state]
    widths = [*sizes, sizes[-1] * (4 if cell in ("lstm", "gru") else 1)]
    widths += sizes[-1:] * (len(weights) % 2)
    out, *saved = (x.new_empty(*x.shape[:2], width) for width in (sizes[0], *widths))
    return [out, *(part.new_empty(part.shape) for part in state)], saved


@define(
    "recurrence_backward(Tensor?[] grads, Tensor x, Tensor? mask, Tensor[] weights, "
    f"Tensor[] saved, {_RECURRENCE}) -> Tensor[]",
    "Meta",
)
def recurrence_backward(
    grads: list[torch.Tensor | None],
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Tensors,
    saved: Tensors,
    *options: object,
) -> Tensors:
    """From the gradients of the output and the last state, those of `x`, weights and state."""
    states = [part.shape[1:] for part in saved[: len(grads) - 1]]
    return [x.new_empty(shape) for shape in (x.shape, *(w.shape for w in weights), *states)]
