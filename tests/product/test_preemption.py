"""Whole runs that are stopped by a signal. `python -m benchmarks.preemption` makes a hundred."""

from tests import forked
from tests.support import ROOT

#: It sends itself SIGTERM in the forward pass of the step that its last argument gives.
EXAMPLE = """
import itertools, runpy, signal, sys, torch
calls, stop = itertools.count(1), int(sys.argv.pop())

def count(module, _):
    if isinstance(module, torch.nn.Dropout) and next(calls) == stop:
        signal.raise_signal(signal.SIGTERM)

torch.nn.modules.module.register_module_forward_pre_hook(count)
runpy.run_path(sys.argv.pop(1))
"""


def test_the_example_resumes_with_the_losses_of_an_unbroken_run(tmp_path):
    def start(folder, stop):
        example, cache = ROOT / "examples/preemptible.py", {"LAZYTPU_CACHE_MB": 64}
        cache["LAZYTPU_CACHE_DIR"] = tmp_path / "cache"
        return forked.run_script(EXAMPLE, example, tmp_path / folder, 8, stop, **cache)

    unbroken, stopped, resumed = start("whole", 0), start("parts", 3), start("parts", 0)
    assert [x.returncode for x in (unbroken, stopped, resumed)] == [0, 143, 0], stopped.stderr
    assert [x.stdout.count("loss") for x in (stopped, resumed)] == [3, 5]
    assert stopped.stdout + resumed.stdout == unbroken.stdout


def test_two_ranks_that_are_stopped_at_random_moments_leave_a_whole_checkpoint():
    code = "from benchmarks import preemption; print('outcomes', [*preemption.run(2)])"
    result = forked.run_script(code, PYTHONPATH=ROOT, JAX_NUM_CPU_DEVICES=1)
    outcomes = result.stdout.partition("outcomes")[2]  # Gloo prints before it
    assert outcomes.count("loaded whole") == 2, result.stderr
