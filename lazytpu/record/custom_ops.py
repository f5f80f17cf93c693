"""Ops from `torch.library` that have no rule.

A kernel that is written in Python for every device is run on the device's tensors, so that its ops
are recorded like any others. Only running it shows whether it needs the host after all, as for
NumPy. Then its writes and draws are undone, and it is a fallback from there on.
"""

import contextlib
import re
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from lazytpu import settings
from lazytpu.errors import LazyTPUError
from lazytpu.ir.op import substitute
from lazytpu.record import arguments, fallback, rng
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs, Runner
from lazytpu.record.host import cpu_dispatch
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE, LazyTPUTensor
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

_C: Any = torch._C
_Key = _C.DispatchKey
#: PyTorch's own namespaces whose ops have composite kernels, which run on the device.
_MADE_OF_OTHER_OPS = ("torch_nn", "_c10d_functional", "_dtensor")
_FOR_EVERY_DEVICE = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd")
_AUTOCAST = (_Key.AutocastPrivateUse1, _Key.AutocastCPU)
_AUTOGRAD = (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.AutogradNestedTensor)
_COPIES = ("aten._to_copy.default", "aten.copy_.default")
#: How kernels, NumPy and C++ extensions say that a tensor is in the wrong place.
_ABOUT_THE_DEVICE = re.compile(r"(?i)cpu|cuda|gpu|device|lazytpu|data pointer|not allocated")

Intercepting = Callable[[Runner], contextlib.AbstractContextManager[None]]


