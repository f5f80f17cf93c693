"""Importing this runs the `Trainer` of transformers, and accelerate, on the device."""

import copy
import functools
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import trainer as trainer_module
from transformers import training_args
from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback
from transformers.trainer_pt_utils import EvalLoopContainer

from lazytpu.device import torch_module
from lazytpu.frontend.step import mark_step
from lazytpu.frontend.tensor import DEVICE, LazyTPUTensor
from lazytpu.integrations import accelerate, batches  # noqa: F401
from lazytpu.integrations.patching import around

__all__: list[str] = []

Function = Callable[..., Any]
_RNG_FILE = "rng_state_lazytpu.pth"

training_args.is_torch_bf16_gpu_available = torch_module.is_bf16_supported


@around(training_args.TrainingArguments._setup_devices, "func")
def _follow_accelerate(original: Function, args: Any) -> torch.device:
    """transformers picks its device apart from accelerate, from a list that does not have ours."""
    device = original(args)
    if args.use_cpu or getattr(args.distributed_state, "device", None) != DEVICE:
        return device
    args._n_gpu = 0
    return DEVICE


class LazyTPUBarriers(TrainerCallback):
    """Ends each step before `Trainer` logs or saves, so that those steps are no different."""

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.device == DEVICE:
            mark_step()

    on_substep_end = on_prediction_step = on_step_end


trainer_module.DEFAULT_CALLBACKS.append(LazyTPUBarriers)


class _FilteredLoss(torch.Tensor):
    """A loss that answers `Trainer`'s tests for NaN and infinity without a read."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _filtered_step(trainer: Any, training_step: Function, *args: Any, **kwargs: Any) -> Any:
    """Does what `logging_nan_inf_filter` asks on the device: a bad loss counts as the average."""
    loss, total = training_step(*args, **kwargs), getattr(trainer, "_tr_loss", None)
    if not (isinstance(loss, LazyTPUTensor) and isinstance(total, LazyTPUTensor)):
        return loss
    steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
    return torch.where(loss.isfinite(), loss, total / float(steps)).as_subclass(_FilteredLoss)


@around(Trainer, "train")
def _train(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    is_patched = "training_step" in vars(trainer)
    if trainer.args.device != DEVICE or not trainer.args.logging_nan_inf_filter or is_patched:
        return original(trainer, *args, **kwargs)
    # On the instance, so that a subclass's own `training_step` still sees the true loss.
    trainer.training_step = functools.partial(_filtered_step, trainer, trainer.training_step)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        del trainer.training_step


@around(Trainer, "_save")
def _save(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """The arguments are pickled too, and the device's name in them would not load elsewhere."""
    own = trainer.args
    if own.device == DEVICE:
        trainer.args = copy.copy(own)
        trainer.args.distributed_state = None
        vars(trainer.args).pop("_setup_devices", None)
    try:
        original(trainer, *args, **kwargs)
    finally:
        trainer.args = own


@around(Trainer, "_save_rng_state")
def _save_rng_state(original: Function, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    if trainer.args.device == DEVICE:
        torch.save(torch_module.get_rng_state(), Path(output_dir, _RNG_FILE))


@around(Trainer, "_load_rng_state")
def _load_rng_state(original: Function, trainer: Any, checkpoint: str | None) -> None:
    original(trainer, checkpoint)
    if checkpoint is not None and (file := Path(checkpoint, _RNG_FILE)).is_file():
        torch_module.set_rng_state(torch.load(file, weights_only=True))


@around(EvalLoopContainer, "add")
def _keep_apart(original: Function, container: Any, tensors: Any) -> None:
    """Joining batches on the device would make a longer tensor, and a new program, each step."""
    if batches.device_tensors(tensors) or "_joins" in vars(container):
        vars(container).setdefault("_joins", []).append((original, tensors))
    else:
        original(container, tensors)


@around(EvalLoopContainer, "to_cpu_and_numpy")
def _join_on_host(original: Function, container: Any) -> None:
    for add, tensors in vars(container).pop("_joins", ()):
        add(container, batches.map_leaves(_to_host, tensors))
    original(container)


def _to_host(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, LazyTPUTensor) else leaf


def _is_tracing(original: Function, tensor: Any = None) -> bool:
    """Unless it is being traced, a model looks at its mask's values to see if it can skip it."""
    return original(tensor) or isinstance(tensor, LazyTPUTensor)


for _name in ("masking_utils", "modeling_attn_mask_utils", "modeling_utils"):
    try:
        around(import_module(f"transformers.{_name}"), "is_tracing")(_is_tracing)
    except ImportError:
        continue  # it only saves reads, and differs between versions
