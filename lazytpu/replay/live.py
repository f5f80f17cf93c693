"""The functions that a replay calls for real, since what they do depends on state of their own."""

import enum
import inspect
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from lazytpu.execute import barrier
from lazytpu.record import transfers

F = TypeVar("F", bound=Callable[..., Any])


class Role(enum.Enum):
    UPLOAD = enum.auto()
    """It uses nothing that is pending, and calling it twice does no harm."""
    PLACE = enum.auto()
    """It may use what is pending. Calling it twice does no harm."""
    LAUNCH = enum.auto()
    """Besides, it may launch what is pending."""
    READ = enum.auto()
    """Besides, its result is values from the device."""
    UPDATE = enum.auto()
    """It may do anything, so it must be called just once."""


class Invocation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    role: Role


#: By the id of their code.
_functions: dict[int, tuple[Callable[..., Any], Role]] = {}
#: By their name. They are live in every subclass, too.
_methods: dict[str, tuple[type, ...]] = {}
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


def declare(role: Role, *functions: Callable[..., Any]) -> None:
    _functions.update({id(function.__code__): (function, role) for function in functions})


def declare_method(owner: type, name: str) -> None:
    _methods[name] = (*_methods.get(name, ()), owner)


declare(Role.UPLOAD, transfers.upload)
declare(Role.READ, transfers.download_together)
declare(Role.LAUNCH, barrier.mark_step)
declare_method(LRScheduler, "step")
declare_method(AveragedModel, "update_parameters")


def invocation_of(frame: FrameType, may_be_method: bool) -> Invocation | None:
    """For a frame that has just begun, if it is a live function's."""
    code = frame.f_code
    if known := _functions.get(id(code)):
        return Invocation(known[0], *_arguments(frame), known[1])
    if not may_be_method or (code is not _STEP_WRAPPER and code.co_name not in _methods):
        return None
    args, kwargs = _arguments(frame)
    name, owners = code.co_name, _methods.get(code.co_name, ())
    if code is _STEP_WRAPPER:
        name, owners = "step", (Optimizer,)
    if args and isinstance(args[0], owners) and (method := _method(type(args[0]), name, code)):
        return Invocation(method, args, kwargs, Role.UPDATE)
    return None


def _method(cls: type, name: str, code: CodeType) -> Callable[..., Any] | None:
    for base in cls.__mro__:
        if name in vars(base):
            method = inspect.unwrap(vars(base)[name], stop=lambda f: f.__code__ is code)
            if getattr(method, "__code__", None) is code:
                return method
    return None


def _arguments(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount
    args = (*[values[name] for name in names[:count]], *(values[rest] if rest else ()))
    kwargs = {name: values[name] for name in names[count:]}
    return args, kwargs | (values[keywords] if keywords else {})


def may_be(code: CodeType) -> bool:
    return id(code) in _functions or code is _STEP_WRAPPER or code.co_name in _methods
