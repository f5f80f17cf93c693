"""Importing this gives Lightning's `Trainer` and `Fabric` the accelerator `"lazytpu"`."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from lazytpu.integrations import (
    lightning_connector,
    lightning_mixins,
    lightning_replay,
    lightning_steps,
)
from lazytpu.patching import Function, When, changes, patch, table, versions
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runtime import platforms

__all__: list[str] = []

REPLAYING = f"{DEVICE_TYPE}_jit"


def _subclass(name: str, *bases: type) -> type:
    """Kept in this module under a name of its own, so that it can be pickled."""
    qualified = f"_{bases[-1].__module__.replace('.', '__')}_{name}"
    made = type(name, bases, {"__module__": __name__, "__qualname__": qualified})
    return globals().setdefault(qualified, made)


def _registered(
    registry: str, kind: type, description: str, name: str = DEVICE_TYPE, **options: Any
) -> changes.Change:
    return changes.call(
        registry,
        lambda entries: entries.register(name, kind, description=description, **options),
        lambda entries: entries.remove(name),
    )


def _choosing_the_device(package: str, is_fabric: bool) -> list[changes.Change]:
    base = changes.find(f"{package}.accelerators:Accelerator")
    accelerator = _subclass("LazyTPUAccelerator", lightning_mixins.Accelerator, base)
    base = changes.find(f"{package}.strategies:SingleDeviceStrategy")
    mixin = lightning_mixins.FabricStrategy if is_fabric else lightning_mixins.TrainerStrategy
    strategy = _subclass("LazyTPUStrategy", mixin, base)
    if is_fabric:
        accelerators, strategies = "ACCELERATOR_REGISTRY", "STRATEGY_REGISTRY"
        connector = "connector:_Connector"
    else:
        accelerators, strategies = "AcceleratorRegistry", "StrategyRegistry"
        connector = "trainer.connectors.accelerator_connector:_AcceleratorConnector"
    mixed_precision = changes.find(f"{package}.plugins.precision:MixedPrecision")
    replaying = _registered(
        f"{package}.strategies:{strategies}", strategy, "Replays steps", REPLAYING, replays=True
    )
    return [
        *([] if is_fabric else [replaying]),
        _registered(f"{package}.accelerators:{accelerators}", accelerator, "TPUs, through lazytpu"),
        _registered(f"{package}.strategies:{strategies}", strategy, "One process for all chips"),
        *lightning_connector.changes_of(f"{package}.{connector}", strategy, mixed_precision),
    ]


def _in_each_package(make: Function) -> Iterable[changes.Change]:
    return (change for name in _installed for change in make(name, _PACKAGES[name]))


#: Whether each is Fabric.
_PACKAGES = {
    "lightning.pytorch": False,
    "lightning.fabric": True,
    "pytorch_lightning": False,
    "lightning_fabric": True,
}
_installed = [name for name in _PACKAGES if find_spec(name.partition(".")[0])]
if not _installed:
    raise ModuleNotFoundError("Lightning is not installed: pip install 'lazytpu[lightning]'")
for _package in _installed:
    versions.require(_package.partition(".")[0])


patch(
    When.LIGHTNING,
    "The registries of accelerators and strategies, and the connectors' choice of those "
    "and of precision",
    *_in_each_package(_choosing_the_device),
    why="They would train on the CPU, or in float32, and say nothing",
    test="integrations/test_lightning.py::test_it_is_the_default_and_can_be_pickled",
)
patch(
    When.LIGHTNING,
    "The steps of strategies, and iteration of Fabric's loader",
    *_in_each_package(lightning_steps.barriers),
    why="Barriers",
    test="integrations/test_lightning.py::test_fabrics_loader_ends_each_step",
)
patch(
    When.LIGHTNING,
    "`_AutomaticOptimization._make_closure`",
    *(lightning_replay.change(name) for name in _installed if not _PACKAGES[name]),
    why=f'With `strategy="{REPLAYING}"`, the closure of forward and backward is replayed',
    test="integrations/test_lightning.py::test_its_other_strategy_replays_the_step",
)
patch(
    When.LIGHTNING,
    "The device ids and autocast of the strategies for several processes",
    *_in_each_package(lightning_steps.without_cuda),
    why="They would make a CUDA stream, and a CUDA autocast",
    test="runner/test_scripts.py::test_frameworks_on_two_hosts",
)
# Now, since libtpu may first load inside `fit`.
patch(
    When.LIGHTNING,
    "`SIGPROF` is ignored, if it has no handler; loading libtpu does this too",
    changes.call("signal:SIGPROF", lambda _: platforms.survive_libtpus_profiler()),
    why="libtpu sends itself that signal. Lightning resets its handler after a run, and the "
    "default one ends the process",
    test="integrations/test_lightning.py::test_libtpus_profiling_signal_is_harmless_after_a_run",
)
table.apply(When.LIGHTNING)