def run(intercepting: Intercepting, entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    if entry.func.namespace == "c10d":
        raise LazyTPUError(
            "this process group does not take tensors on the device. Make it with the back end "
            '"lazytpu", which takes CPU tensors too, or move the tensor to the CPU.'
        )
    if entry.func.namespace in _MADE_OF_OTHER_OPS and not entry.has_kernel("PrivateUse1"):
        return entry.func._op_dk(_Key.CompositeExplicitAutograd, *args, **kwargs)
    if entry.has_kernel("PrivateUse1"):
        with _callers_modes(entry):
            return entry.func._op_dk(_Key.PrivateUse1, *args, **kwargs)
    key, kind = _python_kernel(entry), _kind_of_call(args, kwargs)
    reason = entry.find(kind) if key else "it has no lowering"
    if reason is None:
        attempt = _Attempt()
        try:
            with attempt.running(args, kwargs), intercepting(attempt), _callers_modes(entry):
                result = entry.func._op_dk(key, *args, **kwargs)
        except Exception as error:
            if not (attempt.wants_address or attempt.is_about_the_device(error)):
                raise
            summary = str(error).partition("\n")[0][:200]
            reason = f"on the device its kernel raises {type(error).__name__}: {summary}"
        if attempt.wants_address:
            reason = "its kernel asks for a tensor's address"
        if reason is None:
            return attempt.finish(entry, result)
        attempt.undo()
    with _autocast_on_cpu(entry):
        result = fallback.run_on_cpu(entry, args, kwargs, reason)
    if key:
        entry.remember(kind, reason)
    return result


def refuse_address() -> None:
    """Addresses on the device are made up, so a kernel that used one would crash the process."""
    if _attempts and state.lock._is_owned():  # type: ignore[attr-defined]
        _attempts[-1].wants_address = True  # the kernel may catch the error
        raise LazyTPUError("a tensor on the device has no address")


def _python_kernel(entry: DispatchEntry) -> Any:
    """The dispatch key of a kernel that may run here. One in C++ could do anything to a tensor."""
    name = entry.func.name().replace("::", "/")
    for key in (*_FOR_EVERY_DEVICE, *["CUDA"] * settings.gpu_script.is_running):
        if f"{name}/{key}" in torch.library._impls and entry.has_kernel(key):
            return getattr(_Key, key)
    return None


def _kind_of_call(args: Args, kwargs: Kwargs) -> Hashable:
    """What a kernel is likely to choose its way by."""

    def kind(value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.is_cpu
        return value if isinstance(value, bool | str | torch.dtype) else type(value)

    return *map(kind, args), *kwargs, *map(kind, kwargs.values())


def _callers_exclusions(entry: DispatchEntry) -> Any:
    """The dispatch keys that a kernel would find off. `__torch_dispatch__` runs with more off."""
    excluded = _C._dispatch_tls_local_exclude_set()
    with contextlib.suppress(RuntimeError), _C._RestorePythonTLSSnapshot():  # if there is one
        excluded = _C._dispatch_tls_local_exclude_set()
    if entry.has_kernel("AutocastPrivateUse1"):  # a rule casts the operands, and then turns it off
        return excluded | _C.DispatchKeySet(_Key.AutocastPrivateUse1)
    return excluded


@contextlib.contextmanager
def _callers_modes(entry: DispatchEntry) -> Iterator[None]:
    """As on the CPU, autocast sees a kernel's ops, and so does autograd if it has no formula."""
    excluded = _callers_exclusions(entry)
    has_formula = entry.has_kernel("Autograd") or entry.has_kernel("AutogradPrivateUse1")
    with cpu_dispatch():
        for key in (*_AUTOCAST, _Key.ADInplaceOrView, *(() if has_formula else _AUTOGRAD)):
            _C._dispatch_tls_set_dispatch_key_excluded(key, excluded.has(key))
        yield


def _autocast_on_cpu(entry: DispatchEntry) -> contextlib.AbstractContextManager[Any]:
    if _callers_exclusions(entry).has(_Key.AutocastPrivateUse1):
        return contextlib.nullcontext()
    return torch.autocast("cpu", torch.get_autocast_dtype(DEVICE_TYPE), cache_enabled=False)


class _Attempt:
    """One run of a kernel on the device. It is the interceptor of the kernel's ops."""

    def __init__(self) -> None:
        self.wants_address = self._has_downloaded = self._is_round_trip = False
        self._start = time.perf_counter()
        self._draws, self._cpu_random = rng.stream.draws, torch.default_generator.get_state()
        #: For each storage that the kernel has written, one that holds its earlier value.
        self._saved: dict[Storage, Storage] = {}
        self._op_error: str | None = None

    @contextlib.contextmanager
    def running(self, args: Args, kwargs: Kwargs) -> Iterator[None]:
        for tensor in arguments.tensors_in(args, *kwargs.values()):
            if isinstance(tensor, LazyTPUTensor):  # or a C++ extension would get a null pointer
                _C._set_throw_on_mutable_data_ptr(tensor)
        _attempts.append(self)
        try:
            yield
        finally:
            _attempts.pop()

    def __call__(self, entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
        if entry.schema.is_mutable and not state.tape.tracing:
            for tensor in fallback.written_by(entry, args, kwargs):
                if isinstance(tensor, LazyTPUTensor):
                    for attempt in _attempts:
                        attempt._save(tensor._ref[0])
        try:
            result = entry.run(entry, args, kwargs)
        except Exception as error:
            self._op_error = str(error)
            raise
        if entry.name in _COPIES:
            source = args[_COPIES.index(entry.name)]
            if isinstance(source, torch.Tensor) and source.is_cpu != result.is_cpu:
                self._is_round_trip |= self._has_downloaded and source.is_cpu
                self._has_downloaded |= result.is_cpu
        return result

    def _save(self, storage: Storage) -> None:
        tape = state.tape
        has_value = storage.epoch is tape.epoch or not isinstance(storage.buffer, Exception)
        if has_value and storage not in self._saved:
            self._saved[storage] = tape.new_storage(storage.layout, tape.contents(storage))

    def is_about_the_device(self, error: Exception) -> bool:
        text = str(error)
        if text == self._op_error:  # such as a bad index of an earlier step's, which a read reports
            return isinstance(error, NotImplementedError) or "on the same device" in text
        return bool(_ABOUT_THE_DEVICE.search(text)) or (type(error) is AssertionError and not text)

    def undo(self) -> None:
        rng.stream.draws = self._draws
        torch.default_generator.set_state(self._cpu_random)
        for storage, saved in self._saved.items():
            if storage.nbytes == saved.nbytes:
                state.tape.rebind(storage, saved.layout, state.tape.contents(saved))
        self._saved.clear()

    def finish(self, entry: DispatchEntry, result: Any) -> Any:
        """A kernel that copies its operands to the host and back is a fallback in all but name."""
        on_host = any(tensor.is_cpu for tensor in arguments.tensors_in(result))
        if self._is_round_trip or (on_host and self._has_downloaded):
            reason = "its kernel copies tensors to the host and back"
            fallback.announce(entry.name, reason)
            fallback.count(entry.name, reason, time.perf_counter() - self._start)
        return substitute(result, _on_device) if on_host else result


def _on_device(leaf: Any) -> Any:
    return leaf.to(DEVICE) if isinstance(leaf, torch.Tensor) else leaf


#: Those that are running, outermost first. The lock guards it.
_attempts: list[_Attempt] = []
