"""Chooses where to cut a step: between the turns of its loops, and where steps part ways.

A loop is any block of ops that is repeated back to back, so the layers of a model, their backward
passes and an optimizer's parameters are loops too. A cut depends on the ops around it, and not on
its position, so one more turn moves no other cut.
"""

import enum
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lazytpu.ir import Function, Node, Op, primitives
from lazytpu.ir.source import OPTIMIZER
from lazytpu.pieces import repeats
from lazytpu.pieces.history import History, site_of
from lazytpu.pieces.policy import POLICY
from lazytpu.pieces.repeats import Repeat


class Loop(NamedTuple):
    """Its positions are among the step's nodes, without the inputs."""

    start: int
    repeat: Repeat
    """It may begin before `start`, with the end of a turn, and end with the beginning of one."""
    gain: int
    """The ops that the compiler is spared."""
    group: int
    """The turns in one piece."""
    is_shared: bool
    """Whether enough of its turns are equal to pay for the programs that they take."""

    @property
    def period(self) -> int:
        return self.repeat.period

    @property
    def turns(self) -> int:
        return self.repeat.count

    @property
    def stop(self) -> int:
        return self.start + self.turns * self.period

    def cuts(self, group: int) -> list[int]:
        """The turns that are left over are one piece each, so that their number does not matter."""
        grouped = self.turns - self.turns % group
        turns = [*range(0, grouped, group), *range(grouped, self.turns + 1)]
        return [self.start + turn * self.period for turn in turns]


class _Kind(enum.Enum):
    LAYERS = enum.auto()
    """Each turn has tensors of its own, as layers and parameters do, so the model bounds it."""
    RECURRENCE = enum.auto()
    """Its turns reuse tensors, and each builds on the last. XLA is slowest to unroll these."""
    MAP = enum.auto()


class Cuts(NamedTuple):
    nodes: int
    at_first: Sequence[int]
    """Empty for a step that is compiled whole at once."""
    promoted: Sequence[int] = ()
    """Those that stay once the step has proved to repeat."""
    is_long: bool = False
    """Whether it would be cut even if it did not keep differing."""


def size_of(op: Op) -> int:
    if op.body is None:
        return 1
    return sum(size_of(node.op) for node in op.body.nodes if node.op.target != primitives.INPUT)


