"""What `preflight` found."""

import dataclasses
import html
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from lazytpu.errors import LazyTPUError
from lazytpu.inspection.target_report import TargetReport

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf" ({_KINDS})(?:-start)?\(")
_CHAIN = re.compile(r'chain_id="(\d+)"')


@dataclass(frozen=True, repr=False)
class CompiledStep(TargetReport):
    collectives: Mapping[str, int] | None = None
    """How many of each kind. `None` if the compiler gave up before it chose them."""
    is_quick: bool = False
    """Whether the compiler worked at low effort."""
    is_lower_bound: bool = False
    """Whether `peak_bytes` counts only inputs and outputs, which were enough to rule it out."""
    savings: tuple[str, ...] = ()
    """What was recomputed or tiled so that it would fit, and what that costs."""

    @classmethod
    def of(
        cls, report: TargetReport, collectives: Mapping[str, int] | None, quick: bool
    ) -> "CompiledStep":
        fields = {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}
        return cls(**fields, collectives=collectives, is_quick=quick)

    def rows(self) -> list[tuple[str, str]]:
        counts = ", ".join(f"{count} {kind}" for kind, count in (self.collectives or {}).items())
        unknown = "not known for a step that does not fit"
        text = unknown if self.collectives is None else counts or "none"
        rows = super().rows()
        if self.is_lower_bound:
            rows[0] = (rows[0][0], f"at least {rows[0][1]}, with no temporaries counted")
        rows.insert(len(rows) - (not self.fits), ("collectives", text))
        labels = ["memory saved", *[""] * len(self.savings)]
        rows[1 + bool(self.memory) : 1 + bool(self.memory)] = zip(
            labels, self.savings, strict=False
        )
        if self.is_quick:
            rows.append(("compile", "quick; with quick=False the memory may differ a little"))
        return rows


class PreflightReport:
    """The verdict on all barriers of a `preflight` block. Figures are for one chip."""

    def __init__(self, topology: str, hbm_bytes: int) -> None:
        self.topology, self.hbm_bytes = topology, hbm_bytes
        #: A report for each barrier, in order.
        self.steps: list[CompiledStep] = []

    @property
    def fits(self) -> bool:
        return all(step.fits for step in self._checked_steps())

    @property
    def peak_bytes(self) -> int:
        """Of the barrier that needs the most."""
        return max(step.peak_bytes for step in self._checked_steps())

    @property
    def flops(self) -> float:
        """Of the barrier with the most arithmetic."""
        return self._heaviest().flops

    @property
    def collectives(self) -> dict[str, int]:
        """How many of each kind that same barrier has. Empty if the compiler refused it."""
        return dict(self._heaviest().collectives or {})

    @property
    def kernels(self) -> int | None:
        """How many that same barrier launches on a GPU."""
        return self._heaviest().kernels

    @property
    def moved_bytes(self) -> int | None:
        """What those kernels read and write."""
        return self._heaviest().moved_bytes

    def _checked_steps(self) -> list[CompiledStep]:
        if not self.steps:
            raise LazyTPUError("no step has been compiled inside this preflight() block")
        return self.steps

    def _heaviest(self) -> CompiledStep:
        return max(reversed(self._checked_steps()), key=lambda step: step.flops)

    def _summary(self) -> CompiledStep:
        fullest = max(self.steps, key=lambda step: (not step.fits, step.peak_bytes))
        return dataclasses.replace(
            self._heaviest(),
            fits=self.fits,
            peak_bytes=self.peak_bytes,
            memory=fullest.memory,
            savings=fullest.savings or self._heaviest().savings,
            is_lower_bound=fullest.is_lower_bound,
        )

    def __repr__(self) -> str:
        return repr(self._summary()) if self.steps else f"Nothing compiled for {self.topology}"

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_() if self.steps else html.escape(repr(self))


def count_collectives(hlo: str) -> dict[str, int]:
    """In the compiler's optimized program."""
    counts: Counter[str] = Counter()
    chains, computation = set(), ""
    for line in hlo.splitlines():
        if not line.startswith(" "):
            computation = line
        elif found := _COLLECTIVE.search(line):
            # An overlapped collective is repeated in each fusion that it runs beside.
            if chain := _CHAIN.search(line):
                if (found[1], chain[1]) in chains:
                    continue
                chains.add((found[1], chain[1]))
            fused = computation.lstrip("%").startswith("all-reduce-scatter")
            counts["reduce-scatter" if fused else found[1]] += 1
    return dict(sorted(counts.items()))
