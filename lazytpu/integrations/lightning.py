"""Importing this gives Lightning's `Trainer` and `Fabric` the accelerator `"lazytpu"`.

Lightning comes under two sets of names, each with classes of its own. So the behaviour is in
mixins, and each package that is installed gets its own subclasses.
"""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from lazytpu.device.api import memory, torch_module
from lazytpu.execute.barrier import mark_step
from lazytpu.integrations import batches, lightning_ranks, lightning_replay
from lazytpu.patching import Function, When, changes, patch, table, versions
from lazytpu.record import barrier_policy
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE
from lazytpu.runtime import client, platforms

if TYPE_CHECKING:
    from lazytpu.parallel import Mesh

__all__: list[str] = []

_Mixin: Any = object
REPLAYING = f"{DEVICE_TYPE}_jit"
_STRATEGY_NAMES = ("auto", DEVICE_TYPE, "ddp", "fsdp")


class _Accelerator:
    def setup_device(self, device: torch.device) -> None:
        torch_module.set_device(device)

    def teardown(self) -> None:
        mark_step(wait=True)

    def get_device_stats(self, device: Any) -> dict[str, int]:
        return memory.memory_stats()

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if isinstance(devices, str) and devices.strip().removeprefix("-").isdigit():
            devices = int(devices)
        if isinstance(devices, list | tuple) and list(devices) == list(range(len(devices))):
            devices = len(devices)
        if devices == -1:
            return _Accelerator.auto_device_count()
        if type(devices) is not int or devices < 1:
            raise ValueError(f"for lazytpu, `devices` is a number of chips, not {devices!r}")
        return devices

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [DEVICE] * devices

    @staticmethod
    def auto_device_count() -> int:
        return client.get().backend.device_count()

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return DEVICE_TYPE


class _Strategy(_Mixin):
    """One process drives all the chips. With several, each batch is split among them."""

    strategy_name = DEVICE_TYPE

    def __init__(self, shards_parameters: bool = False) -> None:
        super().__init__(device=DEVICE)
        self.shards_parameters = shards_parameters
        self.mesh: Mesh | None = None

    def use_chips(self, count: int) -> None:
        if count > 1:
            from lazytpu.parallel import Mesh

            self.mesh = Mesh({"data": count})

    def spread(self, module: torch.nn.Module) -> None:
        if self.mesh is not None:
            from lazytpu.parallel import data_parallel, fully_shard

            (fully_shard if self.shards_parameters else data_parallel)(module, self.mesh)


