"""Checks of PyTorch's wrappers. Each runs in every rank, on the device and then on the CPU."""

import copy
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import lazytpu
from lazytpu.pieces.policy import POLICY
from lazytpu.runtime import executables
from lazytpu.runtime.rendezvous import Rendezvous
from tests.distributed.collectives import own
from tests.memory.limits import leave_room
from tests.support import DEVICE, assert_same


def network(outputs=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def counted_messages():
    """Every write to the rendezvous' store goes through this method."""
    return mock.patch.object(Rendezvous, "_claim", autospec=True, side_effect=Rendezvous._claim)


def train(model, loss_at, steps=3):
    """The losses and weights, and the last step's programs, reads, compiles and messages."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.1), []
    for step in range(steps):
        before = lazytpu.metrics()
        losses.append(loss_at(step).detach())
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        with counted_messages() as messages:
            lazytpu.mark_step()
    after = lazytpu.metrics()
    names = ("executions", "host_reads", "compiles")
    cost = tuple(getattr(after, name) - getattr(before, name) for name in names)
    return (losses, whole(model.parameters())), (*cost, messages.call_count), optimizer


def backward(model, seed, device, rows=4, **options):
    loss = model(own(seed, rows, 4).to(device), **options).float().square().mean()
    loss.backward()
    return loss


def compare(run, cost=None, **tolerances):
    (found, spent, _), (expected, _, _) = run(DEVICE), run("cpu")
    assert_same(found, expected, **{"atol": 1e-4, "rtol": 1e-4} | tolerances)
    assert cost is None or spent == cost, spent


def ddp(rank, folder):
    def run(device, **options):
        model = DistributedDataParallel(network().to(device), bucket_cap_mb=1e-4, **options)

        def accumulate(step):
            with model.no_sync():
                backward(model, 100 + rank, device)
            return backward(model, 2 * step + rank, device)

        return train(model, accumulate, 4)  # DDP changes its buckets in the second

    compare(
        lambda device: run(device, device_ids=[rank] if device == DEVICE else None), (1, 0, 0, 1)
    )
    compare(lambda device: run(device, gradient_as_bucket_view=True), (1, 0, 0, 1))


def compiled_ddp(rank, folder):
    def run(device):
        model = DistributedDataParallel(network().to(device))
        model = torch.compile(model, backend="lazytpu") if device == DEVICE else model

        def loss_at(step):
            with torch._dynamo.config.patch(error_on_recompile=step >= 3):
                return backward(model, 2 * step + rank, device)

        return train(model, loss_at, 5)

    compare(run, (1, 0, 0, 1))


def long_steps_in_pieces(rank, folder):
    """They are promoted at their seventh run."""

    def layers(device):
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(8))).to(
            device
        )

    def with_fsdp(device):
        model, mesh = layers(device), init_device_mesh(device, (2,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        return model

    def run(device, wrap):
        model, counts = wrap(device), executions.setdefault((device, wrap), [])

        def step(i):
            counts.append(lazytpu.metrics().executions)
            return backward(model, 2 * i + rank, device)

        return train(model, step, 11)

    executions = {}
    with mock.patch.dict(vars(POLICY), least_saving=32, runs_to_compile=3, runs_to_switch=5):
        for wrap in (lambda device: DistributedDataParallel(layers(device)), with_fsdp):
            compare(functools.partial(run, wrap=wrap), (1, 0, 0, 1), atol=1e-3, rtol=1e-3)
            counts = executions[DEVICE, wrap]
            assert counts[5] - counts[4] > 16, counts


def steps_that_must_recompute(rank, folder):
    """With the last limits only one rank needs a plan."""

    def with_fsdp(model):
        mesh = init_device_mesh(next(model.parameters()).device.type, (2,))
        return [fully_shard(part, mesh=mesh) for part in (*model, model)][-1]

    def run(device, wrap, room):
        torch.manual_seed(0)
        blocks = ((nn.Linear(4, 128), nn.GELU(), nn.Linear(128, 4)) for _ in range(4))
        model = wrap(nn.Sequential(*(nn.Sequential(*x) for x in blocks)).to(device))
        with pytest.MonkeyPatch.context() as patch:
            leave_room(patch, room)
            return train(model, lambda i: backward(model, 2 * i + rank, device, rows=1024), 2)

    ways = (DistributedDataParallel, 2.9), (with_fsdp, 2.9), (DistributedDataParallel, 3.5 + rank)
    for wrap, room in ways:  # the activations take 4 MiB
        lazytpu.reset_metrics()
        compare(functools.partial(run, wrap=wrap, room=room), atol=1e-3, rtol=1e-3)
        assert room > 4 or "fitted step" in [x.kind for x in lazytpu.explain().findings]


def attention_kernels(rank, folder):
    """Splash is interpreted. Then the compiler refuses it, and both ranks take tiles."""

    class Attention(nn.Linear):
        def forward(self, x):
            q = super().forward(x)[None, None]
            return nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)

    def run(device, rows):
        torch.manual_seed(0)
        model = DistributedDataParallel(Attention(4, 8).to(device))
        return train(model, lambda step: backward(model, 2 * step + rank, device, rows), 2)

    def compile_tiles(code, *args, compile_any=executables._compile, **kwargs):
        offered.extend(code.kernels)
        if code.kernels and is_refusing:
            raise executables.RefusedError("INTERNAL: no such kernel")
        return compile_any(code, *args, **kwargs)

    with (
        mock.patch.dict(os.environ, LAZYTPU_ATTENTION="pallas"),
        mock.patch.object(executables, "_compile", compile_tiles),
    ):
        for is_refusing in (False, True):
            offered = []
            compare(functools.partial(run, rows=512 + is_refusing))
            assert offered and ("refused kernel" in str(lazytpu.explain())) == is_refusing


def ddp_with_ranks_that_differ(rank, folder):
    def run(device, rows=4, logs=False):
        model = DistributedDataParallel(network().to(device))

        def step_and_log(step):
            loss = backward(model, 2 * step + rank, device, rows)
            if logs and rank == 0:
                with torch.no_grad():
                    assert (loss + model.module(own(9, 2, 4).to(device)).sum()).isfinite()
            return loss

        return train(model, step_and_log, 7)  # at first it runs in pieces

    compare(lambda device: run(device, rows=3 + rank), (2, 0, 0, 2))
    compare(lambda device: run(device, logs=True), (3, 1, 0, 0) if rank == 0 else (2, 0, 0, 1))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([network() for _ in range(3)])

    def forward(self, x, branch):
        return self.branches[branch](x)


def ddp_with_unused_parameters(rank, folder):
    def run(device):
        model = DistributedDataParallel(Branches().to(device), find_unused_parameters=True)
        return train(model, lambda step: backward(model, step + rank, device, branch=rank), 2)

    compare(run)


def sync_batch_norm(rank, folder):
    plain = nn.BatchNorm1d(3)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).to(DEVICE)
    x, seed = (100 + own(0, 5, 3, 2)).requires_grad_(), own(1, 5, 3, 2)
    rows = slice(0, 2) if rank == 0 else slice(2, 5)
    mine = x.detach()[rows].to(DEVICE).requires_grad_()
    (out := synced(mine)).backward(seed[rows].to(DEVICE))
    dist.all_reduce(synced.weight.grad)
    lazytpu.mark_step()
    assert lazytpu.metrics().host_reads == 0
    (expected := plain(x)).backward(seed)
    found = out, mine.grad, synced.weight.grad, dict(synced.state_dict())
    expected = expected[rows], x.grad[rows], plain.weight.grad, dict(plain.state_dict())
    assert_same(found, expected, atol=1e-3, rtol=1e-4)


def sharded(device, outputs=4, mesh=None, **options):
    model, mesh = network(outputs), mesh or init_device_mesh(device, (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp(rank, folder):
    def run(device, *args, **options):
        model = sharded(device, *args, **options)
        return train(model, lambda step: backward(model, 2 * step + rank, device))

    compare(run, (1, 0, 0, 1))
    compare(lambda device: run(device, 5))  # the shards are uneven, and it starts in pieces
    with mock.patch.dict(os.environ, LAZYTPU_COMPILE="whole"):
        compare(lambda device: run(device, 7), (4, 0, 0, 3))
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    compare(lambda device: run(device, mp_policy=policy), (1, 0, 0, 1), atol=0.02, rtol=0.02)


def checkpoints(rank, folder):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model = sharded(DEVICE)
    (_, weights), _, optimizer = train(model, lambda step: backward(model, rank, DEVICE), 1)
    dcp.save(state_of(model, optimizer), checkpoint_id=f"{folder}/checkpoint")
    for resumed in (network(), sharded(DEVICE)):
        fresh = torch.optim.AdamW(resumed.parameters())
        dcp.load(state := state_of(resumed, fresh), checkpoint_id=f"{folder}/checkpoint")
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(resumed, fresh, **parts)
        assert_same(whole(resumed.parameters()), weights)
        means = [whole(x["exp_avg"] for x in each.state.values()) for each in (fresh, optimizer)]
        assert_same(*means)


def split_by_columns_and_rows(device, mesh, outputs=4):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(network(outputs).to(device), mesh, plan)


def tensor_parallelism(rank, folder):
    def run(device):
        model = split_by_columns_and_rows(device, init_device_mesh(device, (2,)))
        return train(model, lambda step: backward(model, step, device))

    compare(run, (1, 0, 0, 1))
    ones = distribute_tensor(torch.ones(2, 64), init_device_mesh(DEVICE, (2,)), [Shard(0)])
    reads = lazytpu.metrics().host_reads
    masks = nn.functional.dropout(ones).full_tensor()
    assert lazytpu.metrics().host_reads == reads and not masks[0].equal(masks[1])
    by_columns = ones.redistribute(placements=[Shard(1)])
    assert by_columns.to_local().shape == (2, 32) and by_columns.full_tensor().sum() == 128


def two_axes(rank, folder):
    """Of four ranks."""

    def run(device):
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "model"))
        model = fully_shard(split_by_columns_and_rows(device, mesh["model"]), mesh=mesh["data"])
        return train(model, lambda step: backward(model, 2 * step + rank // 2, device))

    compare(run, (1, 0, 0, 1))


def overlapping_groups(rank, folder):
    """Of four ranks, of which the last is in none."""
    pairs, x = [(0, 1), (0, 2), (1, 2)], torch.tensor([rank + 1.0]).to(DEVICE)
    for pair, group in [(pair, dist.new_group(pair)) for pair in pairs]:
        if rank in pair:
            dist.all_reduce(x, group=group)
    assert x.item() == [6, 9, 9, 4][rank]


def ddp_with_a_sparse_embedding(rank, _):
    def weights(device):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Embedding(9, 2, sparse=True).to(device))
        optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)
        for step in range(2):
            optimizer.zero_grad()
            rows = torch.tensor([step, 4, 4, 8][: 2 + 2 * rank])
            model(rows.to(device)).square().sum().backward()
            optimizer.step()
        return model.module.weight

    assert_same(weights(DEVICE), weights("cpu"))
