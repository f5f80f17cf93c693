"""Holds a SIGTERM handler back until the training step is whole, so that it can save.

The script counts the step and moves its scheduler around the barrier, in any order. So a step is
whole only when the loop that holds backward and the optimizer's step comes round.
"""

import _thread
import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

import torch

from lazytpu import interrupts
from lazytpu.execute.preemption import stacks
from lazytpu.execute.preemption.meeting import Peers
from lazytpu.runtime import client, shutdown
from lazytpu.runtime.rendezvous import Rendezvous
from lazytpu.tape import listener
from lazytpu.tape.tape import state

#: The longest wait for a script that has stopped training, as for an evaluation, and for any.
QUIET_SECONDS, LONGEST_SECONDS = 2.0, 10.0
#: How often a waiting signal wakes the main thread. No one call counts for more, however long.
_TICK_SECONDS = 0.25
#: By default it is ignored.
_TICK = signal.SIGURG

#: It counts this thread's autograd nodes, and so shows whether a forward pass has begun.
_nodes = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]


class _Training:
    """How far the main thread's step has got."""

    def __init__(self) -> None:
        self.updates, self.nodes_at_update, self.has_gradients = 0, _nodes(), False
        #: Whether the job's handlers are ending it. This process's own signal may be yet to come.
        self.is_over = False
        #: Where the last backward pass and the last update were called, with the later one last.
        self.calls: dict[str, stacks.Stack] = {}

    def loop(self) -> stacks.Loop | None:
        calls = [*self.calls.values()]
        return (stacks.loop_around(*calls) or stacks.loop_around(calls[-1])) if calls else None

    def has_begun(self) -> bool:
        return self.has_gradients or self.nodes_at_update != _nodes()


training = _Training()
#: The other processes of the job.
peers: Peers | None = None
_waiting: "_Signal | None" = None


def join(rendezvous: Rendezvous, size: int, barrier: Callable[[], None]) -> None:
    global peers
    peers, training.is_over = Peers(rendezvous, size, barrier), False


def note_backward() -> None:
    if _on_main_thread():
        training.has_gradients, training.is_over = True, False
        _note("backward")


def note_update(on_device: int) -> None:
    """After optimizers have stepped, of which this many are on the device."""
    if _on_main_thread():
        training.updates += on_device
        training.nodes_at_update, training.has_gradients = _nodes(), False
        _note("update")


def note_compiled_update() -> None:
    """Dynamo traces this, and repeats its write at each call."""
    training.has_gradients = False


def note_replay(has_backward: bool, updates: int) -> None:
    if has_backward:
        note_backward()
    if updates:
        note_update(updates)


def note_barrier() -> None:
    if (_waiting or peers) and _on_main_thread():
        _note(None)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _note(call: str | None) -> None:
    if not (_waiting or interrupts.handler_of(signal.SIGTERM)):
        return training.calls.clear()
    if call:
        training.calls.pop(call, None)
        training.calls[call] = stacks.capture(sys._getframe())
    _listen_to_peers()
    if _waiting:
        _waiting.review(sys._getframe())


def _listen_to_peers(at_once: bool = False) -> None:
    global _waiting
    handler = interrupts.handler_of(signal.SIGTERM)
    if handler and peers and not (_waiting or training.is_over) and peers.have_told(at_once):
        _waiting = _Signal(handler)


def _arrive(handler: interrupts.Handler, frame: FrameType | None) -> None:
    global _waiting
    if training.is_over:
        return
    _waiting, now = _waiting or _Signal(handler), time.monotonic()
    if _waiting.sent_at is None:
        _waiting.sent_at = now
        if peers and not _waiting.has_run:
            peers.tell()
    elif now - _waiting.sent_at >= interrupts.PATIENCE_SECONDS:
        _waiting.deadline = min(_waiting.deadline, now + LONGEST_SECONDS)
    _waiting.review(frame or sys._getframe())


def release() -> bool:
    """Runs a waiting handler, since this job will take no further step, and says that it could.

    It cannot if an error has cut the step short. The handler would save half a step.
    """
    global peers
    is_failing = isinstance(sys.exception() or getattr(sys, "last_value", None), Exception)
    if is_failing and _is_spoiled():
        return False
    try:
        if _on_main_thread():
            _listen_to_peers(at_once=True)
            if _waiting:
                _waiting.run_last(sys._getframe())
    finally:
        peers = None
    return True


def end() -> None:
    """For a process that is exiting. A later signal has nothing to wait for."""
    if training.is_over or interrupts.on_sigterm is not _arrive:
        return
    try:
        if not release():
            interrupts.relay_sigterm(lambda *_: None)
            return _waiting.drop() if _waiting else None
    except SystemExit as request:  # Python ignores it in an exit handler
        if isinstance(request.code, int) and request.code:
            shutdown.set_status(request.code)
    else:
        interrupts.relay_sigterm(None)


def _is_spoiled() -> bool:
    """Whether a step has begun and not ended, or the other processes have been lost."""
    return bool(peers and peers.rendezvous.failure) or (training.has_begun() and _has_optimizer())


