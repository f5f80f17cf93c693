"""Writes the transcript of one run, from what the hooks tell it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lazytpu.ir import source
from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.replay import modes
from lazytpu.replay.guards import opaque
from lazytpu.replay.guards.checks import describe
from lazytpu.replay.guards.mentions import Mentions
from lazytpu.replay.guards.survey import Survey
from lazytpu.replay.live import Invocation, Role
from lazytpu.replay.observing import cutting, floats
from lazytpu.replay.observing.autograd import Graphs
from lazytpu.replay.observing.changes import Changes
from lazytpu.replay.observing.floats import Tracked
from lazytpu.replay.observing.randomness import Randomness
from lazytpu.replay.observing.registry import Registry
from lazytpu.replay.plans import events
from lazytpu.replay.plans.events import Bound, Call, Expected
from lazytpu.replay.plans.templates import Constant, Register, Template, registers_in
from lazytpu.replay.plans.transcript import Event, Transcript, Variable
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.tape import state

_RATES = ("lr", "momentum", "betas", "_last_lr", "best", "num_bad_epochs")
_USE_WHERE = "Use torch.where in place of a branch, and read values after the call."


class Begun(NamedTuple):
    call: Call
    role: Role
    tape: Any
    alive: frozenset[int]


class Recorder:
    """Once it has a `refusal`, it only lets the run go on."""

    def __init__(self, survey: Survey, mentions: Mentions) -> None:
        self.registry, self._survey = Registry(survey), survey
        self.refusal: NotReplayableError | None = None
        self.is_open = True
        #: While it does its own work, or a live function runs, nothing is noted.
        self.is_busy = False
        self._thread, self._modes = threading.get_ident(), modes.local()
        self._arithmetic: list[Call] = []
        self._events: list[Event] = []
        self._variables: dict[int, tuple[Hashable, Variable]] = {}
        #: Whether it has done something that a replay could not take back.
        self.is_committed = False
        self.cutter = cutting.Cutter(self.registry)
        self.randomness = Randomness(survey, self.registry, self.cutter)
        self.graphs = Graphs(survey)
        self._substitutions = floats.Substitutions()
        self._track_given_floats()
        self._changes = Changes(survey, mentions, self.registry)

    @property
    def is_listening(self) -> bool:
        is_free = self.is_open and not self.is_busy and self.refusal is None
        return is_free and threading.get_ident() == self._thread

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """No fault in here may reach the function, which must run as it would alone."""
        before, self.is_busy = self.is_busy, True
        try:
            yield
        except NotReplayableError as refusal:
            self.refusal = self.refusal or refusal.with_traceback(None)
        except Exception as error:
            self.refusal = self.refusal or cutting.DisturbedError(f"observing it failed: {error!r}")
        finally:
            self.is_busy = before

    def _track_given_floats(self) -> None:
        survey = self._survey
        for node in (*survey.floats, *survey.offsets):
            is_offset = type(node.value) is int
            variable = Variable(node.index, node.value, describe(node.path), True, False, is_offset)
            self._variables[node.index] = node.path, variable
        for node in survey.floats:
            number = Tracked.of(node.value, Register(node.index), False, self)
            if not self._substitutions.put(node, number):
                self.pin(number)
        for node in survey.nodes:
            if type(node.value) is type(len) and node.value.__module__ in ("math", "cmath"):
                self._substitutions.put(node, floats.following(node.value))

    def computed(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> Any:
        if not self.is_listening:
            return result
        with self.working():
            is_late = any(type(arg) is Tracked and arg.is_late for arg in args)
            call = Call(function, tuple(map(self.registry.template, args)), site=source.here())
            result = self._bind(call, result, is_late, may_track=True)
            self._add(call) if is_late else self._arithmetic.append(call)
        return result

    def pin(self, number: Tracked) -> None:
        self.computed(float.hex, [number], float.hex(number))

    def passed(self, number: Tracked) -> None:
        if number.is_late:
            self.pin(number)
        elif self.is_listening and number.follower is self:
            name, variable = self._variables[number.register.index]
            self._variables[variable.register] = name, variable._replace(is_passed=True)

    def pin_contents(self, tensor: torch.Tensor, may_differ: bool) -> None:
        """For a CPU tensor whose values go where they cannot be followed."""
        outcome = (Expected(events.bytes_of(tensor)),)
        call = Call(events.bytes_of, (self.registry.template(tensor),), outcome=outcome)
        call.site, call.may_differ = source.here(), may_differ
        self._add(call)

    def begin(self, invocation: Invocation, follows_modes: bool = True) -> Begun:
        """Call it just before a live function runs."""
        function, args, kwargs, role = invocation
        if role is not Role.UPLOAD:
            self._cut(with_writes=role is not Role.PLACE)
        template = self.registry.argument
        call = Call(function, tuple(map(template, args)), site=source.here())
        call.kwargs = tuple((name, template(value)) for name, value in kwargs.items())
        if follows_modes and modes.local() != self._modes:
            call.modes = modes.local()
        if role is Role.UPDATE and args and self._reads_what_it_sets(args[0]):
            raise NotReplayableError(
                "it steps a scheduler, and also reads the learning rate",
                "Do one of the two outside the function.",
            )
        may_launch = role not in (Role.UPLOAD, Role.PLACE)
        return Begun(
            call, role, state.tape, self.registry.live_storages() if may_launch else frozenset()
        )

    def _reads_what_it_sets(self, schedule: Any) -> bool:
        """The guards hold as the call begins, and say nothing of a rate that is set later."""
        if not isinstance(schedule, torch.optim.lr_scheduler.LRScheduler):
            return False
        return self._survey.reads_any([vars(schedule), *schedule.optimizer.param_groups], _RATES)

    def end(self, begun: Begun, result: Any, varies: bool, may_track: bool = False) -> Any:
        """`varies` says that the result may hold other values the next time."""
        call, role = begun.call, begun.role
        result = self._bind(call, result, varies, may_track)
        call.alive = begun.alive if state.tape is not begun.tape else None
        self._add(call)
        if role is Role.UPDATE:
            self.is_committed = True
            self._changes.pass_over()
            self.randomness.pass_over()
        if role is not Role.UPLOAD:
            self.cutter.begin()
        return result

    def _bind(self, call: Call, result: Any, varies: bool, may_track: bool) -> Any:
        if may_track and isinstance(result, float):
            register = self.registry.allocate()
            call.outcome = (Bound(type(result), register),)
            label = "a float that it computes"
            if not varies:
                variable = Variable(register.index, result, label, False, False)
                self._variables[register.index] = len(self._arithmetic), variable
            return Tracked.of(result, register, varies, self)
        call.outcome = tuple(map(self._outcome, events.leaves_of(result)))
        is_flat = len(call.outcome) == 1
        values = call.outcome if is_flat else call.outcome[1:]
        call.may_differ |= varies and any(
            type(x) is Expected and x.value is not None for x in values
        )
        return result

    def _outcome(self, leaf: Any) -> Expected | Bound:
        registry = self.registry
        if opaque.is_constant(leaf) or opaque.is_value(leaf):
            return Expected(leaf)
        if not isinstance(leaf, torch.Tensor | torch._C.Generator):
            raise NotReplayableError(
                f"it takes a {type(leaf).__name__} from a tensor or a live call"
            )
        register, storage = None if registry.find(leaf) else registry.add(leaf), None
        if isinstance(leaf, LazyTPUTensor) and not registry.find_storage(
            weakref.ref(ref_of(leaf)[0])
        ):
            storage = registry.add_storage(ref_of(leaf)[0])
        return Bound(events.form_of(leaf), register, storage)

    def _add(self, call: Call) -> None:
        if call.may_differ and self.is_committed:
            raise NotReplayableError(
                "it depends on a value that it reads after it has updated a tensor", _USE_WHERE
            )
        self._events.append(call)

    def _cut(self, with_writes: bool) -> None:
        with state.lock:
            segment = self.cutter.cut()
        if segment is not None:
            self._events.append(segment)
            written = {
                x.storage.index for x in segment.results if x.storage.index < self.registry.given
            }
            self.graphs.written |= written
            self.is_committed |= bool(written)
        if with_writes and (writes := self._changes.collect()):
            self._events.append(writes)

    def finish(self, result: Any) -> Transcript:
        """Call `close` first if the function raised, and in any case afterwards."""
        template: Template = Constant(None)
        if self.refusal is None:
            with self.working():
                self._cut(with_writes=True)
                template = self.registry.template(result)
                self._check_the_rest()
        self.close()
        registry = self.registry
        survivors = registry.live_storages()
        with self.working():
            self.graphs.check_spent(registry.attached)
        launches = (x.alive or () for x in self._events if type(x) is Call)
        used = set(registers_in(template))
        cutting.trim(self._events, used, set(survivors.union(*launches)), registry.given)
        return Transcript(
            self._arithmetic,
            self._events,
            template,
            dict(self._variables.values()),
            registry.given,
            registry.size,
            sorted(survivors),
            self.randomness.used,
            self._skipped,
        )

    def _check_the_rest(self) -> None:
        if self.cutter.is_ambiguous:
            raise cutting.DisturbedError("two of its tensors were pending copies of each other")
        self.randomness.check()
        if bumped := self.graphs.bumped():
            self._events.append(bumped)
        for node in self._survey.probes:
            assert node.parent is not None
            if not events.same_value(node.reader(node.parent.value), node.value):
                raise NotReplayableError(
                    f"it changes {describe(node.path)}, which a replay cannot do",
                    "Do that outside the function, and pass the result as a tensor.",
                )

    def close(self) -> None:
        """Puts back what it replaced, and lets go of the run's objects."""
        if self.is_open:
            self.is_open = False
            self._substitutions.undo()
            self._changes.untrack()
            self._skipped = list(self._changes.skipped)
            self.registry.let_go()
            self.graphs.let_go()
            del self._changes, self._survey
