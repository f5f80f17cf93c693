"""Each name that a release's docs gave can still be imported from where they said."""

import pickle
import pickletools
import pkgutil

import pytest
import torch

from tests.support import DEVICE

DOCUMENTED = {
    "lazytpu": "DeviceLoader Graph LazyTPUTensor Mesh explain graph last_graph mark_step metrics "
    "preflight reset_metrics shard",
    "lazytpu.diagnostics": "DebugError debug",
    "lazytpu.errors": "CompileError ExecutionError FallbackError FallbackWarning LazyTPUError "
    "LazyTPUWarning PerformanceWarning PlatformError",
    "lazytpu.lowering.hlo": "absolute maximum minimum reverse sqrt where",
    "lazytpu.lowering.ops.random": "normal uniform",
    "lazytpu.parallel": "data_parallel fully_shard join_hosts load_checkpoint save_checkpoint "
    "shard_batch spec_of",
}


@pytest.mark.parametrize("module", DOCUMENTED)
def test_the_names_are_there(module):
    for name in DOCUMENTED[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}"))


def test_pickles_name_only_the_paths_that_are_kept():
    stored = pickle.dumps((torch.ones(2).to(DEVICE), torch.Generator(DEVICE)), protocol=2)
    names = {x for op, x, _ in pickletools.genops(stored) if op.name == "GLOBAL" and "lazytpu" in x}
    assert names == {
        "lazytpu.device.randomness DeviceGenerator",
        "lazytpu.device.saving _typed",
        "lazytpu.device.storages _from_array",
    }
    from_host = pkgutil.resolve_name("lazytpu.device.storages:from_host")  # in earlier ones
    assert from_host(torch.tensor([7], dtype=torch.uint8)).tolist() == [7]
