"""Keeps a device tensor that is passed as `alpha=`, `beta=` or `value=` from being read.

PyTorch's argument parser calls `item()` on it. The answer is a `SymFloat` that stands for the
tensor, and while that is unused a dispatch key above autograd is switched on. So the call that was
being parsed comes here before any kernel, on any device, and no other call pays for it.
"""

import dis
import functools
import sys
import threading
from types import FrameType
from typing import Any

import torch

from lazytpu.ir import dtypes
from lazytpu.lowering.registry import aten
from lazytpu.patching import When, changes, patch
from lazytpu.record import scaled_ops
from lazytpu.record.host import unobserved
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.untraced import untraced

_KEY_NAME = "TESTING_ONLY_GenericMode"  # a mode key that no PyTorch kernel is registered for
_KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)
_KEYWORDS = frozenset(("alpha", "beta", "value"))
_PADDING = {dis.opmap.get(name) for name in ("CACHE", "PRECALL", "EXTENDED_ARG")}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.unused: set[int] = set()


_thread = _Thread()


class _Node:
    """What C++ asks of a `SymFloat`'s node. It is read only if the parser needs the value."""

    def __init__(self, tensor: LazyTPUTensor) -> None:
        self.tensor = tensor
        _thread.unused.add(id(self))

    @untraced
    def is_float(self) -> bool:
        # C++ asks when `item()` has returned. By then `torch.func` has put back the thread's keys.
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, bool(_thread.unused))
        return True

    @untraced
    def guard_float(self, *_: Any) -> float:
        self.use()
        return float(_read(self.tensor))

    @untraced
    def use(self) -> None:
        _thread.unused.discard(id(self))
        self.is_float()

    __del__ = use


def _read(x: LazyTPUTensor) -> Any:
    with unobserved():
        return x.item()


def defer(x: LazyTPUTensor) -> torch.SymFloat | None:
    """For the handler of `item()`: what stands for the value, if it is the parser that asks."""
    caller = sys._getframe(1).f_back
    while caller is not None and caller.f_globals.get("__name__") == "lazytpu.record.dispatch":
        caller = caller.f_back
    if caller is None or not _passes_keyword(caller, x) or not _fallthrough.is_made:
        return None
    # An integer may be one of a padding's sizes, for which the parser takes no `SymFloat`.
    may_pad = not {"pad", "constant_pad_nd"}.isdisjoint(caller.f_code.co_names)
    if not (x.dtype.is_floating_point or (dtypes.is_integer(x.dtype) and not may_pad)):
        return None
    _register_kernels()
    return torch.SymFloat(_Node(x))


def _passes_keyword(frame: FrameType, x: torch.Tensor) -> bool:
    """Only the bytecode tells such a call from `x.item()`, which must get a real number."""
    code, at = frame.f_code.co_code, frame.f_lasti - 2
    while code[at] in _PADDING:
        at -= 2
    before = dis.opname[code[at]]
    if before == "KW_NAMES" or dis.opname[code[frame.f_lasti]] == "CALL_KW":  # until 3.12, and then
        high = code[at - 1] if code[at - 2] == dis.EXTENDED_ARG else 0
        return not _KEYWORDS.isdisjoint(frame.f_code.co_consts[high << 8 | code[at + 1]])
    return before == "DICT_MERGE" and any(  # `func(*args, **kwargs)`, as in a mode
        type(held) is dict and any(held.get(name) is x for name in _KEYWORDS)
        for held in frame.f_locals.values()
    )


@functools.cache
def _register_kernels() -> None:
    """One for each op that takes a scalar. A fallback in Python cannot serve a tensor subclass."""
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.partition(".")
        if not name.startswith("aten::"):
            continue
        arguments = torch._C._dispatch_find_schema_or_throw(name, overload).schema().arguments
        if any("number" in str(argument.type) for argument in arguments):
            names = [argument.name for argument in arguments]
            kernel = functools.partial(_intercept, name.removeprefix("aten::"), overload, names)
            changes.late_kernels("aten").impl(qualified, kernel, _KEY_NAME)


@untraced
def _intercept(packet: str, overload: str, names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    func = getattr(getattr(aten, packet), overload or "default")
    with torch._C._SetExcludeDispatchKeyGuard(_KEY, True), torch._C.DisableTorchFunction():
        named, scalars = dict(zip(names, args, strict=False)) | kwargs, {}
        for name, value in named.items():
            if type(value) is torch.SymFloat and type(value.node) is _Node:
                value.node.use()
                scalars[name] = value.node.tensor
        result = scaled_ops.call(func, named, scalars) if scalars else NotImplemented
        if result is NotImplemented:
            named |= {name: _read(tensor) for name, tensor in scalars.items()}
            result = func(*[named.pop(name) for name in names[: len(args)]], **named)
        return result


_fallthrough = changes.fallback(_KEY_NAME, torch.library.fallthrough_kernel)
patch(
    When.IMPORT,
    f"The dispatch key `{_KEY_NAME}`: a fallthrough, and kernels once they are needed",
    _fallthrough,
    why="A device tensor passed as `alpha=`, `beta=` or `value=` would be a host read. The key is "
    "on only between the parsing of such a call and its dispatch",
    test="record/test_deferred_scalars.py::test_a_scalar_on_the_device_is_not_read",
    dispensable=True,
)
