"""Keeps transformers' masks from being built for attention, though none is read to see what it is.

For `scaled_dot_product_attention`, a model makes one matrix of its causal mask, its window, its
padding and its packed documents. That matrix is only recorded. Attention is told the parts, and
takes those in its place.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record import ramps
from lazytpu.record.composites import attention
from lazytpu.record.composites.attention import Visibility
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.untraced import untraced

_MASKS = "transformers.masking_utils"


def _narrowed(visible: Visibility, before: int | None, after: int | None) -> Visibility:
    first, second = (
        new if old is None else old if new is None else min(old, new)
        for old, new in zip(visible.window, (before, after), strict=True)
    )
    return visible._replace(window=(first, second))


def _with_function(visible: Visibility, function: Callable[..., Any]) -> Visibility | None:
    """What is left visible by one of transformers' own mask functions. `None` for any other."""
    if getattr(function, "__module__", None) != _MASKS or not inspect.isfunction(function):
        return None
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    held = dict(zip(function.__code__.co_freevars, cells, strict=True))
    size = held.get("sliding_window")
    match function.__qualname__.partition(".")[0]:
        case "causal_mask_function":
            return _narrowed(visible, None, 0)
        case "bidirectional_mask_function":
            return visible
        case "sliding_window_overlay" if type(size) is int and size > 0:
            return _narrowed(visible, size - 1, None)
        case "sliding_window_bidirectional_overlay" if type(size) is int and size >= 0:
            return _narrowed(visible, size, size)
        case "packed_sequence_mask_function" if visible.q_segments is None:
            documents = held["packed_sequence_mask"].to(torch.int32)
            return visible._replace(q_segments=documents, k_segments=documents)
        case "remap_positions_for_packed_sequence":
            # Within a document, positions count up by one, so no distance changes.
            inner = _with_function(visible, held["mask_function"])
            return inner if inner and inner.q_segments is visible.q_segments else None
        case "and_masks":
            found: Visibility | None = visible
            for part in held["mask_functions"]:
                found = found and _with_function(found, part)
            return found
    return None


@untraced
def _describe(mask: torch.Tensor, arguments: dict[str, Any]) -> None:
    """Only where the queries are all of the keys, which is so with no cache or an empty one."""
    batch, _, queries, keys = mask.shape
    offsets = [arguments.get(name, 0) for name in ("q_offset", "kv_offset")]
    if queries != keys or queries == 1 or any(type(x) is not int or x for x in offsets):
        return
    if "cache_position" in arguments and ramps.start_of(arguments["cache_position"]) != 0:
        return
    padding = arguments.get("attention_mask")
    if padding is not None and padding.shape != (batch, keys):
        return
    function = arguments.get("mask_function") or changes.find(f"{_MASKS}:causal_mask_function")
    if visible := _with_function(Visibility(), function):
        keys_seen = None if padding is None else padding.to(torch.bool, copy=True)[:, None, None]
        attention.describe(mask, visible._replace(mask=keys_seen))


def _describing(known: dict[str, AnyFunc]) -> dict[str, AnyFunc]:
    original = known["sdpa"]

    def sdpa_mask(*args: Any, **kwargs: Any) -> Any:
        mask = original(*args, **kwargs)
        if isinstance(mask, LazyTPUTensor) and not args and not torch.compiler.is_compiling():
            _describe(mask, kwargs)
        return mask

    return known | {"sdpa": sdpa_mask}


def _find_documents(original: AnyFunc, position_ids: torch.Tensor) -> Any:
    """Positions that the model has counted itself are one document."""
    is_counted = not torch.compiler.is_compiling() and ramps.start_of(position_ids) is not None
    return None if is_counted else original(position_ids)


def _groups_queries(original: AnyFunc, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
    is_described = not torch.compiler.is_compiling() and attention.description_of(attention_mask)
    return original(None if is_described else attention_mask, *args, **kwargs)


patch(
    When.TRANSFORMERS,
    "transformers' masks for `scaled_dot_product_attention`",
    changes.derive(f"{_MASKS}:AttentionMaskInterface._global_mapping", _describing),
    changes.wrap(f"{_MASKS}:find_packed_sequence_indices", _find_documents),
    changes.wrap("transformers.integrations.sdpa_attention:use_gqa_in_sdpa", _groups_queries),
    why="Attention would take a matrix in place of `is_causal`, and copies of shared keys",
    test="integrations/test_transformers_masks.py::test_no_matrix_of_a_mask_is_built",
    dispensable=True,
)
