"""The pending work: a recording, and the storages and buffers that it touches."""

import functools
import operator
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from lazytpu.errors import LazyTPUError
from lazytpu.ir import Layout, Op, Recording, primitives
from lazytpu.ir.op import PyNumber
from lazytpu.ir.source import RawSource
from lazytpu.tape import sharded, updates
from lazytpu.tape.step import OutputSpec, Step, Transaction
from lazytpu.tape.storage import Ref, Storage

FIRST_REVIEW = 4096
BYTES_BETWEEN_REVIEWS = 64 * 2**20
_allocate = object.__new__
_value_of, _input_of = operator.attrgetter("value"), operator.attrgetter("input")


class UntraceableError(Exception):
    """A function that is being traced needs real values, or an op that the device lacks."""


class Tape(Recording):
    """Only one list append commits an op, so an interrupt cannot leave one half recorded."""

    __slots__ = (
        "checks",
        "epoch",
        "folded",
        "inputs",
        "owners",
        "reads_checked",
        "review_at",
        "touched",
        "tracing",
        "transactions",
        "uploaded",
    )

    def __init__(self, tracing: bool = False) -> None:
        super().__init__([], {}, {})
        #: Whether this is a scratch tape for the body of an op, which never runs by itself.
        self.tracing = tracing
        #: Storages point at this and not at the tape, so that they keep no other buffer alive.
        self.epoch = object()
        self.inputs: dict[int, Any] = {}
        #: The storage behind each input, by which the diagnostics name it.
        self.owners: dict[int, weakref.ref[Storage]] = {}
        self.touched: list[weakref.ref[Storage]] = []
        #: The nodes that can fail on bad values.
        self.checks: list[int] = []
        #: Whether an input's storage `is_checked`, so that a check may yet fail before this tape.
        self.reads_checked = False
        self.transactions: list[Transaction] = []
        #: The length at which to look for a forgotten barrier.
        self.review_at = FIRST_REVIEW
        #: The ops inside compiled regions that have been recorded more than once.
        self.folded = 0
        #: The bytes uploaded since the inputs were last reviewed.
        self.uploaded = 0

    def count_folded(self, ops: int) -> None:
        self.folded += ops
        self.review_at -= ops

    def count_upload(self, nbytes: int) -> None:
        self.uploaded += nbytes
        if self.uploaded >= BYTES_BETWEEN_REVIEWS:
            self.review_at = 0

    def append(self, op: Op, operands: Sequence[int], numbers: Sequence[PyNumber] = ()) -> int:
        """It also notes the user's line, and whether the op can fail."""
        entries = self.entries
        value = len(entries)
        self.sources[value] = state.source
        if numbers:
            self.numbers[value] = tuple(numbers)  # which the garbage collector soon ignores
        extra = len(op.results) - 1
        if extra > 0:
            entries.extend([(op, *operands), *[None] * extra])
        else:
            entries.append((op, *operands))
        if op.can_fail:
            self.checks.append(value)
        return value

    def new_storage(self, layout: Layout, value: int) -> Storage:
        storage = _allocate(Storage)  # `__init__`, inlined
        storage.layout, storage.value, storage.epoch = layout, value, self.epoch
        storage.buffer = storage.input = storage.history = storage.is_checked = None
        self.touched.append(weakref.ref(storage))
        return storage

    def contents(self, storage: Storage) -> int:
        """The value of a whole storage."""
        if storage.epoch is self.epoch:
            return storage.value
        if self.tracing:
            raise UntraceableError("it uses a tensor that is not one of its arguments")
        buffer = storage.buffer
        if isinstance(buffer, Exception):
            raise LazyTPUError(f"this tensor has no value, because of an earlier error: {buffer}")
        value, owner, entry = len(self.entries), weakref.ref(storage), _input_entry(storage.layout)
        if storage.is_checked:
            self.reads_checked = True
        self.touched.append(owner)
        # Ctrl-C strikes only after a call, so the rest is done whole.
        self.inputs[value], self.owners[value], self.sources[value] = buffer, owner, state.source
        storage.value = storage.input = value
        storage.epoch = self.epoch
        self.entries.append(entry)
        return value

    def read(self, ref: Ref) -> int:
        storage, layout, offset = ref
        value = storage.value if storage.epoch is self.epoch else self.contents(storage)
        if layout is storage.layout:
            return value
        return self.append(primitives.view_op(storage.layout, layout), (value,), (offset,))

    def read_all(self, refs: Sequence[Ref]) -> list[int]:
        """`read` of each, with the usual case inlined."""
        epoch, values = self.epoch, []
        for ref in refs:
            storage = ref[0]
            if ref[1] is not storage.layout:
                values.append(self.read(ref))
            else:
                values.append(storage.value if storage.epoch is epoch else self.contents(storage))
        return values

    def write_all(self, refs: Sequence[Ref], first: int) -> None:
        """`write` of consecutive values, with the usual case inlined."""
        epoch = self.epoch
        for value, ref in enumerate(refs, first):
            storage, layout, _ = ref
            if storage.epoch is epoch and layout is storage.layout:
                storage.history = (storage.value, layout, storage.history)
                storage.value = value
            else:
                self.write(ref, value)

    def write(self, ref: Ref, value: int) -> None:
        """`value` must have the shape and dtype of `ref`, and be computed from its contents."""
        if ref[1] is ref[0].layout:
            self.rebind(ref[0], ref[1], value)
        else:
            self.overwrite(ref, value)

    def overwrite(self, ref: Ref, value: int) -> None:
        """`write`, of any value."""
        storage, layout, offset = ref
        if layout is not storage.layout and not covers(ref):
            op = primitives.write_op(storage.layout, layout)
            value = self.append(op, (self.contents(storage), value), (offset,))
            layout = storage.layout
        elif self._may_keep_contents(storage):
            old = self.read(ref)
            if layout is not storage.layout:
                self.rebind(storage, layout, old)
            value = self.append(primitives.overwrite_op(layout), (value, old))
        self.rebind(storage, layout, value)

    def _may_keep_contents(self, storage: Storage) -> bool:
        """Whether a failed check could prevent a write to it."""
        if self.tracing or not (self.checks or self.reads_checked):
            return False
        if storage.epoch is not self.epoch:
            return not isinstance(storage.buffer, Exception)
        is_older = bool(self.checks) and storage.value < self.checks[-1]
        return is_older or storage.input is not None or storage.history is not None

    def rebind(self, storage: Storage, layout: Layout, value: int) -> None:
        if storage.epoch is self.epoch:
            storage.history = (storage.value, storage.layout, storage.history)
        else:
            storage.history = (None, storage.layout, None)
            self.touched.append(weakref.ref(storage))
        storage.value, storage.layout, storage.epoch = value, layout, self.epoch

    def live_storages(self) -> list[Storage]:
        """The storages on this tape that someone still holds, in the order of their first use."""
        epoch = self.epoch
        return [storage for storage in self._touched_alive() if storage.epoch is epoch]

    def _touched_alive(self) -> Iterable[Storage]:
        return dict.fromkeys(filter(None, map(operator.call, self.touched)))

    def is_pending(self, storage: Storage) -> bool:
        return storage.epoch is self.epoch and storage.value != storage.input

    def pending_storages(self) -> list[Storage]:
        epoch = self.epoch
        return [s for s in self._touched_alive() if s.epoch is epoch and s.value != s.input]

    def take(self, with_shardings: bool) -> Step:
        """All that is pending. It stays on the tape until the step is committed."""
        pending = self.pending_storages()
        if with_shardings:
            self._restore_marked_layouts(pending)
        return self.step_for(pending, self.checks, with_shardings)

    def step_for(self, storages: list[Storage], checks: list[int], with_shardings: bool) -> Step:
        outputs, donors = (*map(_value_of, storages),), (*map(_input_of, storages),)
        placement = sharded.placement_of(self.inputs, storages) if with_shardings else None
        is_checked = bool(checks) or self.reads_checked
        gated = updates.find(storages, outputs, donors, checks) if is_checked else ()
        out_spec = OutputSpec(
            outputs, donors, tuple(checks), placement, gated if checks or gated else None
        )
        recording = Recording(self.entries, self.numbers, self.sources)
        inputs, owners = self.inputs, self.owners
        return Step(
            recording, out_spec, inputs, owners, storages, True, is_checked, self.transactions
        )

    def _restore_marked_layouts(self, storages: Sequence[Storage]) -> None:
        """A write through `p.view(-1)` changes the layout of the storage. This changes it back."""
        for storage in storages:
            layout = (getattr(storage, "mark", None) or (storage.layout,))[0]
            if layout is not storage.layout and layout.type.nbytes == storage.nbytes:
                self.rebind(storage, layout, self.read((storage, layout, 0)))


