"""The back end for `torch.compile(model, backend="lazytpu")`. PyTorch finds it by entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.variables import builder

from lazytpu.frontend.regions import Region
from lazytpu.frontend.tensor import LazyTPUTensor


def backend(module: torch.fx.GraphModule, examples: Sequence[Any], **options: Any) -> Any:
    """Makes forward and backward one recorded op each. `mark_step()` still does the compiling."""
    return aot_autograd(
        fw_compiler=_compiler("forward", saves=True),
        inference_compiler=_compiler("forward"),
        bw_compiler=_compiler("backward"),
    )(module, examples)


def _compiler(phase: str, saves: bool = False) -> Callable[..., Any]:
    def compile_graph(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        metadata: Any = torch._guards.TracingContext.get().fw_metadata if saves else None
        region = Region(f"compiled.{phase}", module, metadata.num_forward if saves else None)

        def run(args: list[Any]) -> Any:
            return region(args)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compile_graph


def _trace_as_plain_tensors() -> None:
    """Dynamo would take a subclass with `__torch_dispatch__` for an opaque object."""
    variables: Any = builder.VariableBuilder
    for trace_numpy in (False, True):
        variables._type_dispatch_impl(trace_numpy)[LazyTPUTensor] = variables.wrap_tensor
    infer = builder.infer_subclass_type
    builder.infer_subclass_type = lambda x: None if type(x) is LazyTPUTensor else infer(x)  # type: ignore[assignment]
    # AOTAutograd then expects plain gradients too, and asks a subclass to become one.
    LazyTPUTensor.__coerce_same_metadata_as_tangent__ = lambda self, *_: self  # type: ignore[attr-defined]


_trace_as_plain_tensors()
