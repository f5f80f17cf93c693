"""Routes the flash attention of transformers models to `flash_attention.py`."""

import functools
import inspect
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from lazytpu.errors import LazyTPUError
from lazytpu.patching import When, changes, patch
from lazytpu.runner import flash_attention

#: transformers' own names, and those of kernels on the Hub. A user may register others.
_FLASH = re.compile(r"(paged\|)?(flash_attention_\d|.+/.*flash[-_](attn|attention|sdpa).*)")
_UTILITIES = "transformers.modeling_flash_attention_utils"
_PACKED = (
    "this model calls a flash attention kernel itself, so lazytpu gives it its default attention, "
    "which does not keep packed documents apart. Pad the batch instead."
)


def _choose(original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
    name = attn_implementation
    if not _FLASH.fullmatch(str(name)):
        return original(model, name, *args, **kwargs)
    kernels = getattr(model, "_compatible_flash_implementations", None) or [name]
    if any(map(_calls_a_kernel, type(model).__mro__)) or not any(map(_FLASH.fullmatch, kernels)):
        if _refuse_packing not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(_refuse_packing, with_kwargs=True)
    elif model._supports_flash_attn or getattr(model, "_supports_flash_attn_2", False):
        known = changes.find("transformers.modeling_utils:ALL_ATTENTION_FUNCTIONS")
        return name if name in known else "flash_attention_2"
    return original(model, None, *args, **kwargs)


@functools.cache
def _calls_a_kernel(cls: type) -> bool:
    """Whether the model's module calls a flash kernel that it failed to import."""
    module = sys.modules.get(cls.__module__)
    if module is None or not cls.__name__.endswith("PreTrainedModel"):
        return False
    try:
        called = re.findall(
            r"\b(flash_attn_\w*func|_flash_attention_forward)\(", text := inspect.getsource(module)
        )
    except (OSError, TypeError):
        return False
    return any(name not in vars(module) and f"def {name}(" not in text for name in called)


def _refuse_packing(model: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    if kwargs.get("cu_seq_lens_q") is not None or kwargs.get("cu_seqlens") is not None:
        raise LazyTPUError(_PACKED)
    positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
    if isinstance(positions, torch.Tensor) and positions.dim() == 2:
        restarts = (positions.diff() < 0).any()
        torch._assert_async(~(restarts if mask is None else restarts & mask.all()), _PACKED)


def _for_each_name(interface: str, function: Any) -> changes.Change:
    return changes.derive(
        f"{interface}._global_mapping",
        lambda known: known | {name: function for name in known if name.startswith("flash_")},
    )


FLASH_ATTENTION = patch(
    When.RUN,
    "transformers' flash attention: its choice, its kernel and its mask",
    changes.wrap(
        "transformers.modeling_utils:PreTrainedModel._check_and_adjust_attn_implementation", _choose
    ),
    changes.replace(f"{_UTILITIES}:_flash_attention_forward", flash_attention.attend),
    changes.replace(f"{_UTILITIES}:is_flash_attn_available", lambda **_: True),
    _for_each_name("transformers.modeling_utils:AttentionInterface", flash_attention.forward),
    _for_each_name(
        "transformers.masking_utils:AttentionMaskInterface", flash_attention.padding_mask
    ),
    why="They need a GPU. The default attention would let packed documents see each other",
    test="runner/test_flash_attention.py::test_packed_documents_stay_apart",
    waits_for_import=True,
)
