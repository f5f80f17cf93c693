"""Rolls the recorded ops of like layers into one loop.

The loop is appended to the tape, and the storages are pointed at its results. The original ops
stay where they are, unused. Old and new values are equal, so it is safe to interrupt.
"""

import bisect
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch

from lazytpu.ir import Function, Layout, Node, Op, primitives, source
from lazytpu.ir.bodies import RANDOM_KEY, SCAN, Counts, Scan
from lazytpu.ir.collectives import COLLECTIVE
from lazytpu.ir.op import PyNumber
from lazytpu.record import tracing
from lazytpu.record.control_flow import bodies, like_layers
from lazytpu.record.control_flow.like_layers import LayerOps, Match
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, state

#: What hooks do with a finished gradient. It differs by layer, as the offset in DDP's bucket does.
_STORES = (primitives.WRITE, primitives.CAST, primitives.SHARD)
_KEY = Op(RANDOM_KEY, RANDOM_KEY, (), (Layout.contiguous((2,), torch.int32),), random=True)

Column = tuple[Any, ...]
"""One input of a loop's body: its value for each layer, or `None` for one that does not use it."""


class Roller:
    """Rolls the layers between `cuts`, which are positions on the tape. It needs the lock."""

    def __init__(self, tape: Tape, cuts: Sequence[int]) -> None:
        self.tape, self._cuts, self._checks = tape, cuts, set(tape.checks)
        #: For each result of a fence or a sharding, which a loop leaves out, its operand.
        self._aliases: dict[int, int] = {}
        #: The nodes that run after the loop, and not in it.
        self._deferred: set[int] = set()
        #: The first collective, after which nothing can be in a loop.
        self.collective: int | None = None
        nodes = self._loop_nodes()
        ends = [bisect.bisect_left(nodes, cut) for cut in cuts]
        self.layers = [
            LayerOps(tape, nodes[start:end], self._aliases, self._checks)
            for start, end in itertools.pairwise(ends)
        ]
        #: The new value of each old one.
        self._moved: dict[int, int] = {}

    def _loop_nodes(self) -> list[int]:
        """The nodes that can be in a loop: no fences, shardings, collectives or final stores."""
        tape, cuts, aliases, exchanged = self.tape, self._cuts, self._aliases, set[int]()
        entries = enumerate(tape.entries[cuts[0] : cuts[-1]], cuts[0])
        inside = [pair for pair in entries if pair[1] and pair[0] not in tape.inputs]
        for value, (op, *operands) in inside:
            if op.target is primitives.FENCE or op.target is primitives.SHARD:
                aliases |= {new: aliases.get(x, x) for new, x in enumerate(operands, value)}
                if op.target is primitives.FENCE:
                    continue
            if op.target is COLLECTIVE and self.collective is None:
                self.collective = value
            if op.target is COLLECTIVE or (
                exchanged and any(aliases.get(x, x) in exchanged for x in operands)
            ):
                exchanged.update(range(value, value + len(op.results)))
                self._deferred.add(value)
        nodes, used = [], set[int]()
        for value, (op, *operands) in reversed(inside):
            if value in self._deferred or op.target is primitives.FENCE:
                continue
            if op.target in _STORES and value not in used:
                self._deferred.add(value)
                continue
            used.update(operands, map(aliases.get, operands, operands))
            if op.target is not primitives.SHARD:
                nodes.append(value)
        return nodes[::-1]

    def roll(self, site: source.RawSource | None) -> list[range]:
        """Gives the layers of each loop that it has made."""
        tape, start = self.tape, self._cuts[0]
        runs = self._runs()
        inside = [each for each in tape.transactions if each.values.stop > start]
        if not runs or any(each.before.ends_step for each in inside):
            return []
        first = self._cuts[runs[0].layers.start]
        storages = [x for x in tape.live_storages() if x.value >= first]
        lent = [x for x in storages if self._unfenced(x.value) == x.input]
        for storage in lent:  # see `recomputing._lend_inputs`
            storage.value = self._unfenced(storage.value)
        needed = {storage.value for storage in storages} | self._checks
        checks, state.source = len(tape.checks), site
        for part in self._plan(runs, needed):
            if isinstance(part, _Run):
                self._append_loop(part)
            else:
                self._moved |= tape.inline(part, {x: self._now(x) for x in part.inputs})
        tape.checks[:checks] = [value for value in tape.checks[:checks] if value < first]
        for storage in storages:
            storage.value = self._now(storage.value)
            _forget_writes(storage, first)
        for each in inside:  # assignments to `.data`, which a failure in a loop must still undo
            if each.values.stop > first:
                moved = [self._moved[x] for x in each.values if x in self._moved]
                last = max(moved, default=len(tape.entries) - 1)
                each.values = range(self._now(each.values.start), last + 1)
        return [run.layers for run in runs]

    def _unfenced(self, value: int) -> int:
        while value in self._aliases:
            node = value
            while self.tape.entries[node] is None:
                node -= 1
            op, *operands = self.tape.entries[node]
            if op.target is not primitives.FENCE:
                break
            value = operands[value - node]
        return value

    def _runs(self) -> list["_Run"]:
        runs, first, layers, has_failed = [], 0, self.layers, False
        while first < len(layers) - 1:
            found = (like_layers.match(layers[first], other) for other in layers[first:])
            matches: list[Any] = list(itertools.takewhile(bool, found))
            run = _Run(first, layers, matches)
            if len(matches) > 1 and run.is_a_loop():
                runs.append(run)
                first += len(matches)
            else:  # all layers may read a result of the first, so try once without it
                first += max(len(matches), 1) if has_failed else 1
                has_failed |= len(matches) > 1
        return runs

    def _plan(self, runs: list["_Run"], needed: set[int]) -> list["_Run | Function"]:
        """What to append, in order: each loop, and then a copy of what still has to follow it."""
        plan: list[_Run | Function] = []
        end = len(self.tape.entries)
        for run in reversed(runs):
            rolled = range(self._cuts[run.layers.start], self._cuts[run.layers.stop])
            needed.update([self._aliases[x] for x in needed & self._aliases.keys()])
            plan.append(rest := Function.of(self._nodes_after(rolled, end), needed))
            needed.update(rest.inputs)
            if run.select_results(needed):
                needed.update(x for column in run.columns for x in column)
                plan.append(run)
            end = rolled.start
        return plan[::-1]

    def _nodes_after(self, rolled: range, end: int) -> Iterator[Node]:
        """The nodes that a loop defers, and those that follow it up to `end`."""
        tape, deferred = self.tape, {x for x in self._deferred if x in rolled}
        left_out = {x: y for x, y in self._aliases.items() if x in rolled and x not in deferred}
        for value in (*sorted(deferred), *range(rolled.stop, end)):
            if (entry := tape.entries[value]) and value not in tape.inputs:
                operands, numbers = [left_out.get(x, x) for x in entry[1:]], tape.numbers.get(value)
                yield Node(value, entry[0], (*operands,), numbers or (), tape.sources.get(value))

    def _now(self, value: int) -> int:
        if value not in self._moved:
            value = self._aliases.get(value, value)
        return self._moved.get(value, value)

    def _append_loop(self, run: "_Run") -> None:
        tape = self.tape
        operands = [*map(self._now, run.operands())]
        for node in run.random_nodes():
            operands.append(tape.append(_KEY, (), tape.numbers[node][-2:]))
        numbers = run.numbers()
        op = tracing.interned(run.key(), lambda: run.op(list(map(tape.type_of, operands)), numbers))
        self._moved |= run.results(tape.append(op, operands, numbers))


