"""Writes the plan of one run: its statements, and the segments of the tape between them."""

import bisect
import functools
import itertools
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from lazytpu.ir import Function, Node, primitives, source
from lazytpu.ir.collectives import COLLECTIVE
from lazytpu.record import rng
from lazytpu.record.objects.gradients import graph_of, see_hooks, unseen_hooks
from lazytpu.record.objects.storages import free, freed_layout
from lazytpu.record.transactions.optimizer_steps import HostState
from lazytpu.replay import MOVE_OUT, NotReplayableError, guards, kinds, modes, refuse
from lazytpu.replay.observing import live_calls, python_state, tensor_calls
from lazytpu.replay.observing.registers import Part, Registry, Tracked, Variables, raw
from lazytpu.replay.plans.code import Code, Register, Statement, as_tuple, call, lines, same_value
from lazytpu.replay.plans.plan import Plan
from lazytpu.replay.plans.segments import Segment, Writes
from lazytpu.replay.tracing import access, calls, natives
from lazytpu.tape.storage import History, Storage
from lazytpu.tape.tape import state

#: A replay that may be abandoned first copies what it overwrites, such as batch norm's statistics.
MOST_COPIED_BYTES = 2**24
_FRAMES_TO_CHECKPOINT = 6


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
        self._transactions, self._hooks = dict[int, tuple[Any, ...]](), unseen_hooks()
        #: Each write of the run's ops to a given storage: its register and size.
        self._overwritten: list[tuple[int, int]] = []
        #: The storages that the run has resized to 0 bytes. Some may have grown again.
        self.freed: list[Any] = []
        #: The number of the run's first autograd node, and those that a backward pass has freed.
        self._first_node, self._spent_nodes = tensor_calls.next_node(), set[int]()
        self.guards, self.variables = guards.GuardBuilder(given), Variables()
        self.registry, self.state = Registry(), python_state.PythonState()
        self.cutter, self.host = Cutter(), live_calls.HostCalls()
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
            when = "after an optimizer's step, a collective or another update that cannot be undone"
            advice = "Use torch.where in place of a branch, and read values after the call."
            refuse(f"it depends on a value that it reads {when}", advice)
        (self._events if is_in_order else self._prologue).append(statement)

    def before_backward(self, roots: Sequence[Any], keeps_graph: bool) -> None:
        """A replay builds no autograd graph, so nothing outside the call may miss one."""
        nodes = list(graph_of(getattr(x, "node", None) or x.grad_fn for x in roots))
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
            self.is_committed |= any(node.op.target == COLLECTIVE for node in segment.ops)
        if freed := {self.registry.code_for(x): y for x in self.freed if (y := freed_layout(x))}:
            frees = lines([call(free, *each) for each in freed.items()])
            self._events.append(Statement(frees, needs_tape=True))
            self.is_committed = True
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
            if self._spent_nodes.isdisjoint(x._sequence_nr() for x in graph_of([tensor.grad_fn])):
                advice = "Detach that tensor, use torch.no_grad(), or call backward() in it."
                refuse("it leaves a tensor through which a backward pass could still run", advice)
        see_hooks(self._hooks)
        return Plan(*parts, generators, [x for reference, x in storages if reference()])

    def close(self) -> None:
        """Lets go of the run's objects. The parts refer to each other, and so are emptied."""
        for part in self._parts.values():
            vars(part).clear() if part is not self else None
        self.is_tracing, self.live_call, self.returned, self.frame = False, None, None, None


