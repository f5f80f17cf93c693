"""Lets Dynamo trace device tensors, and keeps `torch.compile` from giving them to Inductor."""

import functools
from typing import Any

import torch

from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record import control_flow
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor

#: Their reference kernels are made of other ops.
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
_ON_DEVICE: dict[str, Any] = {"cond": control_flow.cond, "while_loop": control_flow.while_loop}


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
            ours = _ON_DEVICE.get(op.name())
            op.py_impl(LazyTPUTensor)(
                functools.partial(_first_of, ours, reference) if ours else reference
            )


def _first_of(ours: Any, reference: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = ours(*args, **kwargs)
    return reference(*args, **kwargs) if result is NotImplemented else result


def _differentiable_loop(
    apply: Any, cls: type, test: Any, body: Any, count: int, *rest: Any
) -> Any:
    inputs, result = rest[1:], NotImplemented
    if not torch._C._len_torch_dispatch_stack():
        result = control_flow.while_loop(test, body, inputs[:count], inputs[count:])
    return apply(cls, test, body, count, *rest) if result is NotImplemented else result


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
    why="They refuse a tensor subclass. `cond` and `while_loop` become one op each, and "
    "the others get PyTorch's reference kernels",
    test="record/test_control_flow.py::test_cond_reads_nothing",
)
patch(
    When.FIRST_USE,
    "`WhileLoopAutogradOp.apply`",
    changes.wrap(
        "torch._higher_order_ops.while_loop:WhileLoopAutogradOp.apply", _differentiable_loop
    ),
    why="It would keep the state of every turn, whose number only the host could tell",
    test="record/test_control_flow.py::test_while_loop_has_gradients_and_reads_nothing",
)
patch(
    When.FIRST_USE,
    "The list of devices in `flex_attention`",
    changes.wrap("torch.nn.attention.flex_attention:_validate_device", _validate_other_devices),
    why="It refuses other names",
    test="device/test_torch_features.py::test_flex_attention",
    waits_for_import=True,
)