class _TrainerStrategy(_Strategy):
    _added_hooks: tuple[int, ...] = ()

    def __init__(self, shards_parameters: bool = False, replays: bool = False) -> None:
        super().__init__(shards_parameters)
        self.replays = replays

    def model_to_device(self) -> None:
        hooks = self.model._forward_pre_hooks
        before = set(hooks)
        self.spread(self.model)
        self._added_hooks += tuple(hooks.keys() - before)
        super().model_to_device()

    def teardown(self) -> None:
        super().teardown()
        for key in self._added_hooks:  # the model may go to another Trainer next
            self.model._forward_pre_hooks.pop(key, None)
            self.model._forward_pre_hooks_with_kwargs.pop(key, None)
        self._added_hooks = ()

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        mark_step()  # ends a step that only accumulated gradients
        move = super().batch_to_device
        if self.mesh is None:
            return move(batch, *args, **kwargs)
        if self._moves_batches_itself():
            return batches.to_device(move(batch, *args, **kwargs), self.mesh)
        return move(batches.to_device(batch, self.mesh), *args, **kwargs)

    def _moves_batches_itself(self) -> bool:
        module = self.lightning_module
        owners = (module, module.trainer.datamodule) if module is not None else ()
        hooks = [owner.transfer_batch_to_device for owner in owners if owner is not None]
        return any(not hook.__module__.endswith(".core.hooks") for hook in hooks)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        return _then_barrier(super().optimizer_step(*args, **kwargs))

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return _then_barrier(super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return _then_barrier(super().test_step(*args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return _then_barrier(super().predict_step(*args, **kwargs))


def _then_barrier(result: Any) -> Any:
    mark_step()
    return result


class _FabricStrategy(_Strategy):
    def setup_module(self, module: torch.nn.Module) -> torch.nn.Module:
        self.spread(module)
        return module

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, **kwargs)
        barrier_policy.after_framework_step(optimizer)
        return result


def _connector_changes(
    connector: str, strategy: type, mixed_precision: type
) -> list[changes.Change]:
    """By itself, it would give an accelerator it does not know the CPU, and CUDA's autocast."""

    def is_ours(self: Any) -> bool:
        return isinstance(self.accelerator, _Accelerator)

    def has_ranks(strategy: Any) -> bool:
        return any(kind.__name__ in lightning_ranks.STRATEGIES for kind in type(strategy).__mro__)

    def as_method(original: Function) -> Function:  # Lightning's is static
        def choose_accelerator(self: Any = None) -> str:
            asked = getattr(self, "_strategy_flag", None)
            is_known = isinstance(asked, str) and asked.startswith(_STRATEGY_NAMES)
            return DEVICE_TYPE if is_known or has_ranks(asked) else original()

        return choose_accelerator

    def count_devices(original: Function, self: Any) -> None:
        if is_ours(self) and self._devices_flag in ("auto", -1) and wants_ranks(self):
            self._devices_flag = lightning_ranks.default_count()
        original(self)

    def wants_ranks(self: Any) -> bool:
        return not isinstance(self._strategy_flag, _Strategy) and lightning_ranks.wants_ranks(self)

    def choose_strategy(original: Function, self: Any) -> Any:
        if not is_ours(self):
            return original(self)
        return "ddp" if wants_ranks(self) else strategy()

    def check_strategy(original: Function, self: Any) -> None:
        """Lightning allows FSDP only on a GPU."""
        if not is_ours(self):
            original(self)
        elif self._strategy_flag == "fsdp" and not wants_ranks(self):
            self._strategy_flag = strategy(shards_parameters=True)

    def init_strategy(original: Function, self: Any) -> None:
        original(self)
        is_alone = isinstance(self.strategy, _Strategy)
        if is_ours(self) != is_alone and (is_alone or not has_ranks(self.strategy)):
            raise ValueError(
                f"{type(self.accelerator).__name__} does not work with "
                f'{type(self.strategy).__name__}. With accelerator="lazytpu", leave `strategy` '
                'out, or give "ddp" or "fsdp".'
            )
        if is_ours(self):
            torch_module.init()
        if is_alone:
            if self._num_nodes_flag > 1:
                raise ValueError('strategy="lazytpu" runs on one host, so num_nodes must be 1')
            self.strategy.use_chips(len(self._parallel_devices))

    def choose_precision(original: Function, self: Any) -> Any:
        flags = vars(self)  # Trainer's names, then Fabric's
        precision = flags.get("_precision_flag", flags.get("_precision_input"))
        plugin = flags.get("_precision_plugin_flag", flags.get("_precision_instance"))
        if is_ours(self) and "FSDP" in type(self.strategy).__name__:
            return lightning_ranks.adapt_precision(original(self))
        if is_ours(self) and plugin is None and precision in ("16-mixed", "bf16-mixed"):
            return mixed_precision(precision, DEVICE_TYPE)
        device = vars(plugin)["device"] if isinstance(plugin, mixed_precision) else DEVICE_TYPE
        if is_ours(self) and device != DEVICE_TYPE:
            raise ValueError(f'MixedPrecision needs device="lazytpu" here, not {device!r}')
        return original(self)

    return [
        changes.derive(f"{connector}._choose_auto_accelerator", as_method),
        changes.wrap(f"{connector}._choose_strategy", choose_strategy),
        changes.wrap(f"{connector}._set_devices_flag_if_auto_passed", count_devices),
        changes.wrap(f"{connector}._check_strategy_and_fallback", check_strategy),
        changes.wrap(f"{connector}._init_strategy", init_strategy),
        changes.wrap(f"{connector}._check_and_init_precision", choose_precision),
    ]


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
    accelerator = _subclass("LazyTPUAccelerator", _Accelerator, base)
    base = changes.find(f"{package}.strategies:SingleDeviceStrategy")
    strategy = _subclass(
        "LazyTPUStrategy", _FabricStrategy if is_fabric else _TrainerStrategy, base
    )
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
        *_connector_changes(f"{package}.{connector}", strategy, mixed_precision),
    ]


def _with_barriers(original: Function, loader: Any) -> Iterator[Any]:
    return barrier_policy.between(original(loader)) if loader.device == DEVICE else original(loader)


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
    *(change for name in _installed for change in _choosing_the_device(name, _PACKAGES[name])),
    why="They would train on the CPU, or in float32, and say nothing",
    test="integrations/test_lightning.py::test_it_is_the_default_and_can_be_pickled",
)
patch(
    When.LIGHTNING,
    "Iteration of Fabric's loader",
    *(
        changes.wrap(f"{name}.wrappers:_FabricDataLoader.__iter__", _with_barriers)
        for name in _installed
        if _PACKAGES[name]
    ),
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
    "The steps, device ids and autocast of the strategies for several processes",
    *(x for name in _installed for x in lightning_ranks.strategy_changes(name, _PACKAGES[name])),
    why="Barriers. They would also make a CUDA stream, and a CUDA autocast",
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
