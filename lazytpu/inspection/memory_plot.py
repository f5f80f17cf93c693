"""The notebook view's plot of the bytes that are live at each op of a step, stacked by module."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from lazytpu.diagnostics.printing import Listing
from lazytpu.inspection import styles, units
from lazytpu.ir import Node, locations
from lazytpu.memory.liveness import Liveness

_COLUMNS = 160
_HUES = ("#3b82f6", "#e8790c", "#16a34a", "#a855f7", "#0d9ba8", "#db4f8f", "#b59a0a", "#7a6a58")


class Band(NamedTuple):
    name: str
    live: np.ndarray
    """Its bytes at each node."""


def bands(listing: Listing, donors: Sequence[int | None]) -> list[Band]:
    """The inputs, and then what each module has made, the largest at the peak first."""
    graph, names = listing.graph, _Names(listing)
    liveness, count = Liveness(graph, donors), len(graph.nodes)
    spans: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for node in graph.nodes:
        for value in filter(liveness.spans.__contains__, node.results):
            spans[names.of(node)].append(liveness.spans[value])
    peak = liveness.live.index(liveness.peak)

    def weight(name: str) -> tuple[int, int]:
        at_peak = sum(size for size, first, last in spans[name] if first <= peak <= last)
        return at_peak, sum(size * (last + 1 - first) for size, first, last in spans[name])

    order = sorted(spans, key=weight, reverse=True)
    shown = len(_HUES) - (len(order) > len(_HUES))
    groups = [(name, spans[name]) for name in order[:shown]]
    if rest := order[shown:]:
        groups.append((f"{len(rest):,} others", [x for name in rest for x in spans[name]]))
    inputs = sum(graph.types[value].nbytes for value in graph.inputs)
    groups.insert(0, ("inputs", [(inputs, 0, count - 1)]))
    return [Band(name, _live(held, count)) for name, held in groups]


def _live(spans: Sequence[tuple[int, int, int]], count: int) -> np.ndarray:
    changes = np.zeros(count + 1)
    for size, first, last in spans:
        changes[first] += size
        changes[last + 1] -= size
    return changes.cumsum()[:count]


class _Names:
    """Numbered modules that have parts, such as a model's layers, share their names."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        paths = {scope.path for scope in listing.labels.scopes.values()}
        self._stacks = {x[:i] for x in paths for i in range(1, len(x) - 1) if x[i].isdigit()}

    def of(self, node: Node) -> str:
        if scope := self._listing.labels.scopes.get(node.value):
            path = scope.path
            return ".".join(
                "*" if path[:i] in self._stacks and x.isdigit() else x for i, x in enumerate(path)
            )
        line = self._listing.innermost_line(node)
        return locations.short(line) if line else "no line"


def render(listing: Listing, donors: Sequence[int | None]) -> tuple[str, Markup]:
    """A summary, and the plot. Its areas are clipped boxes, which need no drawing library."""
    found = bands(listing, donors)
    tops = np.cumsum([band.live for band in found], axis=0)
    peak, most = int(tops[-1].argmax()), max(tops[-1].max(), 1)
    # A column shows the fullest of its nodes, so that the peak is never stepped over.
    stretches = np.array_split(np.arange(tops.shape[1]), min(_COLUMNS, tops.shape[1]))
    columns = [int(x[tops[-1][x].argmax()]) for x in stretches]
    hues = [styles.HUES["input"], *_HUES][: len(found)]
    area = Markup('<div title="{}" style="background:{};clip-path:polygon({})"></div>')
    areas = [
        area.format(band.name, hue, _outline(top[columns] / most))
        for band, hue, top in zip(found, hues, tops, strict=True)
    ]
    plot = Markup('<div class="plot">{}</div>').format(Markup().join(reversed(areas)))
    nodes = listing.graph.nodes
    runs = itertools.groupby(listing.phase(nodes[column]) for column in columns)
    phases = styles.bar((len([*run]) / len(columns), styles.HUES[x]) for x, run in runs)
    swatch, code = Markup('<span style="color:{}">■</span>'), Markup("<code>{}</code>")
    rows = [["", "", styles.span("comment", "at the peak"), styles.span("comment", "at most")]]
    for band, hue in reversed([*zip(found, hues, strict=True)]):
        sizes = map(units.size, (band.live[peak], band.live.max()))
        rows.append([swatch.format(hue), code.format(locations.clipped(band.name, 70)), *sizes])
    where = f"The peak is at {locations.quoted(nodes[peak].source)}."
    summary = f"about {units.size(tops[-1][peak])} live at the peak"
    summary += ", before sharding" * bool(listing.labels.mesh)
    return summary, plot + phases + styles.table(rows, numbers=(2, 3)) + styles.span(
        "comment", where
    )


def _outline(heights: np.ndarray) -> str:
    """The corners of a staircase, from the left."""
    points, start = ["0 100%"], 0
    for level, run in itertools.groupby(np.round(100 * (1 - heights), 1)):
        stop = start + len([*run])
        points += [f"{100 * x / len(heights):.4g}% {level:g}%" for x in (start, stop)]
        start = stop
    return ",".join([*points, "100% 100%"])
