"""Finds the series that a step belongs to. A loop of fixed shapes pays nothing for this."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from lazytpu import counters, settings
from lazytpu.ir import Recording
from lazytpu.ir.source import OPTIMIZER
from lazytpu.ir.structure import split
from lazytpu.lowering.target import Target
from lazytpu.lru import LRU
from lazytpu.padding import resizing
from lazytpu.padding.buckets import Padding
from lazytpu.padding.lowering import MATCH
from lazytpu.padding.notes import PaddingNote
from lazytpu.padding.series import ANOTHER_WAY, Series
from lazytpu.padding.symbolic import Sample
from lazytpu.tape.step import OutputSpec, Step

_SEVERAL_HOSTS = PaddingNote(obstacle="steps on several hosts are not padded")


@dataclass
class _Loop:
    """Steps with the same ops, wiring and outputs. Those with the same structures are a series."""

    first: Recording | None
    """The first step, which is not split into structures and sizes until another differs."""
    nodes: list[int] = field(default_factory=list)
    """The nodes that the outputs need."""
    series: LRU[Series] = field(default_factory=lambda: LRU(capacity=32))
    is_padded: bool = False


_loops: LRU[_Loop] = LRU(capacity=256)


def program_for(step: Step, target: Target, is_changing: bool) -> Padding | PaddingNote | None:
    """A padded program. Otherwise the step runs exact, with a note if its sizes have changed."""
    if not settings.pads():
        return None
    is_forced = settings.checks_itself("padding")
    key = _key(step, target)
    loop = _loops.get(key)
    if loop is None:
        _loops.put(key, loop := _Loop(_copy(step.recording)))
    if loop.first is not None and loop.first.entries == step.recording.entries and not is_forced:
        return None
    if target.hosts > 1:
        return _SEVERAL_HOSTS
    series, sample = _series_of(loop, step, target)
    if is_forced:
        return series.poisoned(step, sample)
    is_changing |= loop.is_padded or any(map(resizing.padded_to, step.inputs.values()))
    program = series.program(step, sample, is_changing)
    loop.is_padded = loop.is_padded or program is not None
    return program or series.why_exact() or _other_structure(loop)


def existing_program_for(step: Step, target: Target) -> Padding | None:
    """A padded program that is compiled already, for a step whose inputs come with padding."""
    loop = _loops.get(_key(step, target))
    if loop is None or not loop.is_padded or not settings.pads():
        return None
    series, sample = _series_of(loop, step, target)
    fit = series.fitting(step, sample)
    return fit and series.chosen(step, *fit)


def check_match(cached: Padding, out_spec: OutputSpec, step: Step) -> None:
    """For tests: the step, matched again, has the sizes of its cached program."""
    _, sample = _sample(_nodes(step.recording, out_spec), step.recording)
    match = cached.choice.bucket.form.symbolic.match(sample)
    if match is None or match.values != cached.numbers[MATCH].values:
        raise AssertionError("the key leaves out something that changes a padded program's sizes")


def forget() -> None:
    _loops.entries.clear()


def _key(step: Step, target: Target) -> Hashable:
    entries: list[Any] = step.recording.entries
    ops = [entry and (entry[0].name, *entry[1:]) for entry in entries]
    return target, step.out_spec, step.variant, *ops, *_model_sizes(step)


def _model_sizes(step: Step) -> list[Any]:
    """An optimizer's ops count with their sizes, since a model of another size is another loop."""
    entries: list[Any] = step.recording.entries
    sources = step.recording.sources.items()
    ops = {value: entries[value][0] for value, raw in sources if raw and raw[-1] is OPTIMIZER}
    if not any(x.dtype == torch.int64 and x.shape for op in ops.values() for x in op.operands):
        return [op.operands for op in ops.values()]
    # Indices mean sparse gradients, whose sizes change. Only what is updated in place counts then.
    outputs = zip(step.out_spec.outputs, step.out_spec.donors, strict=True)
    return [step.recording.type_of(x) for x, donor in outputs if donor is not None and x in ops]


def _copy(recording: Recording) -> Recording:
    return Recording(list(recording.entries), dict(recording.numbers), {})


def _series_of(loop: _Loop, step: Step, target: Target) -> tuple[Series, Sample]:
    with counters.timed("lowering"):
        if loop.first is not None:
            first, loop.first = loop.first, None
            loop.nodes = _nodes(first, step.out_spec)
            series, sample = _find(loop, first, target)
            series.add(sample)
        return _find(loop, step.recording, target)


def _nodes(recording: Recording, out_spec: OutputSpec) -> list[int]:
    return [node.value for node in recording.function(out_spec.outputs, out_spec.checks).nodes]


def _sample(nodes: list[int], recording: Recording) -> tuple[Hashable, Sample]:
    """The key of a step's series, and the step as a sample."""
    entries: list[Any] = recording.entries
    ops = [entries[node][0] for node in nodes]
    structures, sizes = zip(*[op.split or split(op) for op in ops], strict=True)
    kinds = tuple(map(type, itertools.chain(*recording.numbers.values())))
    return (structures, kinds), Sample(nodes, ops, list(sizes), recording.numbers)


def _find(loop: _Loop, recording: Recording, target: Target) -> tuple[Series, Sample]:
    key, sample = _sample(loop.nodes, recording)
    series = loop.series.get(key)
    if series is None:
        loop.series.put(key, series := Series(target))
    return series, sample


def _other_structure(loop: _Loop) -> PaddingNote:
    """Names the op, if one keeps coming with a new structure, so that no series grows long."""
    keys: list[Any] = list(loop.series.entries)
    if len(keys) < 4:
        return PaddingNote()
    ways = [len(set(column)) for column in zip(*(x for x, _ in keys), strict=True)]
    culprit = loop.nodes[ways.index(max(ways))]
    return PaddingNote(obstacle=ANOTHER_WAY, obstacle_at=culprit)
