"""Importing this runs transformers and accelerate on the device."""

# ruff: noqa: E402

import copy
import inspect
import weakref
from pathlib import Path
from typing import Any

import torch

from lazytpu.device.api import torch_module
from lazytpu.execute.barrier import mark_step
from lazytpu.integrations import batches
from lazytpu.patching import AnyFunc, When, changes, patch, table, versions
from lazytpu.record.tensor import DEVICE, LazyTPUTensor
from lazytpu.replay.function import Replayer

versions.require("transformers")

import lazytpu.integrations.accelerate  # noqa: F401  first, as it switches torch_xla off

# isort: split
from transformers.modeling_utils import PreTrainedModel
from transformers.trainer_callback import TrainerCallback

from lazytpu.integrations import transformers_masks, transformers_reads  # noqa: F401  for patches

__all__: list[str] = []

_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
#: Models that were given a `device_map`. From version 5, a map of one device leaves no trace.
_mapped: weakref.WeakSet[Any] = weakref.WeakSet()


def _follow_accelerate(original: AnyFunc, args: Any) -> torch.device:
    """transformers picks its device apart from accelerate, from a list that does not have ours."""
    device = original(args)
    if args.use_cpu or getattr(args.distributed_state, "device", None) != DEVICE:
        return device
    args._n_gpu = 0
    return DEVICE


def _load_to_device(original: AnyFunc, *args: Any, **kwargs: Any) -> Any:
    """An automatic map does not know this device, and would put the model on the CPU."""
    if kwargs.get("device_map") in _AUTOMATIC_MAPS and kwargs.get("max_memory") is None:
        kwargs["device_map"] = DEVICE
    loaded = original(*args, **kwargs)
    if kwargs.get("device_map") is not None and isinstance(loaded, PreTrainedModel):
        _mapped.add(loaded)
    return loaded


def _start_pipeline(original: AnyFunc, *args: Any, **kwargs: Any) -> None:
    """With no device, or with 0, a pipeline asks for the first accelerator."""
    call = inspect.signature(original).bind(*args, **kwargs)
    model, device = call.arguments["model"], call.arguments.get("device")
    if device in (None, 0) and getattr(model, "hf_device_map", None) is None:
        call.arguments["device"] = model.device if device is None and model in _mapped else DEVICE
    original(*call.args, **call.kwargs)


class LazyTPUBarriers(TrainerCallback):
    """Ends each step before `Trainer` logs or saves, so that those steps are no different."""

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.device == DEVICE:
            mark_step()

    on_substep_end = on_prediction_step = on_step_end


def _with_replay(original: AnyFunc, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch_compile=True` replays forward and backward. The callback above ends the step."""
    if trainer.args.device != DEVICE or not trainer.args.torch_compile:
        return original(trainer, *args, **kwargs)
    with changes.assigned(trainer, "training_step", Replayer(trainer.training_step)):
        return original(trainer, *args, **kwargs)


def _save(original: AnyFunc, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """The arguments are pickled too, and the device's name in them would not load elsewhere."""
    if trainer.args.device != DEVICE:
        return original(trainer, *args, **kwargs)
    portable = copy.copy(trainer.args)
    portable.distributed_state = None
    vars(portable).pop("_setup_devices", None)
    with changes.assigned(trainer, "args", portable):
        return original(trainer, *args, **kwargs)


def _rng_file(trainer: Any, folder: str) -> Path:
    rank = trainer.args.process_index
    return Path(folder, f"rng_state_lazytpu{f'_{rank}' if rank else ''}.pth")


def _save_rng_state(original: AnyFunc, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    if trainer.args.device == DEVICE:
        torch.save(torch_module.get_rng_state(), _rng_file(trainer, output_dir))


def _load_rng_state(original: AnyFunc, trainer: Any, checkpoint: str | None) -> None:
    original(trainer, checkpoint)
    if checkpoint is not None and (file := _rng_file(trainer, checkpoint)).is_file():
        torch_module.set_rng_state(torch.load(file, weights_only=True))


def _keep_apart(original: AnyFunc, container: Any, tensors: Any) -> None:
    """Joining batches on the device would make a longer tensor, and a new program, each step."""
    if batches.device_tensors(tensors) or "_joins" in vars(container):
        vars(container).setdefault("_joins", []).append((original, tensors))
    else:
        original(container, tensors)


def _join_on_host(original: AnyFunc, container: Any) -> None:
    for add, tensors in vars(container).pop("_joins", ()):
        add(container, batches.map_leaves(_to_host, tensors))
    original(container)


def _to_host(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, LazyTPUTensor) else leaf


patch(
    When.TRANSFORMERS,
    changes.wrap(
        "transformers.training_args:TrainingArguments._setup_devices.func", _follow_accelerate
    ),
    changes.replace(
        "transformers.training_args:is_torch_bf16_gpu_available", torch_module.is_bf16_supported
    ),
    why="Both know only transformers's own list of devices",
    test="integrations/test_transformers.py::test_trainer_matches_cpu",
)
patch(
    When.TRANSFORMERS,
    "An automatic `device_map` in `from_pretrained`",
    changes.wrap("transformers.modeling_utils:PreTrainedModel.from_pretrained", _load_to_device),
    why="It would leave the model on the CPU",
    test="integrations/test_transformers.py::test_pipeline_is_on_the_device_unless_told_otherwise",
)
patch(
    When.TRANSFORMERS,
    changes.wrap("transformers.pipelines.base:Pipeline.__init__", _start_pipeline),
    why="It would leave the model on the CPU",
    test="integrations/test_transformers.py::test_pipeline_is_on_the_device_unless_told_otherwise",
    waits_for_import=True,
)
patch(
    When.TRANSFORMERS,
    "A default `Trainer` callback",
    changes.append("transformers.trainer:DEFAULT_CALLBACKS", LazyTPUBarriers),
    why="Barriers",
    test="integrations/test_transformers.py::test_a_step_has_ended_when_callbacks_see_it",
)
patch(
    When.TRANSFORMERS,
    changes.wrap("transformers.trainer:Trainer.train", _with_replay),
    why="`torch_compile=True` replays `training_step`",
    test="integrations/test_transformers.py::test_torch_compile_replays_the_step",
)
patch(
    When.TRANSFORMERS,
    changes.wrap("transformers.trainer:Trainer._save", _save),
    why="`training_args.bin` would name the device, and not open without lazytpu",
    test="integrations/test_transformers.py::test_resumes_with_dropout_and_opens_without_lazytpu",
)
patch(
    When.TRANSFORMERS,
    changes.wrap("transformers.trainer:Trainer._save_rng_state", _save_rng_state),
    changes.wrap("transformers.trainer:Trainer._load_rng_state", _load_rng_state),
    why="A checkpoint gets the device's random state too",
    test="integrations/test_transformers.py::test_resumes_with_dropout_and_opens_without_lazytpu",
)
patch(
    When.TRANSFORMERS,
    changes.wrap("transformers.trainer_pt_utils:EvalLoopContainer.add", _keep_apart),
    changes.wrap("transformers.trainer_pt_utils:EvalLoopContainer.to_cpu_and_numpy", _join_on_host),
    why="Predictions are joined on the host, or each step would compile",
    test="integrations/test_transformers.py::test_trainer_matches_cpu",
)
table.apply(When.TRANSFORMERS)
