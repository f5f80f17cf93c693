"""Makes a limit on the CPU back end's memory hold for the process, whose heap that memory is."""

import ctypes
import functools
import platform
from typing import Any

_M_MMAP_THRESHOLD = -3
#: glibc would raise this to 32 MiB, and keep freed buffers below it in each thread's own arena.
_LEAST_MAPPED = 2**18


@functools.cache
def _glibc() -> Any:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED)
    return libc


def release() -> None:
    """Gives the system what the compiler has freed, and from now on each buffer as it is freed."""
    if libc := _glibc():
        libc.malloc_trim(0)
