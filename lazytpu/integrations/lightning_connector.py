"""Guides Lightning's connector, which chooses the accelerator, the strategy and the precision.

By itself it would give an accelerator that it does not know the CPU, and CUDA's autocast.
"""

from typing import Any

from lazytpu import settings
from lazytpu.device.api import torch_module
from lazytpu.integrations.lightning_mixins import Accelerator, Strategy
from lazytpu.patching import AnyFunc, changes
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runtime import chips

_OF_TRAINER = "trainer.connectors.accelerator_connector:_AcceleratorConnector"
#: The connector's class in each of Lightning's packages.
CONNECTORS = {
    "lightning.pytorch": _OF_TRAINER,
    "lightning.fabric": "connector:_Connector",
    "pytorch_lightning": _OF_TRAINER,
    "lightning_fabric": "connector:_Connector",
}
_STRATEGY_NAMES = ("auto", DEVICE_TYPE, "ddp", "fsdp")
#: Lightning's own strategies that have a process for each device, and work here.
_RANK_STRATEGIES = ("DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")


def _is_ours(connector: Any) -> bool:
    return isinstance(connector.accelerator, Accelerator)


def _has_ranks(strategy: Any) -> bool:
    return any(kind.__name__ in _RANK_STRATEGIES for kind in type(strategy).__mro__)


def _wants_ranks(connector: Any) -> bool:
    """Whether the settings, or the launcher, call for several processes."""
    strategy = connector._strategy_flag
    if isinstance(strategy, Strategy):
        return False
    is_named = not isinstance(strategy, str) or strategy.startswith("ddp")
    is_launched = settings.count("WORLD_SIZE", 1) > 1 or settings.count("SLURM_NTASKS", 1) > 1
    # On GPUs, `devices=2` is two processes, and the batch size is that of each.
    count = str(connector._devices_flag)
    has_gpus = settings.gpu_script.is_running and count.isdecimal() and int(count) > 1
    return is_named or is_launched or has_gpus or connector._num_nodes_flag > 1


def _adapt_precision(precision: Any) -> Any:
    """FSDP's own plugin names CUDA in its autocast and in its scaler."""
    if type(precision).__name__ == "FSDPPrecision":
        precision.is_for_lazytpu = True
        if precision.scaler is not None:
            precision.scaler = type(precision.scaler)(DEVICE_TYPE)
    return precision


def changes_of(package: str, strategy: type, mixed_precision: type) -> list[changes.Change]:
    def as_method(original: AnyFunc) -> AnyFunc:  # Lightning's is static
        def choose_accelerator(self: Any = None) -> str:
            asked = getattr(self, "_strategy_flag", None)
            is_known = isinstance(asked, str) and asked.startswith(_STRATEGY_NAMES)
            return DEVICE_TYPE if is_known or _has_ranks(asked) else original()

        return choose_accelerator

    def count_devices(original: AnyFunc, self: Any) -> None:
        if _is_ours(self) and self._devices_flag in ("auto", -1) and _wants_ranks(self):
            self._devices_flag = chips.most_processes()
        original(self)

    def choose_strategy(original: AnyFunc, self: Any) -> Any:
        if not _is_ours(self):
            return original(self)
        return "ddp" if _wants_ranks(self) else strategy()

    def check_strategy(original: AnyFunc, self: Any) -> None:
        """Lightning allows FSDP only on a GPU."""
        if not _is_ours(self):
            original(self)
        elif self._strategy_flag == "fsdp" and not _wants_ranks(self):
            self._strategy_flag = strategy(shards_parameters=True)

    def init_strategy(original: AnyFunc, self: Any) -> None:
        original(self)
        is_alone = isinstance(self.strategy, Strategy)
        if _is_ours(self) != is_alone and (is_alone or not _has_ranks(self.strategy)):
            raise ValueError(
                f"{type(self.accelerator).__name__} does not work with "
                f'{type(self.strategy).__name__}. With accelerator="lazytpu", leave `strategy` '
                'out, or give "ddp" or "fsdp".'
            )
        if _is_ours(self):
            torch_module.init()
        if is_alone:
            if self._num_nodes_flag > 1:
                raise ValueError('strategy="lazytpu" runs on one host, so num_nodes must be 1')
            self.strategy.use_chips(len(self._parallel_devices))

    def choose_precision(original: AnyFunc, self: Any) -> Any:
        flags = vars(self)  # Trainer's names, then Fabric's
        precision = flags.get("_precision_flag", flags.get("_precision_input"))
        plugin = flags.get("_precision_plugin_flag", flags.get("_precision_instance"))
        if _is_ours(self) and "FSDP" in type(self.strategy).__name__:
            return _adapt_precision(original(self))
        if _is_ours(self) and plugin is None and precision in ("16-mixed", "bf16-mixed"):
            return mixed_precision(precision, DEVICE_TYPE)
        device = vars(plugin)["device"] if isinstance(plugin, mixed_precision) else DEVICE_TYPE
        if _is_ours(self) and device != DEVICE_TYPE:
            raise ValueError(f'MixedPrecision needs device="lazytpu" here, not {device!r}')
        return original(self)

    connector = f"{package}.{CONNECTORS[package]}"
    return [
        changes.derive(f"{connector}._choose_auto_accelerator", as_method),
        changes.wrap(f"{connector}._choose_strategy", choose_strategy),
        changes.wrap(f"{connector}._set_devices_flag_if_auto_passed", count_devices),
        changes.wrap(f"{connector}._check_strategy_and_fallback", check_strategy),
        changes.wrap(f"{connector}._init_strategy", init_strategy),
        changes.wrap(f"{connector}._check_and_init_precision", choose_precision),
    ]