class _Run:
    """Consecutive layers that match the first of them."""

    def __init__(self, first: int, layers: list[LayerOps], matches: list[Match]) -> None:
        self.layers = range(first, first + len(matches))
        self._template, self._matches = layers[first], matches
        self._ops = layers[first : self.layers.stop]
        self._carried: dict[Column, int] = {}
        self._shared: list[Column] = []
        self._own: list[Column] = []
        #: For each operand that comes from outside a layer, in the order of use, its column.
        self._uses: list[Column] = []
        #: For each layer's result, the layer and the index of that result in the first layer.
        self._places: dict[int, tuple[int, int]] = {}
        #: What the loop returns of its last layer, the carried results first. `~i` is input i.
        self._final: list[int] = []
        #: The results that it returns of every layer.
        self._stacked: list[int] = []

    @property
    def columns(self) -> list[Column]:
        return [*self._carried, *self._shared, *self._own]

    def is_a_loop(self) -> bool:
        """Whether each layer reads only outside values and results of the layer before it."""
        for layer, match in enumerate(self._matches):
            self._places |= {x: (layer, i) for i, x in enumerate(match.results) if x is not None}
        unused = itertools.repeat(None)
        reads = [
            [unused if position is None else layer.reads[position] for position in match.nodes]
            for layer, match in zip(self._ops, self._matches, strict=True)
        ]
        known: dict[int, list[Column]] = {}
        for instruction, *each in zip(self._template.code, *reads, strict=True):
            for operand, *column in zip(instruction.operands, *each, strict=False):
                if operand is None:
                    self._uses.append(_merged((*column,), known.setdefault(column[0], [])))
        return all(map(self._classify, dict.fromkeys(self._uses)))

    def _classify(self, column: Column) -> bool:
        later = [(i, self._places.get(x)) for i, x in enumerate(column) if i and x is not None]
        made = next((place for _, place in later if place), None)
        if made is None:
            (self._shared if {*column} <= {column[0], None} else self._own).append(column)
            return True
        self._carried[column] = made[1]
        return all(place == (layer - 1, made[1]) for layer, place in later)

    def select_results(self, needed: Container[int]) -> bool:
        """Chooses what the loop returns, and says whether any of it is needed."""
        used = [(value, place) for value, place in self._places.items() if value in needed]
        entries = self._template.tape.entries  # an assertion is needed, but has no result
        wanted = [place for x, place in used if entries[x] is None or entries[x][0].results]
        carried, last = [*self._carried.values()], len(self.layers) - 1
        # A carried result of the layer before the last is an input of the last.
        stacked = {index for layer, index in wanted if layer < last - (index in carried)}
        rest = (x if i == last else ~carried.index(x) for i, x in wanted if x not in stacked)
        self._final = carried + sorted({*rest}.difference(carried))
        self._stacked = sorted(stacked)
        return bool(used)

    def operands(self) -> list[int]:
        """A layer that has no use for an input gets the first layer's."""
        own = (column[0] if x is None else x for column in self._own for x in column)
        return [*(column[0] for column in (*self._carried, *self._shared)), *own]

    def random_nodes(self) -> list[int]:
        return [
            node if (found := match.nodes[position]) is None else layer.nodes[found]
            for position, node in enumerate(self._template.nodes)
            if self._template.code[position].op.random
            for layer, match in zip(self._ops, self._matches, strict=True)
        ]

    def numbers(self) -> list[PyNumber]:
        return [x for node in self._template.nodes for x in self._template.numbers(node)]

    def _inputs(self) -> list[int]:
        """The body's input behind each of `_uses`. They are numbered down from -1."""
        positions = {column: ~i for i, column in enumerate(self.columns)}
        return [positions[column] for column in self._uses]

    def key(self) -> Any:
        code = tuple((x.op, x.operands, x.is_checked) for x in self._template.code)
        ends = len(self._carried), len(self._shared), (*self._final,), (*self._stacked,)
        return SCAN, code, (*self._inputs(),), ends, len(self.layers)

    def op(self, operands: list[Any], numbers: list[PyNumber]) -> Op:
        template, inputs, count = self._template, iter(self._inputs()), len(self.columns)
        common = len(self._carried) + len(self._shared)
        types = operands[:common] + operands[common :: len(self.layers)]
        nodes = [Node.input(~i, type_) for i, type_ in enumerate(types)]
        given, checks, keys = [node.value for node in nodes], [], dict[int, int]()
        for value, each in zip(template.nodes, template.code, strict=True):
            start = template.results[value]
            reads = tuple(next(inputs) if x is None else x for x in each.operands)
            held = [*template.numbers(value), *[0, 0] * each.op.random]
            nodes.append(Node(start, each.op, reads, held, template.tape.sources.get(value)))
            checks += [start] * each.is_checked
            if each.op.random:
                keys[start] = ~(count + len(keys))
        carried = [*self._carried.values()]
        # What is carried is stacked as each layer takes it, which is how backward will need it.
        rows = [~carried.index(x) if x in carried else x for x in self._stacked]
        whole, _ = Function((*given,), (*nodes,), ()).with_numbers_passed()
        body = whole.slice([*self._final, *rows], checks, given)
        counts = Counts(len(carried), len(self._shared), len(self._own) + len(keys))
        results = self._final + [x for x in rows for _ in self.layers]
        return bodies.holder(
            SCAN,
            [Layout.contiguous(*type_) for type_ in operands],
            numbers,
            [Layout.contiguous(*body.types[x]) for x in results],
            Scan(body, counts, len(self._final), len(self.layers), keys),
            runs=[body],
            draws=False,
        )

    def results(self, first: int) -> dict[int, int]:
        """The new value of each old one, for an op whose first result is `first`."""
        carried, layers = [*self._carried.values()], len(self.layers)
        new: dict[tuple[int, int], int] = {}
        for i, index in enumerate(self._stacked):
            start = first + len(self._final) + i * layers + (index in carried)
            new |= {(layer, index): start + layer for layer in range(layers)}
        for value, x in enumerate(self._final, first):
            new[(layers - 1, x) if x >= 0 else (layers - 2, carried[~x])] = value
        return {value: new[place] for value, place in self._places.items() if place in new}


def _forget_writes(storage: Storage, first: int) -> None:
    """Drops the replaced values from its history, so that a failed step cannot go back to one."""
    while storage.history is not None:
        value, _, earlier = storage.history
        if value is None or value == storage.input or value < first:
            return
        storage.history = earlier


def _merged(column: Column, alike: list[Column]) -> Column:
    """The column in `alike` that has all the values of this one. If none has, this is added."""
    for other in alike:
        if other == column or all(x in (None, y) for x, y in zip(column, other, strict=True)):
            return other
    alike.append(column)
    return column
