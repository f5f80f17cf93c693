"""Sees PyTorch's functions as they are called, for what goes on beside the tape.

Ops on CPU tensors, and the copies to and from the device, become live calls.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor
from lazytpu.replay.guards.survey import Survey
from lazytpu.replay.live import Invocation, Role
from lazytpu.replay.observing import floats
from lazytpu.replay.observing.floats import Tracked
from lazytpu.replay.observing.recorder import Begun, Recorder
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.tape import state

#: The guards cover what these say.
_OF_THE_FORM = {
    *("__hash__", "__len__", "dim", "element_size", "get_device", "ndimension", "nelement"),
    *("is_complex", "is_conj", "is_contiguous", "is_floating_point", "is_inference", "is_neg"),
    *("numel", "size", "stride"),
}
_COPIES = ("copy_", "cpu", "to", "type_as")
_FROM_DATA = ("as_tensor", "asarray", "tensor")
#: The shapes of their results depend on values.
_SELECTING = (
    *("__getitem__", "argwhere", "bincount", "masked_select", "nonzero", "repeat_interleave"),
    *("unique", "_unique", "where", "_pack", "arange", "range"),
)
#: A float decides the shapes of their results.
_SIZING = ("arange", "range", "upsample", "_upsample", "fractional")


class HostOps(TorchFunctionMode):
    def __init__(self, recorder: Recorder, survey: Survey, is_watching: Callable[[], bool]) -> None:
        super().__init__()
        self._recorder, self._is_watching = recorder, is_watching
        given = [x.value for x in survey.objects.values() if _is_host(x.value)]
        self._given_memory = set(map(_memory, given))
        #: That of the CPU tensors whose values may be others on the next call.
        self._varying_memory = set(self._given_memory)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        name = getattr(func, "__name__", "")
        if not recorder.is_listening or name in _OF_THE_FORM:
            return func(*args, **kwargs)
        leaves = list(_leaves((args, kwargs)))
        hosts, tracked = list(filter(_is_host, leaves)), [x for x in leaves if type(x) is Tracked]
        devices = [x for x in leaves if isinstance(x, LazyTPUTensor)]
        if not self._is_watching() and not any(map(recorder.registry.find, hosts)):
            return func(*args, **kwargs)
        role = _role(name, args, kwargs, hosts, devices)
        if role is None and not (hosts or tracked):
            return func(*args, **kwargs)
        invocation = Invocation(func, args, kwargs, role or Role.UPLOAD)
        if role is None or not (hosts or devices or name in _FROM_DATA):
            return self._on_either_side(
                invocation, name, hosts, tracked, may_be_host=role is not None
            )
        return self._live(invocation, name, hosts, bool(tracked))

    def _on_either_side(
        self,
        call: Invocation,
        name: str,
        hosts: list[Any],
        tracked: list[Tracked],
        may_be_host: bool,
    ) -> Any:
        """An op on the device, or a factory, whose result alone shows where it ran."""
        recorder = self._recorder
        with recorder.working():
            recorder.randomness.check() if may_be_host else None
            for tensor in hosts:
                if recorder.registry.find(tensor):
                    recorder.pin_contents(tensor, _memory(tensor) in self._varying_memory)
        result = _run(call)
        if may_be_host and _is_host(result) and recorder.is_listening:
            with recorder.working():
                return self._finish(recorder.begin(call), result, name, bool(tracked))
        for number in tracked:
            is_followed = isinstance(result, torch.Tensor | tuple | list | None)
            recorder.passed(number) if is_followed and not name.startswith(
                _SIZING
            ) else number.pinned()
        return result

    def _live(self, call: Invocation, name: str, hosts: list[Any], has_tracked: bool) -> Any:
        recorder, begun = self._recorder, None
        with recorder.working():
            if name == "__get__" and not isinstance(result := _run(call), torch.Tensor):
                return result
            if any(tensor.requires_grad for tensor in hosts) and torch.is_grad_enabled():
                raise NotReplayableError("it computes gradients on the CPU")
            recorder.randomness.check()
            before = [_version(tensor) for tensor in hosts]
            varies = has_tracked or not self._varying_memory.isdisjoint(map(_memory, hosts))
            begun = recorder.begin(call)
        if begun is None:
            return _run(call)
        length, recorder.is_busy = len(state.tape.entries), True
        try:
            result = _run(call)
        except BaseException:
            recorder.refusal = NotReplayableError("an op on the CPU, or a read, raised an error")
            raise
        finally:
            recorder.is_busy = False
        with recorder.working():
            if call.role is Role.UPLOAD and len(state.tape.entries) != length:
                raise NotReplayableError(f"it mixes the CPU and the device in `{name}`")
            written = [x for x, old in zip(hosts, before, strict=True) if _is_written(x, old, name)]
            varies |= call.role is Role.READ
            result = self._finish(begun, result, name, varies, written)
            target = recorder.registry.find(call.args[0]) if name == "copy_" else None
            recorder.is_committed |= not self._given_memory.isdisjoint(map(_memory, written))
            recorder.is_committed |= target is not None and isinstance(call.args[0], LazyTPUTensor)
        return result

    def _finish(self, begun: Begun, result: Any, name: str, varies: bool, written: Any = ()) -> Any:
        recorder = self._recorder
        varies |= recorder.randomness.pass_over()
        if varies:
            changed = filter(_is_host, (*written, *_leaves(result)))
            self._varying_memory.update(map(_memory, changed))
        begun.call.may_differ = varies and name.startswith(_SELECTING) and not recorder.is_committed
        return recorder.end(begun, result, varies, may_track=varies)


def _role(name: str, args: Any, kwargs: Any, hosts: list[Any], devices: list[Any]) -> Role | None:
    """`None` for an op that the tape records."""
    if not devices:
        return Role.UPLOAD
    if name == "item" or name == "cpu":
        return Role.READ
    if name not in _COPIES or not args:
        return None
    if name == "copy_":
        return None if not hosts else Role.READ if _is_host(args[0]) else Role.PLACE
    if _is_host(args[0]):
        return Role.PLACE
    targets = [x for x in (*args[1:], kwargs.get("device")) if isinstance(x, str | torch.device)]
    is_leaving = any(not str(target).startswith(DEVICE_TYPE) for target in targets)
    return Role.READ if hosts or is_leaving else None


def _run(call: Invocation) -> Any:
    args, kwargs = floats.replaced((call.args, call.kwargs), lambda number: number.raw)
    return call.function(*args, **kwargs)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _is_host(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and not isinstance(value, LazyTPUTensor)


def _memory(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _is_written(tensor: torch.Tensor, version: int | None, name: str) -> bool:
    is_in_place = name.endswith("_") and (
        not name.endswith("__") or name.startswith(("__i", "__set"))
    )
    return is_in_place if version is None or name == "__set__" else _version(tensor) != version
