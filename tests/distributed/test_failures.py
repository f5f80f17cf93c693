from tests.distributed import jobs


def test_a_bad_label_on_one_rank_updates_none():
    check = "failures.no_rank_updates"
    for rank in jobs.run(2, check):
        jobs.assert_passed(rank, [check])
        assert rank.returncode == 0, rank.stderr
