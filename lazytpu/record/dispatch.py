"""Where every op on a device tensor arrives, and is sent on by its route."""

import functools
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu import counters
from lazytpu.ir.source import capture
from lazytpu.lowering.registry import own_decompositions
from lazytpu.record import (
    arguments,
    barrier_policy,
    copying,
    fallback,
    geometry,
    mutation,
    recording,
    routes,
    transfers,
)
from lazytpu.record.composites import foreach
from lazytpu.record.routes import Args, Kwargs, Route, Runner, handlers, load_handlers
from lazytpu.record.tensor import DeviceParameter, LazyTPUTensor
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

_routes = routes.known
_NO_KWARGS: Kwargs = {}
_OURS = (DeviceParameter, LazyTPUTensor)  # the usual pair, in the order that PyTorch gives it
_clock = counters.clock
#: The debug mode's, which is then called in place of each route's own runner.
interceptor: Runner | None = None


@untraced
def dispatch(
    cls: type, func: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    route = _routes.get(id(func)) or route_for(func)
    if route.is_view:
        return route.run(route, args, kwargs or _NO_KWARGS)
    if (
        len(types) > 1
        and types != _OURS
        and not all(issubclass(kind, LazyTPUTensor) for kind in types)
    ):
        return NotImplemented  # another subclass wraps us, and goes first
    with state.lock:
        start = perf_counter() - _clock.accounted
        try:
            caller = sys._getframe(1)
        except ValueError:  # a thread of C++'s own
            caller = None
        state.source = capture(caller)
        tape = state.tape
        if len(tape.entries) >= tape.review_at:
            barrier_policy.review(route, args)
        result = (interceptor or route.run)(route, args, kwargs or _NO_KWARGS)
        spent = perf_counter() - _clock.accounted - start
        _clock.recording += spent
        _clock.accounted += spent
    return result


LazyTPUTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment, method-assign]


@untraced
def call(func: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Dispatches without going through C++."""
    return dispatch(LazyTPUTensor, func, (), args, kwargs)


def route_for(func: OpOverload) -> Route:
    with state.lock:
        if id(func) not in _routes:
            load_handlers()
            route = Route(func)
            route.run = route.record = _runner(route)
            if func in handlers:
                route.is_view = False
                route.run = functools.partial(_handle, handlers[func])
            if "device" in route.numeric_by_name and not route.is_view:
                route.run = functools.partial(_on_requested_device, route.run)
            _routes[id(func)] = route
        return _routes[id(func)]


def _runner(route: Route) -> Runner:
    func = route.func
    if route.rule is not None or func in own_decompositions():
        return recording.record
    if route.has_kernel("CompositeImplicitAutograd"):
        return _decompose  # these arrive whole only under inference_mode, or inside a trace
    if torch.Tag.inplace_view in func.tags:
        return geometry.view_in_place
    if func in geometry.UNDECLARED_VIEWS or (func.is_view and func.namespace in ("aten", "prims")):
        route.is_view = True
        if func in geometry.ALIASES:
            return geometry.alias
        absolute = func in geometry.ABSOLUTE_VIEWS or func.namespace == "prims"
        return geometry.absolute_view if absolute else geometry.view
    if route.name.startswith("aten._foreach_") and not route.outs:
        return functools.partial(foreach.record_foreach, call)
    if func.namespace != "aten":
        return recording.record if func.namespace == "prims" else fallback.run_custom_op
    twin = mutation.functional_twin(func)
    if twin is None:
        return recording.record
    route.functional = route_for(twin)
    return mutation.record_out if route.outs else mutation.record_in_place


def _decompose(route: Route, args: Args, kwargs: Kwargs) -> Any:
    return route.func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _handle(handler: Callable[..., Any], route: Route, args: Args, kwargs: Kwargs) -> Any:
    result = handler(*args, **kwargs)
    return route.record(route, args, kwargs) if result is NotImplemented else result


def _on_requested_device(run: Runner, route: Route, args: Args, kwargs: Kwargs) -> Any:
    """Serves calls such as `zeros_like(x, device="cpu")`, which need only the metadata of `x`."""
    transfers.refuse_layout(kwargs.get("layout"))
    device, name = kwargs.get("device"), route.func.overloadpacket.__name__
    if device is None or copying.is_ours(device) or not ("_like" in name or "new_" in name):
        return run(route, args, kwargs)

    def elsewhere(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    return route.func(*arguments.map_tensors(elsewhere, args, {})[0], **kwargs)
