"""The grouped product, by which a mixture of experts multiplies each token by its expert."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.sizes import lift
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.private_ops import grouped_product
from lazytpu.lowering.registry import rule


class _Tiling:
    """Spreads `length` rows over tiles, each of which has rows of one group only.

    Groups of changing sizes, as a mixture of experts has, then make one batched product of a fixed
    shape. It is about twice the arithmetic that the groups need, however many there are.
    """

    def __init__(self, b: Context, ends: Value, length: int) -> None:
        self.b, self.length, self.groups = b, length, ends.numel
        self.size = lift(max, 1, length // self.groups)
        count = lift(min, length, length // self.size + self.groups)
        self.ends = hlo.clamp(ends, 0, length)
        starts = hlo.pad_dim(self.ends, 0, 1, -1)
        b.check(self.ends < starts, RuntimeError, "grouped_mm: the offsets must not decrease")
        tiles = (self.ends - starts + (self.size - 1)) / self.size
        tile_ends = lines.running_sum(tiles, 0)
        #: How far the padding before it moves each group.
        self.shifts = (tile_ends - tiles) * self.size - starts
        #: The group of each tile. It is past the last for a tile that is left over.
        self.owners = lines.segment_numbers(tile_ends, count)

    def cut(self, rows: Value) -> Value:
        """(tile, row, column), with zeros for padding."""
        count, owners = self.owners.numel, hlo.unsqueeze(self.owners, 1)
        slots = hlo.reshape(self.b.iota((count * self.size,), 0, torch.int32), (count, self.size))
        sources = slots - hlo.take(self.shifts, owners, 0)
        filled = sources < hlo.take(self.ends, owners, 0)
        return hlo.where(hlo.unsqueeze(filled, 2), hlo.take(rows, sources, 0), 0)

    def join(self, tiles: Value) -> Value:
        groups = lines.segment_numbers(self.ends, self.length)
        slots = self.b.iota((self.length,), 0, torch.int32) + hlo.take(self.shifts, groups, 0)
        count, size, width = tiles.shape
        rows = hlo.take(hlo.reshape(tiles, (count * size, width)), slots, 0)
        return hlo.where(hlo.unsqueeze(groups < self.groups, 1), rows, 0)


def _by_rows(b: Context, rows: Value, weights: Value, ends: Value) -> Value:
    tiling = _Tiling(b, ends, rows.shape[0])
    products = hlo.matmul(tiling.cut(rows), hlo.take(weights, tiling.owners, 0), b.op.precision)
    return tiling.join(products)


def _grouped_example() -> tuple[torch.Tensor, ...]:
    return torch.randn(9, 4), torch.randn(3, 4, 2), torch.tensor([6, 6, 8], dtype=torch.int32)


@rule(grouped_product, precision="matmul", example=_grouped_example)
def lower_grouped_product(b: Context, x: Value, y: Value, ends: Value) -> Value:
    if not (x.numel and y.numel and ends.numel):
        return b.full(b.result.shape, 0, x.dtype)
    if y.rank == 3:
        return _by_rows(b, x, y, ends)
    if x.rank == 3:
        return hlo.movedim(_by_rows(b, hlo.movedim(y, 0, 1), hlo.movedim(x, 1, 2), ends), 0, 1)
    tiling = _Tiling(b, ends, y.shape[0])
    left, right = tiling.cut(hlo.movedim(x, 0, 1)), tiling.cut(y)
    parts = hlo.dot_general(left, right, ([1], [1]), ([0], [0]), b.op.precision)
    totals = b.full(b.result.shape, 0, parts.dtype)
    return hlo.scatter(totals, [tiling.owners], [0], parts, Value.__add__)
