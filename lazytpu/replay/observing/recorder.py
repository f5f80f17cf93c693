"""Writes the trace of one run, from what the tracer tells it."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.ir import source
from lazytpu.record.transactions.optimizer_steps import HostState
from lazytpu.replay import modes
from lazytpu.replay.guards import places
from lazytpu.replay.guards.builder import GuardBuilder
from lazytpu.replay.observing import cutting, host_calls, python_state, tensor_calls
from lazytpu.replay.observing.autograd import Graphs
from lazytpu.replay.observing.live_calls import LiveCall
from lazytpu.replay.observing.part import Part
from lazytpu.replay.observing.registry import Registry
from lazytpu.replay.observing.variables import Tracked, Variables
from lazytpu.replay.plans.code import Code, Statement, as_tuple, call
from lazytpu.replay.plans.trace import Event, Trace
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing import attributes, calls, items, natives
from lazytpu.tape.tape import state

#: A replay that may be abandoned first copies what it overwrites, such as batch norm's statistics.
MOST_COPIED_BYTES = 2**24


class Recorder(Part):
    """Once it has a `refusal`, the run goes on unobserved."""

    #: The `FrameWatch` whose instruction is being looked at.
    frame: Any

    def __init__(self, given: Sequence[Any], opened: set[Any]) -> None:
        #: The classes whose live methods are traced instead.
        self.opened = opened
        self.refusal: NotReplayableError | None = None
        self.is_tracing = True
        self.live_call: LiveCall | None = None
        self.made_functions: weakref.WeakSet[Any] = weakref.WeakSet()
        #: The function's result, if that is a variable.
        self.returned: Tracked | None = None
        #: Whether the run has done something that a replay could not undo.
        self.is_committed = False
        self.modes, self._all_modes, self.graphs = modes.Local.now(), modes.pytorchs(), Graphs()
        self._prologue: list[Statement] = []
        self._events: list[Event] = []
        self._transactions: dict[int, tuple[Any, ...]] = {}
        #: The size of each given storage that the run's ops write, by its register.
        self._overwritten: dict[int, int] = {}
        self._parts = {
            **{"guards": GuardBuilder(given), "variables": Variables(), "registry": Registry()},
            **{"state": python_state.PythonState(), "cutter": cutting.Cutter()},
            **{"host": host_calls.HostCalls(), "tensors": tensor_calls.TensorCalls()},
            **{"attributes": attributes.Attributes(), "calls": calls.Calls()},
            **{"items": items.Items(), "natives": natives.Natives()},
        }
        for part in self, *self._parts.values():
            if isinstance(part, Part):
                vars(part).update(self._parts, recorder=self)

    def refuse(self, error: Exception) -> NotReplayableError:
        """No fault of the observer's may reach the function, which must run as it would alone."""
        if not isinstance(error, NotReplayableError):
            error = NotReplayableError(f"observing it failed: {error!r}")
        self.refusal, self.is_tracing = self.refusal or error.bare(), False
        return self.refusal

    def add(self, statement: Statement, is_in_order: bool) -> None:
        """A statement that need not keep its order goes into the prologue."""
        statement.site, statement.place = statement.site or source.here(), len(self._events)
        if statement.may_differ and self.is_committed:
            raise NotReplayableError(
                "it depends on a value that it reads after an optimizer's step, or another update "
                "that cannot be taken back",
                "Use torch.where in place of a branch, and read values after the call.",
            )
        (self._events if is_in_order else self._prologue).append(statement)

    def before_backward(self, roots: Sequence[Any], keeps_graph: bool) -> None:
        for leaf in self.graphs.before_backward(roots, keeps_graph):
            self.state.note_gradient(leaf)

    def begin_transaction(self, optimizer: Any) -> None:
        """The snapshot also undoes the prologue's writes to the optimizer's counts."""
        snapshot, tape = self.registry.allocate(), state.tape
        taking = Code("{} = {}", snapshot, call(HostState, self.registry.code_for(optimizer)))
        self.add(Statement(taking, undo=Code("[lambda: {}.restore()]", snapshot)), False)
        self.host.note_snapshot(optimizer)
        groups = list(map(places.contents_of, optimizer.param_groups))
        self._transactions[id(optimizer)] = snapshot, tape.epoch, len(tape.entries), groups

    def end_transaction(self, optimizer: Any) -> None:
        if id(optimizer) not in self._transactions:
            return
        (snapshot, epoch, start, before), tape = self._transactions.pop(id(optimizer)), state.tape
        self.cutter.transactions.append(
            (snapshot, start * (epoch is tape.epoch), len(tape.entries))
        )
        groups = map(places.contents_of, optimizer.param_groups)
        if not all(map(places.are_identical, before, groups)):
            self.cut(with_writes=True)
            noting = call(HostState.note_settings, snapshot, self.registry.code_for(optimizer))
            self.add(Statement(noting), is_in_order=True)
            self.cutter.begin()

    def cut(self, with_writes: bool) -> None:
        with state.lock:
            segment = self.cutter.cut()
        if segment is not None:
            self._events.append(segment)
            sizes = {x: w[-1][1].type.nbytes for x, w in segment.results.items() if x >= 0}
            self._overwritten |= {x: self._overwritten.get(x, 0) + n for x, n in sizes.items()}
            is_large = sum(self._overwritten.values()) > MOST_COPIED_BYTES
            self.is_committed |= is_large or bool(segment.transactions)
        if with_writes and (writes := self.state.collect()):
            self._events.append(writes)

    def finish(self, returned: Any) -> Trace:
        if modes.pytorchs() != self._all_modes:
            raise NotReplayableError("it leaves one of PyTorch's modes changed")
        self.cut(with_writes=True)
        registry, variables, events = self.registry, self.variables, self._events
        result, made = registry.allocate(), registry.code_for(self.returned or returned)
        events.append(Statement(Code("{} = {}", result, made)))
        # Graphs made before the call must learn that their saved tensors were overwritten.
        if bumped := self.guards.tensors_written(self._overwritten):
            events.append(Statement(call(torch._C._increment_version, as_tuple(bumped))))
        self.cutter.check_unambiguous()
        self.host.check()
        self.natives.check_arrays()
        for node in self.guards.offsets:
            variables.note_passed(variables.of(node), is_exact=False, is_offset=True)
        given = {index: each.value for index, each in variables.given.items()}
        generators = [x for x in registry.generators().values() if x >= 0]
        parts = self.guards.finish(), self._prologue, events, result, variables.passed, given
        storages, attached = registry.storages.values(), registry.attached
        self.close()  # what is alive after that, the caller holds
        self.graphs.check_spent(attached)
        return Trace(*parts, generators, [x for reference, x in storages if reference()])

    def close(self) -> None:
        """Lets go of the run's objects. The parts refer to each other, and so are emptied."""
        for part in self._parts.values():
            vars(part).clear()
        self.is_tracing, self.live_call = False, None
