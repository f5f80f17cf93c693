"""Makes `torch.utils.checkpoint` save memory."""

from typing import Any

from lazytpu.patching import Function, When, changes, patch
from lazytpu.tape.recomputing import fenced


def _make_frame(init: Function, frame: Any, recompute: Function, *args: Any, **kwargs: Any) -> None:
    init(frame, fenced()(recompute), *args, **kwargs)


def _reentrant_backward(backward: Function, ctx: Any, *grads: Any) -> Any:
    function = ctx.run_function
    try:
        ctx.run_function = fenced()(function)
        return backward(ctx, *grads)
    finally:
        ctx.run_function = function


patch(
    When.FIRST_USE,
    "`torch.utils.checkpoint`: `_CheckpointFrame` and `CheckpointFunction.backward`",
    changes.wrap("torch.utils.checkpoint:_CheckpointFrame.__init__", _make_frame),
    changes.wrap("torch.utils.checkpoint:CheckpointFunction.backward", _reentrant_backward),
    why="They say which ops are a recomputation. XLA would otherwise keep the first results",
    test="tape/test_recomputing.py::test_checkpoints_cut_the_temporaries",
)
