"""Lets Dynamo trace device tensors, and keeps `torch.compile` from giving them to Inductor."""

import functools
from typing import Any

import torch

from lazytpu.device import libraries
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


def patch() -> None:
    libraries.amend("torch._dynamo", _trace_as_plain_tensors)
    libraries.amend("torch.nn.attention.flex_attention", _accept_in_flex_attention)
    _stand_in_for_inductor()
    for op in filter(None, map(torch._ops._higher_order_ops.get, _CONTROL_FLOW)):
        op.py_impl(LazyTPUTensor)(op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd])


def _trace_as_plain_tensors(dynamo: Any) -> None:
    """Dynamo would take a subclass with `__torch_dispatch__` for an opaque object."""
    builder = dynamo.variables.builder
    variables = builder.VariableBuilder
    for trace_numpy in (False, True):
        variables._type_dispatch_impl(trace_numpy)[LazyTPUTensor] = variables.wrap_tensor
    infer = builder.infer_subclass_type
    builder.infer_subclass_type = lambda x: None if type(x) is LazyTPUTensor else infer(x)
    # AOTAutograd then expects plain gradients too, and asks a subclass to become one.
    LazyTPUTensor.__coerce_same_metadata_as_tangent__ = lambda self, *_: self  # type: ignore[attr-defined]


def _stand_in_for_inductor() -> None:
    """Inductor, the default back end, has no code generator for this device."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    @functools.wraps(inductor)
    def compile_graph(
        self: Any, module: torch.fx.GraphModule, examples: Any, **options: Any
    ) -> Any:
        values = (node.meta.get("example_value") for node in module.graph.nodes)
        if any(isinstance(x, torch.Tensor) and x.device.type == DEVICE_TYPE for x in values):
            return torch._dynamo.lookup_backend(DEVICE_TYPE)(module, examples)
        return inductor(self, module, examples, **options)

    wrapper.__call__ = compile_graph


def _accept_in_flex_attention(module: Any) -> None:
    validate = module._validate_device

    def validate_others(query: torch.Tensor, *rest: torch.Tensor) -> None:
        if query.device.type != DEVICE_TYPE:
            validate(query, *rest)

    module._validate_device = validate_others
