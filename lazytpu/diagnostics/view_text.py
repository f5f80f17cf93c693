"""Writes a view, which the IR knows only by its strides, as the indexing that would make it."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import torch

from lazytpu.ir.types import Layout


@functools.lru_cache(maxsize=1024)
def view_text(base: Layout, view: Layout, offset: int) -> str:
    """What follows the name of the base, such as `[:, 2:4].T`."""
    text = None
    if view.dtype == base.dtype and view.extent:
        text = _guess(base, view, offset)
        for shape in _reshapes(base, view) if text is None else ():
            rest = _guess(Layout.contiguous(shape, base.dtype), view, offset)
            if rest is not None:
                in_memory = [base.shape[dim] for dim in base.order]
                reshape = f".view({_listed(shape)})" * (shape != in_memory)
                text = _permuted(list(base.order)) + reshape + rest
                break
    if text is None:
        text = f".as_strided({list(view.shape)}, {list(view.strides)}, {offset})"
        if view.dtype != base.dtype:
            text = f".view({view.dtype}){text}"
    return text + ".conj()" * view.conj + ".neg()" * view.neg


def _reshapes(base: Layout, view: Layout) -> Iterator[list[int]]:
    """Shapes for the base's memory, in which the view may be a slice."""
    yield [base.shape[dim] for dim in base.order]
    pairs = zip(view.shape, view.strides, strict=True)
    steps = sorted({base.type.numel, 1, *(stride for size, stride in pairs if size > 1)} - {0})
    if all(outer % inner == 0 for inner, outer in itertools.pairwise(steps)):
        yield [outer // inner for inner, outer in itertools.pairwise(steps)][::-1]


def _guess(base: Layout, view: Layout, offset: int) -> str | None:
    with contextlib.suppress(RuntimeError, IndexError):  # no reshape gives these strides
        return _by_indexing(base, view, offset)
    return None


def _permuted(dims: list[int]) -> str:
    if dims == sorted(dims):
        return ""
    return ".T" if len(dims) == 2 else f".permute({_listed(dims)})"


def _by_indexing(base: Layout, view: Layout, offset: int) -> str | None:
    """Slices out the block that the view spans, then arranges it. Meta tensors check the guess."""
    pairs = zip(view.shape, view.strides, strict=True)
    shape = [size if stride else 1 for size, stride in pairs]
    first, last = _position(base, offset), _position(base, offset + view.extent - 1)
    spans: list[int | slice] = [slice(a, b + 1) for a, b in zip(first, last, strict=True)]
    spare = len(base.shape) - len(shape)
    for dim, size in enumerate(base.shape):
        if spare > 0 and first[dim] == last[dim] and size > 1:
            spans[dim], spare = first[dim], spare - 1
    x = torch.empty_strided(base.shape, base.strides, device="meta")[tuple(spans)]
    text = _subscript(spans, base)

    wanted = list(zip(shape, view.strides, strict=True))
    if not _matches(x, wanted):
        if sorted(zip(x.shape, x.stride(), strict=True)) == sorted(wanted):
            dims = list(zip(x.shape, x.stride(), strict=True))
            order = sorted(range(len(shape)), key=lambda dim: dims[dim])
            taken = sorted(range(len(shape)), key=lambda dim: wanted[dim])
            permutation = [order[taken.index(dim)] for dim in range(len(shape))]
        else:
            spread = iter(dim for dim in view.order if shape[dim] > 1)
            order = [next(spread) if size > 1 else dim for dim, size in enumerate(shape)]
            sizes = [shape[dim] for dim in order]
            if sizes != list(x.shape):
                x, text = x.view(sizes), f"{text}.view({_listed(sizes)})"
            permutation = [order.index(dim) for dim in range(len(shape))]
        x, text = x.permute(permutation), text + _permuted(permutation)
    if not _matches(x, wanted) or x.storage_offset() != offset:
        return None
    if tuple(shape) != view.shape and not base.shape:
        text = ""  # a scalar expands as it is
    return text if tuple(shape) == view.shape else f"{text}.expand({_listed(list(view.shape))})"


def _position(base: Layout, offset: int) -> list[int]:
    return [
        offset // stride % size if size > 1 else 0
        for size, stride in zip(base.shape, base.strides, strict=True)
    ]


def _matches(x: torch.Tensor, wanted: list[tuple[int, int]]) -> bool:
    return list(x.shape) == [size for size, _ in wanted] and all(
        size == 1 or x.stride(dim) == stride for dim, (size, stride) in enumerate(wanted)
    )


def _subscript(spans: list[int | slice], base: Layout) -> str:
    parts = [
        str(span)
        if isinstance(span, int)
        else f"{span.start or ''}:{span.stop if span.stop < size else ''}"
        for span, size in zip(spans, base.shape, strict=True)
    ]
    while parts and parts[-1] == ":":
        parts.pop()
    return f"[{', '.join(parts)}]" if parts else ""


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers)) or "()"
