"""`explain()`: where the time went, and which of the user's lines cost it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from markupsafe import Markup
from rich.text import Text

from lazytpu import counters
from lazytpu.diagnostics import styles, units
from lazytpu.frontend import journal
from lazytpu.frontend.recompiles.causes import ADVICE, HARMLESS
from lazytpu.frontend.tape import state
from lazytpu.ir import Source, places
from lazytpu.ir.places import counted

_LINES_ON_A_SCREEN = 36
_WIDTH = 100
_INDENT = " " * 11
_TIME_HUES = {
    "recording": styles.HUES["forward"],
    "lowering": styles.HUES["call"],
    "compiling": styles.HUES["backward"],
    "launching": styles.HUES["input"],
    "transfers": styles.HUES["type"],
    "waiting": styles.HUES["optimizer"],
}

_READ_THAT_LAUNCHES = (
    "Read after mark_step(), so that the step stays one program, and only on the steps that you "
    "log. Sum a metric on the device, and use torch.where in place of a branch."
)
_READ_THAT_WAITS = "Read less often, so that the host can record the next step as this one runs."
_FALLBACK = "Use an op that runs on the device, or move this one out of the loop."


@dataclass(frozen=True)
class Finding:
    """All the events of one kind at one line."""

    kind: str
    """`recompile`, `host read`, `fallback`, or `compile` for a program's first."""
    count: int
    seconds: float
    file: str | None
    line: int | None
    place: str
    code: str
    causes: tuple[str, ...]
    advice: str

    @property
    def title(self) -> str:
        return f"{counted(self.count, self.kind)} at {self.place}"


@dataclass(frozen=True, repr=False)
class Explanation:
    metrics: counters.Metrics
    findings: tuple[Finding, ...]
    """The most costly first. Those that need no action come last."""

    def __repr__(self) -> str:
        return self.__rich__().plain

    def __rich__(self) -> Text:
        times = ", ".join(f"{phase} {units.duration(spent)}" for phase, spent in self._times())
        lines = [
            Text(self._summary(), "bold"),
            *map(Text, _wrapped(f"Time: {times}", "", "      ")),
        ]
        shown = self._shown()
        for finding in shown:
            lines += [Text(), *_terminal_lines(finding)]
        if note := self._footnote(shown):
            lines += [Text(), Text(note, "dim")]
        return Text("\n").join(lines)

    def _repr_html_(self) -> str:
        times, shown = self._times(), self._shown()
        total = sum(spent for _, spent in times) or 1.0
        key = Markup('<span><span style="color:{}">■</span> {} {}</span>')
        legend = (key.format(_TIME_HUES[p], p, units.duration(spent)) for p, spent in times)
        return styles.page(
            Markup("<header><b>{}</b></header>").format(self._summary()),
            styles.bar((spent / total, _TIME_HUES[phase]) for phase, spent in times),
            Markup("<header>{}</header>").format(Markup(" ").join(legend)),
            styles.table(map(_html_row, shown), numbers=(0,)),
            styles.span("comment", self._footnote(shown)),
        )

    def _summary(self) -> str:
        metrics = self.metrics
        compiles = counted(metrics.compiles, "compile")
        if metrics.disk_hits:
            compiles += f" and {counted(metrics.disk_hits, 'program')} from the disk cache"
        reads = counted(metrics.host_reads, "host read")
        fallbacks = counted(sum(metrics.fallbacks.values()), "fallback")
        return f"{counted(metrics.executions, 'execution')}, {compiles}, {reads}, {fallbacks}"

    def _times(self) -> list[tuple[str, float]]:
        seconds = dict(self.metrics.seconds)
        seconds["transfers"] = seconds["upload"] + seconds["download"]
        seconds["launching"] = seconds["executing"]
        return sorted(((phase, seconds[phase]) for phase in _TIME_HUES), key=lambda item: -item[1])

    def _shown(self) -> list[Finding]:
        """As many as fit one screen."""
        shown: list[Finding] = []
        room = _LINES_ON_A_SCREEN - 5
        for finding in self.findings:
            room -= 1 + len(list(_terminal_lines(finding)))
            if room < 0 and shown:
                break
            shown.append(finding)
        return shown

    def _footnote(self, shown: list[Finding]) -> str:
        rest = self.findings[len(shown) :]
        if rest:
            spent = units.duration(sum(finding.seconds for finding in rest))
            return f"And {len(rest):,} more, costing {spent}. They are in explain().findings."
        if not any(finding.advice for finding in shown):
            return "Nothing needs fixing."
        return ""


