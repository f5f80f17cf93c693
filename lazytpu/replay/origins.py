"""Whose code a file holds, which decides whether the tracer follows it."""

import enum
import functools
import os
import sysconfig
import traceback
from types import FrameType

import torch

import lazytpu.errors
from lazytpu.ir import installed

_OWN = os.path.dirname(lazytpu.errors.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep

#: What these do shows on the tape, or is looked for where it happens.
_RUNTIME = (
    *("counters", "diagnostics", "execute", "hlo", "inspection", "interrupts", "ir", "lowering"),
    *("passes", "record", "runtime", "settings", "tape"),
)
JAX = ("jax", "jaxlib")


class Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    """It is followed like the user's, whoever calls it."""
    SUPPORT = enum.auto()
    """PyTorch's, NumPy's or Python's own. It is not followed where the runtime calls it."""
    PATCH = enum.auto()
    """lazytpu's. It is followed only where it stands in for a function that Python calls."""
    RUNTIME = enum.auto()
    """It is never followed."""


FOLLOWED_ANYWHERE = (Origin.USER, Origin.LIBRARY)


def of_frame(frame: FrameType) -> Origin:
    """Generated code, such as a dataclass's, is its module's."""
    filename = frame.f_code.co_filename
    if filename == "<string>":
        if str(frame.f_globals.get("__name__")).startswith("namedtuple_"):
            return Origin.SUPPORT
        filename = frame.f_globals.get("__file__") or filename
    if filename == torch.__file__ and frame.f_code.co_qualname == "compile":
        return Origin.RUNTIME  # `torch.cond` calls it, through Lightning's wrapper if there is one
    origin = of_file(filename)
    if origin is Origin.RUNTIME and frame.f_code.co_qualname.startswith("LazyTPUTensor."):
        return Origin.PATCH
    return origin


@functools.lru_cache(maxsize=8192)
def of_file(filename: str) -> Origin:
    if filename.startswith(_OWN):
        part = filename.removeprefix(_OWN).partition(os.sep)[0].removesuffix(".py")
        if part in _RUNTIME:
            return Origin.RUNTIME
        return Origin.USER if part == "demo" else Origin.PATCH
    if filename.startswith(_TORCH):
        if filename.removeprefix(_TORCH).startswith(("_higher_order_ops", "_ops.py")):
            return Origin.RUNTIME
        is_layer = filename.startswith(os.path.join(_TORCH, "nn", "modules", ""))
        return Origin.LIBRARY if is_layer else Origin.SUPPORT
    if filename.startswith("<lazytpu"):
        return Origin.RUNTIME
    if filename.startswith("<frozen "):
        return Origin.RUNTIME if "importlib" in filename else Origin.SUPPORT
    package = installed.package_of(filename)
    if package is None:
        return Origin.USER
    is_standard = filename.removeprefix(_STANDARD).startswith(package)
    if package in JAX or package == "importlib":
        return Origin.RUNTIME
    return Origin.SUPPORT if is_standard or package in ("numpy", "ml_dtypes") else Origin.LIBRARY


def is_runtime_class(cls: type) -> bool:
    """Its instances hold nothing of the function's. Dynamo's stance is ours while we observe."""
    is_jax = cls.__module__.partition(".")[0] in JAX
    return is_runtime_module(cls.__module__) or is_jax or cls.__name__ == "DynamoStance"


def is_in_call_jax() -> bool:
    """There JAX only traces. Elsewhere it would run programs, which may have effects."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        frame.f_globals.get("__name__") == "lazytpu.record.composites.jax_calls" for frame in frames
    )


def is_runtime_module(name: object) -> bool:
    top, _, rest = str(name).partition(".")
    return top == "lazytpu" and rest.partition(".")[0] in _RUNTIME
