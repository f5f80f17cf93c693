"""XLA's profiler: which kernels each launch ran on the devices, and when.

XLA's events do not say which launch they belong to, and all our programs have one name. So while a
session lasts, a launch waits for the one before it, and a kernel's time tells whose it is.
"""

import bisect
import contextlib
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from lazytpu.runtime import buffers

_MARK, _PROGRAM = "lazytpu launch", "lazytpu"
#: A TPU's event may be named by the instruction's whole text.
_INSTRUCTION = re.compile(r"%?([\w.-]*)")


class Kernel(NamedTuple):
    instruction: str
    """Its name in the optimized program."""
    name: str
    """The device's own name for it."""
    device: int
    lane: str
    """The thread or the stream."""
    start: int
    """In nanoseconds since 1970."""
    duration: int


class Run(NamedTuple):
    executable: Any
    label: Any
    kernels: list[Kernel]


class Session:
    def __init__(self) -> None:
        from jaxlib import _profiler

        start, options = time.perf_counter_ns(), _profiler.ProfileOptions()
        options.python_tracer_level, options.host_tracer_level = 0, 1
        options.enable_hlo_proto = False
        self._session, self._annotation = _profiler.ProfilerSession(options), _profiler.TraceMe
        self._runs: list[Run] = []
        self._profile: Any = None
        #: What the caller knows the next launch by, and a result of the last one.
        self.label: Any = None
        self.latest: buffers.Buffer | None = None
        self._mark()
        self._epoch = time.time_ns()
        #: The nanoseconds that it took to start.
        self.startup = time.perf_counter_ns() - start

    def _mark(self) -> None:
        with self._annotation(_MARK):
            pass

    def wait(self) -> None:
        if self.latest is not None:
            with contextlib.suppress(RuntimeError):  # its step's flight reports it
                buffers.wait(self.latest)

    def before_launch(self, executable: Any) -> None:
        self.wait()
        self._runs.append(Run(executable, self.label, []))
        self.label = None
        self._mark()

    def stop(self) -> None:
        """It raises `RuntimeError` if the process had another, such as `jax.profiler`'s."""
        self._profile, self.latest = self._session.stop_and_get_profile_data(), None

    def runs(self) -> list[Run]:
        """Call it once, after `stop`."""
        planes = list(self._profile.planes)
        events = (x for plane in planes for line in plane.lines for x in line.events)
        marks = sorted(x.start_ns for x in events if x.name == _MARK)
        for kernel, moment in (pair for plane in planes for pair in kernels_of(plane)):
            if 0 <= (index := bisect.bisect(marks, moment) - 2) < len(self._runs):
                start = kernel.start - int(marks[0]) + self._epoch
                self._runs[index].kernels.append(kernel._replace(start=start))
        return self._runs


#: While there is one, `executables` tells it of each launch.
session: Session | None = None


def use(given: Session | None) -> None:
    global session
    session = given


def kernels_of(plane: Any) -> Iterator[tuple[Kernel, float]]:
    """Those of our programs, on XLA's clock. Each comes with a moment at which its program ran."""
    lines = {line.name: line for line in plane.lines}
    device = int(plane.name.rpartition(":")[2]) if re.match(r"/device:\w+:\d+$", plane.name) else 0
    if "XLA Ops" in lines and "XLA Modules" in lines:
        return _of_tpu(lines["XLA Ops"], lines["XLA Modules"], device)
    return _of_threads(plane, device)


def _of_tpu(ops: Any, modules: Any, device: int) -> Iterator[tuple[Kernel, float]]:
    """The chip has a clock of its own, so the middle of a program is the safest moment."""
    runs = sorted((x.start_ns, x.duration_ns, x.name) for x in modules.events)
    starts = [start for start, _, _ in runs]
    for x in ops.events if runs else ():
        start, duration, program = runs[max(bisect.bisect(starts, x.start_ns) - 1, 0)]
        if program.partition("(")[0] == _PROGRAM:
            name = _INSTRUCTION.findall(x.name)[0]
            kernel = Kernel(name, name, device, ops.name, int(x.start_ns), int(x.duration_ns))
            yield kernel, start + duration / 2


def _of_threads(plane: Any, device: int) -> Iterator[tuple[Kernel, float]]:
    """A GPU's streams, or the CPU's threads. There a kernel that others help with ends apart."""
    events = [(line.name, x, dict(x.stats)) for line in plane.lines for x in line.events]
    ends = {stats.get("_c"): x.start_ns for _, x, stats in events if x.name.startswith("end: ")}
    for lane, x, stats in events:
        if stats.get("hlo_module") == _PROGRAM and "hlo_op" in stats:
            duration = max(x.duration_ns, ends.get(stats.get("_p"), 0) - x.start_ns)
            where = stats.get("device_ordinal", device), lane
            kernel = Kernel(stats["hlo_op"], x.name, *where, int(x.start_ns), int(duration))
            yield kernel, x.start_ns + duration / 2
