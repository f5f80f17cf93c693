"""Each name that a release's docs gave can still be imported from where they said."""

import pkgutil

import pytest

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
