"""`call_jax`: a JAX function as one op of the step."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.ir import Layout, Op, dtypes
from lazytpu.ir.bodies import CALL_JAX
from lazytpu.lru import LRU
from lazytpu.record import arguments, tracing
from lazytpu.record.control_flow import bodies
from lazytpu.record.tensor import DEVICE
from lazytpu.runtime import closures, jax_functions
from lazytpu.runtime.jax_functions import JaxTrace, Lowered, Spec
from lazytpu.untraced import untraced

#: Traced calls. `False` marks a function that needs its floats' values, and is traced for each.
_calls: LRU[Any] = LRU(capacity=256)


@untraced
def call_jax(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a JAX function or a Pallas kernel on device tensors, inside the step's program.

    Arguments and results may be nested. `fn` gets an array for each tensor, and gradients flow
    through it. It sees its closure and its globals as they are at this call, in backward too.
    """
    if not callable(fn):
        raise TypeError(f"call_jax() takes a function first, not {type(fn).__name__}")
    leaves, tree = jax_functions.flatten((args, kwargs))
    leaves = [torch.tensor(x, device=DEVICE) if isinstance(x, np.ndarray) else x for x in leaves]
    tensors = [arguments.on_device(x) for x in leaves if isinstance(x, torch.Tensor)]
    floats = [float(x) for x in leaves if isinstance(x, float)]
    try:
        hash((tree, *leaves))
    except TypeError as error:
        message = f"call_jax() takes tensors and hashable values, but got an {error}"
        raise TypeError(message) from None
    call = floats and _prepared(fn, tree, leaves, tensors, len(floats))
    if not call:
        call, floats = _prepared(fn, tree, leaves, tensors, 0), []
    return call.trace.tree.unflatten(call.apply(floats, tensors))


def _prepared(
    fn: Any, tree: Any, leaves: list[Any], tensors: Sequence[torch.Tensor], floats: int
) -> Any:
    """Traces `fn`, with any `floats` as leading arrays. `False` if it needs their values."""
    is_float = [bool(floats) and isinstance(x, float) for x in leaves]
    positions = [i for i, x in enumerate(is_float) if x]
    positions += [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    traced = dict.fromkeys(positions)
    static = [*(dict(enumerate(leaves)) | traced).values()]
    x64 = jax_functions.needs_x64([_name(x.dtype) for x in tensors])
    specs = [Spec((), "float64" if x64 else "float32", is_weak=True)] * floats
    specs += [Spec(tuple(x.shape), _name(x.dtype)) for x in tensors]

    def flat(*arrays: Any) -> Any:
        filled = dict(enumerate(static)) | dict(zip(positions, arrays, strict=True))
        args, kwargs = tree.unflatten(filled.values())
        return fn(*args, **kwargs)

    # `jit` learns what a function reads by watching it run, and a debugger may stop in it.
    state = None if sys.gettrace() else closures.fingerprint((fn, static))
    key = state, tree, (*positions,), (*specs,), x64, jax_functions.settings()
    if state is not None and (known := _calls.get(key)) is not None:
        return known
    call: Any = False
    # If the floats are not the cause of an error, it comes again without them.
    with contextlib.suppress(*[Exception] * bool(floats)):
        call = _Call(getattr(fn, "__name__", "function"), JaxTrace(flat, specs, x64), floats)
    if state is not None and state == closures.fingerprint((fn, static)):
        _calls.put(key, call)
    return call


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Call:
    """One trace, and those of its gradients."""

    def __init__(self, name: str, trace: JaxTrace, floats: int) -> None:
        self._name, self.trace, self._floats = name, trace, floats
        self._results = list(map(_layout, trace.results))
        self._pullbacks: dict[Any, tuple[_Call | None, list[int]]] = {}

    def op(self) -> Op:
        trace, floats, platform = self.trace, self._floats, barrier.executor.target.platform

        def make() -> Op:
            operands = list(map(_layout, trace.arguments[floats:]))
            foreign = Foreign(self._name, platform, trace.lowered)
            number = torch.float64 if trace.x64 else torch.float32
            return bodies.holder(CALL_JAX, operands, [0.0] * floats, self._results, foreign, number)

        # By its text, so that equal traces are one op.
        return tracing.interned((CALL_JAX, trace.lowered(platform).name, floats), make)

    def apply(self, floats: list[float], tensors: Sequence[torch.Tensor]) -> Any:
        results = _CallJax.apply(self, floats, *tensors)
        outputs = [i for i, x in enumerate(results) if x.requires_grad]
        if outputs and self.trace.has_rules:
            # Custom rules must see their closures as they are now. An error can wait for backward.
            with contextlib.suppress(Exception):
                self.pullback([x.requires_grad for x in tensors], outputs)
        return results

    def pullback(
        self, wanted: Sequence[bool], outputs: Sequence[int]
    ) -> tuple["_Call | None", list[int]]:
        """The backward call, and which wanted inputs it has gradients for: those in use."""
        if (key := (tuple(wanted), tuple(outputs))) not in self._pullbacks:
            used = self.trace.sources(outputs)[self._floats :]
            learners = [i for i, pair in enumerate(zip(wanted, used, strict=True)) if all(pair)]
            positions, call = [self._floats + i for i in learners], None
            if learners:
                call = _Call("backward", self.trace.pullback(positions, outputs), self._floats)
            self._pullbacks[key] = call, learners
        return self._pullbacks[key]


@dataclasses.dataclass(frozen=True, eq=False)
class Foreign:
    name: str
    platform: str
    """The platform in use when the function was called."""
    lowered_for: Callable[[str], Lowered]

    def __repr__(self) -> str:
        return self.name


def _layout(spec: Spec) -> Layout:
    dtype = getattr(torch, spec.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise LazyTPUError(f"call_jax() cannot return an array of dtype {spec.dtype}")
    return Layout.contiguous(spec.shape, dtype)


class _CallJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, floats: list[float], *tensors: torch.Tensor) -> Any:
        results = bodies.record(call.op(), tensors, floats)
        ctx.call, ctx.floats = call, floats
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in results if not dtypes.is_inexact(x.dtype)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        wanted = ctx.needs_input_grad[2:]
        given = {i: grad for i, grad in enumerate(grads) if grad is not None}
        back, learners = ctx.call.pullback(wanted, list(given))
        results = back.apply(ctx.floats, [*ctx.saved_tensors, *given.values()]) if back else ()
        found = dict(zip(learners, results, strict=True))
        return None, None, *map(found.get, range(len(wanted)))
