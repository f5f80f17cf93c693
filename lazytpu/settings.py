"""lazytpu's options. Each environment variable is read when it is needed."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from lazytpu.errors import LazyTPUError, PlatformError

PLATFORMS = ("tpu", "cuda", "cpu")
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


@dataclass
class GpuScript:
    """Set by `python -m lazytpu run`, under which CUDA and XLA mean this device."""

    is_running: bool = False
    cuda_index: int = 0
    """What the script last gave to `torch.cuda.set_device`. Any index is this process's chip."""
    device_type: str = "cuda"
    """The script's name for this device. It is "xla" once the script has used that."""
    is_spmd: bool = False
    """Whether a script for PyTorch/XLA drives all of a host's chips from one process."""


gpu_script = GpuScript()


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def flag(name: str) -> bool:
    text = _text(name).lower()
    if text not in _TRUE + _FALSE:
        raise LazyTPUError(f"{name} must be 0 or 1, not {text!r}")
    return text in _TRUE


def count(name: str, default: int) -> int:
    text = _text(name)
    if text and not text.isdecimal():
        raise LazyTPUError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else default


def platform() -> str | None:
    """The platform that the user asked for, if any."""
    name = _text("LAZYTPU_PLATFORM").lower()
    if name and name not in PLATFORMS:
        raise PlatformError(f"LAZYTPU_PLATFORM must be one of {', '.join(PLATFORMS)}, not {name!r}")
    return name or None


def strict() -> bool:
    """Whether a CPU fallback is an error."""
    return flag("LAZYTPU_STRICT")


def pads() -> bool:
    """Whether steps whose sizes change share padded programs."""
    mode = _text("LAZYTPU_PADDING").lower() or "auto"
    if mode not in ("auto", "off"):
        raise LazyTPUError(f"LAZYTPU_PADDING must be auto or off, not {mode!r}")
    return mode == "auto"


def cuts_steps() -> bool:
    """Whether a step may run as several programs until it proves to repeat."""
    mode = _text("LAZYTPU_COMPILE").lower() or "auto"
    if mode not in ("auto", "whole"):
        raise LazyTPUError(f"LAZYTPU_COMPILE must be auto or whole, not {mode!r}")
    return mode == "auto"


def attention() -> str:
    """Which attention kernels may be used."""
    kind = _text("LAZYTPU_ATTENTION").lower() or "auto"
    if kind not in ("auto", "tiles", "pallas"):
        raise LazyTPUError(f"LAZYTPU_ATTENTION must be auto, tiles or pallas, not {kind!r}")
    return kind


def debug() -> str:
    """The debug mode that the user asked for, if any."""
    return _text("LAZYTPU_DEBUG").lower()


def checks_itself(what: str) -> bool:
    """For lazytpu's own tests.

    `programs` verifies each one, `keys` lowers again on a hit, and `padding` pads every size and
    poisons the padding.
    """
    return what in os.environ.get("_LAZYTPU_SELF_CHECK", "")


def patch_left_out() -> str:
    """For the check that each patch's test fails without it."""
    return _text("_LAZYTPU_WITHOUT_PATCH")


def cache_dir() -> Path:
    text = _text("LAZYTPU_CACHE_DIR")
    return Path(text).expanduser() if text else platformdirs.user_cache_path("lazytpu")


def cache_bytes() -> int:
    """The bound on the disk cache. Zero switches it off."""
    return count("LAZYTPU_CACHE_MB", 2048) * 2**20


def memory_bytes() -> int | None:
    """What a step may use on each device, if the user has set it."""
    if not (text := _text("LAZYTPU_MEMORY_MB")):
        return None
    try:
        nbytes = float(text) * 2**20
    except ValueError:
        nbytes = math.nan
    if not 0 < nbytes < math.inf:
        raise LazyTPUError(f"LAZYTPU_MEMORY_MB must be a positive number of MiB, not {text!r}")
    return math.ceil(nbytes)
