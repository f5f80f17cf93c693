"""cuDNN's attention, through JAX's primitives. Its public function would start a second client."""

import inspect
from typing import Any

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

from lazytpu.runtime.attention import calls
from lazytpu.runtime.attention.calls import Arrays, Call


def forward(call: Call, x: Arrays) -> list[Any]:
    queries, (x, is_seen) = calls.lengths(x)[0], _prepared(call, x)
    out, log_total = _bind(fused._dot_product_attention_fwd_p, call, x, is_seen, is_training=True)
    is_hidden = None if is_seen is None else ~is_seen.any(3)
    return [y[:, :, :queries] for y in calls.saved(call.swapped(out), log_total, is_hidden)]


def backward(call: Call, x: Arrays) -> list[Any]:
    (queries, keys), (x, is_seen) = calls.lengths(x), _prepared(call, x)
    log_total, grad = calls.log_totals(x), x["grad"]
    if is_seen is not None:
        log_total = jnp.where(is_seen.any(3), log_total, 1e30)
    saved = log_total, call.swapped(x["out"]), call.swapped(grad)
    grads = _bind(fused._dot_product_attention_bwd_p, call, x, is_seen, *saved)
    return [call.swapped(y)[:, :, :n] for y, n in zip(grads, (queries, keys, keys), strict=True)]


def _prepared(call: Call, x: Arrays) -> tuple[Arrays, Any]:
    """The arrays, and which keys each query sees, unless cuDNN's own masks can say that."""
    queries, keys = calls.lengths(x)
    has_window = call.window == (None, None) or (call.window[1] == 0 and queries == keys)
    if has_window and x.keys().isdisjoint(("mask", "q_segments", "diagonal")):
        return x, None
    x = calls.in_whole_blocks(call, x, 8, 8)  # the rows of a bias must be aligned
    queries, keys = calls.lengths(x)
    is_seen = jnp.ones((1, 1, queries, keys), bool) & x.get("mask", True)
    diagonal = x.get("diagonal", jnp.arange(queries)[None])[:, None, :, None]
    if (is_near := call.within_window(diagonal, jnp.arange(keys))) is not None:
        is_seen &= is_near
    if "q_segments" in x:
        is_seen &= x["q_segments"][:, None, :, None] == x["k_segments"][:, None, None]
    return x, is_seen


def _bind(primitive: Any, call: Call, x: Arrays, is_seen: Any, *saved: Any, **options: Any) -> Any:
    dtype, (before, after) = x["q"].dtype, call.window if is_seen is None else (None, None)
    bias = q_lengths = k_lengths = unused = jnp.zeros(0, dtype)
    if is_seen is not None:  # a row that sees nothing gets no bias, and its results are dropped
        is_hidden = ~is_seen & is_seen.any(3, keepdims=True)
        bias = jnp.where(is_hidden, fused.get_large_negative_number(dtype), 0).astype(dtype)
    kind = ["CAUSAL"] * (after == 0)
    if "lengths" in x:
        q_lengths, k_lengths = (jnp.full(len(x["q"]), x["lengths"][i]) for i in range(2))
        kind.insert(0, "PADDING")
    # Newer releases require these, which older ones do not take.
    taken = inspect.signature(fused._dot_product_attention_fwd_cuda_lowering).parameters
    options |= {name: None for name in ("score_mod_name", "score_mod_jaxpr") if name in taken}
    return primitive.bind(
        *(call.swapped(x[name]) for name in "qkv"),
        bias,
        q_lengths,
        k_lengths,
        *[unused] * 4,
        *saved,
        scale=call.scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(is_seen is not None, False),
        mask_type=fused.MaskType["_".join(kind) or "NO_MASK"],
        layout=fused.AttentionLayout["BTNH" if call.heads_inside else "BNTH"].value,
        sliding_window_length=None if before is None else before + 1,
        **options,
    )
