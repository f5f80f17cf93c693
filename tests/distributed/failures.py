"""A bad label, or too little memory, on one rank. `jobs` runs these on each of two."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.errors import LazyTPUError
from tests.support import DEVICE, Hungry, assert_same, leave_room


def no_rank_updates(rank, _):
    """In a step that the ranks share whole, and in one that they must cut into pieces."""
    for options in ({}, {"gradient_as_bucket_view": True}):
        model = nn.parallel.DistributedDataParallel(nn.Linear(3, 2).to(DEVICE), **options)
        check_no_updates(rank, model)


def check_no_updates(rank, model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def step(label, rows):
        optimizer.zero_grad()
        x, y = torch.ones(rows, 3).to(DEVICE), torch.full((rows,), label).to(DEVICE)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        lazytpu.mark_step(wait=True)

    def state():
        moments = [[x.clone() for x in entry.values()] for entry in optimizer.state.values()]
        return [[p.detach().cpu() for p in model.parameters()], moments]

    for rows in (2, 3 + rank):
        step(rank, rows)
        before = state()
        with pytest.raises(IndexError if rank else LazyTPUError, match=r"Target 7|another rank"):
            step(7 * rank, rows)
        assert_same(state(), before, rtol=0, atol=0)


def all_ranks_run_out_of_memory(rank, _):
    """With batches too large in both or in one, and while one rank's script is elsewhere."""
    host = Hungry()
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(host).to(DEVICE))
    ours, theirs = (torch.optim.Adam(x.parameters(), 0.01, eps=1e-3) for x in (model, host))

    def step(model, optimizer, rows, pause=0.0):
        optimizer.zero_grad()
        model(Hungry.batch(rows).to(next(model.parameters()).device)).backward()
        time.sleep(pause)
        optimizer.step()
        lazytpu.mark_step()

    with pytest.MonkeyPatch.context() as patch:
        leave_room(patch, 2**23)
        for rows, pause in [((4096, 4096), 0), ((8, 4096), 0), ((4096, 8), 1.2 * rank)]:
            with pytest.raises(torch.OutOfMemoryError):
                step(model, ours, rows[rank], pause)
            step(model, ours, 8), step(host, theirs, 8)
            assert_same(model.module.state_dict(), host.state_dict(), atol=1e-5, rtol=1e-4)
