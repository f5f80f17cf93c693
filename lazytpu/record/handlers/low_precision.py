"""Checks the products of quantized matrices, and brings their many forms of scales to one.

The CPU has only scales for a tensor or a row. The other forms, and the layouts, are CUDA's.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from lazytpu.lowering.private_ops import int4_product, scaled_product
from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call
from lazytpu.record.dispatch_table import handler
from lazytpu.record.tensor import DEVICE

_FLOAT4 = torch.float4_e2m1fn_x2
#: How many elements share a scale of these dtypes, in microscaling and in NVFP4.
_SMALL_BLOCKS = {torch.float8_e8m0fnu: 32, torch.float8_e4m3fn: 16}
_LARGE_BLOCK = 128


def _require(good: bool, what: str, error: type[Exception] = RuntimeError) -> None:
    if not good:
        raise error(what)


def _tiles(length: int, size: int) -> int:
    return (length + size - 1) // size


def _width(x: torch.Tensor) -> int:
    return x.shape[1] * (2 if x.dtype == _FLOAT4 else 1)


def _check_operands(x: torch.Tensor, y: torch.Tensor, bias: Any, error: type[Exception]) -> None:
    _require(x.dim() == y.dim() == 2, "mat_a and mat_b must be matrices", error)
    shapes = "{}x{} and {}x{}".format(*x.shape, *y.shape)
    message = f"mat_a and mat_b shapes cannot be multiplied ({shapes})"
    _require(x.shape[1] == y.shape[0], message, error)
    if bias is not None:
        message = f"Bias must be size {y.shape[1]} but got {bias.numel()}"
        _require(bias.numel() == y.shape[1], message, error)
    are_narrow = all(each.is_floating_point() and each.itemsize == 1 for each in (x, y))
    message = f"mat_a and mat_b must both be float8 or both float4, got {x.dtype} and {y.dtype}"
    _require(are_narrow and (x.dtype == _FLOAT4) == (y.dtype == _FLOAT4), message, ValueError)


def _invalid(x: torch.Tensor, scales: torch.Tensor, wanted: str) -> ValueError:
    return ValueError(
        f"Invalid scaling configuration. For {x.shape[0]} rows or columns of {_width(x)} elements "
        f"of {x.dtype}, expected {wanted}, but got {list(scales.shape)} of {scales.dtype}."
    )


def _small_blocks(x: torch.Tensor, scales: torch.Tensor, is_swizzled: bool) -> torch.Tensor:
    """Swizzled scales are in tiles of 128 rows by 4 blocks, whose quarters are interleaved."""
    rows, count = x.shape[0], _tiles(_width(x), _SMALL_BLOCKS[scales.dtype])
    down, across = _tiles(rows, 128), _tiles(count, 4)
    if is_swizzled and scales.numel() == down * across * 512:
        tiles = scales.reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
        return tiles.reshape(down * 128, across * 4)[:rows, :count]
    if is_swizzled:
        raise _invalid(x, scales, f"{down * across * 512} swizzled scales")
    if scales.shape not in ((rows, count), (rows * count,)):
        raise _invalid(x, scales, f"scales of shape {[rows, count]}")
    return scales.reshape(rows, count)


def _float_scales(x: torch.Tensor, scales: torch.Tensor, *shapes: Sequence[int]) -> torch.Tensor:
    """The scales, which must have one of these shapes. Those of a block of rows go to each row."""
    if scales.dtype != torch.float32 or x.dtype == _FLOAT4 or scales.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise _invalid(x, scales, f"float8 elements, and float32 scales of shape {wanted}")
    if scales.shape[0] in (1, x.shape[0]):
        return scales
    return scales.repeat_interleave(_LARGE_BLOCK, 0)[: x.shape[0]]


def _as_matrix(scale: torch.Tensor) -> torch.Tensor:
    return scale.reshape(1, 1).to(DEVICE) if scale.numel() == 1 else scale


def _finished(total: torch.Tensor, bias: Any, dtype: torch.dtype, divisor: Any = None) -> Any:
    total = total if bias is None else total + bias.reshape(-1)
    return (total if divisor is None else total * divisor.reshape(()).reciprocal()).to(dtype)


@handler(aten._scaled_mm.default)
def scaled_mm(
    x: torch.Tensor,
    y: torch.Tensor,
    x_scales: torch.Tensor,
    y_scales: torch.Tensor,
    bias: Any = None,
    result_scale: Any = None,
    dtype: torch.dtype | None = None,
    is_fast: bool = False,
) -> torch.Tensor:
    """The scales' dtypes and shapes say what they are for."""
    _check_operands(x, y, bias, RuntimeError)
    _require(result_scale is None or result_scale.numel() == 1, "scale_result must be a scalar")
    y, dtype = y.mT, dtype or x.dtype
    if x_scales.dtype == y_scales.dtype and (block := _SMALL_BLOCKS.get(x_scales.dtype, 0)):
        scales = [_small_blocks(x, x_scales, True), _small_blocks(y, y_scales, True)]
    else:
        x_scales, y_scales = _as_matrix(x_scales), _as_matrix(y_scales)
        block = _LARGE_BLOCK if x_scales.dim() == 2 and x_scales.shape[1] > 1 else 0
        count = _tiles(x.shape[1], block) if block else 1
        is_whole, scales = x_scales.numel() == y_scales.numel() == 1, []
        for each, given in ((x, x_scales), (y, y_scales.t())):
            rows = [1] if is_whole else [each.shape[0]]
            rows += [_tiles(each.shape[0], _LARGE_BLOCK)] * (count == _tiles(x.shape[1], 128))
            scales.append(_float_scales(each, given, *((n, count) for n in rows)))
    total = call(scaled_product, x, y, *scales, block, is_fast)
    return _finished(total, bias, dtype, result_scale if dtype.itemsize == 1 else None)


