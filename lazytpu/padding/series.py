"""Steps that differ only in sizes, and the choice of a program for each."""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lazytpu import counters
from lazytpu.ir.sizes import DivergedError
from lazytpu.lowering.program import LoweringError
from lazytpu.lowering.target import Target
from lazytpu.padding import memory, resizing
from lazytpu.padding.bounds import Bounds, Fits
from lazytpu.padding.buckets import Bucket, Form, Padding
from lazytpu.padding.dims import NeedsExactError
from lazytpu.padding.notes import PaddingNote
from lazytpu.padding.outputs import Outputs
from lazytpu.padding.policy import POLICY
from lazytpu.padding.symbolic import Match, Sample, SymbolicStep
from lazytpu.tape.step import Step

ANOTHER_WAY = "it is lowered in another way at each size"
_MOST_SAMPLES, _MOST_BUCKETS, _MOST_SAVINGS = 24, 128, 4096


@dataclass
class Choice:
    """How a padded program came to be chosen."""

    series: "Series"
    bucket: Bucket
    among: int
    """How many buckets the series had made by then."""
    better: Bounds
    """Tighter bounds, or those that the inputs come with."""
    saving: float
    """The seconds that the better bounds would save on each run."""
    refits: bool
    """Whether the step's inputs come padded to other bounds."""
    moved: float = 0.0
    """The seconds charged for its step coming again with inputs that had lost their padding."""
    moved_after: set[tuple[int, ...]] = field(default_factory=set)
    """The serials of the choices that ran just before each of those moves."""
    serial: int = field(default_factory=itertools.count().__next__)

    @functools.cached_property
    def key(self) -> Hashable:
        return id(self.bucket.form), *self.better.values()


