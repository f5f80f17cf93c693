"""`torch.distributed` among processes on loopback. The checks are in the files beside this one."""

import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import lazytpu
from lazytpu.parallel import fully_shard, load_checkpoint, spec_of
from tests.distributed import jobs
from tests.distributed.checkpoints import OUTPUTS, assert_resumes, fresh
from tests.distributed.training import network
from tests.support import DEVICE

ON_TWO = """
    collectives.same_as_gloo collectives.beyond_gloo collectives.ranks_differ
    collectives.one_rank_reads_while_the_other_waits_elsewhere
    collectives.different_kinds collectives.different_sizes
    collectives.a_barrier_against_a_collective
    collectives.a_rank_that_leaves collectives.a_rank_that_is_late
    training.ddp training.ddp_with_ranks_that_differ training.sync_batch_norm
    training.fsdp training.checkpoints training.tensor_parallelism
    training.ddp_with_unused_parameters training.long_steps_in_pieces training.attention_kernels
    training.ddp_with_a_sparse_embedding training.compiled_ddp
    checkpoints.fsdp_resumes_as_tensor_parallel checkpoints.each_rank_gets_its_own_values_back
    checkpoints.a_rank_that_fails_leaves_the_last_checkpoint checkpoints.one_rank_saves_alone
    checkpoints.one_rank_cannot_save_shards_alone checkpoints.on_gloo
    checkpoints.in_the_background checkpoints.a_background_save_outlives_the_group
    preemption.both_ranks_get_it preemption.one_rank_gets_it preemption.during_an_evaluation
    preemption.a_late_signal_to_a_rank_that_is_exiting_is_the_same_one
    preemption.one_rank_reads_in_a_loop_with_no_barrier preemption.only_one_rank_has_a_handler
""".split()  # noqa: SIM905
REPLAYING = """
    plain_collectives ddp ddp_with_unused_parameters fsdp tensor_parallelism ranks_differ
    a_branch_after_a_collective a_reducer_that_is_left_waiting
""".split()  # noqa: SIM905
KILLED = "collectives.a_rank_that_is_killed"


def test_two_ranks(tmp_path):
    survivor, killed = jobs.run(2, *ON_TWO, KILLED, folder=tmp_path)
    jobs.assert_passed(killed, ON_TWO)
    jobs.assert_passed(survivor, [*ON_TWO, KILLED])
    assert (survivor.returncode, killed.returncode) == (0, -signal.SIGKILL)

    for name in ("ddp", "fsdp"):
        assert_resumes(fresh(network(OUTPUTS)), tmp_path / name, "cpu")
    own = load_checkpoint({}, tmp_path / "ddp")["own"]
    assert (len(own["seen"]), own["only 0"], own["only 1"]) == (1, 0, 1)
    stored = dcp.FileSystemReader(tmp_path / "ddp").read_metadata().state_dict_metadata
    assert [name for name in stored if "@" in name] == ["own.seen.0@rank1"]


def test_steps_with_collectives_replay():
    checks = [f"replaying.{name}" for name in REPLAYING]
    for rank in jobs.run(2, *checks):
        jobs.assert_passed(rank, checks)


def test_four_ranks_in_subgroups(tmp_path):
    checks = (
        "training.two_axes",
        "training.overlapping_groups",
        "checkpoints.two_axes_resume_on_one",
    )
    for rank in jobs.run(4, *checks, folder=tmp_path):
        jobs.assert_passed(rank, checks)
        assert rank.returncode == 0, rank.stderr

    assert_resumes(fresh(network(OUTPUTS)), tmp_path / "both", "cpu")
    state = fresh(fully_shard(network(OUTPUTS), lazytpu.Mesh({"data": 4})))
    assert_resumes(state, tmp_path / "four")
    assert "data" in spec_of(state["optimizer"].state[state["model"][0].weight]["exp_avg"])


def test_a_rank_that_used_the_device_first_goes_by_the_host():
    check = "collectives.by_way_of_the_host"
    for rank in jobs.run(2, check, first="torch.ones(1).to('lazytpu')"):
        jobs.assert_passed(rank, [check])


def test_it_is_the_default_and_one_rank_needs_no_other():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        x, gathered = torch.arange(2.0).to(DEVICE), torch.empty(2, device=DEVICE)
        dist.all_reduce(x, dist.ReduceOp.AVG)
        dist.all_gather([gathered], x)
        dist.barrier()
        assert gathered.tolist() == [0, 1] and dist.group.WORLD.name() == DEVICE
        with pytest.raises(ValueError, match="no rank 3"):
            dist.broadcast(x, group_src=3)
    finally:
        dist.destroy_process_group()
