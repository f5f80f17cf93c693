"""Lets a step update transformers' paged cache in place.

That cache is one tensor of bytes, which each layer reads and writes through a view in the model's
dtype. A write through such a view would convert and copy all of the cache. So the storage is given
that dtype, and each view becomes an offset that is added to the indices.
"""

import functools
from typing import Any

import torch

from lazytpu.execute import barrier
from lazytpu.patching import AnyFunc, changes
from lazytpu.record.tensor import DEVICE_TYPE

Tensor = torch.Tensor
#: An allocator's tables of two views for each layer.
_VIEWS = ("_kv_token_views", "_latent_token_views")


class _Tokens:
    """Stands for a view that has a row for each token, in `index_copy_` and `index_select`."""

    def __init__(self, rows: Tensor, view: Tensor, later: list[Any] | None) -> None:
        """With `later`, writes are put on that list and not made."""
        self._rows, self._shape, self._later = rows, view.shape[1:], later
        self._first, column = divmod(int(view.storage_offset()), rows.size(1))
        self._columns = slice(column, column + self._shape.numel())

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        rows = self._rows.index_select(0, index + self._first)
        return rows[:, self._columns].unflatten(1, self._shape)

    def index_copy_(self, dim: int, index: Tensor, source: Tensor) -> None:
        index, rows = index + self._first, source.flatten(1)
        if rows.size(1) < self._rows.size(1):  # latent attention has two views of one row
            rows = self._rows.index_select(0, index)
            rows[:, self._columns] = source.flatten(1)
        if self._later is None:
            self._rows.index_copy_(0, index, rows)
        else:
            self._later.append(functools.partial(self._rows.index_copy_, 0, index, rows))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.index_select(*args) if func is torch.index_select else NotImplemented


class _Blocks:
    """Stands for the view that has a row of bytes for each block, by which blocks are copied."""

    def __init__(self, rows: Tensor, view: Tensor) -> None:
        self._rows, self._height, self.device = rows, len(rows) // len(view), rows.device

    def _rows_of(self, blocks: Tensor) -> Tensor:
        within = torch.arange(self._height, device=self.device)
        return (blocks[:, None] * self._height + within).flatten()

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        rows = self._rows.index_select(0, self._rows_of(index))
        return rows.view(len(index), -1).view(torch.uint8)

    def index_copy_(self, dim: int, index: Tensor, source: Tensor) -> None:
        rows = source.view(self._rows.dtype).view(-1, self._rows.size(1))
        self._rows.index_copy_(0, self._rows_of(index), rows)


def make(init: AnyFunc, cache: Any, *args: Any, **kwargs: Any) -> None:
    """`PagedAttentionCache.__init__`"""
    init(cache, *args, **kwargs)
    if cache.cache_tensor.device.type != DEVICE_TYPE:
        return
    cache._late_writes = []
    for allocator in cache.cache_allocators.values():
        # A sliding window reads before it writes, and XLA would keep a copy of the cache for that.
        later = cache._late_writes if hasattr(allocator, "sliding_window") else None
        views = next(vars(allocator)[name] for name in _VIEWS if name in vars(allocator))
        width = next(iter(views.values()))[0].stride(0)
        rows = cache._rows = cache.cache_tensor.view(cache.dtype).view(-1, width)
        for layer, pair in views.items():
            views[layer] = tuple(_Tokens(rows, view, later) for view in pair)
        allocator._copy_view = _Blocks(rows, allocator._copy_view)
    cache._rows.zero_()  # the bytes are still pending, so they never take memory
    barrier.mark_step()


def finish_step(cache: Any) -> None:
    """Makes the writes that had to wait for the step's reads, in a program of their own."""
    if writes := vars(cache).get("_late_writes"):
        barrier.mark_step()
        while writes:
            writes.pop(0)()
        barrier.mark_step()


def restore(original: AnyFunc, cache: Any) -> bool:
    """`PagedAttentionCache.restore_memory`, which would bring the storage back as bytes."""
    if (rows := vars(cache).get("_rows")) is None:
        return original(cache)

    def upload(host: Tensor, **options: Any) -> None:
        rows.copy_(host.view(rows.dtype).view(rows.shape))

    with changes.assigned(cache.cache_tensor, "copy_", upload):
        return original(cache)
