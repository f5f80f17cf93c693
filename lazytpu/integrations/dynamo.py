"""The back end for `torch.compile(model, backend="lazytpu")`. PyTorch finds it by entry point."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._inductor import config as inductor_config
from torch.autograd import forward_ad
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

from lazytpu.diagnostics import journal
from lazytpu.record.regions.fx_graphs import Region
from lazytpu.record.regions.recomputed_nodes import with_fences
from lazytpu.record.regions.strides import pin_strides
from lazytpu.untraced import untraced

_DROPOUT = torch.ops.aten.native_dropout.default


class _UnlikeEagerError(Exception):
    """AOTAutograd cannot make graphs that do what the user's calls do."""


def backend(module: torch.fx.GraphModule, examples: Sequence[Any], **options: Any) -> Any:
    """Makes forward and backward one recorded op each. `mark_step()` still does the compiling."""
    try:
        with inductor_config.patch(fallback_random=True):  # FX then keeps an unused random op
            compiled = aot_autograd(
                fw_compiler=_compiler("forward", saves=True),
                inference_compiler=_compiler("forward"),
                bw_compiler=_compiler("backward"),
                partition_fn=_partition,
            )(module, examples)
    except (_UnlikeEagerError, AssertionError) as error:  # it asserts that no `.data` is assigned
        journal.plain_region(str(error).partition("\n")[0] or repr(error))
        return _as_written(module)
    as_written = functools.cache(lambda: _as_written(module))

    @untraced
    def run(*args: Any) -> Any:
        # AOTAutograd's graphs would drop a forward-mode tangent.
        return (as_written() if forward_ad._current_level >= 0 else compiled)(*args)

    return run


def _partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not node.users:
            raise _UnlikeEagerError(f"it would drop the draw of {node.target}, which nothing uses")
    try:
        with inductor_config.patch(fallback_random=False):  # or backward would repeat each draw
            return default_partition(joint, *args, **kwargs)
    except (AssertionError, RuntimeError) as error:  # as for an effect beside a checkpoint
        raise _UnlikeEagerError(error) from error


def _as_written(module: torch.fx.GraphModule) -> Callable[..., Any]:
    """The slow path: Dynamo's graph, which has the user's own calls, with eager's autograd."""
    tag = torch.ops.higher_order.tag_activation_checkpoint
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                node.target = _checkpoint if node.target is tag else node.target
            part.recompile()
    return module


def _checkpoint(body: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Outside a trace, Dynamo's tag would compute again with other random bits."""
    context = body.meta.get("_checkpoint_context_fn", checkpoint.noop_context_fn)
    return checkpoint.checkpoint(body, *args, use_reentrant=False, context_fn=context)


def _compiler(phase: str, saves: bool = False) -> Callable[..., Any]:
    def compile_graph(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        dropouts = module.graph.find_nodes(op="call_function", target=_DROPOUT)
        if any(node.args[1] == 1 for node in dropouts):
            raise _UnlikeEagerError("it would draw for a dropout whose rate is 1")
        pin_strides(module, of_inputs=phase == "backward")  # Dynamo guards the forward's
        metadata: Any = torch._guards.TracingContext.get().fw_metadata if saves else None
        function = with_fences(module) if phase == "backward" else module
        saved_from = metadata.num_forward if saves else None
        region = Region(f"compiled.{phase}", module, function, saved_from)

        def run(args: list[Any]) -> Any:
            if not torch._C._len_torch_dispatch_stack():
                return region(args)
            # AOTAutograd's first run has a mode that checks custom ops, and would see the trace.
            with _disable_current_modes():
                return region(args)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compile_graph
