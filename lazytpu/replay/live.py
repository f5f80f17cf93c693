"""The functions that a replay calls for real, since what they do depends on state of their own."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import ASGD, Adafactor, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from lazytpu.execute import barrier
from lazytpu.record import transfers


class Role(enum.Enum):
    OUTPUT = enum.auto()
    """It only writes text."""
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
_methods: dict[str, list[tuple[type, Callable[[Any], bool]]]] = {}


def declare(role: Role, *functions: Callable[..., Any]) -> None:
    _functions.update({id(function.__code__): (function, role) for function in functions})


def declare_method(owner: type, name: str, when: Callable[[Any], bool] = lambda _: True) -> None:
    """`when` is asked of the instance. Either answer must give the right result."""
    _methods.setdefault(name, []).append((owner, when))


def _reads_tensors(optimizer: Optimizer) -> bool:
    """Other optimizers are traced, so that a replay only computes their numbers."""
    settings = (
        x for group in optimizer.param_groups for x in (group.get("lr"), *group.get("betas", ()))
    )
    return isinstance(optimizer, ASGD | Adafactor) or any(isinstance(x, Tensor) for x in settings)


declare(Role.UPLOAD, transfers.upload)
declare(Role.READ, transfers.download_together)
declare(Role.LAUNCH, barrier.mark_step)
declare_method(LRScheduler, "step")
declare_method(Optimizer, "step", _reads_tensors)
declare_method(AveragedModel, "update_parameters")


def invocation_of(
    frame: FrameType, tags: Mapping[int, Any], may_be_method: bool
) -> Invocation | None:
    """For a frame that has just begun, if it is a live function's. `tags` replace arguments."""
    code = frame.f_code
    if known := _functions.get(id(code)):
        return Invocation(known[0], *_arguments(frame, tags), known[1])
    if not may_be_method or (name := code.co_name) not in _methods:
        return None
    args, kwargs = _arguments(frame, tags)
    is_live = args and any(
        isinstance(args[0], cls) and when(args[0]) for cls, when in _methods[name]
    )
    if is_live and (method := _method(type(args[0]), name, code)):
        return Invocation(method, args, kwargs, Role.UPDATE)
    return None


def changed_by(method: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    """The dictionaries in which a live method is known to set values."""
    if args and isinstance(args[0], Optimizer):
        return list(args[0].state.values())
    if not (args and isinstance(schedule := args[0], LRScheduler)):
        return []
    inner = [x for each in getattr(schedule, "_schedulers", ()) for x in changed_by(method, [each])]
    return [vars(schedule), *schedule.optimizer.param_groups, *inner]


def _method(cls: type, name: str, code: CodeType) -> Callable[..., Any] | None:
    for base in cls.__mro__:
        if name in vars(base):
            method = inspect.unwrap(vars(base)[name], stop=lambda f: f.__code__ is code)
            if getattr(method, "__code__", None) is code:
                return method
    return None


def _arguments(frame: FrameType, tags: Mapping[int, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    values = {**values, **{names[slot]: tracked for slot, tracked in tags.items()}}
    count = frame.f_code.co_argcount
    args = (*[values[name] for name in names[:count]], *(values[rest] if rest else ()))
    kwargs = {name: values[name] for name in names[count:]}
    return args, kwargs | (values[keywords] if keywords else {})


def may_be(code: CodeType) -> bool:
    return id(code) in _functions or code.co_name in _methods
