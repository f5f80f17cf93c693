"""Where every op on a device tensor arrives, and is sent on by its dispatch entry."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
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
    custom_ops,
    dispatch_table,
    geometry,
    mutation,
    recording,
    transfers,
)
from lazytpu.record.composites import foreach
from lazytpu.record.dispatch_table import (
    Args,
    DispatchEntry,
    Kwargs,
    Runner,
    handlers,
    load_handlers,
)
from lazytpu.record.sparse import calls as sparse_calls
from lazytpu.record.tensor import DeviceParameter, LazyTPUTensor
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

_entries = dispatch_table.known
_NO_KWARGS: Kwargs = {}
_OURS = (DeviceParameter, LazyTPUTensor)  # the usual pair, in the order that PyTorch gives it
_clock = counters.clock
_SPARSE = object()
#: It is called in place of each entry's own runner, in the debug mode and inside a custom op.
interceptor: Runner | None = None


@contextlib.contextmanager
def intercepting(runner: Runner | None) -> Iterator[None]:
    global interceptor
    outer, interceptor = interceptor, runner
    try:
        yield
    finally:
        interceptor = outer


@untraced
def dispatch(
    cls: type, func: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    entry = _entries.get(id(func)) or entry_for(func)
    if entry.is_view:
        return entry.run(entry, args, kwargs or _NO_KWARGS)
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
            barrier_policy.review(entry, args)
        try:
            result = (interceptor or entry.run)(entry, args, kwargs or _NO_KWARGS)
        except transfers.SparseCallError:  # this way, dense calls pay nothing to look for one
            result = _SPARSE
        if result is _SPARSE:
            result = sparse_calls.run(func, *args, **(kwargs or _NO_KWARGS))
        spent = perf_counter() - _clock.accounted - start
        _clock.recording += spent
        _clock.accounted += spent
    return result


LazyTPUTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment, method-assign]


@untraced
def call(func: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Dispatches without going through C++."""
    return dispatch(LazyTPUTensor, func, (), args, kwargs)


def entry_for(func: OpOverload) -> DispatchEntry:
    with state.lock:
        if id(func) not in _entries:
            load_handlers()
            entry = DispatchEntry(func)
            entry.run = entry.record = _runner(entry)
            if handle := handlers.get(func) or handlers.get(entry.name):
                entry.is_view = False
                entry.run = functools.partial(_handle, handle)
            if "device" in entry.numeric_by_name and not entry.is_view:
                entry.run = functools.partial(_on_requested_device, entry.run)
            _entries[id(func)] = entry
        return _entries[id(func)]


def _runner(entry: DispatchEntry) -> Runner:
    func = entry.func
    if entry.rule is not None or func in own_decompositions():
        return recording.record
    if entry.has_kernel("CompositeImplicitAutograd"):
        return _decompose  # these arrive whole only under inference_mode, or inside a trace
    if torch.Tag.inplace_view in func.tags:
        return geometry.view_in_place
    if func in geometry.UNDECLARED_VIEWS or (func.is_view and func.namespace in ("aten", "prims")):
        entry.is_view = True
        if func in geometry.ALIASES:
            return geometry.alias
        absolute = func in geometry.ABSOLUTE_VIEWS or func.namespace == "prims"
        return geometry.absolute_view if absolute else geometry.view
    if entry.name.startswith("aten._foreach_") and not entry.outs:
        return functools.partial(foreach.record_foreach, call)
    if func.namespace != "aten":
        is_prim = func.namespace == "prims"
        return recording.record if is_prim else functools.partial(custom_ops.run, intercepting)
    twin = mutation.functional_twin(func)
    if twin is None:
        return recording.record
    entry.functional = entry_for(twin)
    return mutation.record_out if entry.outs else mutation.record_in_place


def _decompose(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    return entry.func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _handle(handler: Callable[..., Any], entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    result = handler(*args, **kwargs)
    return entry.record(entry, args, kwargs) if result is NotImplemented else result


def _on_requested_device(run: Runner, entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    """Serves calls such as `zeros_like(x, device="cpu")`, which need only the metadata of `x`."""
    transfers.refuse_layout(kwargs.get("layout"))
    device, name = kwargs.get("device"), entry.func.overloadpacket.__name__
    if device is None or copying.is_ours(device) or not ("_like" in name or "new_" in name):
        return run(entry, args, kwargs)

    def elsewhere(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    return entry.func(*arguments.map_tensors(elsewhere, args, {})[0], **kwargs)
