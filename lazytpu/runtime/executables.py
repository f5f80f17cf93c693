"""Gets the executable for a program's text: from memory, from disk, or from the compiler."""

import contextlib
import functools
import hashlib
import os
import platform
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lazytpu import counters, settings
from lazytpu.lru import LRU
from lazytpu.runtime import (
    client,
    compiling,
    disk_cache,
    host_heap,
    job,
    memory,
    meshes,
    options,
    profiler,
)
from lazytpu.runtime.buffers import Buffer
from lazytpu.runtime.code import Code

Executable = Any
"""A `jaxlib.xla_client.LoadedExecutable`."""

#: XLA reports a kernel that needs too much of these as exhausted too. A smaller step is no cure.
_FAST_MEMORIES = re.compile(r"shared memory|[vs]mem", re.IGNORECASE)

_loaded: LRU[Executable] = LRU(capacity=1024)
#: By the executable's id, since it takes no attribute and no weak reference.
_accounts: LRU[memory.Account] = LRU(capacity=_loaded.capacity)


class RefusedError(Exception):
    """XLA would not compile or start a program."""

    @property
    def out_of_memory(self) -> bool:
        """Only the first line counts: a TPU's report goes on to list all its memories."""
        first_line = str(self).strip().partition("\n")[0]
        return "RESOURCE_EXHAUSTED" in str(self) and not _FAST_MEMORIES.search(first_line)

    def has_spared(self, arguments: Sequence[Buffer]) -> bool:
        """Whether a launch lacked memory before it took an input or met another process."""
        is_intact = not any(argument.is_deleted() for argument in arguments)
        return self.out_of_memory and is_intact and job.current is None


class NoRoomError(RefusedError):
    """A run would take the memory in use past the limit. XLA has not been asked."""

    out_of_memory = True


def key_of(code: Code) -> str:
    chosen = options.compile_options(client.get().platform, code).SerializeAsString()
    return hashlib.sha256(
        chosen + f"{_environment()}{_replicas(code) or ''}{code.text}".encode()
    ).hexdigest()


@functools.cache
def _environment() -> str:
    """All that an executable depends on besides its program and the compile options."""
    import jaxlib

    target = client.get()
    parts = [
        jaxlib.__version__,
        target.platform,
        target.backend.platform_version,
        target.device.device_kind,
        target.device.id,
        _topology(target.backend.devices()),
        os.environ.get("XLA_FLAGS"),
        os.environ.get("LIBTPU_INIT_ARGS"),
        _processor() if target.platform == "cpu" else None,
    ]
    return repr(parts)


def _topology(devices: Sequence[Any]) -> str:
    """Slices of one size can differ in their shape and links, and in who holds each chip."""
    from jax._src import cache_key

    facts = ("id", "process_index", "slice_index", "coords", "core_on_chip")
    places = [[getattr(device, fact, None) for fact in facts] for device in devices]
    digest = hashlib.sha256(repr(places).encode())
    cache_key._hash_accelerator_config(digest, np.array(devices))
    return digest.hexdigest()


def _processor() -> list[str]:
    features = [platform.machine(), platform.processor()]
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        features += sorted({line for line in lines if line.startswith(("flags", "Features"))})
    return features


def get(key: str, code: Code) -> tuple[Executable, bool]:
    """The executable, and whether it was in memory."""
    executable = _loaded.get(key)
    if executable is not None:
        counters.totals.cache_hits += 1
        return executable, True
    executable = _wait(key, functools.partial(_fetch, key, code, _placement(code)))
    _loaded.put(key, executable)
    if client.get().platform == "cpu" and settings.memory_bytes():
        host_heap.release()
    return executable, False


def prefetch(key: str, code: Code, background: bool = False) -> None:
    """Starts what `get` would wait for. A `background` compile holds up no other."""
    if _loaded.get(key) is None:
        compiling.start(key, functools.partial(_fetch, key, code, _placement(code)), background)


def _replicas(code: Code) -> list[int]:
    return [job.current.device_ids[rank] for rank in code.ranks if job.current]


def _placement(code: Code) -> tuple[Any, Any]:
    by_id = {device.id: device for device in client.get().backend.devices()}
    devices = [by_id[id_] for id_ in _replicas(code)] or meshes.devices_for(code.mesh)
    if '"lapack_' in code.text:
        from jaxlib import lapack

        lapack.prepare_lapack_call("", np.float32)  # loads all the routines, from SciPy
    return meshes.placement(code, devices, client.get().platform)


def compile_code(code: Code, quick: bool = False) -> Executable:
    """A `quick` compile tunes the program less."""
    devices, chosen = _placement(code)
    if quick:
        options.lower_effort(chosen)
    return _wait((code, quick), functools.partial(_compile, code, (devices, chosen)))


def _wait(key: Hashable, work: Callable[[], Executable]) -> Executable:
    with counters.timed("compiling"):
        try:
            return compiling.run(key, work)
        except RuntimeError as error:
            raise RefusedError(str(error)) from None


def _compile(code: Code, placement: tuple[Any, Any]) -> Executable:
    with counters.lock:
        counters.totals.compiles += 1
    work = functools.partial(client.get().backend.compile_and_load, code.text, *placement)
    return options.falling_back(work, placement[1])


def _fetch(key: str, code: Code, placement: tuple[Any, Any]) -> Executable:
    backend = client.get().backend
    with contextlib.suppress(RuntimeError):
        if (payload := disk_cache.load(key)) is not None:
            executable = backend.deserialize_executable(payload, *placement)
            with counters.lock:
                counters.totals.disk_hits += 1
            return executable
    executable = _compile(code, placement)
    if settings.cache_bytes():
        with contextlib.suppress(RuntimeError):
            disk_cache.store(key, backend.serialize_executable(executable))
    return executable


def peak_bytes(executable: Executable) -> int:
    sizes = executable.get_compiled_memory_stats()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def launch(executable: Executable, arguments: Sequence[Buffer], receipt: list[Any]) -> None:
    """Starts a run, and leaves its handle in `receipt` for `results`.

    Once inputs are donated the handle must not be lost. `extend` stores it without a return to
    the interpreter, where Ctrl-C could strike.
    """
    if profiler.session is not None:
        profiler.session.before_launch(executable)
    with counters.timed("executing"):
        try:
            handle = map(executable.execute_sharded, [arguments])
            receipt.extend(zip(handle, [executable], [arguments], strict=True))
        except RuntimeError as error:
            raise RefusedError(str(error)) from None
        counters.totals.executions += 1


def results(receipt: list[Any], wrappers: Sequence[Any]) -> list[Buffer]:
    """The output buffers, which may not be ready yet. It can be called again if interrupted.

    `wrappers` has a `buffers.wrapper` for each output.
    """
    handle, executable, arguments = receipt[0]
    if len(receipt) == 1:
        receipt.extend(map(type(handle).consume_with_handlers, [handle], [wrappers]))
    if (account := _accounts.get(id(executable))) is None:
        _accounts.put(id(executable), account := memory.Account(executable, arguments, receipt[1]))
    account.charge(arguments, receipt[1])
    if profiler.session is not None:
        profiler.session.latest = receipt[1][-1]  # the status, which is never donated
    return receipt[1]
