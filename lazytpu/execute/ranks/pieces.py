"""Cuts a step into pieces. All here depends only on the step's key, and so is worked out once."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lazytpu import settings
from lazytpu.execute.program import Program
from lazytpu.ir import Layout, Op, Recording, primitives
from lazytpu.ir.collectives import COLLECTIVE, Call, call_of
from lazytpu.ir.numbers import Slot
from lazytpu.lru import LRU
from lazytpu.tape.step import Demand, Step

#: A program that ranks share is not padded. Past this many, a loop's new shapes run in pieces.
_SHARED_SHAPES = 4


@dataclass(frozen=True)
class _Whole:
    recording: Recording
    demand: Demand
    may_fuse: bool


class Remainder:
    """The nodes of a step that have not run yet."""

    def __init__(self, whole: _Whole, nodes: Sequence[int]) -> None:
        self.whole, self.nodes = whole, nodes
        self.entries: list[Any] = whole.recording.entries
        self.collectives = [node for node in nodes if self.op(node).target == COLLECTIVE]
        self.calls: list[Call] = [call_of(self.op(node)) for node in self.collectives]
        self.makers = {value: node for node in nodes for value in self.results(node)}
        #: The values that it reads, and those that the step must produce.
        self.needs = {x for node in nodes for x in self.operands(node)} | {*whole.demand.outputs}
        #: What the ranks have made of it before.
        self.memory: LRU[Any] = LRU(capacity=16)
        self._pieces: dict[Hashable, Piece] = {}

    def op(self, node: int) -> Op:
        return self.entries[node][0]

    def operands(self, node: int) -> Sequence[int]:
        return self.entries[node][1:]

    def results(self, node: int) -> range:
        return range(node, node + len(self.op(node).results))

    @functools.cached_property
    def everything(self) -> Piece:
        first = self._ancestors(len(self.collectives))
        return Piece(self, [*first, *sorted({*self.nodes}.difference(first))])

    def through(self, count: int) -> Piece:
        """The first collectives, and all that they depend on."""
        if ("through", count) not in self._pieces:
            self._pieces["through", count] = Piece(self, self._ancestors(count))
        return self._pieces["through", count]

    def before(self, count: int) -> Piece:
        """All that was recorded before the last of a `wave` of collectives, but for them."""
        if ("before", count) not in self._pieces:
            wave = self.collectives[:count]
            nodes = [node for node in self.nodes if node < wave[-1] and node not in wave]
            self._pieces["before", count] = Piece(self, nodes)
        return self._pieces["before", count]

    def wave(self) -> int:
        """How many collectives were called before the result of any was used."""
        called: set[int] = set()
        for node in self.nodes:
            if not called.isdisjoint(self.operands(node)):
                break
            if self.op(node).target == COLLECTIVE:
                called.add(node)
        return len(called)

    def digests(self) -> list[str]:
        """Of `through` each collective, and then of `everything`. Empty if it may not be shared.

        Pieces with equal digests are likely to give one text.
        """
        piece, running = self.everything, hashlib.sha256()
        found: list[str] = []
        for entry in filter(None, piece.entries):
            op = entry[0]
            if not self.whole.may_fuse and op.target not in (COLLECTIVE, primitives.INPUT):
                return found + [""] * (len(self.collectives) + 1 - len(found))
            running.update(f"{_signature(op)}{entry[1:]}".encode())
            if op.target == COLLECTIVE:
                found.append(running.hexdigest()[:16])
        running.update(repr(piece.last_demand[0]).encode())
        return [*found, running.hexdigest()[:16]]

    def _ancestors(self, count: int) -> list[int]:
        """In an order that does not depend on what else a rank has recorded."""
        seen: set[int] = set()
        order: list[int] = []
        for collective in self.collectives[:count]:
            found, stack = [], [collective]
            while stack:
                if (node := stack.pop()) not in seen:
                    seen.add(node)
                    found.append(node)
                    stack += [self.makers[x] for x in self.operands(node) if x in self.makers]
            order += sorted(found)
        return order


class Piece:
    """Some nodes, as a recording of their own. Values from outside it are its inputs."""

    def __init__(self, source: Remainder, nodes: Sequence[int]) -> None:
        self.source, self.nodes = source, nodes
        self.entries: list[Any] = []
        #: Its own value for each of the step's, for each of its nodes, and for each of its inputs.
        self.own: dict[int, int] = {}
        self.own_nodes: dict[int, int] = {}
        self.own_inputs: dict[int, int] = {}
        for node in nodes:
            op, *operands = source.entries[node]
            entry = (op, *map(self._operand, operands))
            first = self.own_nodes[node] = len(self.entries)
            self.own.update(
                zip(source.results(node), range(first, first + len(op.results)), strict=True)
            )
            self.entries += [entry, *[None] * (len(op.results) - 1)]
        checks = (self.own_nodes.get(node) for node in source.whole.demand.checks)
        self.checks = tuple(sorted(check for check in checks if check is not None))
        own, updates = self.own, source.whole.demand.updates or ()
        made = (pair for pair in updates if source.makers.get(pair[1]) in self.own_nodes)
        #: Every piece is gated, so that a failure is handed on, to other ranks too.
        self.updates = tuple(sorted((own[old], own[new]) for old, new in made if old in own))
        #: For running it with other ranks.
        self.programs: dict[Hashable, list[Program]] = {}
        self.moving: frozenset[Slot] = frozenset()

    def _operand(self, value: int) -> int:
        if value not in self.own:
            self.own[value] = self.own_inputs[value] = len(self.entries)
            layout = Layout.contiguous(*self.source.whole.recording.type_of(value))
            self.entries.append((primitives.input_op(layout),))
        return self.own[value]

    @functools.cached_property
    def rest(self) -> Remainder:
        return Remainder(
            self.source.whole, [x for x in self.source.nodes if x not in self.own_nodes]
        )

    @functools.cached_property
    def handed_on(self) -> dict[int, int]:
        """The results that are needed after it: the step's value for each of its own, in order."""
        made = (x for node in self.nodes for x in self.source.results(node) if x in self.rest.needs)
        return dict(sorted((self.own[value], value) for value in made))

    def demand(self, outputs: Iterable[int]) -> Demand:
        """It donates nothing: later pieces may read the same inputs, or fail."""
        outputs = tuple(outputs)
        return Demand(outputs, (None,) * len(outputs), self.checks, None, self.updates)

    @functools.cached_property
    def last_demand(self) -> tuple[Demand, list[int]]:
        """As a step's last piece, with the position of each output among the step's.

        It leaves out what earlier pieces made, but for second copies: no storages share a buffer.
        """
        whole, rows, served = self.source.whole, [], set()
        for position, (value, donor, _) in enumerate(whole.demand.described_outputs()):
            entry = whole.recording.entries[value]
            is_input = entry is not None and entry[0].target == primitives.INPUT
            if value in self.source.makers or is_input or value in served:
                rows.append((self._operand(value), position, donor))
            served.add(value)
        rows.sort()
        donors = tuple(None if donor is None else self.own.get(donor) for _, _, donor in rows)
        demand = Demand(tuple(row[0] for row in rows), donors, self.checks, None, self.updates)
        return demand, [row[1] for row in rows]


@functools.lru_cache(maxsize=16384)
def _signature(op: Op) -> str:
    return re.sub(r" at 0x\w+", "", f"{op!r}{op.args}{op.precision}")


_known: LRU[Remainder] = LRU(capacity=64)
_shapes_seen: LRU[int] = LRU(capacity=64)


def whole_of(step: Step) -> Remainder:
    entries = step.recording.entries
    key = (step.demand, *entries)
    found = _known.get(key)
    if found is None:
        loop = (step.demand, *[entry and (entry[0].name, *entry[1:]) for entry in entries])
        _shapes_seen.put(loop, shapes := (_shapes_seen.get(loop) or 0) + 1)
        may_fuse = shapes <= _SHARED_SHAPES or not settings.pads()
        whole = _Whole(Recording(list(entries), {}, {}), step.demand, may_fuse)
        nodes = [x.value for x in step.function().nodes if x.op.target != primitives.INPUT]
        _known.put(key, found := Remainder(whole, nodes))
    return found
