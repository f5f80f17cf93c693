"""Shrinks a call on large tensors to a like call on small ones.

Its sizes and integer arguments are renumbered together, in order, so that those which were equal
stay equal and the smaller stays the smaller. Many large calls have one miniature.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lazytpu.ir import Layout
from lazytpu.ir.op import substitute
from lazytpu.ir.types import strides_in_order
from lazytpu.record.arguments import by_name, tensors_in
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs, takes_scalars

#: Integers up to this may be dimensions, modes or the like, and are left as they are.
LARGEST_KEPT = 4
_MOST_ELEMENTS = 2**20

#: Forward kernels behind Python's functions, whose operands need only agree in sizes that are equal
#: or ordered, or that check any other relation themselves.
_INNER_BUT_CHECKED = re.compile(
    r"convolution|native_(batch|layer|group)_norm|_native_batch_norm_legit\w*|_batch_norm_\w+|"
    r"_adaptive_avg_pool[23]d|(reflection|replication)_pad[123]d|constant_pad_nd|_?upsample_\w+|"
    r"grid_sampler_[23]d|affine_grid_generator|im2col|col2im|\w+_loss(2d)?_forward|"
    r"_[cp]dist_forward|_euclidean_dist|_fft_[cr]2c|_linalg_\w+|_cholesky_solve_helper|_int_mm|"
    r"_addmm_activation|_trilinear|_index_put_impl|_unsafe_\w*index\w*|embedding_renorm|rsub|"
    r"binomial|_prelu_kernel|_weight_norm_interface|_fused_(adamw?|adagrad|sgd)_?|_amp_foreach\w+"
)

Resize = Callable[[int], int]


def candidates(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Iterator[tuple[Args, Kwargs]]:
    """The arguments of miniatures, with a `Layout` for each tensor.

    Shrinking may break a relation such as a sum of sizes, so each needs to be checked.
    """
    if entry.func.namespace not in ("aten", "prims"):
        return  # a custom kernel may count on its sizes without saying so
    # A scale ties the result's size to the input's. Without one, the sizes imply it.
    passed = by_name(entry, args, kwargs)
    values = [None if name.startswith("scales") else value for name, value in passed.items()]
    args, kwargs = tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))
    tensors = tensors_in(args, *kwargs.values())
    for resize in _resizings(entry, args, kwargs, tensors):
        if sum(torch.Size(map(resize, x.shape)).numel() for x in tensors) <= _MOST_ELEMENTS:
            yield resized(entry, args, kwargs, resize)


@functools.cache
def takes_any_sizes(entry: DispatchEntry) -> bool:
    """Whether users can call the kernel with any sizes, so that it must check them.

    Other kernels are called by PyTorch, and may count on a relation that shrinking breaks: that one
    size divides another, as heads do in attention, or is what the forward pass made of it.
    """
    name = entry.func.overloadpacket.__name__
    if "backward" in name:
        return False
    if entry.func.namespace == "prims" or _INNER_BUT_CHECKED.fullmatch(name):
        return True
    stem = name.removesuffix("_functional")
    public = [(torch, stem), (torch.Tensor, stem), (torch.Tensor, f"{stem}_")]
    public += [(torch.nn.functional, stem), (torch.linalg, stem.removeprefix("linalg_"))]
    functions = [getattr(module, attribute, None) for module, attribute in public]
    return not name.startswith("_") and any(map(_is_public, functions))


def _is_public(function: Any) -> bool:
    """The module `torch` exposes inner kernels too, without documentation."""
    return inspect.isfunction(function) or (callable(function) and bool(function.__doc__))


def _resizings(
    entry: DispatchEntry, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]
) -> Iterator[Resize]:
    if torch.Tag.pointwise in entry.func.tags:
        yield lambda size: min(size, 2)
        return
    kept, large = _large_sizes(entry, args, kwargs)
    yield _by_table({size: kept + rank for rank, size in enumerate(large, 1)})

    # Powers of two keep one size a multiple of another. An integer may also be a product of sizes.
    shape = tensors[0].shape if tensors else torch.Size()
    products = {shape[start:].numel(): shape[start:] for start in range(len(shape))}
    sizes = {size for x in tensors for size in x.shape}
    factors = [size for size in large if size in sizes or size not in products]
    table = {size: 2 ** (kept.bit_length() + rank) for rank, size in enumerate(factors)}
    for size in set(large) - set(factors):
        table[size] = torch.Size(map(_by_table(table), products[size])).numel()
    yield _by_table(table)


def _large_sizes(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> tuple[int, list[int]]:
    """The largest integer that is left as it is, and the sizes and integers above it, in order."""
    tensors = tensors_in(args, *kwargs.values())
    kept = max([LARGEST_KEPT, *(x.dim() for x in tensors)])
    leaves: list[Any] = [size for x in tensors for size in x.shape]
    passed, counting = by_name(entry, args, kwargs), _counting(entry)
    substitute([value for name, value in passed.items() if name in counting], leaves.append)
    return kept, sorted({abs(leaf) for leaf in leaves if type(leaf) is int and abs(leaf) > kept})


def _by_table(table: dict[int, int]) -> Resize:
    return lambda size: table.get(size, size)


@functools.cache
def _counting(entry: DispatchEntry) -> set[str]:
    """The arguments whose integers may be sizes or positions."""
    if torch.Tag.pointwise in entry.func.tags:
        return set()
    return {argument.name for argument in entry.schema.arguments if not takes_scalars(argument)}


def resized(
    entry: DispatchEntry, args: Args, kwargs: Kwargs, resize: Resize | None
) -> tuple[Args, Kwargs]:
    """The arguments with a `Layout` for each tensor. Without `resize`, they keep their sizes."""
    counting = _counting(entry)

    def convert(name: str, value: Any) -> Any:
        def fill(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                layout = Layout.get(leaf.shape, leaf.stride(), leaf.dtype)
                return _resized_layout(layout, resize) if resize else layout
            if resize and name in counting and type(leaf) is int:
                return resize(leaf) if leaf >= 0 else -resize(-leaf)
            return None if isinstance(leaf, torch.Generator) else leaf

        return substitute(value, fill)

    positional = tuple(map(convert, entry.numeric_by_name, args))
    return positional, {name: convert(name, value) for name, value in kwargs.items()}


def _resized_layout(layout: Layout, resize: Resize) -> Layout:
    """It keeps the order of the dimensions, their expansion, and the gaps between them."""
    shape = [resize(size) for size in layout.shape]
    if layout.row_major:
        return Layout.contiguous(shape, layout.dtype)
    # Of two dimensions with one stride, that of size 1 lies inside the other.
    order = sorted(layout.order, key=lambda dim: (-layout.strides[dim], shape[dim] == 1))
    strides, step, old_step = list(strides_in_order(shape, order)), 1, 1
    for dim in reversed(order):
        old = layout.strides[dim]
        strides[dim] = 0 if old == 0 else step + (old > old_step)
        if old:
            step, old_step = strides[dim] * max(shape[dim], 1), old * layout.shape[dim]
    return Layout.get(shape, strides, layout.dtype)
