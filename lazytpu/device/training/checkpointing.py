"""Makes `torch.utils.checkpoint` save memory."""

from typing import Any

from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.tape.recomputing import fenced


def _make_frame(init: AnyFunc, frame: Any, recompute: AnyFunc, *args: Any, **kwargs: Any) -> None:
    init(frame, fenced()(recompute), *args, **kwargs)


def _reentrant_backward(backward: AnyFunc, ctx: Any, *grads: Any) -> Any:
    with changes.assigned(ctx, "run_function", fenced()(ctx.run_function)):
        return backward(ctx, *grads)


patch(
    When.FIRST_USE,
    changes.wrap("torch.utils.checkpoint:_CheckpointFrame.__init__", _make_frame),
    changes.wrap("torch.utils.checkpoint:CheckpointFunction.backward", _reentrant_backward),
    why="They say which ops are a recomputation. XLA would otherwise keep the first results",
    test="tape/test_recomputing.py::test_checkpoints_cut_the_temporaries",
)