def _by_recipe(
    x: torch.Tensor, scales: torch.Tensor, recipe: int, swizzles: Sequence[int]
) -> tuple[torch.Tensor, int]:
    """The scales by row and block, and the width of a block, which is 0 for a whole row."""
    rows, count, kinds = x.shape[0], _tiles(x.shape[1], _LARGE_BLOCK), F.ScalingType
    if recipe == kinds.TensorWise.value:
        return _float_scales(x, _as_matrix(scales), (1, 1)), 0
    if recipe == kinds.RowWise.value:
        return _float_scales(x, scales.reshape(-1, 1), (rows, 1)), 0
    if recipe == kinds.BlockWise1x128.value:
        return _float_scales(x, scales, (rows, count)), _LARGE_BLOCK
    if recipe == kinds.BlockWise128x128.value:  # they are transposed, and padded to fours
        shapes = [(_tiles(rows, _LARGE_BLOCK), n) for n in (4 * _tiles(count, 4), count)]
        return _float_scales(x, scales.t(), *shapes)[:, :count], _LARGE_BLOCK
    block = 32 if recipe == kinds.BlockWise1x32.value else 16
    if _SMALL_BLOCKS.get(scales.dtype) != block:
        raise _invalid(x, scales, "float8_e8m0fnu scales for 32 elements, or float8_e4m3fn for 16")
    return _small_blocks(x, scales, any(swizzles[:1])), block


