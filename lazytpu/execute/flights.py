"""A launched step: whether its checks have failed, and which later steps that affects."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Collection, Hashable, Iterator, Sequence

import numpy as np

from lazytpu.diagnostics.journal import Launch
from lazytpu.errors import LazyTPUError
from lazytpu.ir.source import BACKWARD, describe
from lazytpu.runtime import buffers
from lazytpu.tape.step import Step, Transaction
from lazytpu.tape.storage import Storage


class Flight:
    """It holds none of the step's inputs or outputs."""

    def __init__(
        self,
        step: Step,
        launch: Launch,
        results: Sequence[buffers.Buffer],
        causes: Sequence[Flight],
        place: Hashable,
    ) -> None:
        self.launch, self.status = launch, results[-1]
        #: On the devices that `place` stands for, whether the step has failed, if it is gated.
        self.flag = results[-2] if launch.interface.is_gated else None
        self.place = place
        #: The earlier flights whose failure would be this one's too.
        self.causes = causes
        whole, self._is_continued = step.whole or step, step.is_continued
        self.transactions = whole.transactions
        self._out_spec, self._sources = whole.out_spec, whole.recording.sources
        self._written = launch.written if whole is step else [*map(weakref.ref, whole.destinations)]

    def has_passed(self) -> bool:
        """For a step that is done. It is the quick way to `failed_at is None`."""
        return self.failed_at is None if self.flag is None else not np.asarray(self.status)[-1]

    @functools.cached_property
    def _report(self) -> list[int]:
        """The status, which this waits for. A failure of the device is raised elsewhere."""
        with contextlib.suppress(RuntimeError):
            if self.flag is not None:
                return np.asarray(self.status).tolist()
        return []

    @functools.cached_property
    def failed_at(self) -> int | None:
        """The place on the step's tape from which it made no update, or `None` if it made all."""
        if self.flag is None:
            return 0 if any(cause.failed_at is not None for cause in self.causes) else None
        inherited, failed = self._report[-2:] or (0, 0)
        if inherited or not failed:
            return 0 if failed else None
        own = self._failed_check()
        if own < 0 or self._sources is not self.launch.recording.sources:  # among ranks
            return self._out_spec.checks[0]
        return self.launch.interface.checks[own].node

    @property
    def lost_updates(self) -> bool:
        """Whether it had updates, and an earlier step's failure prevented them."""
        is_stopped = self.flag is not None and self._report[-2:] == [1, 1]
        return is_stopped and bool(self._out_spec.updates) and not self._is_continued

    def _failed_check(self) -> int:
        """The index of the first, or -1."""
        flags = self._report[:-2:2]
        return flags.index(1) if 1 in flags else -1

    def error(self) -> Exception | None:
        """Unless it has none, or has only inherited one."""
        if (index := self._failed_check()) >= 0:
            check = self.launch.interface.checks[index]
            place = describe(self.launch.recording.sources[check.node])
            message = check.message.replace("{}", str(self._report[2 * index + 1]))
            return check.error(f"{message}\nThe error is in {check.op_name}, at {place}.")
        if self.flag is not None and self._report[-2:] == [0, 1]:
            return LazyTPUError(
                "another rank met a bad value, such as an index out of range, in the step launched "
                f"at {describe(self.launch.site)}. That step's updates were not applied."
            )
        return None

    def affects(self, read: Collection[int], transactions: Sequence[Transaction]) -> bool:
        """Whether its failure would spoil a step that has these transactions, and these inputs.

        `read` has the id of the weak reference to each input's storage, which may be dead by now.
        """
        if any(later.builds_on(own) for later in transactions for own in self.transactions):
            return True
        pairs = zip(self._written, self._out_spec.donors, strict=True)
        if not any(donor is None and id(ref) in read for ref, donor in pairs):
            return False
        firsts = (0,) if self.causes else self._out_spec.checks[:1]
        return any(id(ref) in read for first in firsts for ref, _ in self._made_from(first))

    def spoiled_gradients(self) -> Iterator[Storage]:
        """Those that the step made anew after its failure."""
        for ref, value in self._made_from(self.failed_at or 0):
            source = next(self._sources[x] for x in range(value, -1, -1) if x in self._sources)
            if source and source[-1] is BACKWARD and (storage := ref()) is not None:
                yield storage

    def _made_from(self, first: int) -> Iterator[tuple[weakref.ref[Storage], int]]:
        """The outputs that had no value before this place on the tape, each with its first one."""
        out_spec = self._out_spec
        olds = {new: old for old, new in out_spec.updates or ()}
        for ref, value, donor in zip(self._written, out_spec.outputs, out_spec.donors, strict=True):
            while value in olds:
                value = olds[value]
            if donor is None and value >= first:
                yield ref, value
