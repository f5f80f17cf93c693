"""`explain()`: where the time went, and which of the user's lines cost it."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from markupsafe import Markup
from rich.text import Text

from lazytpu import counters
from lazytpu.diagnostics import journal, replays
from lazytpu.diagnostics.recompiles import advice
from lazytpu.diagnostics.recompiles.causes import ADVICE, HARMLESS, Change
from lazytpu.inspection import savings, styles, units
from lazytpu.ir import Source, locations, source
from lazytpu.ir.locations import counted
from lazytpu.ir.source import RawSource
from lazytpu.tape.tape import state

_LINES_ON_A_SCREEN = 36
_WIDTH = 100
#: This many of the costliest findings get a line each, before any is told in full.
_MOST_LISTED = 12
_MOST_PIECES = 4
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
_FALLBACK_IN_LIBRARY = "Look for an option of this call that avoids the op, or call it less often."
_UNSCANNED = "Make the layers run the same ops, or each one is compiled by itself."
_REFUSED = "Another release of JAX may take it. LAZYTPU_ATTENTION=tiles spares the attempt."
_UNTIMED = journal.PADDED, journal.UNSCANNED, journal.PLAIN_REGION, journal.CUT, journal.FITTED
_PLAIN_CALL = "plain call"
_FEW_PATHS = "The loop has a few kinds of step, and each compiles once."


@dataclass(frozen=True)
class Finding:
    """All the events of one kind and cause at one line of the user's."""

    kind: str
    """`recompile`, `host read`, `fallback`, `padded step`, `cut step`, or `compile`.

    Of attention, there is `refused kernel`.
    Of `jit`, there are `plain call` and `skipped side effect`. Of `scan_layers`, there is
    `plain loop`.
    """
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
        return locations.for_stdout(self.__rich__().plain)

    def __rich__(self) -> Text:
        times = ", ".join(f"{phase} {units.duration(spent)}" for phase, spent in self._times())
        lines = [
            Text(self._summary(), "bold"),
            *map(Text, _wrapped(f"Time: {times}", "", "      ")),
        ]
        shown = self._shown()
        was_full = True
        for finding, is_full in shown.items():
            told = list(_terminal_lines(finding))
            lines += [Text()] * (is_full or was_full) + (told if is_full else told[:1])
            was_full = is_full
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
        text = f"{counted(metrics.executions, 'execution')}, {compiles}, {reads}, {fallbacks}"
        calls = metrics.replays + sum(x.count for x in self.findings if x.kind == _PLAIN_CALL)
        return text + f", {metrics.replays:,} of {counted(calls, 'call')} replayed" * bool(calls)

    def _times(self) -> list[tuple[str, float]]:
        seconds = dict(self.metrics.seconds)
        seconds["transfers"] = seconds["upload"] + seconds["download"]
        seconds["launching"] = seconds["executing"]
        return sorted(((phase, seconds[phase]) for phase in _TIME_HUES), key=lambda item: -item[1])

    def _shown(self) -> dict[Finding, bool]:
        """What fits one screen, and whether each is told in full or by its title alone."""
        by_cost = sorted(self.findings, key=lambda finding: -finding.seconds)
        shown = dict.fromkeys(by_cost[:_MOST_LISTED], False)
        room = _LINES_ON_A_SCREEN - 5 - len(shown)
        for finding in self.findings:
            room -= len(list(_terminal_lines(finding))) + (finding not in shown)
            if room < 0 and finding is not self.findings[0]:
                break
            shown[finding] = True
        return {finding: shown[finding] for finding in self.findings if finding in shown}

    def _footnote(self, shown: dict[Finding, bool]) -> str:
        if rest := [finding for finding in self.findings if finding not in shown]:
            counts: Counter[str] = Counter()
            for finding in rest:
                counts[finding.kind] += finding.count
            kinds = ", ".join(counted(count, kind) for kind, count in counts.items())
            spent = units.duration(sum(finding.seconds for finding in rest))
            return f"And {len(rest):,} more ({kinds}), costing {spent}. See explain().findings."
        if not any(finding.advice for finding in shown):
            return "Nothing needs fixing."
        return ""


def explain() -> Explanation:
    """Why the program recompiled, read from the device, fell back or was not replayed.

    It covers the time since the start, or since `reset_metrics()`.
    """
    with state.lock:
        tallies = (tally for tally in journal.tallies.values() if tally.count)
        findings = [_finding(tally, *_diagnosis(tally)) for tally in tallies]
        findings += _findings_of_jit()
        findings.sort(key=lambda finding: (not finding.advice, -finding.seconds))
        return Explanation(counters.metrics(), tuple(findings))


def _findings_of_jit() -> Iterator[Finding]:
    def tally(kind: str, site: RawSource | None, count: int, seconds: float) -> journal.Tally:
        inner: dict[Hashable, RawSource] = {None: site} if site else {}
        return journal.Tally(
            kind, site, "", source.library_of(site), None, inner, count=count, seconds=seconds
        )

    for runs in replays.runs.values():
        fix = runs.advice * (runs.count >= replays.RUNS_TO_ADVISE)
        yield _finding(tally(_PLAIN_CALL, runs.site, runs.count, runs.seconds), [runs.reason], fix)


