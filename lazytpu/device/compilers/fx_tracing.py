"""Lets `make_fx`, `torch.export` and fake tensors take a device tensor for a plain one.

They pass an op on to any subclass that they do not know, and so would leave it out of their graph.
"""

from typing import Any

from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE, PLAIN_CLASSES, LazyTPUTensor


def _is_another_subclass(is_subclass: Any, value: Any) -> bool:
    return type(value) not in PLAIN_CLASSES and is_subclass(value)


def _set_constant(fake: Any, value: Any) -> None:
    """The mode computes with a fake tensor's constant under `no_dispatch`, where ours cannot."""
    vars(fake)["constant"] = None if isinstance(value, LazyTPUTensor) else value


def _saved_device(init: Any, device: Any, type: str, index: int | None = None) -> None:
    init(device, *(("cpu", None) if type == DEVICE_TYPE else (type, index)))


patch(
    When.FIRST_USE,
    changes.derive(
        "torch.fx.experimental.proxy_tensor:HANDLED_TYPES", lambda types: (*types, LazyTPUTensor)
    ),
    why="`make_fx` would leave out ops on a tensor that it does not track",
    test="device/compilers/test_fx_tracing.py::test_traced_function_follows_its_input",
    waits_for_import=True,
)
patch(
    When.FIRST_USE,
    changes.wrap("torch._subclasses.fake_tensor:_check_for_subclass_arg", _is_another_subclass),
    changes.add(
        "torch._subclasses.fake_tensor:FakeTensor.constant",
        property(lambda fake: vars(fake)["constant"], _set_constant),
    ),
    why="`torch.export` would fail on a tensor that the module closes over",
    test="device/compilers/test_fx_tracing.py::test_fake_mode_takes_real_parameters",
    waits_for_import=True,
)
patch(
    When.FIRST_USE,
    "`FakeTensorMode.avoid_device_init` is true",
    changes.replace("torch._subclasses.fake_tensor:FakeTensorMode.avoid_device_init", True),
    why="In a trace, `torch.tensor` then makes a CPU constant and moves it. Fake mode refuses a "
    "constant that is a subclass",
    test="device/compilers/test_torch_compile.py::test_tensors_are_made_from_lists",
    waits_for_import=True,
)
patch(
    When.FIRST_USE,
    changes.wrap("torch._export.serde.schema:Device.__init__", _saved_device),
    why="A file of `torch.export` names the CPU in place of this device, and so loads anywhere",
    test="integrations/test_exporting.py::test_files_of_torch_export_load_without_lazytpu",
    waits_for_import=True,
)