@handler(aten._scaled_mm_v2.default)
def scaled_mm_by_recipes(
    x: torch.Tensor,
    y: torch.Tensor,
    x_scales: list[torch.Tensor],
    x_recipes: list[int],
    x_swizzles: list[int],
    y_scales: list[torch.Tensor],
    y_recipes: list[int],
    y_swizzles: list[int],
    bias: Any,
    dtype: torch.dtype | None,
    contraction: Sequence[int] = (),
    is_fast: bool = False,
) -> torch.Tensor:
    """A second scale, as NVFP4 has, is for the whole tensor."""
    is_usual = [dim % 2 for dim in contraction] in ([], [1, 0])
    _require(is_usual, "only contraction_dim=(1, 0) is supported", ValueError)
    _check_operands(x, y, bias, ValueError)
    for scales, recipes in ((x_scales, x_recipes), (y_scales, y_recipes)):
        is_paired = len(scales) == len(recipes) > 0
        _require(is_paired, "each scale needs one recipe, and each matrix a scale", ValueError)
        are_whole = not any(recipes[1:]) and all(each.numel() == 1 for each in scales[1:])
        _require(are_whole, "a matrix's second scale must be TensorWise", ValueError)
    left, block = _by_recipe(x, x_scales[0], x_recipes[0], x_swizzles)
    right, other_block = _by_recipe(y.mT, y_scales[0], y_recipes[0], y_swizzles)
    message = "Invalid scaling configuration. The blocks of mat_a and mat_b must be equally wide."
    _require(block == other_block, message, ValueError)
    total = call(scaled_product, x, y.mT, left, right, block, is_fast)
    for scale in (*x_scales[1:], *y_scales[1:]):
        total = total * scale.reshape(())
    return _finished(total, bias, dtype or x.dtype)


@handler(aten._convert_weight_to_int4pack.default)
def pack_int4(pairs: torch.Tensor, inner_tiles: int) -> torch.Tensor:
    """The layout is CUDA's, so that weights which a GPU has packed can be loaded.

    A word has 8 of 32 consecutive elements of a row: element `8 * i + 2 * lane + odd` is at bit
    `4 * i + 16 * odd`. The words are (tile of rows, outer, row in tile and lane, inner).
    """
    _require(pairs.dim() == 2 and pairs.dtype == torch.uint8, "expected a matrix of uint8")
    _require(inner_tiles in (2, 4, 8), f"innerKTiles must be 2, 4 or 8, not {inner_tiles}")
    rows, width = pairs.shape
    down, outer, inner = _tiles(rows, 8), _tiles(width, 8 * inner_tiles), inner_tiles // 2
    padded = F.pad(pairs, (0, outer * inner * 16 - width, 0, down * 8 - rows))
    parts = padded.reshape(down, 8, outer, inner, 4, 4).permute(0, 2, 1, 5, 3, 4).int()
    shifts = torch.arange(0, 16, 4, dtype=torch.int32, device=pairs.device)
    words = ((parts >> 4 | (parts & 15) << 16) << shifts).sum(-1, dtype=torch.int32)
    return words.reshape(down, outer, 32, inner).contiguous()


@handler(aten._weight_int4pack_mm.default)
def int4_mm(x: torch.Tensor, words: torch.Tensor, group: int, scales_and_zeros: Any) -> Any:
    is_float = x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    _require(x.dim() == 2 and is_float, "expected a matrix of float32, float16 or bfloat16")
    is_packed = words.dim() == 4 and words.shape[2] == 32 and words.dtype == torch.int32
    _require(is_packed, "expected weights from _convert_weight_to_int4pack")
    rows, width = words.shape[0] * 8, words.shape[1] * words.shape[3] * 32
    _require(x.shape[1] == width, f"the weights take {width} features, not {x.shape[1]}")
    _require(0 < group <= width and width % group == 0, f"{group} does not divide {width} features")
    wanted, given = [width // group, rows, 2], list(scales_and_zeros.shape)
    _require(given == wanted, f"expected scales and zeros of shape {wanted}, not {given}")
    return call(int4_product, x, words, scales_and_zeros)


@handler(aten._fused_moving_avg_obs_fq_helper.default)
def make_room_for_channels(x: torch.Tensor, *args: Any) -> Any:
    """An observer learns the number of channels at its first call."""
    _, _, low, high, scale, zero_point, _, _, _, axis, *flags = args
    if flags and flags[0] and axis < x.dim() and not low.numel():
        low.resize_(x.shape[axis]).fill_(torch.inf)
        high.resize_(x.shape[axis]).fill_(-torch.inf)
        scale.resize_(x.shape[axis])
        zero_point.resize_(x.shape[axis])
    return NotImplemented
