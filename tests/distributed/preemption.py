"""Checks of a handler for SIGTERM. Each runs in every rank."""

import contextlib
import signal
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lazytpu
from lazytpu.execute import preemption
from lazytpu.parallel import load_checkpoint, save_checkpoint
from tests.distributed.checkpoints import OUTPUTS, fresh, step
from tests.distributed.training import network, sharded
from tests.support import DEVICE, assert_same


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGTERM, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def train_until_saved(state, path, signals, reads=False, has_barrier=True):
    """The signal comes in the second step. The handler returns, and the next turn ends the loop."""
    state["step"], saved = 0, []
    with handling(lambda: saved.append((state["step"], save_checkpoint(state, path)))):
        while not saved:
            if signals and state["step"] == 1:
                signal.raise_signal(signal.SIGTERM)
            step(state)
            if reads:
                next(state["model"].parameters()).sum().item()
            if has_barrier:
                lazytpu.mark_step()
            state["step"] += 1
    everyone = [None] * 2
    dist.all_gather_object(everyone, saved)
    assert everyone[0] == everyone[1] and len(saved) == 1
    loaded, expected = load_checkpoint(fresh(network(OUTPUTS)), path), fresh(network(OUTPUTS))
    for _ in range(loaded["step"]):
        step(expected, "cpu")
    weights = [[*each["model"].parameters()] for each in (loaded, expected)]
    assert_same(*weights, atol=1e-3, rtol=1e-3)
    return loaded["step"]


def both_ranks_get_it(rank, folder):
    state = fresh(sharded(DEVICE, OUTPUTS))
    assert train_until_saved(state, f"{folder}/both", signals=True) == 2


def one_rank_gets_it(rank, folder):
    for signalled in range(2):
        state = fresh(sharded(DEVICE, OUTPUTS))
        assert train_until_saved(state, f"{folder}/one", rank == signalled) in (2, 3)


def one_rank_reads_in_a_loop_with_no_barrier(rank, folder):
    state = fresh(DistributedDataParallel(network(OUTPUTS).to(DEVICE)))
    assert train_until_saved(state, f"{folder}/reads", True, rank == 0, has_barrier=False) == 2


def during_an_evaluation(rank, folder):
    x, seen = torch.ones(2).to(DEVICE), []
    with handling(lambda: seen.append((index, save_checkpoint({"x": x}, f"{folder}/idle")))):
        for index in range(10**6):
            dist.all_reduce(x, dist.ReduceOp.MAX)
            if (rank, index) == (1, 3):
                signal.raise_signal(signal.SIGTERM)
            lazytpu.mark_step()
            if seen:
                break
    everyone = [None] * 2
    dist.all_gather_object(everyone, seen)
    assert everyone[0] == everyone[1]


def a_late_signal_to_a_rank_that_is_exiting_is_the_same_one(rank, folder):
    seen, state = [], fresh(sharded(DEVICE, OUTPUTS))
    with handling(lambda: (seen.append(rank), sys.exit(143))):
        with pytest.raises(SystemExit):
            while True:
                if rank == 0:
                    signal.raise_signal(signal.SIGTERM)
                step(state), lazytpu.mark_step()
        signal.raise_signal(signal.SIGTERM)
    assert seen == [rank] and preemption._waiting is None


def only_one_rank_has_a_handler(rank, folder):
    seen, patience = [], mock.patch("lazytpu.execute.preemption.meeting.PATIENCE_SECONDS", 0)
    quiet = mock.patch.object(preemption, "QUIET_SECONDS", 0)
    with patience, quiet, contextlib.nullcontext() if rank else handling(lambda: seen.append(rank)):
        if rank == 0:
            signal.raise_signal(signal.SIGTERM)
        dist.barrier()
    assert seen == [0] * (rank == 0) and preemption._waiting is None
