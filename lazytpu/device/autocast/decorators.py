"""Makes `custom_fwd` and `custom_bwd` follow this device's autocast, whichever device they name."""

import functools
import inspect
from typing import Any

import torch
from torch.amp import autocast_mode

from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE


def _forward(forward: AnyFunc, dtype: torch.dtype | None) -> AnyFunc:
    @functools.wraps(forward)
    def with_casts(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_autocast_enabled(DEVICE_TYPE):
            return forward(*args, **kwargs)
        args[0]._lazytpu_autocast = torch.get_autocast_dtype(DEVICE_TYPE), dtype is None
        if dtype is None:
            return forward(*args, **kwargs)
        args, kwargs = autocast_mode._cast((args, kwargs), DEVICE_TYPE, dtype)
        with torch.autocast(DEVICE_TYPE, enabled=False):
            return forward(*args, **kwargs)

    return with_casts


def _backward(backward: AnyFunc, _: None) -> AnyFunc:
    @functools.wraps(backward)
    def as_forward(*args: Any, **kwargs: Any) -> Any:
        if not hasattr(args[0], "_lazytpu_autocast"):
            return backward(*args, **kwargs)
        with torch.autocast(DEVICE_TYPE, *args[0]._lazytpu_autocast):
            return backward(*args, **kwargs)

    return as_forward


#: For the code of each decorator's wrapper: the closure variable that holds the user's function.
_DECORATED: dict[Any, tuple[str, AnyFunc]] = {
    autocast_mode.custom_fwd(abs, device_type="cpu").__code__: ("fwd", _forward),
    autocast_mode.custom_bwd(abs, device_type="cpu").__code__: ("bwd", _backward),
}
_OURS = {_forward(abs, None).__code__, _backward(abs, None).__code__}


def _extend_decorators(cls: type) -> None:
    """Replaces the function in each decorator's closure, since it may predate the import."""
    for name in ("forward", "backward"):
        found: Any = inspect.unwrap(
            getattr(cls, name, abs), stop=lambda f: getattr(f, "__code__", None) in _DECORATED
        )
        if (code := getattr(found, "__code__", None)) not in _DECORATED:
            continue
        variable, extend = _DECORATED[code]
        cells = dict(zip(found.__code__.co_freevars, found.__closure__, strict=True))
        inner = cells[variable].cell_contents
        is_foreign = cells["device_type"].cell_contents != DEVICE_TYPE
        if is_foreign and getattr(inner, "__code__", None) not in _OURS:
            dtype = cells["cast_inputs"].cell_contents if "cast_inputs" in cells else None
            cells[variable].cell_contents = extend(inner, dtype)


def _extend_all(base: Any) -> None:
    for cls in base.__subclasses__():
        _extend_decorators(cls)
        _extend_all(cls)


def _define_function(init: AnyFunc, cls: type, *args: Any, **kwargs: Any) -> None:
    init(cls, *args, **kwargs)
    _extend_decorators(cls)


patch(
    When.FIRST_USE,
    "Each `autograd.Function` that has `custom_fwd` or `custom_bwd` for another device",
    changes.call("torch.autograd:Function", _extend_all),
    changes.wrap("torch.autograd.function:FunctionMeta.__init__", _define_function),
    why="They then follow this device's autocast too",
    test="device/autocast/test_extensions.py::test_decorators_for_other_devices_apply",
)
