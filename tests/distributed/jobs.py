"""Runs a module's checks in each of several ranks, on loopback. Processes are slow to start, so
many checks share them. Each gets a default group of its own, whose CPU tensors go through Gloo."""

import datetime
import importlib
import json
import sys
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

import lazytpu
from tests import forked
from tests.support import DEVICE, ROOT

TIMEOUT = datetime.timedelta(seconds=120)


def run(size, *checks, first="", folder=None):
    """A check is named `module.function`, in this folder. Gives each rank's finished process."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or scratch
        code = f"import torch\nfrom tests.distributed import jobs\n{first}\njobs.main()"
        settings = {"JAX_NUM_CPU_DEVICES": 1, "PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [forked.Script(code, r, size, folder, *checks, **settings) for r in range(size)]
        return [rank.finish() for rank in ranks]


def main():
    rank, size, folder, *checks = sys.argv[1:]
    for name in checks:
        module, _, function = name.partition(".")
        check = getattr(importlib.import_module(f"tests.distributed.{module}"), function)
        place = {"rank": int(rank), "world_size": int(size), "timeout": TIMEOUT}
        backend = "gloo" if function == "on_gloo" else DEVICE if module == "collectives" else None
        dist.init_process_group(backend, f"file://{folder}/{name}", **place)
        report(name, check, int(rank), folder)
        dist.destroy_process_group()


def report(name, check, *args):
    torch.manual_seed(0)
    lazytpu.reset_metrics()
    warnings.filterwarnings("error", "the other ranks did not call")
    try:
        check(*args)
        lazytpu.mark_step(wait=True)
        assert lazytpu.metrics().fallbacks == {}
        outcome = "passed"
    except (Exception, pytest.fail.Exception):
        outcome = traceback.format_exc()
    print(json.dumps({name: outcome}), flush=True)


def outcomes(process):
    lines = [json.loads(line) for line in process.stdout.splitlines() if line.startswith('{"')]
    return {name: outcome for line in lines for name, outcome in line.items()}


def assert_passed(process, names):
    found = outcomes(process)
    failed = {
        name: found.get(name, process.stderr) for name in names if found.get(name) != "passed"
    }
    assert not failed, "\n".join(f"{name}: {why}" for name, why in failed.items())
