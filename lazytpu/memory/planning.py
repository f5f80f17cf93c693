"""Chooses what to tile, recompute and leave pending, for the least work that fits a budget."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lazytpu.ir import Function, Node
from lazytpu.ir.editing import Editor, can_splice
from lazytpu.ir.source import OPTIMIZER
from lazytpu.lowering.target import Target
from lazytpu.memory import deferral, history
from lazytpu.memory.costs import cost_of, cost_of_node
from lazytpu.memory.history import Choice
from lazytpu.memory.liveness import Liveness
from lazytpu.memory.policy import POLICY
from lazytpu.memory.recomputation import Forward, Recomputation
from lazytpu.memory.tiles import splitting
from lazytpu.memory.tiles.grouping import Grouping
from lazytpu.memory.tiles.regions import NotRowWiseError, Region, is_wide_product

#: A body of this many ops, such as a region of `torch.compile`, may hold a model's activations.
_LEAST_SPLICED = 8


class Outputs(NamedTuple):
    """What is known of a step's outputs, by position."""

    donors: Sequence[int | None]
    optional: frozenset[int] = frozenset()
    """Those that are new, and that nobody is waiting for."""
    postponed: frozenset[int] = frozenset()
    """Those of them that an earlier step has left pending for their width."""
    is_read: bool = False
    """Whether the step ends at a host read, so that its backward pass may be still to come."""


@dataclass(eq=False)
class Plan:
    editor: Editor
    original: Function
    donors: Sequence[int | None]
    target: Target
    #: The positions of the outputs that stay pending, those of them that are wide, and their nodes.
    deferred: Sequence[int] = ()
    wide: frozenset[int] = frozenset()
    recipe: Function | None = None
    #: The outputs that are left, by the values that the recipe knows them as.
    recipe_sources: Sequence[int] = ()
    #: Each product that is tiled, with its number of tiles.
    tiled: tuple[tuple[Node, int], ...] = ()
    #: The nodes whose numbers, such as offsets, the tiles are built on.
    assumed: tuple[Node, ...] = ()
    repeated: Sequence[Node] = ()
    dropped_bytes: int = 0

    @functools.cached_property
    def peak(self) -> int:
        function = self.editor.function
        pairs = zip(Liveness(function, self.donors).live, function.nodes, strict=True)
        held = (live + cost_of_node(node, self.target).temporaries for live, node in pairs)
        return max(held, default=0)

    @property
    def saves(self) -> bool:
        """Otherwise it only keeps pending what was."""
        return bool(self.editor.origins or {*self.deferred} - self.wide)

    def forked(self) -> "Plan":
        return replace(self, editor=self.editor.fork())

    def flops(self) -> tuple[int, int]:
        """Of the step as it was recorded, and as it runs."""
        both = self.original, self.editor.function
        return tuple(cost_of(x.nodes, self.target).flops for x in both)  # type: ignore[return-value]


def plan(function: Function, outputs: Outputs, budget: float, target: Target) -> Plan:
    """If nothing fits the budget, the plan that comes nearest."""
    base = Plan(Editor(function), function, outputs.donors, target)
    if budget == math.inf:
        return _with_deferrals(base, outputs, set(), budget)
    for node in base.editor.nodes():
        is_large = node.op.body is not None and len(node.op.body.nodes) >= _LEAST_SPLICED
        is_spliced = is_large and can_splice(node.op) and node.phase is not OPTIMIZER
        base.editor.splice(node) if is_spliced else base.editor.keep(node)
    base.editor.finish()
    plans = [_recomputing(x, budget) for x in _tilings(base, outputs, budget)]
    if len(plans) == 1:
        return plans[0]
    most = max(budget * POLICY.reused[1], min(x.peak for x in plans))
    lesson = history.lesson_for(function)

    def price(plan: Plan) -> tuple[bool, float]:
        seconds = cost_of(plan.editor.function.nodes, target).seconds
        is_new = bool(plan.tiled) != lesson.is_tiled
        return is_new, seconds * (POLICY.tile_overhead if plan.tiled else 1)

    best = min((x for x in plans if x.peak <= most), key=price)
    lesson.is_tiled = bool(best.tiled)
    return best


def _tilings(base: Plan, outputs: Outputs, budget: float) -> list[Plan]:
    """With the widest products in tiles, and without, unless those alone are over the budget."""

    def size(node: Node) -> int:
        return node.op.results[0].type.nbytes

    products = [x for x in base.editor.function.nodes if is_wide_product(x)]
    largest = max(map(size, products), default=0)
    least = max(largest / 2, budget * POLICY.least_tiled)
    found = []
    if products := [x for x in products if size(x) >= least]:
        tiled = _tiled(base.forked(), products, outputs, budget)
        found += [tiled] * bool(tiled.tiled or tiled.wide)
    if not found or 2 * largest <= budget:
        found.append(_with_deferrals(base, outputs, set(), budget))
    return found


