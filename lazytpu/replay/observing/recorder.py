"""Writes the plan of one run, from what the tracer tells it."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lazytpu.ir import source
from lazytpu.record.transactions.optimizer_steps import HostState
from lazytpu.replay import MOVE_OUT, NotReplayableError, guards, kinds, modes, refuse
from lazytpu.replay.observing import cutting, live_calls, python_state, tensor_calls
from lazytpu.replay.observing.registers import Part, Registry, Tracked, Variables
from lazytpu.replay.plans.code import Code, Statement, as_tuple, call
from lazytpu.replay.plans.plan import Plan
from lazytpu.replay.tracing import access, calls, natives
from lazytpu.tape.tape import state

#: A replay that may be abandoned first copies what it overwrites, such as batch norm's statistics.
MOST_COPIED_BYTES = 2**24


class Recorder(Part):
    """Once it has a `refusal`, the run goes on unobserved."""

    #: The `FrameWatch` whose instruction is being looked at, and the live call that is running.
    frame = live_call = None  # type: Any

    def __init__(self, given: Sequence[Any], opened: set[type]) -> None:
        """`opened` has the classes whose live methods are traced instead."""
        self.opened, self.is_tracing, self._all_modes = opened, True, modes.current()
        self.refusal: NotReplayableError | None = None
        self.made_functions: weakref.WeakSet[Any] = weakref.WeakSet()
        #: The function's result, if that is a variable.
        self.returned: Tracked | None = None
        #: Whether the run has done something that a replay could not undo.
        self.is_committed = False
        self.modes, self._prologue, self._events = modes.local(), list[Any](), list[Any]()
        self._transactions: dict[int, tuple[Any, ...]] = {}
        #: Each write of the run's ops to a given storage: its register and size.
        self._overwritten: list[tuple[int, int]] = []
        #: The number of the run's first autograd node, and those that a backward pass has freed.
        self._first_node, self._spent_nodes = tensor_calls.next_node(), set[int]()
        self.guards, self.variables = guards.GuardBuilder(given), Variables()
        self.registry, self.state = Registry(), python_state.PythonState()
        self.cutter, self.host = cutting.Cutter(), live_calls.HostCalls()
        self.tensors, self.natives = tensor_calls.TensorCalls(), natives.Natives()
        self.access, self.calls, self.recorder = access.Access(), calls.Calls(), self
        self._parts = {name: getattr(self, name) for name in Part.__annotations__}
        for part in self._parts.values():
            vars(part).update(self._parts if isinstance(part, Part) else {})

    def give_up(self, error: Exception) -> NotReplayableError:
        """No fault of the observer's may reach the function, which must run as it would alone."""
        if not isinstance(error, NotReplayableError):
            error = NotReplayableError(f"observing it failed: {error!r}")
        error.__context__ = None  # frames would keep tensors alive, as outputs of the step
        self.refusal, self.is_tracing = self.refusal or error.with_traceback(None), False
        return self.refusal

    def add(self, statement: Statement, is_in_order: bool) -> None:
        """A statement that need not keep its order goes into the prologue."""
        statement.site, statement.place = statement.site or source.here(), len(self._events)
        if statement.may_differ and self.is_committed:
            when = "after an optimizer's step, or another update that cannot be taken back"
            advice = "Use torch.where in place of a branch, and read values after the call."
            refuse(f"it depends on a value that it reads {when}", advice)
        (self._events if is_in_order else self._prologue).append(statement)

    def before_backward(self, roots: Sequence[Any], keeps_graph: bool) -> None:
        """A replay builds no autograd graph, so nothing outside the call may miss one."""
        nodes = list(_graph_of(getattr(x, "node", None) or x.grad_fn for x in roots))
        numbers = {node._sequence_nr() for node in nodes if not hasattr(node, "variable")}
        if min(numbers, default=self._first_node) < self._first_node:
            advice = "Detach its arguments, or move that part of the forward pass into it."
            refuse("its backward pass goes on into a graph that was made before the call", advice)
        self._spent_nodes |= set() if keeps_graph else numbers
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        for leaf in leaves + [x for x in roots if getattr(x, "is_leaf", False)]:
            self.state.note_gradient(leaf)

    def begin_transaction(self, optimizer: Any) -> None:
        """The snapshot also undoes the prologue's writes to the optimizer's counts."""
        snapshot, tape = self.registry.allocate(), state.tape
        taking = Code("{} = {}", snapshot, call(HostState, self.registry.code_for(optimizer)))
        self.add(Statement(taking, undo=Code("[lambda: {}.restore()]", snapshot)), False)
        self.host.in_snapshots.update(map(id, HostState(optimizer).counts))
        groups = list(map(kinds.contents_of, optimizer.param_groups))
        self._transactions[id(optimizer)] = snapshot, tape.epoch, len(tape.entries), groups

    def end_transaction(self, optimizer: Any) -> None:
        if id(optimizer) not in self._transactions:
            return
        snapshot, epoch, start, before = self._transactions.pop(id(optimizer))
        start = start if epoch is state.tape.epoch else 0
        self.cutter.transactions.append((snapshot, start, len(state.tape.entries)))
        groups = map(kinds.contents_of, optimizer.param_groups)
        if not all(map(kinds.are_identical, before, groups)):
            self.cut(with_writes=True)
            noting = call(HostState.note_settings, snapshot, self.registry.code_for(optimizer))
            self.add(Statement(noting), is_in_order=True)
            self.cutter.begin()

    def cut(self, with_writes: bool) -> None:
        with state.lock:
            segment = self.cutter.cut()
        if segment is not None:
            self._events.append(segment)
            written = segment.results.items()
            self._overwritten += [(x, each[-1][1].type.nbytes) for x, each in written if x >= 0]
            is_large = sum(size for _, size in self._overwritten) > MOST_COPIED_BYTES
            self.is_committed |= is_large or bool(segment.transactions)
        if with_writes and (writes := self.state.collect()):
            self._events.append(writes)

    def finish(self, returned: Any) -> Plan:
        if modes.current() != self._all_modes:
            refuse("it leaves one of PyTorch's modes changed")
        self.cut(with_writes=True)
        registry, variables, events = self.registry, self.variables, self._events
        result, made = registry.allocate(), registry.code_for(self.returned or returned)
        events.append(Statement(Code("{} = {}", result, made)))
        # Graphs made before the call must learn that their saved tensors were overwritten.
        if bumped := self.guards.tensors_written(dict(self._overwritten)):
            events.append(Statement(call(torch._C._increment_version, as_tuple(bumped))))
        values = [x[1] for x in self.cutter.pending if registry.find_storage(x[0])]
        if len(set(values)) < len(values):  # the ops that read them do not tell them apart
            refuse("two of its tensors were pending copies of each other")
        self.host.check()
        for array, label, contents in self.natives.arrays.values():
            if array.tobytes() != contents:
                refuse(f"it changes {label}, which a replay cannot do", MOVE_OUT)
        for offset in map(variables.of, self.guards.offsets):
            variables.passed[offset.register], offset.is_offset = offset, True
        given = {register: each.value for register, each in variables.given.items()}
        generators = [x for x in registry.generators().values() if x >= 0]
        parts = self.guards.built, self._prologue, events, result, variables.passed, given
        storages, attached = registry.storages.values(), registry.attached
        self.close()  # what is alive after that, the caller holds
        for tensor in (x for reference in attached if (x := reference()) is not None):
            if self._spent_nodes.isdisjoint(x._sequence_nr() for x in _graph_of([tensor.grad_fn])):
                advice = "Detach that tensor, use torch.no_grad(), or call backward() in it."
                refuse("it leaves a tensor through which a backward pass could still run", advice)
        return Plan(*parts, generators, [x for reference, x in storages if reference()])

    def close(self) -> None:
        """Lets go of the run's objects. The parts refer to each other, and so are emptied."""
        for part in self._parts.values():
            vars(part).clear() if part is not self else None
        self.is_tracing, self.live_call, self.returned, self.frame = False, None, None, None


def _graph_of(roots: Iterable[Any]) -> Iterator[Any]:
    waiting = [node for node in roots if node is not None]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        found = [each for each, _ in node.next_functions if each is not None and each not in seen]
        seen.update(found)
        waiting += dict.fromkeys(found)
