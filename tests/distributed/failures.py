"""A bad label on one rank. `jobs` runs these on each of two."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.errors import LazyTPUError
from tests.support import DEVICE, assert_same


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
