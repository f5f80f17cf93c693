"""JAX's splash attention for TPUs, with a table of blocks that is computed on the device."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from lazytpu.runtime.attention import calls
from lazytpu.runtime.attention.calls import Arrays, Call

_LANES = 128
#: These give a kernel 32 MiB of fast memory, and earlier chips 16.
_ROOMY_CHIPS = ("v6", "7")


def forward(call: Call, x: Arrays) -> list[Any]:
    kernel = _Kernel(call, x)

    def attend(row: Arrays) -> Any:
        inputs = *(row[name] for name in "qkv"), _segments(row)
        table = kernel.table(row, axis=2)
        return splash._splash_attention_forward(
            table, *inputs, sinks=None, save_residuals=True, **kernel.options
        )

    out, (log_total,) = kernel.for_each_row(attend)
    is_hidden = log_total < splash.DEFAULT_MASK_VALUE / 2
    return [y[:, :, : calls.lengths(x)[0]] for y in calls.saved(out, log_total, is_hidden)]


def backward(call: Call, x: Arrays) -> list[Any]:
    kernel, (queries, keys) = _Kernel(call, x), calls.lengths(x)

    def attend(row: Arrays) -> Any:
        inputs = *(row[name] for name in "qkv"), _segments(row), None
        saved = row["out"], calls.log_totals(row), kernel.table(row, 2), kernel.table(row, 1)
        return splash._splash_attention_bwd(
            save_residuals=False, res=(*inputs, *saved), do=row["grad"], **kernel.options
        )[3:6]

    q_grad, k_grad, v_grad = kernel.for_each_row(attend)
    return [_scaled(call, q_grad[:, :, :queries]), k_grad[:, :, :keys], v_grad[:, :, :keys]]


def _scaled(call: Call, x: Any) -> Any:
    """The kernel has no scale of its own."""
    return (x.astype(jnp.float32) * call.scale).astype(x.dtype)


def _segments(row: Arrays) -> Any:
    return splash.SegmentIds(row["q_segments"], row["k_segments"]) if "q_segments" in row else None


def _block(length: int, largest: int) -> int:
    """The largest that adds no more than an eighth in padding."""
    while largest > _LANES and -length % largest > length // 8:
        largest //= 2
    return largest


class _Kernel:
    def __init__(self, call: Call, x: Arrays) -> None:
        row_bytes = max(x["q"].shape[3], x["v"].shape[3]) * x["q"].dtype.itemsize
        is_roomy = any(name in call.chip for name in _ROOMY_CHIPS)
        largest = (1024 if is_roomy else 512) // (1 if row_bytes <= 256 else 2)
        rows, columns = (_block(length, largest) for length in calls.lengths(x))
        self.call, inner = call, min(columns, 512)
        self.x = calls.in_whole_blocks(call, x | {"q": _scaled(call, x["q"])}, rows, columns)
        # One table for the whole batch, or JAX would loop over its rows.
        self.reach = jnp.asarray(calls.reach(call, self.x, rows, columns).any(0, keepdims=True))
        self.has_window = call.window != (None, None)
        self.options = {
            "mask_value": splash.DEFAULT_MASK_VALUE,
            "is_mqa": False,
            "block_sizes": splash.BlockSizes(
                rows, columns, inner, rows, columns, inner, rows, columns
            ),
            "residual_checkpoint_name": None,
            "mask_function": call.within_window if self.has_window else None,
            "attn_logits_soft_cap": None,
            "interpret": False,
        }

    def for_each_row(self, attend: Any) -> Any:
        is_exact = self.x["q"].dtype == jnp.float32 and self.call.precision != "medium"
        with jax.default_matmul_precision("highest" if is_exact else "default"):
            return jax.vmap(attend)(self.x)

    def table(self, row: Arrays, axis: int) -> MaskInfo:
        """For a kernel that walks along `axis`. A skipped block fetches the next one in use."""
        reach, count = self.reach, self.reach.shape[axis]
        index = lax.broadcasted_iota(jnp.int32, reach.shape, axis)
        following = lax.cummin(jnp.where(reach, index, count), axis, reverse=True)
        last = jnp.where(reach, index, 0).max(axis, keepdims=True)
        diagonal = row.get("diagonal", jnp.arange(row["q"].shape[1]))
        return MaskInfo(
            data_next=jnp.minimum(following, last).astype(jnp.int16),
            mask_next=None,
            block_mask=reach.astype(jnp.int8),
            partial_mask_blocks=None,
            q_sequence=diagonal if self.has_window else None,
        )