@functools.lru_cache(maxsize=4096)
def _input_entry(layout: Layout) -> tuple[Op]:
    """Shared, because every new tuple brings the garbage collector's next pass nearer."""
    return (primitives.input_op(layout),)


def covers(ref: Ref) -> bool:
    """Whether a write to `ref` replaces all of its storage."""
    storage, layout, _ = ref
    return layout.plain and layout.type.nbytes == storage.nbytes


class State:
    """All threads share one tape, and hold `lock` while they use it."""

    __slots__ = ("lock", "source", "tape")

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.tape = Tape()
        #: The line of the call being recorded.
        self.source: RawSource | None = None

    def commit(self, step: Step, buffers: Iterable[Any]) -> None:
        """Gives a launched step's storages their buffers, and takes the step off the tape.

        It can be called again if it is interrupted.
        """
        if step.on_results is not None:
            return step.on_results(buffers)
        is_checked = step.is_checked
        for storage, buffer in zip(step.destinations, buffers, strict=True):
            storage.buffer, storage.is_checked = buffer, is_checked  # `assign`, inlined
            storage.epoch = storage.input = storage.history = None
            if type(buffer) is sharded.ShardedBuffer:
                sharded.mark(storage, buffer.sharding)
        tape = self.tape
        if not step.is_whole:
            tape.checks = [value for value in tape.checks if value not in step.out_spec.checks]
            return
        for read in filter(None, map(operator.call, tape.owners.values())):
            if read.epoch is tape.epoch:  # what is still on the tape was only read
                read.epoch = read.input = read.history = None
        self.tape = Tape()


state = State()
