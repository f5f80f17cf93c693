"""Removes the host reads that transformers's models and `Trainer` would make on each step.

A model reads its mask to see if it can skip it, and `Trainer` its loss to see if it is finite.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.tensor import DEVICE, LazyTPUTensor
from lazytpu.replay.function import Replayer

_CONVERTER = "transformers.modeling_attn_mask_utils:AttentionMaskConverter"


def _is_tracing(original: AnyFunc, tensor: Any = None) -> bool:
    return original(tensor) or isinstance(tensor, LazyTPUTensor)


def _can_skip(original: AnyFunc, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
    is_ours = isinstance(attention_mask, LazyTPUTensor)
    return not is_ours and original(attention_mask, *args, **kwargs)


def _expand(original: AnyFunc, mask: Any, dtype: torch.dtype, tgt_len: Any = None) -> Any:
    if isinstance(mask, LazyTPUTensor):
        original = changes.find(f"{_CONVERTER}._expand_mask")
    return original(mask, dtype, tgt_len)


def _look_for_padding(original: AnyFunc, model: Any, input_ids: Any, attention_mask: Any) -> None:
    if not isinstance(input_ids, LazyTPUTensor):
        original(model, input_ids, attention_mask)


def _mask_readers() -> Iterator[changes.Change]:
    if not transformers.__version__.startswith("4."):
        for module in ("masking_utils", "modeling_attn_mask_utils", "modeling_utils"):
            yield changes.wrap(f"transformers.{module}:is_tracing", _is_tracing)
        return
    # Version 4 has no one test for tracing, so each function that would read is patched.
    model = "transformers.modeling_utils:PreTrainedModel"
    yield changes.wrap(f"{model}.warn_if_padding_and_no_attention_mask", _look_for_padding)
    yield changes.wrap("transformers.masking_utils:_ignore_causal_mask_sdpa", _can_skip)
    yield changes.wrap(f"{_CONVERTER}._ignore_causal_mask_sdpa", _can_skip)
    changes.find(_CONVERTER)  # imports its module, for the loop below
    name = "_prepare_4d_attention_mask_for_sdpa"
    for path, loaded in list(sys.modules.items()):  # each model imports it by name
        if path.startswith("transformers.") and name in vars(loaded):
            yield changes.wrap(f"{path}:{name}", _expand)


def _with_loss_filter(original: AnyFunc, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    own = vars(trainer).get("training_step")
    is_patched = own is not None and not isinstance(own, Replayer)
    if trainer.args.device != DEVICE or not trainer.args.logging_nan_inf_filter or is_patched:
        return original(trainer, *args, **kwargs)
    # On the instance, so that a subclass's own `training_step` still sees the true loss.
    with changes.assigned(trainer, "training_step", _filtered(trainer, trainer.training_step)):
        return original(trainer, *args, **kwargs)


def _filtered(trainer: Any, training_step: AnyFunc) -> AnyFunc:
    """Does what `logging_nan_inf_filter` asks on the device: a bad loss counts as the average."""
    # The sum since the last log. In some versions `Trainer`'s own is a local variable.
    total: Any = None
    last_logged = None

    def step(*args: Any, **kwargs: Any) -> Any:
        nonlocal total, last_logged
        loss = training_step(*args, **kwargs)
        if not isinstance(loss, LazyTPUTensor):
            return loss
        if last_logged != trainer._globalstep_last_logged:
            # An upload, so that this step is the same program as the next.
            total, last_logged = torch.zeros(()).to(DEVICE), trainer._globalstep_last_logged
        steps = 1 + trainer.state.global_step - last_logged
        counted = torch.where(loss.isfinite(), loss, total / float(steps))
        total = total + counted
        return counted.as_subclass(_FilteredLoss)

    return step


class _FilteredLoss(torch.Tensor):
    """A loss that answers `Trainer`'s tests for NaN and infinity without a read."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


patch(
    When.TRANSFORMERS,
    changes.wrap("transformers.trainer:Trainer._inner_training_loop", _with_loss_filter),
    why="The NaN filter for logged losses runs on the device, and saves two reads a step",
    test="integrations/test_transformers.py::test_trainer_matches_cpu",
)
patch(
    When.TRANSFORMERS,
    "`is_tracing`, where masks are built; in 4.57, the four functions that would call it",
    *_mask_readers(),
    why="Models would read their masks to see if they can be skipped",
    test="integrations/test_transformers.py::test_models_do_not_read_their_masks",
    dispensable=True,
)
