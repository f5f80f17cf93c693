"""Writes the trace of one run, from what the tracer tells it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

from lazytpu.ir import source
from lazytpu.record.transactions.optimizer_steps import HostState
from lazytpu.replay import modes
from lazytpu.replay.guards import places
from lazytpu.replay.guards.builder import GuardBuilder
from lazytpu.replay.observing import cutting
from lazytpu.replay.observing.autograd import Graphs, check_spent
from lazytpu.replay.observing.host_calls import HostCalls
from lazytpu.replay.observing.live_calls import LiveCall
from lazytpu.replay.observing.python_state import PythonState
from lazytpu.replay.observing.randomness import Randomness
from lazytpu.replay.observing.registry import Registry
from lazytpu.replay.observing.tensor_calls import TensorCalls
from lazytpu.replay.observing.variables import Tracked, Variables
from lazytpu.replay.plans.code import Code, Register, Statement, call
from lazytpu.replay.plans.trace import Event, Trace
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing.attributes import Attributes
from lazytpu.replay.tracing.calls import Calls
from lazytpu.replay.tracing.items import Items
from lazytpu.replay.tracing.natives import Natives
from lazytpu.tape.tape import state

if TYPE_CHECKING:
    from lazytpu.replay.tracing.watches import FrameWatch

#: A replay that may be given up first copies what it overwrites, such as batch norm's statistics.
MOST_COPIED_BYTES = 2**24


class Recorder:
    """Once it has a `refusal`, the run goes on unobserved."""

    #: The frame whose instruction is being looked at.
    frame: FrameWatch

    def __init__(self, given: Sequence[Any]) -> None:
        self.refusal: NotReplayableError | None = None
        self.is_tracing = True
        self.live_call: LiveCall | None = None
        self.made_functions: weakref.WeakSet[Any] = weakref.WeakSet()
        #: The function's result, if that is a variable.
        self.returned: Tracked | None = None
        #: A live method whose effects the run went on to read.
        self.unsafe_call: CodeType | None = None
        #: Whether it has done something that a replay could not take back.
        self.is_committed = False
        self.modes, self._overwritten = modes.local(), 0
        self._prologue: list[Statement] = []
        self._events: list[Event] = []
        self._transactions: dict[int, tuple[Register, object, int, list[Any]]] = {}
        self.guards = GuardBuilder(given)
        self.variables, self.registry = Variables(self), Registry(self)
        self.state, self.natives, self.host = PythonState(self), Natives(self), HostCalls(self)
        self.tensors = TensorCalls(self)
        self.calls, self.items = Calls(self), Items(self)
        self.attributes = Attributes(self)
        self.cutter = cutting.Cutter(self.registry)
        self.randomness = Randomness(self.registry, self.cutter)
        self.graphs = Graphs(self.guards, self.state)

    def refuse(self, error: Exception) -> None:
        """No fault of the observer's may reach the function, which must run as it would alone."""
        if not isinstance(error, NotReplayableError):
            error = NotReplayableError(f"observing it failed: {error!r}")
        self.refusal, self.is_tracing = self.refusal or error.bare(), False

    def add(self, statement: Statement, is_in_order: bool) -> None:
        """What is not in order goes into the prologue."""
        statement.site, statement.place = source.here(), len(self._events)
        if statement.may_differ and self.is_committed:
            raise NotReplayableError(
                "it depends on a value that it reads after an optimizer's step, or another update "
                "that cannot be taken back",
                "Use torch.where in place of a branch, and read values after the call.",
            )
        (self._events if is_in_order else self._prologue).append(statement)

    def begin_transaction(self, optimizer: Any) -> None:
        """The snapshot also takes back the prologue's writes to the optimizer's counts."""
        snapshot = self.registry.allocate()
        taking = Code("{} = {}", snapshot, call(HostState, self.registry.code_for(optimizer)))
        self.add(Statement(taking, undo=Code("[lambda: {}.restore()]", snapshot)), False)
        self.host.note_snapshot(optimizer)
        groups = list(map(places.contents_of, optimizer.param_groups))
        self._transactions[id(optimizer)] = (
            snapshot,
            state.tape.epoch,
            len(state.tape.entries),
            groups,
        )

    def end_transaction(self, optimizer: Any) -> None:
        if id(optimizer) not in self._transactions:
            return
        snapshot, epoch, start, before = self._transactions.pop(id(optimizer))
        self.cutter.note_transaction(snapshot, start if epoch is state.tape.epoch else 0)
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
            written = [x for x in segment.results if x.storage.is_given]
            self.graphs.written.update(x.storage.index for x in written)
            self._overwritten += sum(x.layout.type.nbytes for x in written)
            self.is_committed |= self._overwritten > MOST_COPIED_BYTES or bool(segment.transactions)
        if with_writes and (writes := self.state.collect()):
            self._events.append(writes)

    def finish(self, returned: Any) -> Trace:
        self.cut(with_writes=True)
        registry, variables, result = self.registry, self.variables, self.registry.allocate()
        self._events += [
            Statement(Code("{} = {}", result, registry.code_for(self.returned or returned)))
        ]
        self._events += self.graphs.bumps()
        self.cutter.check_unambiguous()
        self.host.check()
        self.natives.check_arrays()
        for node in self.guards.offsets:
            variables.note_passed(variables.of(node), is_exact=False, is_offset=True)
        given = {index: each.value for index, each in variables.given.items()}
        generators = [x.index for x in registry.generators().values() if x.is_given]
        prologue, events, guards = self._prologue, self._events, self.guards.finish()
        trace = Trace(
            guards, prologue, events, result, variables.passed, given, registry.size, [], generators
        )
        storages, attached, spent = registry.storages.values(), registry.attached, self.graphs.spent
        self.close()  # what is alive after that, the caller holds
        check_spent(attached, spent)
        trace.survivors += sorted(register.index for reference, register in storages if reference())
        cutting.trim(events, set(trace.survivors).union(*(x.alive or () for x in events)))
        return trace

    def close(self) -> None:
        """Lets go of the run's objects. The parts refer to each other, and so are emptied."""
        parts = self.guards, self.variables, self.registry, self.state, self.natives, self.cutter
        for part in parts:
            vars(part).clear()
        self.is_tracing, self.live_call = False, None
