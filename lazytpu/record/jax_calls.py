"""`call_jax`: a JAX function as one op of the step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.ir import Layout, Op, dtypes
from lazytpu.ir.bodies import CALL_JAX
from lazytpu.record import arguments, bodies
from lazytpu.record.tensor import DEVICE
from lazytpu.runtime import jax_functions
from lazytpu.runtime.jax_functions import Function, Lowered, Spec
from lazytpu.untraced import untraced

_ARRAY = object()


@untraced
def call_jax(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a JAX function or a Pallas kernel on device tensors, inside the step's program.

    Arguments and results may be nested. `fn` gets an array for each tensor, and gradients flow
    through it. As under `jax.jit`, it is traced once for each set of shapes and dtypes.
    """
    if not callable(fn):
        raise TypeError(f"call_jax() takes a function first, not {type(fn).__name__}")
    leaves, tree = jax_functions.flatten((args, kwargs))
    leaves = [torch.tensor(x, device=DEVICE) if isinstance(x, np.ndarray) else x for x in leaves]
    tensors = [arguments.on_device(x) for x in leaves if isinstance(x, torch.Tensor)]
    floats = [float(x) for x in leaves if isinstance(x, float)]
    x64 = jax_functions.needs_x64([_name(x.dtype) for x in tensors])
    specs, platform = tuple(map(_spec, tensors)), barrier.executor.target.platform
    call = _with_moving_floats(_Flat.of(fn, tree, leaves, float), specs, len(floats), x64, platform)
    if call is None:
        call = _prepared(_Flat.of(fn, tree, leaves), specs, 0, x64, platform)
        floats = []
    return call.tree.unflatten(_CallJax.apply(call, floats, *tensors))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _spec(x: torch.Tensor) -> Spec:
    return Spec(tuple(x.shape), _name(x.dtype))


@dataclasses.dataclass(frozen=True)
class _Flat:
    """The user's function, taking first its moving floats and then its tensors."""

    fn: Function
    tree: Any
    leaves: tuple[Any, ...]
    """Each is a type and a value, since `1 == 1.0 == True`."""

    @classmethod
    def of(cls, fn: Function, tree: Any, leaves: Sequence[Any], *moving: type) -> "_Flat":
        def described(x: Any) -> tuple[Any, ...]:
            if isinstance(x, (torch.Tensor, *moving)):
                return isinstance(x, torch.Tensor), _ARRAY
            return (repr(x) if isinstance(x, float) else type(x)), x

        made = cls(fn, tree, tuple(map(described, leaves)))
        try:
            hash(made)
        except TypeError as error:
            raise TypeError(
                f"call_jax() takes tensors and hashable values, but got an {error}"
            ) from None
        return made

    def __call__(self, *arrays: Any) -> Any:
        count = self.leaves.count((False, _ARRAY))
        sources = {False: iter(arrays[:count]), True: iter(arrays[count:])}
        leaves = [next(sources[kind]) if x is _ARRAY else x for kind, x in self.leaves]
        args, kwargs = self.tree.unflatten(leaves)
        return self.fn(*args, **kwargs)


class _Call:
    """One function at one set of types."""

    def __init__(
        self, fn: Function, tensors: tuple[Spec, ...], floats: int, x64: bool, platform: str
    ) -> None:
        self.fn, self.floats, self.x64, self.platform = fn, floats, x64, platform
        number = Spec((), "float64" if x64 else "float32", is_weak=True)
        lower = functools.cache(
            lambda on: jax_functions.lower(fn, [number] * floats + [*tensors], on, x64)
        )
        lowered: Lowered = lower(platform)
        self.tree, results = lowered.tree, list(map(_layout, lowered.results))

        def make() -> Op:
            foreign = Foreign(
                getattr(getattr(fn, "fn", fn), "__name__", "function"), platform, lower
            )
            operands = list(map(_layout, tensors))
            return bodies.holder(
                CALL_JAX, operands, [0.0] * floats, results, foreign, _layout(number).dtype
            )

        # By its text, so that a lambda which is made anew at each step is one op.
        self.op = bodies.interned((CALL_JAX, lowered.name, floats), make)


@dataclasses.dataclass(frozen=True, eq=False)
class Foreign:
    name: str
    platform: str
    """The one in use when it was called."""
    lowered_for: Callable[[str], Lowered]

    def __repr__(self) -> str:
        return self.name


def _layout(spec: Spec) -> Layout:
    dtype = getattr(torch, spec.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise LazyTPUError(f"call_jax() cannot return an array of dtype {spec.dtype}")
    return Layout.contiguous(spec.shape, dtype)


_prepared = functools.lru_cache(maxsize=256)(_Call)


@functools.lru_cache(maxsize=256)
def _with_moving_floats(
    fn: Function, tensors: tuple[Spec, ...], floats: int, x64: bool, platform: str
) -> _Call | None:
    """None if the function needs the values of its floats, as one that branches on them does."""
    try:
        return _Call(fn, tensors, floats, x64, platform) if floats else None
    except Exception:  # if the floats are not its cause, it comes again
        return None


class _CallJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, floats: list[float], *tensors: torch.Tensor) -> Any:
        results = bodies.record(call.op, tensors, floats)
        ctx.call, ctx.floats = call, floats
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in results if not dtypes.is_inexact(x.dtype)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        call, saved, wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[2:]
        given = {i: grad for i, grad in enumerate(grads) if grad is not None}
        learners = tuple(call.floats + i for i, is_wanted in enumerate(wanted) if is_wanted)
        fn = jax_functions.pullback(call.fn, call.floats + len(saved), learners, tuple(given))
        tensors = [*saved, *given.values()]
        back = _prepared(fn, tuple(map(_spec, tensors)), call.floats, call.x64, call.platform)
        found = iter(_CallJax.apply(back, ctx.floats, *tensors))
        return None, None, *(next(found) if is_wanted else None for is_wanted in wanted)
