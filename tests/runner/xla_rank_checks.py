"""What the two processes of `torch_xla.launch` find."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import nn

from tests.distributed.jobs import report
from tests.runner.xla_checks import close, data, network, train


def processes_meet_with_no_process_group(rank, folder):
    assert (xr.global_ordinal(), xr.local_ordinal(), xr.world_size()) == (rank, rank, 2)
    assert xm.is_master_ordinal() == (rank == 0) and not dist.is_initialized()
    assert xm.rendezvous("tag", b"x" * rank) == [b"", b"x"]
    assert xm.mesh_reduce("tag", torch.tensor(rank + 1, device="xla"), sum) == 3
    assert xm.do_on_ordinals(lambda: "ran", ordinals=[1]) == [None, "ran"][rank]
    xm.save(rank, f"{folder}/master")
    xm.rendezvous("saved")
    assert torch.load(f"{folder}/master") == 0


def collectives_give_xlas_results(rank, folder):
    both = torch.arange(16.0).view(2, 2, 4)
    x, listed = both[rank].to("xla"), [both[rank].to("xla") for _ in range(2)]
    xm.all_reduce(xm.REDUCE_MAX, listed[:1])
    xm.collective_broadcast(listed[1:], root_ordinal=1)
    pairs = [
        (xm.all_reduce(xm.REDUCE_SUM, x, scale=0.5), both.mean(0)),
        (xm.all_reduce(xm.REDUCE_SUM, x, groups=[[0], [1]]), both[rank]),
        (xm.all_gather(x, dim=-1), torch.cat([*both], 1)),
        (xm.all_gather(x, groups=[[1, 0]]), torch.cat([both[1], both[0]])),
        (xm.reduce_scatter(xm.REDUCE_SUM, x, 2.0, 1, 2), 2 * both.sum(0).chunk(2, 1)[rank]),
        (xm.all_to_all(x, 1, 0, 2), torch.cat([each.chunk(2, 1)[rank] for each in both])),
        (xm.collective_permute(x, [[0, 1], [1, 0]]), both[1 - rank]),
        (xm.collective_permute(x, [[0, 1]]), both[0] * rank),
        *((each, both[1]) for each in listed),
        (x, both[rank]),
    ]
    weight = x.clone().requires_grad_()
    (xf.all_gather(weight).square().sum() + xf.all_reduce("sum", weight, 3.0).sum()).backward()
    torch_xla.sync()
    for found, expected in [*pairs, (weight.grad, 2 * both[rank] + 3)]:
        close(found.cpu(), expected)
    with pytest.raises(ValueError, match="each of the 2 processes"):
        xm.all_reduce(xm.REDUCE_SUM, x, groups=[[0]])
    with pytest.raises(ValueError, match="equal parts"):
        xm.all_to_all(x, 0, 0, 4)


def losses_of(model, rank):
    losses = train(model, "xla", batches=[x.chunk(2)[rank].to("xla") for x in data(3)])
    return xm.mesh_reduce("losses", losses, sum) / 2


def ddp_takes_the_xla_process_group(rank, folder):
    model = network().to("xla")
    xm.collective_broadcast([*model.parameters()])  # still pending when the group is made
    dist.init_process_group("xla", init_method="xla://")
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (rank, 2, "xla")
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    close(losses_of(model, rank), train(network(), "cpu"))


def fsdp_trains_and_its_files_are_joined(rank, folder):
    from torch_xla.distributed import fsdp

    policy = functools.partial(fsdp.wrap.size_based_auto_wrap_policy, min_num_params=50)
    model, eager = fsdp.XlaFullyShardedDataParallel(network(), auto_wrap_policy=policy), network()
    close(losses_of(model, rank), train(eager, "cpu"))
    close(model.clip_grad_norm_(1.0).cpu(), nn.utils.clip_grad_norm_(eager.parameters(), 1.0))
    state = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
    xm.save(state, f"{folder}/rank-{rank}.pth", master_only=False)
    model.load_state_dict(torch.load(f"{folder}/rank-{rank}.pth")["model"])
    xm.rendezvous("saved")
    whole, _ = fsdp.consolidate_sharded_model_checkpoints(f"{folder}/rank-", save_model=False)
    close(whole, eager.state_dict())


def main(rank, folder, checks):
    for name in checks:
        report(f"{name} {rank}", globals()[name], rank, folder)


if __name__ == "__main__":
    torch_xla.launch(main, (sys.argv[1], sys.argv[2:]), start_method="fork")
