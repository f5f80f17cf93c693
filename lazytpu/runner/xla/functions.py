"""The loops and kernels of `torch_xla.experimental`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import lazytpu

Tensor = torch.Tensor


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: Any = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """A plain loop, whose turns share a program. `fn` may write to its carry, which is a copy."""
    leaves, tree = pytree.tree_flatten(xs)
    if len(lengths := {len(leaf) for leaf in leaves}) != 1 or 0 in lengths:
        raise ValueError(f"scan needs tensors of one length above 0, not of {sorted(lengths)}")
    carry, ys = init, []
    for row in zip(*(leaf.unbind() for leaf in leaves), strict=True):
        own = pytree.tree_map_only(Tensor, torch.clone, carry)
        carry, y = fn(own, pytree.tree_unflatten(row, tree))
        ys.append(y)
    return carry, pytree.tree_map(lambda *y: None if y[0] is None else torch.stack(y), *ys)


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: Any,
    partition_fn: Any = None,
    is_layer_pure: bool = False,
) -> Any:
    return lazytpu.scan_layers(layers, input_data)


def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[[Any], Any], value: Any
) -> tuple[Any, Any]:
    """It gives the turns that are left, which are none, and the last value."""
    return torch.while_loop(
        lambda left, x: left > 0, lambda left, x: (left - 1, body_fun(x)), (upper - lower, value)
    )


def assume_pure(fn: Callable[..., Any]) -> Callable[..., Any]:
    """It only spares PyTorch/XLA some tracing."""
    return fn


def call_jax(
    jax_func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    override_hash: Any = None,
) -> Any:
    return lazytpu.call_jax(jax_func, *args, **kwargs or {})


def make_kernel_from_pallas(
    kernel: Callable[..., Any], output_shape_dtype_fn: Any
) -> Callable[..., Any]:
    def call(*args: Any, static_argnums: Any = None, static_argnames: Any = None, **kw: Any) -> Any:
        return lazytpu.call_jax(kernel, *args, **kw)

    return call


def jax_import_guard() -> None:
    """JAX and lazytpu share one client, so a script may import JAX at any time."""


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: Tensor | None = None,
    partition_spec: Any = None,
    mesh: Any = None,
) -> Tensor:
    """As in the Pallas kernel, the bias `ab` is added before the scores are scaled."""
    mask = None if ab is None else (ab * sm_scale).to(q.dtype)
    seen = None
    if q_segment_ids is not None and kv_segment_ids is not None:
        seen = q_segment_ids[..., None, :, None] == kv_segment_ids[..., None, None, :]
    if causal and (mask is not None or seen is not None):
        earlier = q.new_ones(q.size(-2), k.size(-2), dtype=torch.bool).tril()
        seen, causal = earlier if seen is None else seen & earlier, False
    if seen is not None:
        mask = seen if mask is None else mask.masked_fill(~seen, -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=sm_scale)