def explain() -> Explanation:
    """Why the program recompiled, read from the device or fell back, and what each cost.

    It covers the time since the start, or since `reset_metrics()`.
    """
    with state.lock:
        findings = [_finding(tally) for tally in journal.tallies.values() if tally.count]
        findings.sort(key=lambda finding: (not finding.advice, -finding.seconds))
        return Explanation(counters.metrics(), tuple(findings))


def _finding(tally: journal.Tally) -> Finding:
    causes, advice = _diagnosis(tally)
    file, number, place, code = None, None, "an unknown line", ""
    if tally.site is not None:
        source = Source.resolve(tally.site)
        file, number = source.line.file, source.line.number
        place, code = places.short(source.line), places.printable(source.line.text)
        if source.library_line:
            place += f", inside {places.short(source.library_line)}"
    return Finding(
        tally.kind, tally.count, tally.seconds, file, number, place, code, tuple(causes), advice
    )


def _diagnosis(tally: journal.Tally) -> tuple[list[str], str]:
    """What happened, and what to do. There is no advice where nothing needs doing."""
    if tally.kind == journal.COMPILE:
        return [f"the first run of a new graph, launched by {tally.detail}"], ""
    if tally.kind == journal.FALLBACK:
        return [f"{tally.detail} ran on the CPU, because {tally.reason}"], _FALLBACK
    if tally.kind == journal.READ:
        often = tally.count > 1
        if not tally.launches:
            return ["waited for the device to finish"], _READ_THAT_WAITS * often
        which = "each" if tally.launches == tally.count else f"{tally.launches:,} of them"
        cause = f"{which if often else 'it'} launched the pending work early, and waited for it"
        return [cause], _READ_THAT_LAUNCHES * often
    causes = ["; also, ".join([first.text, *map(str, rest)]) for first, *rest in tally.changes]
    if tally.count > len(causes):
        causes.insert(1, f"... {tally.count - len(causes):,} more ...")
    if tally.detail in HARMLESS:
        return [*causes[:-1], f"{causes[-1]}. {ADVICE[tally.detail]}"], ""
    return causes, ADVICE[tally.detail]


def _wrapped(text: str, first: str, later: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )


def _terminal_lines(finding: Finding) -> Iterator[Text]:
    cost = (
        f"{units.duration(finding.seconds):>9}  ",
        styles.TERMINAL["bad"] * bool(finding.advice),
    )
    yield Text.assemble(cost, (finding.title, "bold"))
    if finding.code:
        yield Text(f"{_INDENT}| {places.clipped(finding.code, _WIDTH - len(_INDENT) - 2)}", "cyan")
    for cause in finding.causes:
        yield from map(Text, _wrapped(cause, _INDENT, _INDENT + "  "))
    for line in _wrapped(finding.advice, f"{_INDENT}Fix: ", f"{_INDENT}     "):
        yield Text(line, "green")


def _html_row(finding: Finding) -> list[Markup]:
    lines = [
        Markup("<b>{}</b> &nbsp;<code>{}</code>").format(
            finding.title, styles.span("type", finding.code)
        ),
        *finding.causes,
    ]
    if finding.advice:
        lines.append(styles.span("good", f"Fix: {finding.advice}"))
    cost = styles.span("bad" if finding.advice else "comment", units.duration(finding.seconds))
    return [cost, Markup("<br>").join(lines)]
