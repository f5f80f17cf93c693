"""The back end for `torch.compile(model, backend="lazytpu")`. PyTorch finds it by entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import _disable_current_modes

from lazytpu.record.regions import Region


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
            if not torch._C._len_torch_dispatch_stack():
                return region(args)
            # AOTAutograd's first run has a mode that refuses a subclass in `torch.cond`.
            with _disable_current_modes():
                return region(args)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compile_graph
