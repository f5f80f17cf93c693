"""Notices that the steps of one barrier keep differing, and finds where they do."""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence

from lazytpu.ir import Function, Node, primitives
from lazytpu.ir.source import FORWARD, OPTIMIZER
from lazytpu.pieces.policy import POLICY

Site = tuple[int, str]
"""A call in the user's code, by the id of its interned source, and the op that it records."""

#: These come and go with their operands' layouts, and say little about the code that ran.
_GLUE = (primitives.VIEW, primitives.CAST)
_MOST_SITES = 100_000


def site_of(node: Node) -> Site:
    return id(node.source), node.op.name


class History:
    """Of the distinct steps that one barrier has launched."""

    def __init__(self) -> None:
        self.keeps_differing = False
        #: The schedule of the latest step, by which the next one sees whether it is the same.
        self.latest: object = None
        #: In how many steps each site has come, and each pair of neighbouring sites.
        self._steps: Counter[Hashable] = Counter()
        #: For each site, its ops and the most operands of one, in the first step that had it.
        self._counts: dict[Site, int] = {}
        self._arities: dict[Site, int] = {}
        #: The sites whose count has changed, as in a loop with another number of turns.
        self.dynamic: set[Site] = set()
        #: Those whose arity has, as for a `cat` of what the turns have made.
        self.variadic: set[Site] = set()
        #: They keep the ids in the sites from being used again.
        self._sources: dict[int, object] = {}
        self._forward: list[tuple[Site, int]] = []
        self._owners: dict[int, object] = {}
        self._differing = self._one_offs = 0

    def add(self, function: Function, owners: Collection[object], earlier_runs: int) -> None:
        """For a new step, whose inputs have these owners. The last new one had `earlier_runs`."""
        if len(self._steps) > _MOST_SITES or (
            self.keeps_differing and earlier_runs >= POLICY.settled_runs
        ):
            vars(self).update(vars(History()))
        nodes = [node for node in function.nodes if node.op.target != primitives.INPUT]
        sites, arities = list(map(site_of, nodes)), dict[Site, int]()
        for site, node in zip(sites, nodes, strict=True):
            arities[site] = max(arities.get(site, 0), len(node.operands))
        is_like = 2 * sum(site in self._counts for site in sites) > len(sites)
        self.dynamic.update(_changed(self._counts, Counter(sites)))
        self.variadic.update(_changed(self._arities, arities))
        self._steps.update({*sites, *itertools.pairwise(sites)})
        self._sources.update((id(node.source), node.source) for node in nodes)

        # A first step has more lines than the next, or fewer. Those that both have run alike.
        before = self._forward
        self._forward = [(site_of(x), len(x.operands)) for x in nodes if _is_forward(x)]
        common = dict(before).keys() & dict(self._forward).keys()
        old, new = ([x for x in side if x[0] in common] for side in (before, self._forward))
        # Helpers run the same lines for one model after another, and a tiny step gains little.
        is_same_job = len(owners) <= 2 or not self._owners.keys().isdisjoint(map(id, owners))
        is_worth = len(nodes) >= POLICY.least_varied or bool(self.variadic.intersection(sites))
        differs, came_once = is_like and is_same_job and is_worth and old != new, earlier_runs == 1
        self._owners = {id(owner): owner for owner in owners}
        self._differing = (1 + self._differing * came_once) * differs
        self._one_offs = (self._one_offs + 1) * (came_once and is_like)
        self.keeps_differing = is_like and (
            self.keeps_differing
            or (differs and Counter(old) == Counter(new))
            or self._differing >= POLICY.varied_steps
            or self._one_offs >= POLICY.one_off_steps
        )

    def forks(self, nodes: Sequence[Node]) -> list[int]:
        """The positions between two sites of which some step had one, but not both in a row.

        An optimizer differs only in its first step, and is left whole.
        """
        steps, pairs = self._steps, enumerate(itertools.pairwise(map(site_of, nodes)), 1)
        found = (i for i, (a, b) in pairs if 0 < steps[a, b] < max(steps[a], steps[b]))
        return [i for i in found if not (_phase(nodes[i - 1]) is _phase(nodes[i]) is OPTIMIZER)]


def _changed(first: dict[Site, int], now: Mapping[Site, int]) -> list[Site]:
    return [site for site, amount in now.items() if first.setdefault(site, amount) != amount]


def _phase(node: Node) -> str | None:
    return node.source and node.source[-1]


def _is_forward(node: Node) -> bool:
    return node.op.target not in _GLUE and _phase(node) is FORWARD
