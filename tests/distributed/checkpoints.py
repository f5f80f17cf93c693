"""Checks of `save_checkpoint` and `load_checkpoint`. Each runs in every rank."""

from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import lazytpu
from lazytpu.errors import LazyTPUError, PerformanceWarning
from lazytpu.parallel import chunks, load_checkpoint, save_checkpoint
from lazytpu.parallel.checkpoints import teams
from tests.distributed.training import backward, network, sharded, split_by_columns_and_rows, whole
from tests.parallel.test_background_saves import FAILURES, SAVERS, full_disk, held_back
from tests.support import DEVICE, assert_same

#: Two ranks hold 3 and 2 rows of the last layer, and of four ranks the last holds none.
OUTPUTS = 5


def fresh(model):
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1)}


def step(state, device=DEVICE):
    """Every rank has the same batch, so that any number of them take the same step."""
    backward(state["model"], 0, device)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def assert_resumes(state, path, device=DEVICE):
    expected = step(step(fresh(network(OUTPUTS)), "cpu"), "cpu")["model"].parameters()
    step(load_checkpoint(state, path), device)
    assert_same(whole(state["model"].parameters()), [*expected], atol=1e-4, rtol=1e-4)


def split(device):
    return split_by_columns_and_rows(device, init_device_mesh(device, (2,)), OUTPUTS)


def fsdp_resumes_as_tensor_parallel(rank, folder):
    state = step(fresh(sharded(DEVICE, OUTPUTS)))
    save_checkpoint(state, f"{folder}/fsdp")
    assert_resumes(fresh(split(DEVICE)), f"{folder}/fsdp")


def two_axes_resume_on_one(rank, folder):
    """Of four ranks."""
    save_checkpoint(step(fresh(network(OUTPUTS)), "cpu"), f"{folder}/whole")
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "model"))
    both = fully_shard(split_by_columns_and_rows(DEVICE, mesh["model"], OUTPUTS), mesh=mesh["data"])
    save_checkpoint(load_checkpoint(fresh(both), f"{folder}/whole"), f"{folder}/both")
    rows = sharded(DEVICE, OUTPUTS, init_device_mesh(DEVICE, (4,)))
    save_checkpoint(load_checkpoint(fresh(rows), f"{folder}/both"), f"{folder}/four")

    def stage(scale):
        values = torch.arange(4.0).to(DEVICE) * scale
        return {"stage": distribute_tensor(values, mesh["model"], [Shard(0)], src_data_rank=None)}

    save_checkpoint(stage(1 + rank // 2), f"{folder}/stages")
    loaded = load_checkpoint(stage(0), f"{folder}/stages")
    assert_same(loaded["stage"].to_local(), stage(1 + rank // 2)["stage"].to_local())


def each_rank_gets_its_own_values_back(rank, folder):
    state = step(fresh(DistributedDataParallel(network(OUTPUTS).to(DEVICE))))
    mesh, ones = init_device_mesh(DEVICE, (2,)), torch.ones(1).to(DEVICE)
    for turn in range(3):
        own = {"seen": [ones * rank] * (rank + 1), "turn": turn, f"only {rank}": rank}
        total = DTensor.from_local(ones, mesh, [Partial()])
        save_checkpoint(state | {"own": own, "total": total}, f"{folder}/ddp")
        loaded = load_checkpoint({}, f"{folder}/ddp")
        assert_same(loaded, {"own": own, "total": ones * 2})
    save_checkpoint({"rank": rank}, f"{folder}/of {rank}")
    assert load_checkpoint({}, f"{folder}/of {1 - rank}") == {"rank": 1 - rank}


def a_rank_that_fails_leaves_the_last_checkpoint(rank, folder):
    path, x = Path(folder, "kept"), torch.arange(4.0).to(DEVICE)
    parts = distribute_tensor(x, init_device_mesh(DEVICE, (2,)), [Shard(0)])
    save_checkpoint({"x": parts}, path)
    before, later = sorted(path.rglob("*")), parts + 1
    x[torch.tensor([9 * rank]).to(DEVICE)]
    with pytest.raises(IndexError if rank else LazyTPUError, match="out of"):
        save_checkpoint({"x": later}, path)
    full = mock.patch.object(chunks.OnHost, "part", side_effect=OSError("the disk is full"))
    with full if rank else mock.MagicMock(), pytest.raises(LazyTPUError, match="disk is full"):
        save_checkpoint({"x": later}, path)
    dist.barrier()
    assert sorted(path.rglob("*")) == before
    assert_same(load_checkpoint({}, path), {"x": x})


@mock.patch("lazytpu.parallel.staging._LARGE_BYTES", 16)
def in_the_background(rank, folder):
    """Meanwhile the ranks train, and use the collectives that the writers use."""
    for name, save in SAVERS.items():
        state, own = step(fresh(sharded(DEVICE, OUTPUTS))), torch.full((1,), rank)
        model, optimizer = get_state_dict(*state.values())
        saved = state | {"own": own} if name == "ours" else {"model": model, "optimizer": optimizer}
        future = save(saved, path := f"{folder}/{name}")
        own += 2
        for _ in range(2):
            step(state), dist.all_gather_object([None, None], rank), lazytpu.mark_step()
        future.result()
        if name in ("ours", "async_save"):
            with full_disk() if rank else mock.MagicMock(), pytest.raises(FAILURES, match="No sp"):
                save(saved, path).result()
        assert_resumes(fresh(network(OUTPUTS)), path, "cpu")
    assert load_checkpoint({}, f"{folder}/ours")["own"] == rank


def a_background_save_outlives_the_group(rank, folder):
    parts = distribute_tensor(torch.arange(4.0), init_device_mesh(DEVICE, (2,)), [Shard(0)])
    with held_back():
        save_checkpoint({"x": parts}, f"{folder}/last", wait=False)
        dist.destroy_process_group()
    dist.init_process_group(None, f"file://{folder}/another", rank=rank, world_size=2)
    assert load_checkpoint({}, f"{folder}/last")["x"].tolist() == [0, 1, 2, 3]


def one_rank_saves_alone(rank, folder):
    path = f"{folder}/alone"
    if rank == 0:
        save_checkpoint({"a": 1}, path)
    dist.barrier()
    if rank == 1:
        assert load_checkpoint({}, path) == {"a": 1}
        with pytest.raises(LazyTPUError, match="would drop 'a'"):
            save_checkpoint({"b": 2}, path)
    dist.barrier()
    save_checkpoint({"a": rank}, path)
    assert load_checkpoint({}, path) == {"a": rank}


def one_rank_cannot_save_shards_alone(rank, folder):
    parts = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.raises(LazyTPUError, match="barrier" if rank else "every rank must"):
        dist.barrier() if rank else save_checkpoint({"x": parts}, f"{folder}/never")
    assert not Path(folder, "never").exists()


def on_gloo(rank, folder):
    save_checkpoint(step(fresh(sharded("cpu", OUTPUTS)), "cpu"), f"{folder}/gloo")
    assert_resumes(fresh(split("cpu")), f"{folder}/gloo", "cpu")
    if rank == 0:
        with mock.patch.object(teams, "PATIENCE_SECONDS", 0.05), pytest.warns(PerformanceWarning):
            save_checkpoint({"a": 1}, f"{folder}/gloo alone")
    dist.barrier()
    assert load_checkpoint({}, f"{folder}/gloo alone") == {"a": 1}
