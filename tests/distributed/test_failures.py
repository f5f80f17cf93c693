from tests.distributed import jobs


def test_ranks_recompute_together():
    for rank in jobs.run(2, check := "training.steps_that_must_recompute"):
        jobs.assert_passed(rank, [check])


def test_a_step_that_fails_on_one_rank_updates_none():
    checks = ["failures.no_rank_updates", "failures.all_ranks_run_out_of_memory"]
    for rank in jobs.run(2, *checks):
        jobs.assert_passed(rank, checks)
        assert rank.returncode == 0, rank.stderr
