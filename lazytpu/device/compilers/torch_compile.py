"""Lets Dynamo trace device tensors, and keeps `torch.compile` from giving them to Inductor."""

from typing import Any

import torch

from lazytpu.device.randomness import DeviceGenerator
from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE, PLAIN_CLASSES, LazyTPUTensor


def _add_types(variables: Any) -> None:
    """A generator is an opaque object, as the CPU's is, and its use a graph break."""
    ours = {LazyTPUTensor: variables.wrap_tensor, DeviceGenerator: variables.wrap_user_defined}
    for trace_numpy in (False, True):
        variables._type_dispatch_impl(trace_numpy).update(ours)


def _remove_types(variables: Any) -> None:
    for trace_numpy in (False, True):
        for kind in (LazyTPUTensor, DeviceGenerator):
            variables._type_dispatch_impl(trace_numpy).pop(kind, None)


def _infer_subclass_type(infer: Any, value: Any) -> Any:
    return None if type(value) in PLAIN_CLASSES else infer(value)


def _compile_graph(
    inductor: Any, self: Any, module: torch.fx.GraphModule, examples: Any, **options: Any
) -> Any:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    if any(isinstance(x, torch.Tensor) and x.device.type == DEVICE_TYPE for x in values):
        return torch._dynamo.lookup_backend(DEVICE_TYPE)(module, examples)
    return inductor(self, module, examples, **options)


patch(
    When.FIRST_USE,
    changes.call("torch._dynamo:variables.builder.VariableBuilder", _add_types, _remove_types),
    changes.wrap("torch._dynamo:variables.builder.infer_subclass_type", _infer_subclass_type),
    why="`torch.compile` would take a device tensor for an opaque object",
    test="device/compilers/test_torch_compile.py::test_a_compiled_model_trains_as_one_program",
    waits_for_import=True,
)
patch(
    When.FIRST_USE,
    changes.wrap("torch:_TorchCompileInductorWrapper.__call__", _compile_graph),
    why="Inductor has no code generator for this device. A graph with device tensors goes to "
    "the `lazytpu` back end",
    test="device/test_torch_features.py::test_torch_compile_needs_no_back_end_named",
)
