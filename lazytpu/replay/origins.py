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

_OWN, _TORCH = (os.path.dirname(x.__file__ or "") + os.sep for x in (lazytpu.errors, torch))
_STANDARD = sysconfig.get_path("stdlib") + os.sep

#: What these packages do shows on the tape, or is told to its listener.
_RUNTIME = (
    *("counters", "diagnostics", "execute", "hlo", "inspection", "interrupts", "ir", "lowering"),
    *("padding", "passes", "record", "runtime", "settings", "tape"),
)
JAX = ("jax", "jaxlib")


class Origin(enum.Enum):
    USER = "followed, whoever calls it"
    LIBRARY = "followed like the user's"
    SUPPORT = "PyTorch's, NumPy's or Python's own, which is not followed where the runtime calls it"
    PATCH = "lazytpu's, followed only where it stands in for a function that Python calls"
    RUNTIME = "never followed"


FOLLOWED_ANYWHERE = (Origin.USER, Origin.LIBRARY)


def of_frame(frame: FrameType) -> Origin:
    """Generated code, such as a dataclass's, is its module's."""
    filename, name = frame.f_code.co_filename, frame.f_code.co_qualname
    if filename == "<string>":
        if str(frame.f_globals.get("__name__")).startswith("namedtuple_"):
            return Origin.SUPPORT
        filename = frame.f_globals.get("__file__") or filename
    if filename == torch.__file__ and name == "compile":
        return Origin.RUNTIME  # `torch.cond` calls it, through Lightning's wrapper if there is one
    origin = of_file(filename)
    return (
        Origin.PATCH if origin is Origin.RUNTIME and name.startswith("LazyTPUTensor.") else origin
    )


@functools.lru_cache(maxsize=8192)
def of_file(filename: str) -> Origin:
    if filename.startswith(_OWN):
        part = filename.removeprefix(_OWN).partition(os.sep)[0].removesuffix(".py")
        return (
            Origin.RUNTIME if part in _RUNTIME else Origin.USER if part == "demo" else Origin.PATCH
        )
    if filename.startswith((f"{_TORCH}_higher_order_ops", f"{_TORCH}_ops.py", "<lazytpu")):
        return Origin.RUNTIME
    if filename.startswith(os.path.join(_TORCH, "nn", "modules", "")):
        return Origin.LIBRARY
    if filename.startswith((_TORCH, "<frozen ")):
        return Origin.RUNTIME if filename.startswith("<frozen importlib") else Origin.SUPPORT
    if (package := installed.package_of(filename)) is None:
        return Origin.USER
    if package in JAX or package == "importlib":
        return Origin.RUNTIME
    is_standard = filename.removeprefix(_STANDARD).startswith(package)
    return Origin.SUPPORT if is_standard or package in ("numpy", "ml_dtypes") else Origin.LIBRARY


def is_runtime_module(name: object) -> bool:
    top, _, rest = str(name).partition(".")
    return top == "lazytpu" and rest.partition(".")[0] in _RUNTIME


def is_runtime_class(cls: type) -> bool:
    """Its instances hold nothing of the function's. Dynamo's stance is ours while we observe."""
    is_jax = cls.__module__.partition(".")[0] in JAX
    return is_runtime_module(cls.__module__) or is_jax or cls.__name__ == "DynamoStance"


def is_in_call_jax() -> bool:
    """There JAX only traces. Elsewhere it would run programs, which may have effects."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "lazytpu.record.composites.jax_calls" in modules