def _finding(tally: journal.Tally, causes: list[str], fix: str) -> Finding:
    file, number, place, code = None, None, "an unknown line", ""
    if tally.site is not None:
        line = Source.resolve(tally.site).line
        file, number = line.file, line.number
        if source.is_users(tally.site[0]):
            place, code = locations.short(line), locations.printable(line.text)
            place += f", inside {_inner_place(tally)}" if tally.library else ""
        else:
            place = f"{_inner_place(tally)}, which no line of yours called"
    return Finding(
        tally.kind, tally.count, tally.seconds, file, number, place, code, tuple(causes), fix
    )


def _inner_place(tally: journal.Tally) -> str:
    first, *others = dict.fromkeys(map(locations.innermost, tally.inner_sites.values()))
    return first + f" and {counted(len(others), 'other line')}" * bool(others)


def _diagnosis(tally: journal.Tally) -> tuple[list[str], str]:
    """What happened, and what to do. There is no advice where nothing needs doing."""
    if tally.savings is not None:
        return [*map(locations.printable, savings.described(tally.savings))], ""
    if tally.pieces is not None:
        return _of_pieces(tally.pieces), ""
    if tally.kind == journal.COMPILE and tally.detail == journal.PROMOTED:
        return ["a step that had run in pieces took over what was compiled in the background"], ""
    if tally.kind == journal.COMPILE:
        return [
            f"the first run of a new graph, launched by {locations.printable(tally.detail)}"
        ], ""
    if tally.kind == journal.FALLBACK:
        cause = f"{tally.detail} ran on the CPU, because {tally.reason}"
        return [cause], _FALLBACK_IN_LIBRARY if tally.library else _FALLBACK
    if tally.kind == journal.REFUSED_KERNEL:
        cause = f"the compiler refused {tally.detail}: {locations.printable(tally.reason)}"
        return [cause, "attention takes the next kernel that suits it, or else tiles"], _REFUSED
    if tally.kind == journal.UNSCANNED:
        return [locations.printable(tally.reason)], _UNSCANNED * bool(tally.detail)
    if tally.kind == journal.PLAIN_REGION:
        cause = f"AOTAutograd cannot take it: {locations.printable(tally.reason)}"
        return [cause, "its ops are recorded one by one, as without torch.compile"], ""
    if tally.padding is not None:
        share = f"about {tally.waste / tally.count:.0%} of their work was on padding"
        return [f"the last had {tally.padding.sizes_text()}", share], ""
    if tally.kind == journal.READ:
        return _of_reads(tally)
    causes = [
        "; also, ".join([first.text, *(_placed(change, tally) for change in rest)])
        for first, *rest in tally.changes
    ]
    if tally.count > len(causes):
        causes.insert(1, f"... {tally.count - len(causes):,} more ...")
    fix = tally.advice_on_recompiles()
    if not fix:
        causes[-1] += f". {ADVICE[tally.detail] if tally.detail in HARMLESS else _FEW_PATHS}"
    return causes, locations.printable(fix)


def _of_pieces(pieces: journal.Pieces) -> list[str]:
    patterns = sorted(pieces.patterns, key=lambda x: -x[0] * x[1])
    total = counted(sum(uses for uses, _, _ in patterns), "piece")
    lines = [f"the last ran as {total}, of which {len(patterns):,} differ. {pieces.outlook}"]
    for uses, ops, site in patterns[:_MOST_PIECES]:
        place = f" from {locations.innermost(site)}" if site else ""
        phase = f", {site[-1]}" if site and site[-1] is not source.FORWARD else ""
        lines.append(f"{uses:,} x {counted(ops, 'op')}{place}{phase}")
    return lines + [f"and {len(patterns) - _MOST_PIECES:,} smaller"] * (
        len(patterns) > _MOST_PIECES
    )


def _of_reads(tally: journal.Tally) -> tuple[list[str], str]:
    often = tally.count > 1
    cause, fix = "waited for the device to finish", _READ_THAT_WAITS
    if tally.launches:
        which = "each" if tally.launches == tally.count else f"{tally.launches:,} of them"
        cause = f"{which if often else 'it'} launched the pending work early, and waited for it"
        fix = _READ_THAT_LAUNCHES
    if tally.site and (tally.library or tally.loop):
        fix = advice.for_reads(tally.library or "", tally.loop, source.is_users(tally.site[0]))
    if tally.loop and not fix:
        cause += f". {tally.loop.name} needs these reads, and has no setting to spare them."
    return [cause], locations.printable(fix) * often


def _placed(change: Change, tally: journal.Tally) -> str:
    """Without the user's line, where the finding has already quoted it."""
    if change.source and locations.users_key_of(change.source) == locations.users_key_of(
        tally.site
    ):
        return f"{change.text}, at {locations.innermost(change.source)}"
    return str(change)


def _wrapped(text: str, first: str, later: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )


def _cost(finding: Finding) -> str:
    """What padding costs is spent on the device, and is not timed."""
    return "" if finding.kind in _UNTIMED else units.duration(finding.seconds)


def _terminal_lines(finding: Finding) -> Iterator[Text]:
    cost = (
        f"{_cost(finding):>9}  ",
        styles.TERMINAL["bad"] * bool(finding.advice),
    )
    yield Text.assemble(cost, (finding.title, "bold"))
    if finding.code:
        yield Text(
            f"{_INDENT}| {locations.clipped(finding.code, _WIDTH - len(_INDENT) - 2)}", "cyan"
        )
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
    cost = styles.span("bad" if finding.advice else "comment", _cost(finding))
    return [cost, Markup("<br>").join(lines)]