class Cutter(Part):
    def __init__(self) -> None:
        self._tape: Any = None
        #: The keys from generators that the run has made and seeded itself. They never change.
        self._fixed_keys: set[Any] = set()
        #: Those that have been cut from this tape.
        self._earlier: list[Segment] = []
        self.begin()
        #: Those that are on the tape as the call begins.
        self.pending = self._before

    def begin(self) -> None:
        tape = state.tape
        references = tape.touched
        if tape is self._tape:
            references = [x[0] for x in self._before] + tape.touched[self._touched :]
        else:
            self._earlier.clear()
        alive = {id(x): (x, s) for x in references if (s := x()) and s.epoch is tape.epoch}
        #: The storages on the tape as the segment begins.
        self._before: list[Any] = [(x, _value(s), s.layout, s.history) for x, s in alive.values()]
        self._tape, self._start, self._drawn = tape, len(tape.entries), rng.stream.draws
        self._touched: int = len(tape.touched)
        self._draws: dict[int, tuple[Register | None, int]] = {}
        self._fixed_draws: list[int] = []
        self._formulas: list[tuple[int, int, Tracked]] = []
        #: Each optimizer's snapshot, and the values that its step spans.
        self.transactions: list[tuple[Register, int, int]] = []

    def note_numbers(self, start: int, numbers: list[Any]) -> bool:
        """Says whether the tape has got, since `start`, one op with just these numbers."""
        moves = primitives.VIEW, primitives.WRITE
        nodes = [x for x in state.tape.nodes(start) if x.numbers and x.op.target not in moves]
        if len(nodes) != 1 or state.tape is not self._tape:
            return False
        value, found = nodes[0].value, tuple(nodes[0].numbers)
        if not same_value(found[: -2 if value in self._draws else None], (*map(raw, numbers),)):
            return False
        self._formulas += [(value, i, x) for i, x in enumerate(numbers) if type(x) is Tracked]
        return True

    def note_draw(self, generator: Any) -> None:
        """Just before a random op is appended."""
        value, register = len(state.tape.entries), None
        if generator is not None:
            if generator._cdata == torch.default_generator._cdata:  # type: ignore[attr-defined]
                refuse("it gives the CPU's generator to an op on the device")
            if (register := self.registry.generators().get(generator._cdata)) is None:
                return self._fixed_draws.append(value)
        self._draws[value] = register, rng.stream.draws - self._drawn

    def note_random_state(self, frame: Any) -> None:
        """Only a checkpoint may save a random state and go back to it, since it then returns."""
        callers = itertools.islice(traceback.walk_stack(frame), _FRAMES_TO_CHECKPOINT)
        if not any(x.f_globals is vars(torch.utils.checkpoint) for x, _ in callers):
            refuse(*rng.SEEDING)

    def cut(self) -> Segment | None:
        """All since `begin`."""
        tape, find = self._tape, self.registry.find_storage
        if state.tape is not tape:
            refuse("the pending work was launched in the middle of it")
        nodes = list(tape.nodes(self._start))
        ops = [node.value for node in nodes if node.value not in tape.inputs]
        (results, new), drawn = self._results(), rng.stream.draws - self._drawn
        if not (ops or results or drawn):
            return None
        outputs = [value for writes in results.values() for value, _ in writes]
        function, imports = self._with_imports(Function.of(nodes, outputs, ops))
        used = dict.fromkeys([*imports.values(), *results])
        # One that was on the tape already, when it was recorded, may not be the next time.
        listed = dict.fromkeys(x for x in map(find, tape.touched[self._touched :]) if x in used)
        order: Any = [*(x for x in used if x not in listed), *listed]
        exact: Any = [(x, i, y.register, None) for x, i, y in self._formulas if not y.is_pinned]
        index, draws = functools.partial(bisect.bisect_left, ops), self._draws_of(nodes)
        spans = [(x, index(start), index(stop)) for x, start, stop in self.transactions]
        segment = Segment(function, imports, results, new, order, draws, drawn, exact, spans)
        self._earlier.append(segment)
        return segment

    def _with_imports(self, function: Function) -> tuple[Function, dict[int, Register]]:
        """Gives each input the layout and the register of its storage."""
        tape, registry = self._tape, self.registry
        behind = {x[1]: x for x in self._before if registry.find_storage(x[0])}
        copied = {x: None for x in function.outputs if x < self._start and x not in function.inputs}
        inputs = dict.fromkeys([*function.inputs, *copied])
        nodes, imports = [*function.nodes, *(Node.input(x, tape.type_of(x)) for x in copied)], {}
        for node in (node for node in nodes if node.value in inputs):
            owner = tape.owners[node.value] if node.value >= self._start else None
            if node.value in behind:
                owner, _, layout, _ = behind[node.value]
                node.op = primitives.input_op(layout)
            handed_on = None if owner else self._hand_on(node.value)
            imports[node.value] = handed_on or registry.storage(owner, node.source)
        checks = tuple(value for value in tape.checks if value >= self._start)
        return Function((*inputs,), (*nodes,), function.outputs, checks), imports

    def _hand_on(self, value: int) -> Register | None:
        """A checkpoint's fence reads and gives values that no tensor holds, across segments."""
        for segment in reversed(self._earlier):
            for node in (node for node in segment.ops if value in node.results):
                register, layout = self.registry.allocate(), node.op.results[value - node.value]
                segment.new[register], segment.results[register] = layout, [(value, layout)]
                segment.order.append(register)
                return register
        return None

    def _draws_of(self, nodes: list[Node]) -> dict[int, tuple[Register | None, int]]:
        """A checkpoint's ops are copied behind a fence, with their keys."""
        numbers, draws = self._tape.numbers, self._draws
        keys = {numbers[x][-2:]: how for x, how in draws.items() if how[0] is None}
        self._fixed_keys.update(numbers[x][-2:] for x in self._fixed_draws)
        for node in nodes:
            if node.op.random and node.numbers and node.value not in draws:
                if (key := node.numbers[-2:]) in keys:
                    draws[node.value] = keys[key]
                elif key not in self._fixed_keys:
                    refuse("it computes a random op again, after a read or from a generator")
        return draws

    def _results(self) -> tuple[dict[Register, Writes], dict[Register, Any]]:
        """The writes to each live storage that is not freed, and the layouts of the new ones."""
        registry, results, new = self.registry, {}, {}
        before = {s: (value, history) for x, value, _, history in self._before if (s := x())}
        touched = (s for x in self._tape.touched[self._touched :] if (s := x()))
        for storage in itertools.filterfalse(freed_layout, dict.fromkeys([*before, *touched])):
            value, history = before.get(storage, (storage.input, None))
            reference = weakref.ref(storage)
            is_old = storage in before or storage.buffer is not None
            if not (is_old or registry.find_storage(reference)):
                new[register := registry.add_storage(storage)] = storage.layout
                results[register] = _writes(storage, None)
            elif _value(storage) != value or (storage in before and storage.history is not history):
                writes = _writes(storage, history)
                results[registry.storage(reference)] = writes[1:] or writes
        return results, new


def _value(storage: Storage) -> int:
    """A checkpoint points a weight at its fence until the backward pass ends. That is no write."""
    is_input = state.tape.owners.get(storage.input) is weakref.ref(storage)  # type: ignore[arg-type]
    return storage.input if is_input and not storage.history else storage.value  # type: ignore[return-value]


def _writes(storage: Storage, known: History) -> Writes:
    """Its values since it had the history `known`, starting with the one that it had then."""
    writes: list[Any] = [(storage.value, storage.layout)]
    history = storage.history
    while history is not known and history is not None:
        value, layout, history = history
        writes.append((value, layout))
    return writes[::-1]
