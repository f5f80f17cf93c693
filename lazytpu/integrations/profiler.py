"""Gives `torch.profiler` the device's time. A profile with no launch stays as it is."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lazytpu.execute import barrier, profiling
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runtime import profiler

if TYPE_CHECKING:
    from lazytpu.inspection.device_profile import DeviceProfile, Utilization

_PROFILE = "torch.autograd.profiler:profile"
#: The attribute in which a profile keeps its `_Cycle`.
_ATTRIBUTE = "_lazytpu_cycle"


class _Cycle:
    """One stretch of recording. With `acc_events`, a profile adds up several."""

    def __init__(
        self, session: profiler.Session | None, seconds: float, earlier: Utilization | None
    ) -> None:
        self._session, self._seconds, self._earlier = session, seconds, earlier
        self._device: DeviceProfile | None = None

    @property
    def device(self) -> DeviceProfile | None:
        """It is worked out once PyTorch's profiler has stopped, which would record the work."""
        if self._session is not None:
            from lazytpu.inspection.device_profile import DeviceProfile

            session, self._session = self._session, None
            self._device = DeviceProfile(session.runs(), self._seconds)
        return self._device

    @property
    def utilization(self) -> Any:
        own = self.device and self.device.utilization
        return own + self._earlier if own and self._earlier else own or self._earlier


def _exit(original: AnyFunc, profile: Any, *error: Any) -> Any:
    if not profile.enabled:
        return original(profile, *error)
    with contextlib.ExitStack() as stack:  # each stage runs, whatever an earlier one has raised
        stack.callback(original, profile, *error)
        stack.callback(_end_cycle, profile)
        if profile.use_device == DEVICE_TYPE and error[0] is None:
            barrier.mark_step()  # PyTorch's own would come after XLA's profiler has stopped
    if cycle := getattr(profile, _ATTRIBUTE, None):
        _ = cycle.device  # now, while the callers' variables still name the modules
    return False


def _end_cycle(profile: Any) -> None:
    last = vars(profile).pop(_ATTRIBUTE, None)
    earlier = last.utilization if last and profile.acc_events else None
    session, end = profiling.stop() or (None, 0)
    if session or earlier:
        seconds = (end - profile.profiling_start_time_ns) / 1e9
        setattr(profile, _ATTRIBUTE, _Cycle(session, seconds, earlier))


def _events(original: AnyFunc, profile: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
    events = original(profile, result, *args, **kwargs)
    if cycle := getattr(profile, _ATTRIBUTE, None):
        from lazytpu.inspection import profiler_events

        profiler_events.add_to_events(events, cycle.device, profile, result.trace_start_ns())
    return events


def _averages(original: AnyFunc, profile: Any, *args: Any, **kwargs: Any) -> Any:
    averages = original(profile, *args, **kwargs)
    if cycle := getattr(profile, _ATTRIBUTE, None):
        from lazytpu.inspection import profiler_events

        averages.__class__, averages.utilization = profiler_events.Averages, cycle.utilization
    return averages


def _export(original: AnyFunc, profile: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    result, cycle = original(profile, path, *args, **kwargs), getattr(profile, _ATTRIBUTE, None)
    if cycle and cycle.device and os.path.isfile(path):
        from lazytpu.inspection import profiler_events

        profiler_events.add_to_trace(Path(path), cycle.device)
    return result


def _for_cuda(original: AnyFunc, profile: Any, *args: Any, **options: Any) -> None:
    if options.pop("use_cuda", False) or options.get("use_device") == "cuda":
        options |= {"use_device": DEVICE_TYPE, "use_kineto": True}
    original(profile, *args, **options)


FOR_CUDA = patch(
    When.RUN,
    "The profiler's CUDA activity",
    changes.wrap(f"{_PROFILE}.__init__", _for_cuda),
    why="It would warn that there is no CUDA, or fail if that is the only activity",
    test="inspection/test_profiler.py::test_a_gpu_scripts_activity_is_this_device",
)
patch(
    When.FIRST_USE,
    "`torch.autograd.profiler.profile`: its exit, events, averages and trace",
    changes.wrap(f"{_PROFILE}.__exit__", _exit),
    changes.wrap(f"{_PROFILE}._parse_kineto_results", _events),
    changes.wrap(f"{_PROFILE}.key_averages", _averages),
    changes.wrap(f"{_PROFILE}.export_chrome_trace", _export),
    why="Only C++ can give the profiler a device's events, so it would show just the host's wait",
    test="inspection/test_profiler.py::test_the_table_has_the_devices_time_by_op_module_and_line",
    dispensable=True,
)
