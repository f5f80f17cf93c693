"""Sharded checkpoints, in one process. `test_hosts.py` has them across several."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import lazytpu
from lazytpu import Mesh
from lazytpu.errors import LazyTPUError
from lazytpu.parallel import (
    chunks,
    fully_shard,
    load_checkpoint,
    save_checkpoint,
    shard_batch,
    spec_of,
)
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def build(mesh, seed=0, width=8):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 3))
    if mesh:
        fully_shard(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1), eps=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}


def train(state, mesh):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(state["step"]))
    loss = state["model"](shard_batch(x, mesh) if mesh else x).sin().sum()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["schedule"].step()
    state["step"] += 1
    return loss.item()


def weights(state):
    return {name: value.cpu().clone() for name, value in state["model"].state_dict().items()}


@pytest.mark.parametrize("axes", [{"model": 2, "data": 2}, None])
def test_training_resumes_on_another_mesh_or_on_the_cpu(tmp_path, axes):
    mesh, other = Mesh({"data": 4}), axes and Mesh(axes)
    state = build(mesh)
    train(state, mesh)
    save_checkpoint(state, tmp_path)
    resumed = load_checkpoint(build(other, seed=1), tmp_path)
    assert resumed["step"] == 1
    if other:
        weight = resumed["model"][0].weight
        assert spec_of(resumed["optimizer"].state[weight]["exp_avg"]) == ("data", None)
    expected = [train(state, mesh) for _ in range(2)]
    assert [train(resumed, other) for _ in range(2)] == pytest.approx(expected, abs=1e-4)


def test_plain_pytorch_reads_it(tmp_path):
    state, plain = build(Mesh({"data": 4})), build(None, seed=1)
    save_checkpoint(state, tmp_path)
    dcp.load({"model": plain["model"]}, checkpoint_id=tmp_path)
    assert_same(weights(plain), weights(state))


def test_plain_pytorch_saves_and_loads_a_sharded_model(tmp_path):
    state, other = build(Mesh({"data": 4})), build(Mesh({"data": 2}), seed=1)
    dcp.save({"model": state["model"]}, checkpoint_id=tmp_path)
    dcp.load({"model": other["model"]}, checkpoint_id=tmp_path)
    assert_same(weights(other), weights(state))
    assert spec_of(other["model"][0].weight) == ("data", None)


def test_an_interrupted_save_leaves_the_last_one(tmp_path, monkeypatch):
    mesh = Mesh({"data": 4})
    good, later = build(mesh), build(mesh, seed=1)
    (tmp_path / "notes").mkdir()
    save_checkpoint(good, tmp_path)
    written, write = [], chunks.Outgoing.__get_tensor_shard__

    def fail_midway(self, index):
        written.append(index)
        if len(written) == 5:
            raise KeyboardInterrupt
        return write(self, index)

    monkeypatch.setattr(chunks.Outgoing, "__get_tensor_shard__", fail_midway)
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(later, tmp_path)
    assert_same(weights(load_checkpoint(build(mesh, seed=2), tmp_path)), weights(good))

    save_checkpoint(later, tmp_path)
    assert_same(weights(load_checkpoint(build(mesh, seed=2), tmp_path)), weights(later))
    assert len(list(tmp_path.glob("parts-*"))) == 1
    assert (tmp_path / "notes").is_dir()


def test_a_checkpoint_that_does_not_match_changes_nothing(tmp_path):
    mesh = Mesh({"data": 4})
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        load_checkpoint(build(mesh), tmp_path)
    save_checkpoint(build(mesh), tmp_path)
    wider = build(mesh, width=12)
    before = weights(wider)
    with pytest.raises(LazyTPUError, match="Size mismatch"):
        load_checkpoint(wider, tmp_path)
    assert_same(weights(wider), before)
    assert lazytpu.metrics().fallbacks == {}
