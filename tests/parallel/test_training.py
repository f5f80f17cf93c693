"""Sharded training against eager CPU. `benchmarks/sharding.py` does it for the large models."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from benchmarks import sharding
from benchmarks.workloads import GPT
from examples import tensor_parallel
from lazytpu.parallel import fully_shard, shard_batch, spec_of
from tests.support import assert_same


@pytest.mark.parametrize("route", sharding.PLANS)
def test_a_transformer_trains_as_on_the_cpu(route):
    model, ids, targets = GPT(32, 16, 2, 1, 4), torch.randint(32, (4, 4)), torch.randint(32, (16,))
    run = sharding.train(copy.deepcopy(model), ids, targets, route)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for seen in run.losses:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids), targets)
        loss.backward()
        optimizer.step()
        assert seen == pytest.approx(loss.item(), abs=1e-4)
    assert run.late_compiles == 0
    assert (run.share == 0.25) == (route == "fully sharded")


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        lambda parameters: torch.optim.Adam(parameters, 0.1, foreach=False),
        lambda parameters: torch.optim.Adagrad(parameters, 0.1),
    ],
    ids=["sgd", "adam", "adagrad"],
)
def test_state_follows_its_parameter_across_barriers_and_is_donated(make):
    mesh, host, x = lazytpu.Mesh({"data": 4}), nn.Linear(8, 4, bias=False), torch.randn(4, 8)
    model = fully_shard(copy.deepcopy(host), mesh)
    for each, rows in ((host, x), (model, shard_batch(x, mesh))):
        optimizer = make(each.parameters())
        for _ in range(2):
            lazytpu.mark_step()
            optimizer.zero_grad()
            each(rows).sin().sum().backward()
            lazytpu.mark_step()
            nn.utils.clip_grad_norm_(each.parameters(), 0.5)
            optimizer.step()
    followers = [model.weight, model.weight.grad]
    followers += [value for value in optimizer.state[model.weight].values() if value.dim()]
    before = [tensor._ref[0].buffer.array for tensor in followers]
    assert_same(model.weight, host.weight)
    assert {spec_of(tensor) for tensor in followers} == {(None, "data")}
    assert all(array.is_deleted() for array in before)


def test_the_tensor_parallel_example_learns():
    losses = tensor_parallel.main()
    assert losses[-1] < losses[0] / 2
    assert lazytpu.metrics().compiles <= 2
