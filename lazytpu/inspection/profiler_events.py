"""A device profile, as rows of `torch.profiler`'s table and as events of its Chrome trace."""

import gzip
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.autograd import DeviceType
from torch.autograd.profiler_util import EventList, FunctionEvent

from lazytpu.inspection.device_profile import DeviceProfile, Timed, Utilization
from lazytpu.ir import locations

#: The table's heading for the device's columns, which the device's own name would overflow.
_HEADING = "xla"
#: Past any process's id, so that the devices are the trace's last rows.
_FIRST_PID = 2**23


class Averages(EventList):
    """Its table ends with how well the device was used."""

    utilization: Utilization

    def table(self, *args: Any, **kwargs: Any) -> str:
        return super().table(*args, **kwargs) + "".join(f"{x}\n" for x in self.utilization.lines())


def add_to_events(
    events: list[FunctionEvent], device: DeviceProfile | None, profile: Any, origin: int
) -> None:
    """`profile` has the user's options, and `origin` is its start in nanoseconds since 1970."""
    heading = "cuda" if profile.use_device == "cuda" else _HEADING
    for event in events:
        event.use_device = heading
    first_id = 1 + max((event.id for event in events), default=0) - len(events)

    def add(name: str, x: Timed, duration: int, **more: Any) -> None:
        start = (x.kernel.start - origin) / 1000
        times = {"start_us": start, "end_us": start + duration / 1000, "flops": 0}
        place = {"device_type": DeviceType.PrivateUse1, "device_index": x.kernel.device}
        fields = {"input_shapes": [], "stack": [], "overload_name": "", **times, **place, **more}
        events.append(FunctionEvent(first_id + len(events), name, 0, use_device=heading, **fields))

    totals, firsts = Counter[tuple[str, int, int]](), dict[tuple[str, int, int], Timed]()
    for x in device.timed if device else ():
        shapes = _shapes(x) if profile.record_shapes else []
        add(x.name, x, x.kernel.duration, input_shapes=shapes, stack=_stack(x))
        for name in _groups(x) if profile.with_modules or profile.with_stack else ():
            totals[key := (name, x.step, x.kernel.device)] += x.kernel.duration
            firsts.setdefault(key, x)
    for key, duration in totals.items():  # the table leaves annotations out of its total
        add(key[0], firsts[key], duration, is_user_annotation=True)


def _groups(x: Timed) -> Iterator[str]:
    if x.scope:
        for depth in range(len(x.scope.path)):
            yield f"nn.Module: {'.'.join(x.scope.path[: depth + 1])}"
    if x.source:
        yield f"line: {locations.short(x.source.line)}"


def _shapes(x: Timed) -> list[list[int]]:
    return [list(type_.shape) for type_ in x.op.operands] if x.op else []


def _stack(x: Timed) -> list[str]:
    """The user's line comes first, so that `group_by_stack_n=1` groups by it."""
    lines = filter(None, (x.source.line, x.source.library_line)) if x.source else ()
    return [locations.printable(f"{line.file}({line.number}): {line.function}") for line in lines]


def add_to_trace(path: Path, device: DeviceProfile) -> None:
    """It edits the text, since PyTorch's own events are many, and not always valid JSON."""
    text = path.read_bytes()
    is_zipped = text.startswith(b"\x1f\x8b")
    text = gzip.decompress(text) if is_zipped else text
    base = re.search(rb'"baseTimeNanoseconds":\s*(\d+)', text)
    if device.timed and (start := re.search(rb'"traceEvents":\s*\[', text)):
        ours = "".join(f"{json.dumps(x)},\n" for x in _trace(device, int(base[1]) if base else 0))
        text = text[: start.end()] + ours.encode() + text[start.end() :]
        path.write_bytes(gzip.compress(text) if is_zipped else text)


def _trace(device: DeviceProfile, base: int) -> Iterator[dict[str, Any]]:
    for index in sorted({x.kernel.device for x in device.timed}):
        args: dict[str, Any] = {"name": f"lazytpu device {index}"}
        yield {"ph": "M", "name": "process_name", "pid": _FIRST_PID + index, "tid": 0, "args": args}
    lanes: dict[str, int] = {}
    for x in device.timed:
        args = {"kernel": x.kernel.name, "ops": x.ops, "device": x.kernel.device, "step": x.step}
        if x.source:
            args |= {"line": str(x.source.line), "code": x.source.line.text}
            args |= {"phase": x.source.phase, "Input Dims": _shapes(x)}
        if x.source and x.source.library_line:
            args["library line"] = str(x.source.library_line)
        if x.scope:
            args["module"] = ".".join(x.scope.path)
        lane = lanes.setdefault(x.kernel.lane, len(lanes))
        place = {"pid": _FIRST_PID + x.kernel.device, "tid": lane}
        times = {"ts": (x.kernel.start - base) / 1000, "dur": x.kernel.duration / 1000}
        yield {"ph": "X", "cat": "kernel", "name": x.name, **place, **times, "args": args}