def choose(function: Function, nodes: Sequence[Node], history: History) -> Cuts:
    """`nodes` are those of the function that are no inputs."""
    finder = _Finder(function, nodes, history)
    loops, kept, loop_gain, unshared_gain = [], set[int](), 0, 0
    for loop in sorted(finder.loops(0, len(nodes), POLICY.least_gain)):
        kind = finder.kind_of(loop) if loop.turns >= POLICY.least_turns else _Kind.LAYERS
        if kind is _Kind.LAYERS and not loop.is_shared:  # as the stages of a CNN
            unshared_gain += loop.gain
            continue
        loops.append(loop)
        size, recurs = finder.size(loop.start, loop.start + loop.period), kind is _Kind.RECURRENCE
        loop_gain += loop.gain * recurs
        is_long = loop.turns >= POLICY.long_turns and loop.gain >= POLICY.least_loop_saving
        is_large = kind is not _Kind.LAYERS and size * loop.turns >= POLICY.long_ops
        if (recurs and is_long) or is_large:
            group = min(max(POLICY.unrolled_ops // size, 1), POLICY.unrolled_turns)
            kept.update(loop.cuts(max(group, loop.group)))
    cuts, gain = finder.cuts(loops, 0, len(nodes))
    size = finder.size(0, len(nodes))
    is_long = (
        gain >= max(POLICY.least_saving, size // 3)
        or (size >= 2 * POLICY.least_saving and gain + unshared_gain >= size // 4)
        or loop_gain >= POLICY.least_loop_saving
        or bool(kept)
    )
    if history.keeps_differing:
        inside = {x for each in loops for x in range(each.start, each.stop)}
        cuts.update(x for x in history.forks(nodes) if x not in inside)
    elif not is_long:
        return Cuts(len(nodes), ())
    writes = [i for i, node in enumerate(nodes) if node.op.target == primitives.PUT]
    cuts.update(writes, (x + 1 for x in writes))
    ends = {0, len(nodes)}
    return Cuts(len(nodes), sorted(cuts - ends), sorted(kept - ends), is_long)


class _Finder:
    def __init__(self, function: Function, nodes: Sequence[Node], history: History) -> None:
        self._function, self._nodes = function, nodes
        self.sites = list(map(site_of, nodes))
        self._counts = Counter(self.sites)
        self._dynamic = history.dynamic if history.keeps_differing else set()
        phases = [node.source and node.source[-1] for node in nodes]
        self._first_update = phases.index(OPTIMIZER) if OPTIMIZER in phases else 0
        ops = self._ops = [node.op for node in nodes]
        sizes = {op: size_of(op) for op in {*ops}}
        self._sums = [0, *itertools.accumulate(map(sizes.__getitem__, ops))]
        equal = {*repeats.find(ops)}
        resized = {*repeats.find([op.name for op in ops])} - equal
        #: Each with whether its turns have equal sizes.
        self._repeats = [(x, True) for x in sorted(equal)] + [(x, False) for x in sorted(resized)]

    def size(self, start: int, stop: int) -> int:
        return self._sums[stop] - self._sums[start]

    def _gain(self, repeat: Repeat, is_equal: bool) -> int:
        """Turns of other sizes may share a padded program, or else compile in parallel."""
        if repeat.count < 2:
            return 0
        spared = self.size(
            repeat.start + repeat.period, repeat.start + repeat.count * repeat.period
        )
        return spared if is_equal else spared // 2

    def loops(self, start: int, stop: int, least_gain: int) -> Iterator[Loop]:
        """The one that gains most, and then those on either side of it."""
        ranges = [(start, stop, self._repeats)]
        while ranges:
            start, stop, around = ranges.pop()
            clipped = ((x.within(start, stop), is_equal) for x, is_equal in around)
            found = [x for x in clipped if self._is_worth(*x, least_gain)]
            if found:
                # Each turn costs a launch, so of two loops over the same ops the outer one wins.
                repeat, is_equal = max(found, key=lambda x: self._gain(*x) - x[0].count)
                yield self._loop(repeat, is_equal)
                ranges += [(start, repeat.start, found), (repeat.stop, stop, found)]

    def _is_worth(self, repeat: Repeat, is_equal: bool, least_gain: int) -> bool:
        """However short, a loop whose length changes is: the piece around it would change too."""
        gain = self._gain(repeat, is_equal)
        if not gain or gain >= least_gain:
            return gain > 0
        site = self.sites[repeat.start]
        if least_gain != POLICY.least_gain or site not in self._dynamic:
            return False
        return 2 * self.sites[repeat.start : repeat.stop].count(site) > self._counts[site]

    def _loop(self, repeat: Repeat, is_equal: bool) -> Loop:
        """Of the places where its turns could begin, it takes the one that fewest values cross."""
        start, stop, period = repeat
        slack = (stop - start) % period
        start += self._narrowest(start, start + 2 * period + slack, period, period + slack) - period
        size, count = self.size(start, start + period), repeat.count
        turns = range(start, start + count * period, period)
        distinct = 1 if is_equal else len({(*self._ops[x : x + period],) for x in turns})
        group = POLICY.unrolled_turns if size < POLICY.least_piece else 1
        if 2 * distinct > count:
            group = -(-POLICY.least_resized_piece // size)
        spared = size * (count - distinct)
        is_shared = is_equal or spared >= POLICY.least_gain * distinct
        return Loop(start, repeat, spared + size * (distinct - 1) // 2, group, is_shared)

    def _narrowest(self, start: int, stop: int, least: int, most: int) -> int:
        """The offset from `start`, within these limits, that fewest of the range's values cross."""
        made: dict[int, int] = {}
        last_use: dict[int, int] = {}
        for offset, node in enumerate(self._nodes[start:stop], 1):
            last_use.update(dict.fromkeys(node.operands, offset))
            made.update(dict.fromkeys(node.results, offset))
        changes = [0] * (stop - start + 1)
        for value in made.keys() & last_use.keys():
            changes[made[value]] += 1
            changes[last_use[value]] -= 1
        widths = [*itertools.accumulate(changes)][least : most + 1]
        return least + widths.index(min(widths))

    def cuts(self, loops: Sequence[Loop], start: int, stop: int) -> tuple[set[int], int]:
        """Between the turns of the range's loops, inside those, and around them; and the gain."""
        cuts, gain = set[int](), 0
        for loop in loops:
            end = loop.start + loop.period
            has_room = self.size(loop.start, end) > POLICY.least_inner_gain
            inner = sorted(self.loops(loop.start, end, POLICY.least_inner_gain)) if has_room else []
            found, inner_gain = self.cuts(inner, loop.start, end)
            # The parts of a turn on either side are cut alike, and so share the turns' pieces.
            first, last, period = loop.repeat
            for cut in found:
                cuts.update(range(first + (cut - first) % period, last, period))
            cuts.update(loop.cuts(loop.group), self._even_cuts(start, first))
            start, gain = last, gain + loop.gain + inner_gain
        return cuts.union(self._even_cuts(start, stop)), gain

    def _even_cuts(self, start: int, stop: int) -> Iterator[int]:
        """For a long stretch with no loop, whose pieces then compile in parallel."""
        most, updates = POLICY.most_piece, self._first_update
        if start < updates < stop:  # an optimizer's first step differs from its second
            yield from (*self._even_cuts(start, updates), updates)
            start = updates
        while stop - start > most:
            start += self._narrowest(start, min(start + 2 * most, stop), most // 2, most * 3 // 4)
            yield start

    def kind_of(self, loop: Loop) -> _Kind:
        """By what its last two turns read."""
        a, b, c = loop.cuts(1)[-3:]
        made = {x for node in self._nodes[loop.start : c] for x in node.results}
        first, second = (
            {x for node in xs for x in node.operands} for xs in (self._nodes[a:b], self._nodes[b:c])
        )
        own, shared = first - second - made, (first & second) - made
        inputs = {*self._function.inputs}
        if len(own & inputs) > len(shared & inputs) or (own and not shared):
            return _Kind.LAYERS
        # Writes of other sizes are to the parameters in a flat buffer, and none needs the last.
        is_even = self._ops[a:b] == self._ops[b:c]
        carriers = (x for x in self._nodes[a:b] if is_even or x.op.target != primitives.WRITE)
        is_carried = any(value in second for node in carriers for value in node.results)
        return _Kind.RECURRENCE if is_carried else _Kind.MAP