class Series:
    def __init__(self, target: Target) -> None:
        self._target = target
        #: The steps that fitted no bucket.
        self._samples: list[Sample] = []
        #: For each of the latest steps that no others could join, the node at fault.
        self._diverged: list[int | None] = []
        self._buckets: list[Bucket] = []
        self._made = 0
        self._savings = Counter[Hashable]()
        self._streak: tuple[Choice | None, int] = (None, 0)
        self._streaks = 0
        self._latest = deque[int](maxlen=POLICY.routine_steps)
        self._patience, self._refits, self._unmoved = POLICY.steady_steps, 0, 0
        self.outputs = Outputs()
        #: The least work of a bucket that had no room.
        self._too_large = float("inf")
        #: The memory that the series' largest step would take without padding.
        self._peak = np.zeros_like(memory.WEIGHTS)
        self.obstacle: PaddingNote | None = None

    def add(self, sample: Sample) -> None:
        """Keeps a sample, unless only its numbers are new: an exact program can take those."""
        if self._buckets or all(sample.sizes != other.sizes for other in self._samples):
            self._samples.append(sample._replace(numbers=dict(sample.numbers)))
            del self._samples[1 : 1 + (len(self._samples) > _MOST_SAMPLES)]

    def fitting(self, step: Step, sample: Sample) -> tuple[Bucket, Match] | None:
        """The cheapest bucket that holds the step."""
        matches = {form: form.symbolic.match(sample) for form in {x.form for x in self._buckets}}
        found = [(x, matches[x.form]) for x in self._buckets]
        fits = [(x, match) for x, match in found if match is not None and x.holds(match)]
        return min(fits, key=lambda x: x[0].seconds + x[0].seconds_to_refit(step), default=None)

    def program(self, step: Step, sample: Sample, is_changing: bool) -> Padding | None:
        """None, for a step that should run exact. `is_changing` says that more sizes will come."""
        if fit := self.fitting(step, sample):
            (bucket, match), choice = fit, self._choice(step, *fit)
            if self._leaves_in_place(step, bucket.form):
                return None
            if self._has_paid(choice):
                self._savings[choice.key] = self._refits = 0
                if program := self._improved(step, match, choice):
                    return program
            return bucket.program(match, choice)
        self.add(sample)
        symbolic = self._generalized(sample, 1 if is_changing else POLICY.exact_shapes)
        if symbolic is None or (found := symbolic.match(sample)) is None:
            return None
        form = Form(symbolic, step, self._target)
        if self._leaves_in_place(step, form):
            return None
        sizes, history = form.sizes(found), symbolic.history
        seen = {x: max(history[x]) for x in sizes}
        given = form.given_bounds(form.given_shapes(step, self.outputs))
        rows = zip(*(history[x] for x in sizes), strict=True)
        fits = self._limit(form, [dict(zip(sizes, row, strict=True)) for row in rows])
        return self._compile(step, found, form, form.chooser.candidates(sizes, seen, given, fits))

    def _improved(self, step: Step, match: Match, choice: Choice) -> Padding | None:
        form = choice.bucket.form
        sizes, given = form.sizes(match), form.given_bounds(form.given_shapes(step, self.outputs))
        bounds = form.chooser.loosened(choice.better, sizes, given, self._limit(form, [sizes]))
        return self._compile(step, match, form, [bounds])

    def _generalized(self, sample: Sample, exact_shapes: int) -> SymbolicStep | None:
        """From the samples that take this one's path through the rules, if there are enough."""
        others, culprit = self._samples, None
        while len(others) > exact_shapes and not self.obstacle:
            try:
                with counters.timed("lowering"):
                    symbolic = SymbolicStep([sample, *others], self._target)
            except DivergedError as error:
                agree = error.agrees[1:] if error.agrees[0] else ()
                others, culprit = list(itertools.compress(others, agree)), error.node
            except Exception:  # a rule has failed, which the exact lowering will report
                return None
            else:
                self._diverged.clear()
                return symbolic
        if others is not self._samples:
            self._diverged = [*self._diverged[-1:], culprit]
        return None

    def _limit(self, form: Form, true_sizes: Iterable[Bounds]) -> Fits:
        self._peak = np.max([self._peak, *map(form.memory.peaks, true_sizes)], axis=0)
        most = np.maximum(POLICY.most_growth * self._peak, POLICY.free_bytes * memory.WEIGHTS)
        return lambda bounds: bool((form.memory.peaks(bounds) <= most).all())

    def _leaves_in_place(self, step: Step, form: Form) -> bool:
        """Whether an exact compile is quicker than padding the inputs through the host."""
        is_quicker = form.work.compile_seconds < form.seconds_to_pad(step)
        self._unmoved += is_quicker
        return is_quicker and self._unmoved <= POLICY.most_unmoved

    def poisoned(self, step: Step, sample: Sample) -> Padding | PaddingNote:
        """For tests: pads every size that can be padded, and fills the padding with poison."""
        fixed: set[Any] = set()
        obstacle = PaddingNote()
        while True:
            form = Form(SymbolicStep([sample], self._target, fixed), step, self._target)
            match = form.symbolic.match(sample)
            assert match is not None
            bounds = {x: size + 1 + x.index % 3 for x, size in form.sizes(match).items()}
            try:
                bounds = form.chooser.divisible(bounds)
                bucket = Bucket(form, bounds, form.input_shapes(bounds, {}), step, match, True)
            except LoweringError as error:
                if not isinstance(error.__cause__, NeedsExactError):
                    raise
                obstacle = _obstacle(error)
                if not error.__cause__.variables:
                    return obstacle
                fixed.update(match.values[x.index] for x in error.__cause__.variables)
            else:
                program = self.chosen(step, bucket, match)
                program.note = program.note._replace(obstacle=obstacle.obstacle)
                return program

    def _compile(
        self, step: Step, match: Match, form: Form, candidates: Iterable[Bounds]
    ) -> Padding | None:
        bounds = next((x for x in candidates if form.work.seconds(x) < self._too_large), None)
        if bounds is None:
            return None
        inputs = form.input_shapes(bounds, form.given_shapes(step, self.outputs))
        if any((x.form, x.bounds, x.inputs) == (form, bounds, inputs) for x in self._buckets):
            return None
        try:
            bucket = Bucket(form, bounds, inputs, step, match)
        except LoweringError as error:
            self.obstacle = _obstacle(error)
            return None
        if not bucket.holds(match):
            return None
        self._buckets, self._made = [*self._buckets[1 - _MOST_BUCKETS :], bucket], self._made + 1
        for value, dims in form.inputs.items():
            resizing.expect(step.recording.type_of(value).dtype, dims)
        return self.chosen(step, bucket, match)

    def chosen(self, step: Step, bucket: Bucket, match: Match) -> Padding:
        return bucket.program(match, self._choice(step, bucket, match))

    def _choice(self, step: Step, bucket: Bucket, match: Match) -> Choice:
        form = bucket.form
        given = form.given_bounds(form.given_shapes(step, self.outputs))
        sizes = form.sizes(match)
        better = form.chooser.tighter(bucket.bounds, sizes, given, self._limit(form, [sizes]))
        saving = max(bucket.seconds - form.work.seconds(better), 0.0)
        return Choice(self, bucket, self._made, better, saving, bucket.seconds_to_refit(step) > 0)

    def _has_paid(self, choice: Choice) -> bool:
        if choice.refits and self._refits >= POLICY.most_refits:
            return True
        is_minor = choice.saving < POLICY.minor_share * choice.bucket.seconds
        price = POLICY.payback * choice.bucket.form.work.compile_seconds
        return self._savings[choice.key] >= max(price, POLICY.minor_payback_seconds * is_minor)

    def note_run(self, choice: Choice) -> None:
        self.outputs.note_step()
        self._latest.append(choice.serial)
        if len(self._savings) > _MOST_SAVINGS:
            self._savings.clear()
        self._savings[choice.key] += choice.saving  # type: ignore[assignment]
        self._refits = (self._refits + 1) * choice.refits
        self._streak = (choice, 1 + self._streak[1] * (self._streak[0] is choice))
        self._streaks += self._streak[1] == 1
        if self._streaks > POLICY.restless_changes:
            self._patience = max(self._patience, POLICY.steady_steps**2)

    def gives_up(self, choice: Choice, step: Step) -> bool:
        """Whether a step that has been padded before should now have an exact program."""
        streak, work = self._streak[1] * (self._streak[0] is choice), choice.bucket.form.work
        if seconds := choice.bucket.form.seconds_to_pad(step):
            is_routine = (latest := tuple(self._latest)) in choice.moved_after
            choice.moved_after.add(latest)
            choice.moved += max(seconds, POLICY.least_move_seconds * is_routine)
            if choice.moved >= work.compile_seconds:
                self._latest.append(choice.serial)  # the steps that follow keep their routine
                return True
        lost = streak * (choice.saving + POLICY.masking_share * choice.bucket.seconds)
        if streak < POLICY.steady_steps or (
            streak < self._patience and lost < work.compile_seconds
        ):
            return False
        self._patience *= POLICY.steady_steps
        return True

    def is_outdated(self, choice: Choice, step: Step) -> bool:
        """Whether a better bucket may exist, or is now worth making."""
        refits = choice.refits or choice.bucket.seconds_to_refit(step) > 0
        return choice.among != self._made or refits or self._has_paid(choice)

    def withdraw(self, bucket: Bucket, reason: str, out_of_memory: bool) -> None:
        """Drops a bucket whose program XLA has refused."""
        self._buckets, self._made = [x for x in self._buckets if x is not bucket], self._made + 1
        if out_of_memory:
            self._too_large = min(self._too_large, bucket.seconds)
        else:
            self.obstacle = PaddingNote(obstacle=f"XLA refused the padded program: {reason}")

    def why_exact(self) -> PaddingNote | None:
        if self._too_large < float("inf") and not self.obstacle:
            return PaddingNote(obstacle="padded, it would not fit in the device's memory")
        if len(self._diverged) > 1 and not self.obstacle:
            return PaddingNote(obstacle=ANOTHER_WAY, obstacle_at=self._diverged[-1])
        return self.obstacle


def _obstacle(error: LoweringError) -> PaddingNote:
    cause = error.__cause__
    why = f"{cause} needs its exact size" if isinstance(cause, NeedsExactError) else repr(cause)
    return PaddingNote(obstacle=why, obstacle_at=error.node.value)
