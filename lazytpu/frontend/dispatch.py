"""Where every op on a device tensor arrives, and is sent on by its plan."""

import functools
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu import counters
from lazytpu.frontend import (
    arguments,
    copying,
    fallback,
    foreach,
    geometry,
    missing_barrier,
    mutation,
    recording,
    transfers,
)
from lazytpu.frontend.plans import Args, Kwargs, Plan, Runner, handlers, load_handlers
from lazytpu.frontend.tensor import LazyTPUTensor
from lazytpu.ir.source import capture
from lazytpu.lowering.registry import own_decompositions
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

_plans: dict[int, Plan] = {}  # by id, because an overload hashes in Python
_NO_KWARGS: Kwargs = {}
_clock = counters.clock


@untraced
def dispatch(
    cls: type, func: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    plan = _plans.get(id(func)) or plan_for(func)
    if plan.is_view:
        return plan.run(plan, args, kwargs or _NO_KWARGS)
    if len(types) > 1 and not all(issubclass(kind, LazyTPUTensor) for kind in types):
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
            missing_barrier.review(plan, args)
        result = (state.interceptor or plan.run)(plan, args, kwargs or _NO_KWARGS)
        spent = perf_counter() - _clock.accounted - start
        _clock.recording += spent
        _clock.accounted += spent
    return result


LazyTPUTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment, method-assign]


@untraced
def call(func: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Dispatches without going through C++."""
    return dispatch(LazyTPUTensor, func, (), args, kwargs)


def plan_for(func: OpOverload) -> Plan:
    with state.lock:
        if id(func) not in _plans:
            load_handlers()
            plan = Plan(func)
            plan.run = plan.record = _runner(plan)
            if func in handlers:
                plan.is_view = False
                plan.run = functools.partial(_handle, handlers[func])
            if "device" in plan.numeric_by_name and not plan.is_view:
                plan.run = functools.partial(_on_requested_device, plan.run)
            _plans[id(func)] = plan
        return _plans[id(func)]


def _runner(plan: Plan) -> Runner:
    func = plan.func
    if plan.rule is not None or func in own_decompositions():
        return recording.record
    if plan.has_kernel("CompositeImplicitAutograd"):
        return _decompose  # these arrive whole only under inference_mode, or inside a trace
    if torch.Tag.inplace_view in func.tags:
        return geometry.view_in_place
    if func in geometry.UNDECLARED_VIEWS or (func.is_view and func.namespace in ("aten", "prims")):
        plan.is_view = True
        if func in geometry.ALIASES:
            return geometry.alias
        absolute = func in geometry.ABSOLUTE_VIEWS or func.namespace == "prims"
        return geometry.absolute_view if absolute else geometry.view
    if plan.name.startswith("aten._foreach_") and not plan.outs:
        return functools.partial(foreach.record_foreach, call)
    if func.namespace != "aten":
        return recording.record if func.namespace == "prims" else fallback.run_custom_op
    twin = mutation.functional_twin(func)
    if twin is None:
        return recording.record
    plan.functional = plan_for(twin)
    return mutation.record_out if plan.outs else mutation.record_in_place


def _decompose(plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    return plan.func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _handle(handler: Callable[..., Any], plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    result = handler(*args, **kwargs)
    return plan.record(plan, args, kwargs) if result is NotImplemented else result


def _on_requested_device(run: Runner, plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    """Serves calls such as `zeros_like(x, device="cpu")`, which need only the metadata of `x`."""
    transfers.refuse_layout(kwargs.get("layout"))
    device, name = kwargs.get("device"), plan.func.overloadpacket.__name__
    if device is None or copying.is_ours(device) or not ("_like" in name or "new_" in name):
        return run(plan, args, kwargs)

    def elsewhere(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    return plan.func(*arguments.map_tensors(elsewhere, args, {})[0], **kwargs)
