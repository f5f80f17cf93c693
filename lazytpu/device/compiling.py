"""Lets Dynamo trace device tensors, and keeps `torch.compile` from giving them to Inductor."""

from typing import Any

import torch

from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor

#: Their reference kernels are made of other ops. `cond` and `while_loop` read their condition.
_CONTROL_FLOW = (
    "associative_scan",
    "cond",
    "flex_attention",
    "flex_attention_backward",
    "map_impl",
    "scan",
    "while_loop",
    "while_loop_stack_output",
)


def _trace_as_tensor(variables: Any) -> None:
    for trace_numpy in (False, True):
        variables._type_dispatch_impl(trace_numpy)[LazyTPUTensor] = variables.wrap_tensor


def _trace_as_object(variables: Any) -> None:
    for trace_numpy in (False, True):
        variables._type_dispatch_impl(trace_numpy).pop(LazyTPUTensor, None)


def _infer_subclass_type(infer: Any, value: Any) -> Any:
    return None if type(value) is LazyTPUTensor else infer(value)


def _compile_graph(
    inductor: Any, self: Any, module: torch.fx.GraphModule, examples: Any, **options: Any
) -> Any:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    if any(isinstance(x, torch.Tensor) and x.device.type == DEVICE_TYPE for x in values):
        return torch._dynamo.lookup_backend(DEVICE_TYPE)(module, examples)
    return inductor(self, module, examples, **options)


def _control_flow_ops(ops: Any) -> list[Any]:
    return [ops[name] for name in _CONTROL_FLOW if name in ops]


def _give_reference_kernels(ops: Any) -> None:
    for op in _control_flow_ops(ops):
        if LazyTPUTensor not in op.python_key_table:
            reference = op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]
            op.py_impl(LazyTPUTensor)(reference)


def _take_kernels_away(ops: Any) -> None:
    for op in _control_flow_ops(ops):
        op.python_key_table.pop(LazyTPUTensor, None)


def _validate_other_devices(validate: Any, query: torch.Tensor, *rest: torch.Tensor) -> None:
    if query.device.type != DEVICE_TYPE:
        validate(query, *rest)


patch(
    When.FIRST_USE,
    "Dynamo's table of tensor types, `infer_subclass_type`, and a coercion of gradients",
    changes.call(
        "torch._dynamo:variables.builder.VariableBuilder", _trace_as_tensor, _trace_as_object
    ),
    changes.wrap("torch._dynamo:variables.builder.infer_subclass_type", _infer_subclass_type),
    # AOTAutograd then expects plain gradients too, and asks a subclass to become one.
    changes.add(
        "lazytpu.record.tensor:LazyTPUTensor.__coerce_same_metadata_as_tangent__",
        lambda self, *_: self,
    ),
    why="`torch.compile` would take a device tensor for an opaque object",
    test="device/test_torch_compile.py::test_a_compiled_model_trains_as_one_program",
    waits_for_import=True,
)
patch(
    When.FIRST_USE,
    "The call of Inductor by `torch.compile`",
    changes.wrap("torch:_TorchCompileInductorWrapper.__call__", _compile_graph),
    why="Inductor has no code generator for this device. A graph with device tensors goes to "
    "the `lazytpu` back end",
    test="device/test_torch_features.py::test_torch_compile_needs_no_back_end_named",
)
patch(
    When.FIRST_USE,
    "Kernels for `cond`, `while_loop`, `map`, `scan`, `associative_scan` and `flex_attention`",
    changes.call("torch._ops:_higher_order_ops", _give_reference_kernels, _take_kernels_away),
    why="They refuse a tensor subclass. They get PyTorch's reference kernels",
    test="device/test_torch_features.py::test_cond",
)
patch(
    When.FIRST_USE,
    "The list of devices in `flex_attention`",
    changes.wrap("torch.nn.attention.flex_attention:_validate_device", _validate_other_devices),
    why="It refuses other names",
    test="device/test_torch_features.py::test_flex_attention",
    waits_for_import=True,
)
