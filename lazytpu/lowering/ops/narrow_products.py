"""Matrix products of narrow types: int8, float8 and 4 bits, with their scales."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import TensorType
from lazytpu.ir.sizes import lift
from lazytpu.lowering.context import Context
from lazytpu.lowering.private_ops import int4_product, nibble_values, scaled_product
from lazytpu.lowering.registry import aten, override, rule

#: XLA multiplies these on the matrix units of a chip that has them, and widens them elsewhere.
_NATIVE_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2}
#: Each block's product is written out before it is scaled. With more rows than this, that moves
#: more bytes than scaling the operands does.
_MOST_ROWS_BY_BLOCKS = 256


def _narrow_dot(x: Value, y: Value, dtype: torch.dtype, precision: str = "DEFAULT") -> Value:
    """`x @ y.T`, summed in `dtype`, or that for each block of (row, block, element) operands.

    They may be of two float8 types.
    """
    blocks, last = tuple(range(1, x.rank - 1)), (x.rank - 1,)
    result = TensorType((*x.shape[1:-1], x.shape[0], y.shape[0]), dtype)
    dims = {"batch": (blocks, blocks), "contract": (last, last)}
    return x.builder.emit("stablehlo.dot_general", [x, y], result, **dims, precision=precision)


def _times_rows(b: Context, x: Value, y: Value) -> Value:
    """`x @ y.T`, in float32."""
    return hlo.dot_general(x, y, ([1], [1]), precision=b.op.precision)


def _int8(*shape: int) -> torch.Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@rule(aten._int_mm.default, example=lambda: (_int8(32, 32), _int8(32, 32)))
def int_mm(b: Context, x: Value, y: Value) -> Value:
    y = hlo.matrix_transpose(y)
    if x.dtype == torch.int8:
        return _narrow_dot(x, y, torch.int32)
    centered = hlo.bitcast(x ^ 128, torch.int8)
    return _narrow_dot(centered, y, torch.int32) + hlo.sum(y.to(torch.int32), [1]) * 128


@rule(
    aten._weight_int8pack_mm,
    precision="matmul",
    example=lambda: (torch.randn(4, 32), _int8(8, 32), torch.rand(8) / 128),
)
def int8_weights(b: Context, x: Value, weights: Value, scales: Value) -> Value:
    return _times_rows(b, x, weights.to(x.dtype)) * scales.to(torch.float32)


@rule(int4_product, precision="matmul")
def int4_weights(b: Context, x: Value, words: Value, scales_and_zeros: Value) -> Value:
    """`handlers/low_precision.py` describes the layout."""
    row_tiles, outer, _, inner = words.shape
    groups, rows, _ = scales_and_zeros.shape
    words = hlo.transpose(hlo.reshape(words, (row_tiles, outer, 8, 4, inner)), (0, 2, 1, 4, 3))
    words = hlo.reshape(words, (rows, outer * inner, 1, 4, 1))
    shifts = b.iota((4, 1, 2), 0) * 4 + b.iota((4, 1, 2), 2) * 16
    codes = hlo.reshape((words >> shifts) & 15, (rows, groups, x.shape[1] // groups))
    both = hlo.movedim(scales_and_zeros.to(torch.float32), 0, 1)
    weights = (codes - 8).to(torch.float32) * hlo.narrow(both, 2, 0, 1) + hlo.narrow(both, 2, 1, 2)
    return _times_rows(b, x, hlo.reshape(weights.to(x.dtype), (rows, x.shape[1])))


def _nibbles(packed: Value, shifts: tuple[int, int]) -> Value:
    """The two halves of each byte, along a further dimension."""
    places = packed.builder.tensor(torch.tensor(shifts, dtype=torch.uint8, device="cpu"))
    return (hlo.unsqueeze(hlo.bitcast(packed, torch.uint8), packed.rank) >> places) & 15


@rule(nibble_values, example=lambda: (_int8(5).view(torch.uint8), torch.randn(16)))
def look_up_nibbles(b: Context, packed: Value, table: Value) -> Value:
    return hlo.take(table, _nibbles(packed, (4, 0)), 0)


@override("tpu", nibble_values)
def choose_by_bits(b: Context, packed: Value, table: Value) -> Value:
    """A TPU gathers one element at a time."""
    codes, choices = _nibbles(packed, (4, 0)), [hlo.select(table, 0, i) for i in range(16)]
    for bit in (1, 2, 4, 8):
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [hlo.where((codes & bit) != 0, odd, even) for even, odd in pairs]
    return choices[0]


def _elements(x: Value) -> Value:
    """A matrix in float32. A byte of float4 has two elements, of which the low one is first."""
    if x.dtype != torch.float4_e2m1fn_x2:
        return x.to(torch.float32)
    codes = hlo.reshape(_nibbles(x, (0, 4)), (x.shape[0], 2 * x.shape[1]))
    rank = (codes & 7).to(torch.float32)  # among 0, 0.5, 1, 1.5, 2, 3, 4 and 6
    size = hlo.where(rank < 4, rank * 0.5, hlo.where(rank < 7, rank - 2, 6))
    return hlo.where(codes < 8, size, -size)


def _in_blocks(x: Value, count: int, block: int) -> Value:
    return hlo.reshape(hlo.pad_dim(x, 1, 0, count * block - x.shape[1]), (x.shape[0], count, block))


def _dequantized(x: Value, scales: Value, block: int) -> Value:
    """bfloat16 holds each element times an 8-bit scale exactly."""
    rows, count = x.shape[0], scales.shape[1]
    dtype = torch.float32 if scales.dtype == torch.float32 else torch.bfloat16
    blocks = _in_blocks(_elements(x), count, block) * hlo.unsqueeze(scales.to(torch.float32), 2)
    return hlo.reshape(blocks.to(dtype), (rows, count * block))


@rule(scaled_product, precision="matmul")
def scaled(
    b: Context, x: Value, y: Value, x_scales: Value, y_scales: Value, block: int, is_fast: bool
) -> Value:
    if not (x.numel and y.numel):
        return b.full(b.result.shape, 0, torch.float32)
    is_large = block and lift(min, x.shape[0], y.shape[0]) > _MOST_ROWS_BY_BLOCKS
    if x_scales.dtype != torch.float32 or is_large:
        # The default precision uses the matrix units, which keep far more bits than float8 has.
        operands = _dequantized(x, x_scales, block), _dequantized(y, y_scales, block)
        return _narrow_dot(*operands, torch.float32)
    if not {x.dtype, y.dtype} <= _NATIVE_FLOAT8:
        x, y = x.to(torch.bfloat16), y.to(torch.bfloat16)
    # On a GPU, the default precision means that partial sums are not promoted to float32.
    precision = "HIGHEST" if b.target.platform == "cuda" and not is_fast else "DEFAULT"
    if not block:
        return _narrow_dot(x, y, torch.float32, precision) * x_scales * hlo.movedim(y_scales, 0, 1)
    x, y = (_in_blocks(each, x_scales.shape[1], block) for each in (x, y))
    x_scales, y_scales = (hlo.movedim(each, 0, 1) for each in (x_scales, y_scales))
    parts = _narrow_dot(x, y, torch.float32, precision)
    return hlo.sum(parts * hlo.unsqueeze(x_scales, 2) * hlo.unsqueeze(y_scales, 1), [0])
