"""Ctrl-C is raised once, and never between two parts of a step."""

import _thread
import gc
import operator
import signal
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

import lazytpu
from lazytpu import interrupts
from lazytpu.device.training import backward
from lazytpu.errors import LazyTPUError
from tests.forked import output_of
from tests.support import DEVICE, ROOT

pytestmark = pytest.mark.usefixtures("usual_ctrl_c")


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


class Stepper(torch.optim.Optimizer):
    """Adds one to each of two parameters, and calls `between` between them."""

    def __init__(self):
        self.tensors = [torch.zeros(()).to(DEVICE) for _ in range(2)]
        super().__init__(self.tensors, {})

    def step(self, between):
        self.tensors[0].add_(1)
        between()
        self.tensors[1].add_(1)

    def values(self):
        return [tensor.item() for tensor in self.tensors]


def test_interrupts_at_random_moments():
    code = "from benchmarks import interrupts; print(*+interrupts.run(80), sep='\\n')"
    outcomes = output_of(code, PYTHONPATH=ROOT).splitlines()
    assert outcomes and all(outcome.startswith("raised in") for outcome in outcomes)


def test_ctrl_c_waits_for_an_optimizers_step_and_a_barrier_inside_it():
    optimizer = Stepper()
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(lambda: (ctrl_c(), lazytpu.mark_step(), ctrl_c()))
    optimizer.step(lambda: None)
    assert optimizer.values() == [2, 2]


def test_a_later_second_ctrl_c_does_not_wait(monkeypatch):
    optimizer = Stepper()

    def twice():
        ctrl_c()
        monkeypatch.setattr(interrupts, "PATIENCE_SECONDS", 0)
        ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        optimizer.step(twice)
    assert optimizer.values() == [1, 0]


def test_ctrl_c_does_not_wait_for_a_step_that_has_failed():
    with pytest.raises(ZeroDivisionError):
        Stepper().step(lambda: 1 / 0)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()


def test_a_programs_own_handler_sees_a_whole_step_and_is_given_back():
    optimizer, seen = Stepper(), []

    def handler(number, frame):
        seen.append(optimizer.values())

    before = signal.signal(signal.SIGTERM, handler)
    try:
        optimizer.step(lambda: signal.raise_signal(signal.SIGTERM))
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        assert signal.signal(signal.SIGTERM, before) is handler
    assert seen == [[1, 1]]


def test_a_thread_that_is_paused_in_the_guard_does_not_hold_ctrl_c_back(monkeypatch):
    torch.zeros(1).to(DEVICE)
    inside, done = threading.Event(), threading.Event()

    def pause():
        if threading.current_thread() is thread:
            inside.set()
            done.wait()
        return backward._DEVICE_TYPE

    thread = threading.Thread(target=torch._C._accelerator_getDeviceIndex)
    monkeypatch.setattr(backward, "_checked_device_type", pause)
    thread.start()
    try:
        assert inside.wait(10)
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("place", ["collection", "weak dictionary"])
def test_ctrl_c_is_not_dropped_in_a_callback(place):
    class Key:
        pass

    torch.zeros(1).to(DEVICE)
    gc.collect()  # earlier tests' garbage may have finalizers, which drop any exception
    keys = [Key()]
    _table = weakref.WeakKeyDictionary({keys[0]: 0})
    # With no Python between the two, the handler first runs in the callback.
    calls = [_thread.interrupt_main, gc.collect if place == "collection" else keys.clear]
    with pytest.raises(KeyboardInterrupt):
        list(map(operator.call, calls))


def test_a_backward_on_a_gpu_gets_a_clear_error(monkeypatch):
    def run_backward(*_, **__):
        raise RuntimeError(message)

    torch.lazytpu.init()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    engine = SimpleNamespace(run_backward=run_backward)
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", engine)
    with backward.BESIDE_A_GPU.applied():
        message = 'opt_ready_stream && opt_parent_stream INTERNAL ASSERT FAILED at "engine.cpp"'
        with pytest.raises(LazyTPUError, match=r"CUDA.*one accelerator"):
            torch.ones((), requires_grad=True).backward()
        message = "another fault"
        with pytest.raises(RuntimeError, match=message):
            torch.ones((), requires_grad=True).backward()
