"""Importing this gives Lightning's `Trainer` and `Fabric` the accelerator `"lazytpu"`."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from lazytpu.integrations import (
    lightning_connector,
    lightning_mixins,
    lightning_replay,
    lightning_steps,
)
from lazytpu.patching import AnyFunc, When, changes, patch, table, versions
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.record.transactions import gradients
from lazytpu.runtime import platforms

__all__: list[str] = []

REPLAYING = f"{DEVICE_TYPE}_jit"
_DESCRIPTION = "TPUs, through lazytpu"


def _subclass(name: str, *bases: type) -> type:
    """The class gets a unique name in this module, so that it can be pickled."""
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


def _choosing_the_device(package: str) -> Iterator[changes.Change]:
    is_fabric = "fabric" in package
    base = changes.find(f"{package}.accelerators:Accelerator")
    accelerator = _subclass("LazyTPUAccelerator", lightning_mixins.Accelerator, base)
    base = changes.find(f"{package}.strategies:SingleDeviceStrategy")
    mixin = lightning_mixins.FabricStrategy if is_fabric else lightning_mixins.TrainerStrategy
    strategy = _subclass("LazyTPUStrategy", mixin, base)
    accelerators = "ACCELERATOR_REGISTRY" if is_fabric else "AcceleratorRegistry"
    strategies = f"{package}.strategies:{'STRATEGY_REGISTRY' if is_fabric else 'StrategyRegistry'}"
    if not is_fabric:
        yield _registered(strategies, strategy, "Replays steps", REPLAYING, replays=True)
    yield _registered(strategies, strategy, "One process for all chips")
    yield _registered(f"{package}.accelerators:{accelerators}", accelerator, _DESCRIPTION)
    mixed_precision = changes.find(f"{package}.plugins.precision:MixedPrecision")
    yield from lightning_connector.changes_of(package, strategy, mixed_precision)


def _in_each_package(make: AnyFunc) -> Iterator[changes.Change]:
    return (change for name in _installed for change in make(name))


def _forget_step(logging: Any) -> None:
    """Lightning's teardown would read what a step that ran out of memory has logged."""
    logging.reset_metrics()
    for metric in (logging.trainer._results or {}).values():
        gradients.reset_metric(metric)


_installed = [name for name in lightning_connector.CONNECTORS if find_spec(name.partition(".")[0])]
if not _installed:
    raise ModuleNotFoundError("Lightning is not installed: pip install 'lazytpu[lightning]'")
for _package in _installed:
    versions.require(_package.partition(".")[0])
    _logging = f"{_package}.trainer.connectors.logger_connector.logger_connector"
    gradients.add_repair(_logging, "_LoggerConnector", _forget_step)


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
    *(lightning_replay.change(name) for name in _installed if "fabric" not in name),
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
patch(
    When.LIGHTNING,
    "The broadcasts by which `Trainer`'s ranks learn of SIGTERM",
    *(
        x
        for name in _installed
        if "fabric" not in name
        for x in lightning_steps.without_broadcasts(name)
    ),
    why="Each batch would cost one more program, and a wait for the device",
    test="integrations/test_lightning.py::test_ranks_stop_at_sigterm_with_no_broadcast",
)
# Applied at import, since libtpu may first load inside `fit`.
patch(
    When.LIGHTNING,
    "`SIGPROF` is ignored, if it has no handler; loading libtpu does this too",
    changes.call("signal:SIGPROF", lambda _: platforms.survive_libtpus_profiler()),
    why="libtpu sends itself that signal. Lightning resets its handler after a run, and the "
    "default one ends the process",
    test="integrations/test_lightning.py::test_libtpus_profiling_signal_is_harmless_after_a_run",
)
table.apply(When.LIGHTNING)