def _tiled(plan: Plan, products: Sequence[Node], outputs: Outputs, budget: float) -> Plan:
    for shape in dict.fromkeys(x.op.results[0].shape for x in products):
        splitting.split(plan.editor, shape[-1], math.prod(shape) // 64)
    wide: set[int] = set()
    roots = []
    needed = {x for i, x in enumerate(plan.editor.function.outputs) if i not in outputs.optional}
    for value in (x.value for x in products if x.value not in wide):
        if region := _region(plan.editor.function, value, needed):
            wide.update(region.wide.keys() - region.escaping)
            roots.append(value)
    plan = _with_deferrals(plan, outputs, wide, budget)
    for value in roots:
        function = plan.editor.function
        if region := _region(function, value, {*function.outputs}):
            count = _tile_count(region, budget)
            Grouping(plan.editor, region, count)
            plan.tiled += ((region.product, count),)
            plan.assumed += (*region.assumed,)
    return plan


def _region(function: Function, value: int, needed: set[int]) -> Region | None:
    product = next((node for node in function.nodes if node.value == value), None)
    try:
        return Region(function, product, needed) if product else None
    except NotRowWiseError:
        return None


def _tile_count(region: Region, budget: float) -> int:
    """Losses are mostly computed in float32, whatever the product's dtype."""
    shape = region.product.op.results[0].shape
    tiles = max(4 * math.prod(shape) / max(budget * POLICY.tile, 4 * shape[-1]), 2)
    return history.tile_count(shape[-1], 2 ** math.ceil(math.log2(tiles)))


def _with_deferrals(plan: Plan, outputs: Outputs, wide: set[int], budget: float) -> Plan:
    function, forward = plan.editor.function, Forward(plan.editor.function)
    optional = {i: function.outputs[i] for i in outputs.optional}
    deferred = {i for i, x in optional.items() if x in wide} | outputs.postponed
    plan.wide, inner = frozenset(deferred), set(wide)
    repeatable = {x for x, node in forward.makers.items() if not node.op.can_fail}
    held = {x for x in repeatable.intersection(optional.values()) if forward.size(x) <= budget}
    if outputs.is_read and 2 * sum(map(forward.size, held - wide)) > budget:
        others = {x for i, x in enumerate(function.outputs) if optional.get(i) not in held}
        inner |= repeatable - forward.pinned(held) - others
        deferred |= {i for i, x in optional.items() if x in inner}
    if outputs.postponed:
        kept = [x for i, x in enumerate(function.outputs) if i not in deferred]
        inner |= function.types.keys() - function.slice(kept, function.effects).types.keys()
    if deferred:
        plan.deferred = sorted(deferred)
        plan.recipe, plan.recipe_sources = deferral.defer(
            plan.editor, plan.deferred, inner, outputs.donors
        )
        donors = [x for i, x in enumerate(outputs.donors) if i not in deferred]
        plan.donors = donors + [None] * (len(plan.editor.function.outputs) - len(donors))
    return plan


def _recomputing(base: Plan, budget: float) -> Plan:
    forward = Forward(base.editor.function)
    if not forward.saved:
        return base

    def dropping(pinned: set[int], dropped: Sequence[int]) -> Plan:
        plan = base.forked()
        plan.repeated = Recomputation(plan.editor, forward, pinned, dropped).repeated
        plan.dropped_bytes = sum(map(forward.size, dropped))
        return plan

    lesson, index = history.lesson_for(forward.function), history.values_of(forward.function)
    values = list(index)
    for choice in lesson.choices:
        plan = dropping({values[i] for i in choice.pinned}, [values[i] for i in choice.dropped])
        if plan.peak <= budget * POLICY.reused[1]:
            if plan.peak >= budget * POLICY.reused[0] or not choice.dropped:
                return plan
            break
    budget *= POLICY.growth if lesson.choices else 1
    pinned = forward.pinned(forward.saved)
    order = forward.cheapest_first(pinned, base.target)
    totals = [0, *itertools.accumulate(map(forward.size, order))]
    tried = {0: dropping(pinned, ())}
    for effort in itertools.count():
        count = max(tried)
        if tried[count].peak <= budget or count == len(order):
            break
        wanted = totals[count] + (tried[count].peak - budget) * 1.5**effort
        count = min(bisect.bisect_left(totals, wanted), len(order))
        tried[count] = dropping(pinned, order[:count])
    most = max(budget, min(x.peak for x in tried.values()))
    count = min(count for count, plan in tried.items() if plan.peak <= most)
    lesson.note_choice(Choice([index[x] for x in pinned], [index[x] for x in order[:count]]))
    return tried[count]
