import collections
import contextlib
import os
import tempfile

import pytest

# Before jax loads: libtpu must not look for a cloud metadata server.
os.environ.setdefault("LAZYTPU_PLATFORM", "cpu")
if os.environ["LAZYTPU_PLATFORM"] != "tpu":
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # for meshes; other tests use the first
# Tests count compiles, so an earlier run's executables must not serve them.
_cache = tempfile.TemporaryDirectory(prefix="lazytpu-tests-")
os.environ["LAZYTPU_CACHE_DIR"] = _cache.name
os.environ["LAZYTPU_CACHE_MB"] = "0"

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def clean_device():
    """Each test starts with no pending work, zeroed counters and a fixed seed."""
    import torch

    import lazytpu

    for _ in range(3):
        with contextlib.suppress(Exception):  # what an earlier test left to fail
            lazytpu.mark_step(wait=True)
    lazytpu.reset_metrics()
    torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter):
    """One line for all skipped tests. `-rs` lists each."""
    skipped = terminalreporter.stats.get("skipped", ())
    reasons = collections.Counter(each.longrepr[2].removeprefix("Skipped: ") for each in skipped)
    counts = [f"{n} test{'s' * (n > 1)} ({reason})" for reason, n in reasons.most_common()]
    if counts:
        terminalreporter.write_line(f"Skipped: {', '.join(counts)}.")
