"""The notebook view of a graph: drawings, live bytes, the IR, source lines and StableHLO."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from lazytpu.diagnostics.printing import Listing
from lazytpu.inspection import drawing, folding, memory_plot, styles, units
from lazytpu.ir import locations, primitives
from lazytpu.ir.source import BACKWARD, FORWARD, OPTIMIZER, Line

_PHASES = (FORWARD, BACKWARD, OPTIMIZER)
_DIAGRAMS_SHOWN = 3
#: A notebook keeps its outputs in its file, so long texts are cut.
_MOST_LINES, _MOST_LISTED, _MOST_SOURCE_LINES = 1000, 16, 100
_SHORT_IR = 60


def render(listing: Listing, donors: Sequence[int | None], stablehlo: str, title: str) -> str:
    is_drawn = drawing.is_available()
    hint = styles.span("comment", f'For drawings: pip install "{drawing.REQUIREMENT}"')
    parts = [_header(listing, title), _drawings(listing) if is_drawn else _row([hint])]
    if listing.ops:
        parts.append(_section("Memory", *memory_plot.render(listing, donors), is_open=True))
    ir = _cut(listing.lines(_MOST_LISTED), "print(graph)")
    mlir = _cut(stablehlo.splitlines(), "graph.stablehlo()")
    parts += [
        _section("IR", "", styles.code_html(ir), is_open=len(ir) <= _SHORT_IR or not is_drawn),
        _section("Source lines", "the ops that each recorded", _source_lines(listing)),
        _section("StableHLO", "what XLA compiles", styles.code_html(mlir, mlir=True)),
    ]
    return styles.page(*parts)


def _header(listing: Listing, title: str) -> Markup:
    graph, types = listing.graph, listing.types
    phases = Counter(
        listing.phase(node) for node in listing.ops if node.op.target != primitives.VIEW
    )
    facts = [
        styles.span(phase, f"■ {phase} {locations.counted(phases[phase], 'op')}")
        for phase in _PHASES
        if phases[phase]
    ]
    for noun, values in (("input", graph.inputs), ("output", graph.outputs)):
        size = units.size(sum(types[value].nbytes for value in values))
        facts.append(styles.span("comment", f"{locations.counted(len(values), noun)}, {size}"))
    if listing.labels.mesh:
        facts.append(styles.span("type", listing.labels.mesh))
    return Markup("<header><b>{}</b> {}</header>").format(title, Markup(" ").join(facts))


def _drawings(listing: Listing) -> Markup:
    figures = [
        Markup("<figure><figcaption>{}</figcaption>{}</figure>").format(
            locations.clipped(diagram.title, 48), drawing.draw(diagram)
        )
        for diagram in folding.fold(listing)
    ]
    shown, more = _row(figures[:_DIAGRAMS_SHOWN]), figures[_DIAGRAMS_SHOWN:]
    return shown + _section("More drawings", str(len(more)), _row(more)) if more else shown


def _row(figures: list[Markup]) -> Markup:
    return Markup('<div class="row">{}</div>').format(Markup().join(figures))


def _section(title: str, note: str, body: Markup, is_open: bool = False) -> Markup:
    return Markup("<details{}><summary>{} {}</summary>{}</details>").format(
        " open" * is_open, title, styles.span("comment", note), body
    )


def _cut(lines: Iterable[str], whole: str) -> list[str]:
    kept = list(itertools.islice(lines, _MOST_LINES + 1))
    if len(kept) > _MOST_LINES:
        kept[-1] = f"# ... cut after {_MOST_LINES:,} lines; {whole} has them all"
    return kept


def _source_lines(listing: Listing) -> Markup:
    counts: dict[Line, Counter[str]] = {}
    made: Counter[Line] = Counter()
    for node in listing.ops:
        line = listing.innermost_line(node)
        if line is not None and node.op.target != primitives.VIEW:
            counts.setdefault(line, Counter())[listing.phase(node)] += 1
            made[line] += sum(listing.types[v].nbytes for v in node.results if v in listing.used)
    largest = {line for line, _ in made.most_common(_MOST_SOURCE_LINES)}
    code = Markup("<code>{}</code>")
    heads = [styles.span(phase, phase) for phase in _PHASES]
    rows = [["", "", *heads, styles.span("comment", "results")]]
    for line in sorted(largest, key=lambda line: (line.file, line.number)):
        text = locations.clipped(locations.printable(line.text), 90)
        numbers = [
            Markup(f"{counts[line][phase]:,}" * bool(counts[line][phase])) for phase in _PHASES
        ]
        place = styles.span("comment", locations.short(line))
        rows.append([place, code.format(text), *numbers, Markup(units.size(made[line]))])
    if len(counts) > len(largest):
        rows.append(["", f"and {len(counts) - len(largest):,} lines with smaller results"])
    return styles.table(rows, numbers=(2, 3, 4, 5))
