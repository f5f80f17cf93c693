"""Checks of the collectives themselves. Each runs in every rank."""

import os
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

import lazytpu
from lazytpu.errors import FallbackWarning
from tests.support import DEVICE, assert_same


def own(rank, *shape, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(rank))
    return values > 0 if dtype == torch.bool else (3 * values).to(dtype)


def every_collective(rank, device):
    size, found = dist.get_world_size(), {}

    def make(*shape, **options):
        return own(rank, *shape, **options).to(device)

    for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        dist.all_reduce(found.setdefault(op, make(5, dtype=torch.int32)), getattr(ReduceOp, op))
    for dtype in (torch.float64, torch.bfloat16, torch.int64, torch.complex64):
        dist.all_reduce(found.setdefault(f"sum {dtype}", make(2, 3, dtype=dtype)))
    for dtype in (torch.float16, torch.bool, torch.uint8, torch.int64):
        dist.broadcast(found.setdefault(f"broadcast {dtype}", make(3, dtype=dtype)), 1)
    found["odd floats"] = torch.tensor([-0.0, torch.nan, torch.inf, rank]).to(device)
    dist.broadcast(found["odd floats"], 0)
    found["sign of zero"] = found["odd floats"].signbit()
    dist.all_reduce(found.setdefault("view", make(4, 3))[1:3], async_op=True).wait()
    dist.all_reduce(found.setdefault("scalar", make()))
    dist.all_reduce(make(2))  # nobody holds its result
    reduced = make(3)
    dist.reduce(reduced, 1)
    found["reduce"] = reduced if rank == 1 else None
    found["all_gather"] = [make(2, 2) for _ in range(size)]
    dist.all_gather(found["all_gather"], make(2, 2))
    dist.all_gather_into_tensor(found.setdefault("into", make(2 * size, 3)), make(2, 3))
    found["gather"] = [make(3) for _ in range(size)] if rank == 0 else None
    dist.gather(make(3), found["gather"], 0)
    parts = list(make(size, 2)) if rank == 1 else None
    dist.scatter(found.setdefault("scatter", make(2)), parts, 1)
    dist.reduce_scatter_tensor(found.setdefault("reduce_scatter", make(2)), make(2 * size))
    dist.reduce_scatter(found.setdefault("of a list", make(2)), list(make(size, 2)))
    dist.all_to_all_single(found.setdefault("all_to_all", make(size, 3)), make(size, 3))
    sent, received = [rank + 2 * r for r in range(size)], [r + 2 * rank for r in range(size)]
    found["uneven"] = make(sum(received), 2)
    dist.all_to_all_single(found["uneven"], make(sum(sent), 2), received, sent)
    after, before = (rank + 1) % size, (rank - 1) % size
    works = [dist.isend(make(4), after), dist.irecv(found.setdefault("ring", make(4)), before)]
    assert all(work.wait() for work in works)
    if rank == 0:
        dist.send(make(2, 3), 1, tag=7)
    elif rank == 1:
        dist.recv(found.setdefault("recv", make(2, 3)), 0, tag=7)
    world = dist.group.WORLD
    found["functional"] = [
        functional.all_reduce(make(3), "sum", world) + 1,
        functional.all_gather_tensor(make(2, 2), 1, world) + 1,
        functional.reduce_scatter_tensor(make(size, 2), "sum", 0, world) + 1,
    ]
    return found


def same_as_gloo(rank, folder):
    assert dist.get_backend() == dist.get_default_backend_for_device(DEVICE) == DEVICE
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        found = every_collective(rank, DEVICE)
        lazytpu.mark_step()
        assert lazytpu.metrics().host_reads == 0
        assert_same(found, every_collective(rank, "cpu"))


def beyond_gloo(rank, folder):
    mean, any_, strided = own(rank, 3).to(DEVICE), own(rank, 6) > 0, own(rank, 3, 2).to(DEVICE)
    dist.all_reduce(mean, ReduceOp.AVG)
    dist.all_reduce(any_ := any_.to(DEVICE))
    dist.all_reduce(strided.t())
    dist.all_reduce(torch.empty(0, device=DEVICE))
    uneven = [torch.empty(1 + r, device=DEVICE) for r in range(2)]
    dist.all_gather(uneven, own(rank, 1 + rank).to(DEVICE))
    expected = (own(0, 3) + own(1, 3)) / 2, (own(0, 6) > 0) | (own(1, 6) > 0)
    assert_same((mean, any_, strided), (*expected, own(0, 3, 2) + own(1, 3, 2)))
    assert_same(uneven, [own(0, 1), own(1, 2)])

    objects = [None, None]
    dist.all_gather_object(objects, {"rank": rank, "mean": mean})
    assert_same(objects, [{"rank": r, "mean": mean} for r in range(2)])
    alone = dist.new_group([1])
    dist.all_reduce(mean, group=alone) if rank == 1 else None
    dist.barrier()
    assert_same(mean, expected[0])

    with pytest.raises(ValueError, match="does not fit"):
        dist.all_gather_into_tensor(torch.empty(5, device=DEVICE), mean)
    with pytest.raises(RuntimeError, match='back end "lazytpu"'):
        dist.all_reduce(mean, group=dist.new_group(backend="gloo"))


