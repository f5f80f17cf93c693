"""Lightning's accelerator and strategies for one process that drives all the chips.

Lightning comes under two sets of names, each with classes of its own. So the behaviour is in
mixins, and each package that is installed gets its own subclasses.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from lazytpu.device.api import memory, torch_module
from lazytpu.execute.barrier import mark_step
from lazytpu.integrations import batches
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE
from lazytpu.runtime import client

if TYPE_CHECKING:
    from lazytpu.parallel import Mesh

_Mixin: Any = object


class Accelerator:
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
            return Accelerator.auto_device_count()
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


class Strategy(_Mixin):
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


class TrainerStrategy(Strategy):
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


class FabricStrategy(Strategy):
    def setup_module(self, module: torch.nn.Module) -> torch.nn.Module:
        self.spread(module)
        return module
