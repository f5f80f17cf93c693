"""Has optimizers and gradient clipping take their foreach paths, and watches for their steps."""

from typing import Any

from lazytpu.device.training import step_hooks
from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor


def _other_devices(devices: Any) -> list[str]:
    return [device for device in devices() if device != DEVICE_TYPE]


def _load_step_count_to_host(
    place: Any, param: Any, value: Any, param_id: int, groups: Any, key: Any = None
) -> Any:
    if key == "step" and isinstance(value, LazyTPUTensor):
        value = value.cpu()  # `place` moves it back for a fused or capturable optimizer
    return place(param, value, param_id, groups, key)


patch(
    When.FIRST_USE,
    "Both `_foreach_supported_types` lists",
    changes.append("torch.optim.optimizer:_foreach_supported_types", LazyTPUTensor),
    changes.append("torch.utils._foreach_utils:_foreach_supported_types", LazyTPUTensor),
    why="Optimizers and clipping then record few ops",
    test="device/kernels/test_overrides.py::test_optimizers_and_clipping_take_their_foreach_paths",
)
patch(
    When.FIRST_USE,
    "`AveragedModel`'s list of foreach devices",
    changes.wrap("torch.optim.swa_utils:_get_foreach_kernels_supported_devices", _other_devices),
    why="That path fails on integer buffers, such as batch norm's count",
    test="lowering/ops/test_optimizers.py::test_averaging_a_model_with_integer_buffers",
)
patch(
    When.FIRST_USE,
    "Global hooks before and after optimizer steps",
    changes.hook("torch.optim.optimizer:register_optimizer_step_pre_hook", step_hooks.before_step),
    changes.hook("torch.optim.optimizer:register_optimizer_step_post_hook", step_hooks.after_step),
    why="They make Ctrl-C wait for the step, and cut the graph of a loop that has no barrier",
    test="record/test_barrier_policy.py::"
    "test_a_training_loop_with_no_barrier_is_cut_after_the_optimizer",
)
patch(
    When.FIRST_USE,
    "`Optimizer._process_value_according_to_param_policy`",
    changes.wrap(
        "torch.optim:Optimizer._process_value_according_to_param_policy", _load_step_count_to_host
    ),
    why="Step counts that `map_location` brought to the device would each be read back at "
    "each step",
    test="device/test_saving.py::test_optimizer_resumes_exactly",
)
