"""A fixed sample of the OpInfo sweep, and the checks on the sweep itself.

The database changes PyTorch's global settings when it is imported, so it gets its own process.
"""

import ctypes.util
import re
import signal

import pytest

from conformance import known
from conformance.results import Result
from lazytpu.runtime import tpu_compiler
from tests import support
from tests.forked import output_of, run_script
from tests.support import ROOT


def test_the_fixed_sample_of_entries():
    modes = "int64,bool,bfloat16,gradients" + ",tpu" * tpu_compiler.installed()
    run = run_script(
        """
        import sys
        from conformance.__main__ import main

        for choice in (["--modes", "float32"], ["--sample", "16", "--modes", sys.argv[1]]):
            sys.argv[1:] = ["--fixed-sample", *choice]
            assert main() == 0
        """,
        modes,
        PYTHONPATH=ROOT,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    right = re.search(r"float32: (\d+) of \1 right, \1 with no fallback", run.stdout)
    assert right and int(right[1]) >= 60, run.stdout


def test_the_checks_catch_wrong_rules():
    failures = output_of(
        """
        import dataclasses, torch
        from conformance import checking
        from lazytpu import hlo
        from lazytpu.lowering.registry import aten, rules

        def spoil(op, change):
            rule = rules()[op]
            lower = lambda b, *args: change(rule.lower(b, *args))
            rules()[op] = dataclasses.replace(rule, lower=lower)

        spoil(aten.sin.default, lambda y: y * 1.0001)
        spoil(aten.randn_like.default, lambda y: y * 1.5)
        for check in [("sin", "float32"), ("cos", "gradients"), ("randn_like", "float32")]:
            print(checking.check(*check).failure)
        """,
        PYTHONPATH=ROOT,
    ).splitlines()
    assert ["differ" in failure for failure in failures] == [True] * 3, failures


@pytest.mark.skipif(not ctypes.util.find_library("c_malloc_debug"), reason="it needs glibc 2.34")
def test_a_sample_of_trials_under_the_checking_allocator():
    """The second sweep has ones for indices, and must be caught."""
    run = support.run_script(
        """
        from conformance import entries, overruns
        from lazytpu.record.signatures import stand_ins

        entries.MOST_SAMPLES = 2
        pools = [f"nn.functional.{name}" for name in ("adaptive_max_pool2d", "max_pool3d")]
        overruns.sweep([*pools, "nn.functional.embedding_bag", "lu_solve", "var"])
        stand_ins._INTEGERS["indices"] = (1, 0)
        entries.MOST_SAMPLES = 1
        overruns.sweep(pools[:1])
        """,
        PYTHONPATH=ROOT,
        LD_PRELOAD="libc_malloc_debug.so.0",
        MALLOC_CHECK_=3,
    )
    verdicts = re.findall(r"(\d of \d) entries are clean", run.stdout)
    assert verdicts == ["5 of 5", "0 of 1"], run.stdout + run.stderr


def test_a_crash_or_a_hang_costs_only_its_job():
    printed = output_of(
        """
        import os, signal
        from conformance import workers

        def work(job):
            if job == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            return signal.pause() if job == "hang" else job

        for jobs, seconds in [(["crash", "fine"], 300), (["hang"], 0.1)]:
            for _, result in workers.run(work, jobs, 1, seconds):
                print(getattr(result, "reason", result))
        """,
        PYTHONPATH=ROOT,
    )
    died = f"the process died with exit code {-signal.SIGKILL}"
    assert printed.splitlines() == [died, "fine", "it did not finish in time"]


def test_a_new_failure_and_a_known_one_that_passes_are_both_surprises():
    good, bad = Result(samples=1), Result(samples=1, failure="wrong")
    found = {("a", "bool"): bad, ("b", "bool"): bad, ("c", "bool"): good, ("d", "bool"): good}
    listed = {("b", "bool"), ("c", "bool"), ("not run", "bool")}
    assert known.surprises(found, listed) == ([("a", "bool")], [("c", "bool")])


def test_each_known_failure_has_a_reason_and_is_in_the_docs():
    page = (ROOT / "docs/ops.md").read_text()
    assert all(" ".join(group["reason"].split()) in page for group in known.groups())
