"""Autocast for the ops of extensions, whose rules name only the CPU or CUDA.

An op's rule is a kernel, often in C++, that casts only the tensors of its own device. So it is
given stand-ins that claim to be there, and each op that it calls is run on the real tensors.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._library.utils import lookup_op
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from lazytpu.errors import LazyTPUError
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE
from lazytpu.untraced import untraced

_C: Any = torch._C
_Key = _C.DispatchKey
_KEY = "AutocastPrivateUse1"
_AUTOCAST = _C.DispatchKeySet(_Key.AutocastPrivateUse1)
#: The CPU's rule is preferred, since an extension's op usually runs there.
_RULES = {_Key.AutocastCPU: torch.device("cpu"), _Key.AutocastCUDA: torch.device("cuda", 0)}
#: Autograd and the transforms skip the stand-ins, and see the real tensors instead.
_ABOVE_MODES = (
    _C._dispatch_keyset_full()
    - _C._dispatch_keyset_full_after(_Key.Python)
    - _C.DispatchKeySet(_Key.Python)
    - _C.DispatchKeySet(_Key.PythonTLSSnapshot)
)


class _StandIn(torch.Tensor):
    real_tensor: torch.Tensor
    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise LazyTPUError(f"{func} got a tensor that an autocast rule kept after it returned")


class _StandingIn(TorchDispatchMode):
    """Runs ops on the real tensors, with the dispatch keys that were in force when it was made."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._included = _C._dispatch_tls_local_include_set()
        self._excluded = _C._dispatch_tls_local_exclude_set() | _AUTOCAST

    def stand_in(self, x: torch.Tensor) -> torch.Tensor:
        if x.device.type != DEVICE_TYPE:
            return x
        made = torch.Tensor._make_wrapper_subclass(
            _StandIn,
            x.shape,
            x.stride(),
            dtype=x.dtype,
            device=self._device,
            requires_grad=x.requires_grad,
        )
        made.real_tensor = x  # type: ignore[attr-defined]
        return made

    def real(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == self._device.type:
            return DEVICE
        if not isinstance(value, _StandIn):
            return value
        if value.grad_fn is not None:
            raise LazyTPUError(
                "lazytpu cannot follow an autocast rule that calls an autograd.Function. Cast the "
                "arguments yourself, and call the op with autocast off."
            )
        return value.real_tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self.real, (args, kwargs or {}))
        with _C._ForceDispatchKeyGuard(self._included, self._excluded):
            result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, self.stand_in, result)


@contextlib.contextmanager
def _with_our_settings(device_type: str) -> Iterator[None]:
    """The cache of casts is off, as it would keep one for each stand-in."""
    dtype, caches = _C.get_autocast_dtype(device_type), _C.is_autocast_cache_enabled()
    try:
        _C.set_autocast_dtype(device_type, _C.get_autocast_dtype(DEVICE_TYPE))
        _C.set_autocast_cache_enabled(False)
        yield
    finally:
        _C.set_autocast_dtype(device_type, dtype)
        _C.set_autocast_cache_enabled(caches)


def _has_rule(name: str, key: Any) -> bool:
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key(name, key)
    return has_kernel and not _C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, key)


@untraced
def _follow_rule(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Looks up the op and its rule at each call, since either may be registered anew."""
    op = lookup_op(name)
    for key, device in _RULES.items():
        if _has_rule(name, key):
            mode = _StandingIn(device)
            args, kwargs = tree_map_only(torch.Tensor, mode.stand_in, (args, kwargs))
            with (
                _with_our_settings(device.type),
                _C._ExcludeDispatchKeyGuard(_ABOVE_MODES),
                _C._SetExcludeDispatchKeyGuard(_Key.PythonTLSSnapshot, False),  # `vmap` excludes it
                mode,
            ):
                result = op._op_dk(key, *args, **kwargs)
            return tree_map_only(_StandIn, mode.real, result)
    return op.redispatch(keys - _AUTOCAST, *args, **kwargs)


def _add_kernels(names: Iterable[str]) -> None:
    for name in names:
        namespace, _, op = name.partition("::")
        if namespace == "aten" or not _C._dispatch_has_kernel(name):
            continue
        is_served = _C._dispatch_has_kernel_for_dispatch_key(name, _KEY)
        if not is_served and any(_has_rule(name, key) for key in _RULES):
            kernel = functools.partial(_follow_rule, name)
            changes.late_kernels(namespace).impl(op, kernel, _KEY, with_keyset=True)


def _find_rules(registrations: AnyFunc = _C._dispatch_get_registrations_for_dispatch_key) -> None:
    _add_kernels(name for key in _RULES for name in registrations(key.name))


def _register(impl: AnyFunc, library: Any, *args: Any, **kwargs: Any) -> None:
    impl(library, *args, **kwargs)
    key = args[2] if len(args) > 2 else kwargs.get("dispatch_key")
    if (key or library.dispatch_key) in [key.name for key in _RULES]:
        _find_rules()


def _load_library(load: AnyFunc, *args: Any, **kwargs: Any) -> None:
    load(*args, **kwargs)
    _find_rules()


def _look_up(get_packet: AnyFunc, name: str, *args: Any) -> Any:
    """Finds the ops of a C++ extension that was imported as a module, which no hook reports."""
    op, overloads = get_packet(name, *args)
    _add_kernels(f"{name}.{overload}".rstrip(".") for overload in overloads or ())
    return op, overloads


patch(
    When.FIRST_USE,
    "Autocast kernels for extensions' ops; `Library.impl`, `load_library` and the look-up of an op",
    changes.call("torch:_C._dispatch_get_registrations_for_dispatch_key", _find_rules),
    changes.wrap("torch.library:Library.impl", _register),
    changes.wrap("torch._ops:_Ops.load_library", _load_library),
    changes.wrap("torch._ops:_get_packet", _look_up),
    why="An op follows its rule for the CPU or CUDA, whenever that is registered. A fallback "
    "written in Python cannot take a tensor subclass",
    test="device/autocast/test_extensions.py::test_an_op_follows_its_rule",
)