def one_rank_reads_while_the_other_waits_elsewhere(rank, folder):
    x, signal_file = torch.full((2,), rank + 1.0).to(DEVICE), Path(folder, "read")
    dist.all_reduce(x)
    if rank == 0:
        signal_file.write_text(str(x.tolist()))
    while not signal_file.exists():
        time.sleep(0.05)
    assert x.tolist() == [3, 3]


def ranks_differ(rank, folder):
    """In a constant, in a number, in what they keep, and in where they read."""
    x = torch.arange(4.0).to(DEVICE)
    for _ in range(2):
        rolled, picked, dropped = x.roll(rank), x[rank : rank + 2] * 1, x + 1
        dist.all_reduce(rolled)
        early = rolled.tolist() if rank == 1 else None
        dist.all_reduce(dropped)
        dist.all_reduce(picked)
        kept = dropped if rank == 0 else None
        del dropped
        lazytpu.mark_step()
        assert (rolled.tolist(), picked.tolist()) == ([3, 1, 3, 5], [1, 3])
        assert (early or kept.tolist()) == ([3, 1, 3, 5] if rank else [2, 4, 6, 8])


def expect_mismatch(*words):
    return pytest.raises(RuntimeError, match=".*".join(["different collectives", *words]))


def different_kinds(rank, folder):
    x, other = torch.ones(2).to(DEVICE), torch.ones(2).to(DEVICE) * 3
    dist.all_reduce(x) if rank == 0 else dist.broadcast(x, 0)
    with expect_mismatch("all_reduce", "broadcast", r"\n.*collectives\.py"):
        x.tolist()
    assert (x.tolist(), other.tolist()) == ([1, 1], [3, 3])
    dist.all_reduce(x)
    with pytest.raises(RuntimeError, match="can no longer be used"):
        lazytpu.mark_step()


def different_sizes(rank, folder):
    dist.all_reduce(torch.ones(2 + rank, device=DEVICE))
    with expect_mismatch("2 float32", "3 float32"):
        lazytpu.mark_step()


def a_barrier_against_a_collective(rank, folder):
    with expect_mismatch("barrier", "all_reduce"):
        dist.barrier() if rank == 0 else dist.all_reduce(torch.ones(2, device=DEVICE))
        lazytpu.mark_step()


def a_rank_that_leaves(rank, folder):
    if rank == 0:
        dist.all_reduce(torch.ones(2, device=DEVICE))
        with pytest.raises(RuntimeError, match="rank 1 will not reach this collective"):
            lazytpu.mark_step()


def a_rank_that_is_late(rank, folder):
    group = dist.new_group()
    group._seconds, x = 0.5, torch.ones(2, device=DEVICE)
    while rank == 1 and not Path(folder, "gave up").exists():
        time.sleep(0.05)
    dist.all_reduce(x, group=group)
    with pytest.raises(RuntimeError, match=r"rank 1 did not reach this collective within 0\.5 s"):
        try:
            lazytpu.mark_step()
        finally:
            Path(folder, "gave up").touch()


def a_rank_that_is_killed(rank, folder):
    x = torch.ones(2).to(DEVICE)
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(x)
    with pytest.raises(RuntimeError, match="rank 1 has died"):
        x.tolist()


def by_way_of_the_host(rank, folder):
    x, received = torch.full((2,), rank + 1.0).to(DEVICE), torch.zeros(2).to(DEVICE)
    with pytest.warns(FallbackWarning, match="used before init_process_group"):
        dist.all_reduce(x)
    for work in [dist.isend(x * rank, 1 - rank), dist.irecv(received, 1 - rank)]:
        work.wait()
    assert (x.tolist(), received.tolist()) == ([3, 3], [3 - 3 * rank] * 2)
    assert lazytpu.metrics().fallbacks == {"c10d.allreduce": 1, "c10d.send": 1, "c10d.recv": 1}
    lazytpu.reset_metrics()
