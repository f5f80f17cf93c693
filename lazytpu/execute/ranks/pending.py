"""Where a step is cut at its collectives. It depends only on the step's key, and so is cached."""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
from dataclasses import dataclass, field
from typing import Any

from lazytpu import settings
from lazytpu.execute.ranks.stages import Remainder, Stage
from lazytpu.ir import Node, Op, primitives
from lazytpu.ir.collectives import COLLECTIVE, call_of
from lazytpu.lru import LRU
from lazytpu.tape.step import Step

#: A program that ranks share is not padded. Past this many, a loop's new shapes run in stages.
_SHARED_SHAPES = 4


@dataclass(eq=False)
class Pending(Remainder):
    may_fuse: bool
    """Whether other ops may share a program with its collectives."""
    cache: LRU[Any] = field(init=False, default_factory=lambda: LRU(capacity=64))
    """Its stages, and what the ranks have agreed about it."""
    last_shared: Any = field(init=False, default=None)
    """The `SharedStage` that its last run began with, if any."""

    def __post_init__(self) -> None:
        self.collectives = [node for node in self.nodes if _is_collective(node)]
        self.calls = [call_of(node.op) for node in self.collectives]

    @property
    def is_whole(self) -> bool:
        return len(self.nodes) + len(self.whole.inputs) == len(self.whole.nodes)

    @functools.cached_property
    def everything(self) -> Stage[Pending]:
        """In the order in which the collectives need the nodes, whatever else a rank recorded."""
        count, needed_by = len(self.collectives), dict[int, int]()
        needed_by.update((node.value, index) for index, node in enumerate(self.collectives))
        for node in reversed(self.nodes):
            first = min(needed_by.get(value, count) for value in (node.value, *node.results))
            for value in (node.value, *node.operands):
                needed_by[value] = min(first, needed_by.get(value, count))
        return Stage(self, sorted(self.nodes, key=lambda node: needed_by[node.value]), is_last=True)

    def through(self, count: int) -> Stage[Pending]:
        """The first collectives, and all that they depend on."""
        effects = [node.value for node in self.collectives[:count]]
        nodes = self.everything.function.slice((), effects).nodes
        return Stage(self, [node for node in nodes if node.op.target != primitives.INPUT])

    def before(self, count: int) -> Stage[Pending]:
        """The other ops that were recorded before the last of the first collectives."""
        end = self.collectives[count - 1].value
        return Stage(self, [x for x in self.nodes if x.value < end and not _is_collective(x)])

    def independent(self) -> int:
        """How many collectives were called before the result of any was used."""
        called: set[int] = set()
        for node in itertools.takewhile(lambda node: called.isdisjoint(node.operands), self.nodes):
            if _is_collective(node):
                called.add(node.value)
        return len(called)

    def leading(self) -> int:
        """How many collectives come before any other op."""
        return sum(1 for _ in itertools.takewhile(_is_collective, self.nodes))

    def digests(self) -> list[str]:
        """Of `through` each collective, and then of `everything`. Empty if it may not be shared.

        Stages with equal digests are likely to lower to the same text.
        """
        stage, running = self.everything, hashlib.sha256()
        found: list[str] = []
        for op, *operands in filter(None, stage.entries):
            if not self.may_fuse and op.target not in (COLLECTIVE, primitives.INPUT):
                return found + [""] * (len(self.collectives) + 1 - len(found))
            running.update(f"{_signature(op)}{operands}".encode())
            if op.target == COLLECTIVE:
                found.append(running.hexdigest()[:16])
        running.update(repr(stage.out_spec).encode())
        return [*found, running.hexdigest()[:16]]


def _is_collective(node: Node) -> bool:
    return node.op.target == COLLECTIVE


@functools.lru_cache(maxsize=16384)
def _signature(op: Op) -> str:
    return re.sub(r" at 0x\w+", "", f"{op!r}{op.args}{op.precision}")


_known: LRU[Pending] = LRU(capacity=64)
_shapes_seen: LRU[int] = LRU(capacity=64)


def all_of(step: Step) -> Pending:
    entries = step.recording.entries
    if (found := _known.get(key := (step.out_spec, *entries))) is None:
        loop = (step.out_spec, *[entry and (entry[0].name, *entry[1:]) for entry in entries])
        _shapes_seen.put(loop, shapes := (_shapes_seen.get(loop) or 0) + 1)
        whole, may_fuse = step.function(), shapes <= _SHARED_SHAPES or not settings.pads()
        nodes = [node for node in whole.nodes if node.op.target != primitives.INPUT]
        _known.put(key, found := Pending(whole, step.out_spec, nodes, may_fuse))
    return found
