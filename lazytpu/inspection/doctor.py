"""`python -m lazytpu doctor`: checks the installation, from the versions to one real step."""

import os
import platform
import sys
from collections.abc import Callable
from importlib import metadata

import torch
from rich.console import Console
from rich.text import Text

from lazytpu import counters, settings
from lazytpu.errors import LazyTPUError
from lazytpu.execute.barrier import mark_step
from lazytpu.inspection import styles, units
from lazytpu.ir import locations
from lazytpu.record.tensor import DEVICE
from lazytpu.runtime import client, disk_cache, tpu_compiler

_SWITCHES = ("LAZYTPU_", "XLA_FLAGS", "JAX_PLATFORMS", "LIBTPU_INIT_ARGS")


class _NoticeError(Exception):
    """Something is amiss, but programs will run."""


def main() -> int:
    """Prints one line for each check. The exit status is 1 if any failed."""
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "settings": _settings,
        "platform": _platform,
        "devices": _devices,
        "cache": _cache,
        "TPU compiler": _tpu_compiler,
        "test step": _test_step,
    }
    console, failed = Console(soft_wrap=True), False
    for name, check in checks.items():
        try:
            mark, text = ("ok", styles.TERMINAL["good"]), check()
        except _NoticeError as notice:
            mark, text = ("note", "bold yellow"), str(notice)
        except Exception as error:
            mark, text, failed = ("FAIL", styles.TERMINAL["bad"]), str(error), True
        text = locations.printable(" ".join(text.split()))
        console.print(Text.assemble((f"{mark[0]:<6}", mark[1]), (f"{name:<14}", "bold"), text))
    return int(failed)


def _versions() -> str:
    own = sys.modules["lazytpu"].__version__  # a clone that is not installed has no metadata
    found = [f"lazytpu {own}", f"Python {platform.python_version()}"]
    found += [f"{name} {metadata.version(name)}" for name in ("torch", "jax", "jaxlib")]
    return ", ".join(found)


def _settings() -> str:
    settings.strict()  # raises if its value is bad
    given = [f"{key}={os.environ[key]}" for key in sorted(os.environ) if key.startswith(_SWITCHES)]
    return ", ".join(given) or "none set"


def _platform() -> str:
    chosen = client.get()
    if chosen.platform == "cpu" and settings.platform() is None:
        raise _NoticeError(f"cpu, because {chosen.reason}. Programs run on XLA's CPU back end.")
    return f"{chosen.platform} ({chosen.reason})"


def _devices() -> str:
    chosen = client.get()
    text = f"{len(chosen.backend.local_devices())} x {chosen.device.device_kind}"
    limit = chosen.memory_limit()
    return text if limit is None else f"{text}, {units.size(limit)} of memory"


def _cache() -> str:
    limit = settings.cache_bytes()
    if not limit:
        return "off (LAZYTPU_CACHE_MB=0)"
    try:
        folder = disk_cache._private_folder()
        sizes = [size for _, size, _ in disk_cache.entries(folder)]
    except OSError as error:
        raise _NoticeError(f"not in use, so each run compiles anew: {error}") from None
    if not os.access(folder, os.W_OK):
        raise _NoticeError(f"{folder} cannot be written to, so each run compiles anew")
    held = f"{locations.counted(len(sizes), 'program')}, {units.size(sum(sizes))}"
    return f"{folder}: {held} of {units.size(limit)}"


def _tpu_compiler() -> str:
    if not tpu_compiler.installed():
        raise _NoticeError(
            "no libtpu. TPUs, and compiling for them, need it: pip install 'jax[tpu]'"
        )
    return f"libtpu {metadata.version('libtpu')}"


def _test_step() -> str:
    client.get()
    before = counters.metrics()
    x = torch.linspace(-1, 1, 64).reshape(8, 8)
    result = (x.to(DEVICE) @ x.to(DEVICE)).tanh()
    mark_step(wait=True)
    if not torch.allclose(result.cpu(), (x @ x).tanh(), atol=1e-4):
        raise LazyTPUError("a matrix product on the device does not match the CPU's")
    after = counters.metrics()
    how = "compiled" if after.compiles > before.compiles else "loaded from the cache"
    spent = units.duration(after.seconds["compiling"] - before.seconds["compiling"])
    return f"{how} in {spent}, ran, and matches the CPU"
