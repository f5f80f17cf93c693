"""Kernels for those of bitsandbytes' ops whose own do not suit the device.

Its other ops have kernels for every device, which are recorded like those of any custom op.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from lazytpu.execute import barrier
from lazytpu.lowering.private_ops import nibble_values
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE


def _scaled(values: torch.Tensor, absmax: torch.Tensor, block: int, count: int) -> torch.Tensor:
    """The first `count` values, each times its block's scale."""
    blocks = F.pad(values.reshape(-1)[:count], (0, -count % block)).view(-1, block)
    return (blocks * absmax.reshape(-1, 1)).view(-1)[:count]


def _dequantize_4bit(
    table_of: AnyFunc,
    packed: torch.Tensor,
    absmax: torch.Tensor,
    block: int,
    kind: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    values = nibble_values(packed.reshape(-1).view(torch.uint8), table_of(kind, packed.device))
    return _scaled(values, absmax, block, math.prod(shape)).to(dtype).view(shape)


def _dequantize_8bit(
    codes: torch.Tensor, absmax: torch.Tensor, table: torch.Tensor, block: int, dtype: torch.dtype
) -> torch.Tensor:
    return _scaled(table[codes.int()], absmax, block, codes.numel()).to(dtype).view(codes.shape)


def _int8_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch._int_mm(x.reshape(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], len(weight))


def _register(op: str, kernel: AnyFunc) -> None:
    changes.late_kernels("bitsandbytes").impl(op, kernel, "PrivateUse1")


def _register_layers(table_of: AnyFunc) -> None:
    _register("dequantize_4bit", functools.partial(_dequantize_4bit, table_of))
    _register("dequantize_blockwise", _dequantize_8bit)
    _register("int8_linear_matmul", _int8_linear)


def _as_on_the_cpu(op: str) -> changes.Change:
    kernel = f"bitsandbytes.backends.cpu.ops:_{op}_cpu"
    return changes.call(kernel, functools.partial(_register, op)).since("0.50")


def _quantize_now(quantize: AnyFunc, weight: Any, device: Any) -> Any:
    quantized = quantize(weight, device)
    if quantized.device.type == DEVICE_TYPE:
        barrier.mark_step()
    return quantized


patch(
    When.IMPORT,
    "Kernels for bitsandbytes' dequantization, int8 product and optimizers",
    changes.call("bitsandbytes.backends.utils:_get_4bit_code", _register_layers).since("0.50"),
    _as_on_the_cpu("optimizer_update_32bit"),
    _as_on_the_cpu("optimizer_update_8bit_blockwise"),
    why="Its own multiply int8 in float32, and call `torch.compile` for each shape. Its 8-bit "
    "optimizers are made of PyTorch's ops, but are registered only for the CPU",
    test="libraries/test_bitsandbytes.py::test_optimizers",
    waits_for_import=True,
    dispensable=True,
)
patch(
    When.IMPORT,
    *(
        changes.wrap(f"bitsandbytes.nn.modules:{kind}._quantize", _quantize_now).since("0.50")
        for kind in ("Params4bit", "Int8Params")
    ),
    why="A barrier follows each weight, so that its wide form is freed before the next one is "
    "loaded, and weights of one shape share a program",
    test="libraries/test_bitsandbytes.py::test_loading_holds_one_wide_weight",
    waits_for_import=True,
    dispensable=True,
)
