"""Steps with collectives under `jit`, against the plain function. Each check runs in every rank."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

import lazytpu
from tests.distributed import training
from tests.distributed.collectives import own
from tests.distributed.training import network, sharded, whole
from tests.support import DEVICE, assert_same


def compare(make, calls=7, replays=2, arguments=lambda call: ()):
    """`make` gives a model and its step. At least the last `replays` calls must be replayed."""

    def run(wrap):
        (model, step), results = make(), []
        step = wrap(step)
        lazytpu.reset_metrics()
        for call in range(calls):
            if call == calls - replays:
                lazytpu.reset_metrics()
            x = own(2 * call + dist.get_rank(), 4, 4).to(DEVICE)
            results.append(step(x, *arguments(call)))
            lazytpu.mark_step()
        replayed, why = lazytpu.metrics().replays, str(lazytpu.explain())
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        tensors = *results, *model.state_dict().values(), *gradients
        return [x.cpu() for x in whole(tensors)], replayed, why

    (expected, _, _), (found, replayed, why) = run(lambda step: step), run(lazytpu.jit)
    assert_same(found, expected, rtol=1e-5, atol=1e-6)
    assert replayed == replays, why


def trainer(model, holding_back=None, kind=torch.optim.AdamW):
    """With accumulation, clipping and an average of the loss. It leaves its gradients in place."""
    optimizer = kind(model.parameters(), 0.1)

    def step(x, *options):
        optimizer.zero_grad()
        if holding_back:
            with holding_back(model):
                model(x + 1, *options).sum().backward()
        loss = model(x, *options).float().square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        return torch.stack([loss, *whole([norm])])

    return model, step


def plain_collectives(rank, folder):
    def step(x):
        rows, received = x.new_empty(8, 4), torch.empty_like(x)
        dist.all_gather_into_tensor(rows, x)
        dist.broadcast(x, 1)
        dist.all_reduce(rows, dist.ReduceOp.MAX, async_op=True).wait()
        for work in [dist.isend(x * rank, 1 - rank), dist.irecv(received, 1 - rank)]:
            work.wait()
        return torch.cat([rows, received])

    compare(lambda: (nn.Identity(), step), 5)


def ddp(rank, folder):
    def make(**options):
        model = nn.Sequential(network(), nn.BatchNorm1d(4)).to(DEVICE)
        model = DistributedDataParallel(model, bucket_cap_mb=1e-4, **options)
        return trainer(model, DistributedDataParallel.no_sync, torch.optim.SGD)

    compare(make)
    compare(lambda: make(gradient_as_bucket_view=True))


def ddp_with_unused_parameters(rank, folder):
    def make(model, **options):
        return trainer(DistributedDataParallel(model.to(DEVICE), **options), kind=torch.optim.SGD)

    compare(lambda: make(network(), find_unused_parameters=True))
    unused = lambda: make(training.Branches(), find_unused_parameters=True)  # noqa: E731
    compare(unused, 5, 0, lambda call: [rank * call // 4])


@contextlib.contextmanager
def without_reduction(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def fsdp(rank, folder):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    compare(lambda: trainer(sharded(DEVICE, mp_policy=policy), without_reduction), 6)


def tensor_parallelism(rank, folder):
    mesh = init_device_mesh(DEVICE, (2,))
    compare(lambda: trainer(training.split_by_columns_and_rows(DEVICE, mesh)))


def ranks_differ(rank, folder):
    """One rank reads its loss in the function, and later only the other's guards fail."""

    def make():
        model = DistributedDataParallel(network().to(DEVICE))
        optimizer, log = torch.optim.SGD(model.parameters(), 0.1), []

        def step(x, is_doubled):
            loss = model(x).square().mean()
            (loss * 2 if is_doubled else loss).backward()
            if rank == 0:
                log.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return model, step

    compare(make, 8, arguments=lambda call: [rank == 1 and call == 5])


def a_branch_after_a_collective(rank, folder):
    """A replay that took the other branch would have to run the collective again."""

    def step(x, threshold):
        dist.all_reduce(x)
        return x + 1 if x.abs().sum() > threshold else x - 1

    compare(lambda: (nn.Identity(), step), 6, 0, lambda call: [1e6 * (rank and call == 5)])


def a_reducer_that_is_left_waiting(rank, folder):
    """After a forward pass with no backward, only a real step stops DDP from reducing the next."""
    model = DistributedDataParallel(nn.Linear(4, 1).to(DEVICE))
    x = own(rank, 4, 4).to(DEVICE)

    @lazytpu.jit
    def step(x):
        model.zero_grad()
        model(x).sum().backward()

    for call in range(6):
        if call == 5:
            model(x)
        step(x)
    assert lazytpu.metrics().replays
    model.zero_grad()
    with model.no_sync():
        model(x).sum().backward()
    assert_same(model.module.weight.grad, x.sum(0, keepdim=True))
