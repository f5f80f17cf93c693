"""Traces the kernels that XLA's profiler saw back to ops, modules and the user's lines."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lazytpu.diagnostics.printing import Scope
from lazytpu.execute.profiling import Label
from lazytpu.execute.program import Program
from lazytpu.inspection import kernels, naming, units
from lazytpu.ir import Node, Op, Recording, bodies, flops, locations
from lazytpu.ir.sharding import device_count
from lazytpu.ir.source import RawSource, Source
from lazytpu.pieces.plans import Piece, Plan
from lazytpu.runtime import client, profiler, topologies

#: An op's name, its position in the program, and its place in each body that holds it.
_LOCATION = re.compile(r"([\w.]+)\.(\d+)((?:/\d+)*)")


class Timed(NamedTuple):
    kernel: profiler.Kernel
    step: int
    """Counts the launches of whole steps."""
    name: str
    """The chief op's, or else XLA's for what the kernel does."""
    op: Op | None
    source: Source | None
    scope: Scope | None
    ops: Sequence[str]
    """All that XLA has fused into the kernel."""


@dataclass
class Utilization:
    flops: float = 0
    """For one device."""
    seconds: float = 0
    busy_seconds: float = 0

    def __add__(self, other: "Utilization") -> "Utilization":
        return Utilization(*(x + vars(other)[name] for name, x in vars(self).items()))

    def lines(self) -> Iterator[str]:
        busy, whole = self.busy_seconds, units.duration(self.seconds)
        yield f"Device busy: {units.duration(busy)} of {whole} ({busy / self.seconds:.1%})"
        if self.flops:
            rate = self.flops / self.seconds
            yield f"Model FLOPs for each device: {units.flops(self.flops)}, {units.flops(rate)}/s"
            if chip := topologies.chip_of(client.get().device_kind):
                peak = f"{chip.name}'s {units.flops(chip.flops_per_second)}/s in bfloat16"
                yield f"Model FLOPs utilization: {rate / chip.flops_per_second:.1%} of {peak}"


class DeviceProfile:
    """It holds no module and no executable."""

    def __init__(self, runs: Sequence[profiler.Run], seconds: float) -> None:
        tracer, counter, steps = _Tracer(), flops.Counter(), dict[int, int]()
        found, total = [], 0.0
        for run in runs:
            if run.label and id(run.label.launch) not in steps:
                steps[id(run.label.launch)] = len(steps)
                ways = device_count(run.label.program.artifact.code.mesh)
                total += _model_flops(run.label, counter) / ways
            found += [(len(steps), *x) for x in tracer.origins(run)]
        raws = {id(raw): raw for *_, raw, _ in found if raw}
        modules = {key: raw[4]() if raw[4] else None for key, raw in raws.items()}
        scopes = naming.scopes_of([x for x in modules.values() if x is not None])
        resolve = locations.Resolver()
        places = {key: (resolve(raw), scopes.get(id(modules[key]))) for key, raw in raws.items()}
        self.timed: list[Timed] = []
        for step, kernel, name, op, raw, ops in found:
            source, scope = places.get(id(raw), (None, None))
            self.timed.append(Timed(kernel, step, name, op, source, scope, ops))
        busy = _busy_seconds([x.kernel for x in self.timed])
        self.utilization = Utilization(total, seconds, busy)


def _model_flops(label: Label, counter: flops.Counter) -> int:
    """Of a step that was made to fit, those of the step as it was recorded."""
    if (savings := label.launch.savings) is not None:
        return 0 if label.is_continued else counter.of_function(savings.original)
    return counter.of_function(label.launch.function())


def _busy_seconds(found: Sequence[profiler.Kernel]) -> float:
    """The mean over the devices. Kernels that overlap count once."""
    total, reached = 0, dict[int, int]()
    for x in sorted(found, key=lambda x: x.start):
        before = max(x.start, reached.get(x.device, 0))
        reached[x.device] = max(before, x.start + x.duration)
        total += reached[x.device] - before
    return total / max(len(reached), 1) / 1e9


_Origin = tuple[profiler.Kernel, str, Op | None, RawSource | None, Sequence[str]]


class _Tracer:
    """It reads each executable and each program once."""

    def __init__(self) -> None:
        self._makeups: dict[int, dict[str, kernels.Makeup]] = {}
        self._nodes = functools.cache(_nodes_of)
        self._behind = functools.cache(_behind)

    def origins(self, run: profiler.Run) -> Iterator[_Origin]:
        if (makeups := self._makeups.get(id(run.executable))) is None:
            text = "\n".join(module.to_string() for module in run.executable.hlo_modules())
            makeups = self._makeups[id(run.executable)] = kernels.makeups(text)
        ran = {x.instruction for x in run.kernels}
        for x in run.kernels:
            # A GPU's kernel is named after its instruction, and in a CUDA graph has no other label.
            makeup = makeups.get(x.instruction) or makeups.get(re.sub(r"_(\d+)$", r".\1", x.name))
            if makeup is None:
                yield x, x.name, None, None, ()
            elif ran.isdisjoint(makeup.inner):  # or the kernels of its loop have the same time
                ops = [*filter(None, (self._op(run.label, place) for place in makeup.locations))]
                names = [*dict.fromkeys(_name_of(op) for op, _ in ops)]
                op, source = ops[0] if ops else (None, None)
                yield x, names[0] if ops else f"xla::{makeup.kind}", op, source, names

    def _op(self, label: Label | None, location: str) -> tuple[Op, RawSource | None] | None:
        if label is None or not (parts := _LOCATION.match(location)):
            return None
        nodes, position = self._nodes(label.program), int(parts[2])
        if position >= len(nodes) or nodes[position].op.name != parts[1]:
            return None
        op, value = nodes[position].op, nodes[position].value
        value = self._behind(*label.cut, value) if label.cut else value
        source = label.launch.recording.sources.get(value)
        for inner in map(int, parts[3].split("/")[1:]):
            is_loop = op.target in (bodies.SCAN, bodies.TILES)
            body = op.args[-1].body if is_loop else op.body
            if node := next((x for x in (body.nodes if body else ()) if x.value == inner), None):
                op, source = node.op, node.source if is_loop else source
        return op, source


def _nodes_of(program: Program) -> Sequence[Node]:
    spec = program.out_spec
    return Recording(program.entries, {}, {}).function(spec.outputs, spec.checks).nodes


def _behind(plan: Plan, piece: Piece, own: int) -> int:
    return plan.origin(piece, own).value


def _name_of(op: Op) -> str:
    """As PyTorch's profiler writes it."""
    is_overload = hasattr(op.target, "overloadpacket")
    return op.target._schema.name if is_overload else f"lazytpu::{op.name}"