def _has_optimizer(kind: type = torch.optim.Optimizer) -> bool:
    """Without one, the script makes its own update after each backward pass, or none.

    PyTorch marks a class's `step` when it makes the first optimizer of that class.
    """
    is_made = getattr(getattr(kind, "step", None), "hooked", False)
    return is_made or any(map(_has_optimizer, kind.__subclasses__()))


class _Signal:
    """A SIGTERM that has reached this process or another, and whose handler has not returned."""

    def __init__(self, handler: interrupts.Handler) -> None:
        self._handler, self._watch = handler, stacks.Watch(self._on_line)
        #: When it reached this process, if it has.
        self.sent_at: float | None = None
        #: A second signal sets it, to break a hang. It may also be a launcher repeating the first.
        self.deadline = math.inf
        self._is_reviewing = self.has_run = False
        self._reviewed_at, self._waited, self._quiet = time.monotonic(), 0.0, 0.0
        self._nodes = training.nodes_at_update
        #: The training loop's first offset and its frame's id, while that is watched.
        self._looping: tuple[int, int] | None = None
        self._is_ticking = False

    def review(self, frame: FrameType, is_turn: bool = False) -> None:
        """Runs the handler if it is due. `is_turn` says that the training loop has come round."""
        if self._is_reviewing or self.has_run:
            return
        if time.monotonic() >= self.deadline:
            return self.run(frame)
        self._is_reviewing = True
        try:
            is_due = self._is_due(frame, is_turn) and (not peers or peers.meet(training.updates))
        finally:
            self._is_reviewing = False
        if is_due:
            self.run(frame)
        elif not self._is_ticking:
            self._start_ticking()

    def _is_due(self, frame: FrameType, is_turn: bool) -> bool:
        """If it is not, this watches for the next moment at which it may be."""
        if listener.thread.listener:  # `jit` is tracing, and a barrier will follow
            return False
        script, loop, now = stacks.outside_runtime(frame), training.loop(), time.monotonic()
        passed, self._reviewed_at = min(now - self._reviewed_at, _TICK_SECONDS), now
        looping, caller = loop and loop.frame_in(script), stacks.outside_modules(script)
        self._watch.clear()
        self._looping = (loop.offsets.start, id(looping)) if loop and looping else None
        self._watch.add(filter(None, [looping, script if script is not frame else None]))
        if script is not frame:
            self._reviewed_at -= passed
            return False
        is_unfinished = training.has_gradients and _has_optimizer()
        is_moving, self._nodes = self._nodes != _nodes() and _has_optimizer(), _nodes()
        self._waited += passed
        self._quiet = 0.0 if is_moving or is_unfinished else self._quiet + passed
        if (is_turn and not is_unfinished) or self._waited >= LONGEST_SECONDS:
            return True
        # Until a backward pass shows which loop trains, any may be fetching its first batch.
        may_loop = (
            looping if training.calls else _has_optimizer() and stacks.is_in_users_loop(frame)
        )
        if (may_loop or _is_spoiled()) and self._quiet < QUIET_SECONDS:
            return False
        if caller is not frame:
            self._watch.add([caller])
        # Processes that stopped at different lines would have different collectives pending.
        return caller is frame and not (peers and state.tape.entries)

    def _on_line(self, frame: FrameType) -> None:
        start, looping = self._looping or (0, None)
        self.review(frame, is_turn=id(frame) == looping and frame.f_lasti <= start)

    def _start_ticking(self) -> None:
        """The script may sleep, or go on with no backward pass, update or barrier."""

        def tick() -> None:
            time.sleep(_TICK_SECONDS)
            while _waiting is self and not self.has_run:
                signal.pthread_kill(main, _TICK)
                time.sleep(_TICK_SECONDS)

        self._is_ticking, main = True, threading.get_ident()
        if interrupts.handler_of(_TICK) in (None, _on_tick):
            signal.signal(_TICK, _on_tick)
            with contextlib.suppress(RuntimeError):  # Python is shutting down
                _thread.start_new_thread(tick, ())

    def run_last(self, frame: FrameType) -> None:
        self._is_reviewing = True
        while peers and not (self.has_run or peers.meet(training.updates)):
            pass
        self.run(frame)

    def run(self, frame: FrameType | None) -> None:
        """A signal that comes meanwhile is taken for the same one."""
        if not self.has_run:
            self.has_run = True
            self._watch.clear()
            try:
                self._handler(signal.SIGTERM, frame)
            except SystemExit:
                training.is_over = peers is not None
                raise
            finally:
                self.drop()

    def drop(self) -> None:
        global _waiting
        self._watch.clear()
        _waiting = None


def _on_tick(_: int, frame: FrameType | None) -> None:
    if _waiting and frame:
        _waiting.review(frame)


def _after_fork() -> None:
    """A child, such as a DataLoader's worker, has no part in its parent's step or job."""
    global peers, training
    peers, training = None, _Training()
    if _waiting:
        _waiting.drop()
    if client.in_bad_fork():
        interrupts.relay_sigterm(None)


interrupts.relay_sigterm(_arrive)
os.register_at_fork(after_in_child=_after_fork)
