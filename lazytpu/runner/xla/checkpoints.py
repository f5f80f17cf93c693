"""`CheckpointManager`: a folder of `torch.distributed.checkpoint` for each saved step."""

import atexit
from concurrent.futures import Future
from typing import Any

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from lazytpu.runner.xla import runtime, steps


class CheckpointManager:
    def __init__(
        self,
        path: str,
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int = 1,
        num_of_threads: int = 1,
        process_group: Any = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if save_interval < 1 or (max_to_keep or 0) < 0:
            raise ValueError("save_interval must be positive, and max_to_keep not negative")
        if runtime.process_count() > 1 and not dist.is_initialized():
            raise RuntimeError('call dist.init_process_group("gloo", init_method="xla://") first')
        self.base_path, self.save_interval, self.max_to_keep = str(path), save_interval, max_to_keep
        self._files, self._root = fsspec.core.url_to_fs(self.base_path)
        self._options = {"process_group": process_group, "no_dist": not dist.is_initialized()}
        self._pending: Future[Any] | None = None
        atexit.register(self.join)

    def should_save(self, step: int) -> bool:
        return step % self.save_interval == 0

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        is_saved = self.save_async(step, state_dict, force)
        self.join()
        return is_saved

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        if not (force or self.should_save(step)):
            return False
        self.join()
        steps.sync()
        self._pending = dcp.async_save(
            state_dict, checkpoint_id=self._folder(step), **self._options
        )  # type: ignore[assignment]
        return True

    def join(self) -> None:
        """Old steps go only once the new one is whole."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()
            if self.max_to_keep and runtime.is_master_ordinal(local=False):
                for step in self._saved()[: -self.max_to_keep]:
                    self._files.rm(f"{self._root}/{step}", recursive=True)

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        if step not in (saved := self.all_steps()):
            raise FileNotFoundError(f"{self.base_path} has no step {step}, only {saved}")
        dcp.load(state_dict, checkpoint_id=self._folder(step), **self._options)

    def all_steps(self) -> list[int]:
        self.join()
        return sorted(self._saved())

    def _folder(self, step: int) -> str:
        return f"{self.base_path.rstrip('/')}/{step}"

    def _saved(self) -> list[int]:
        """The steps whose metadata, which is written last, is there. The oldest comes first."""
        self._files.invalidate_cache()
        folders = self._files.ls(self._root, detail=False) if self._files.exists(self._root) else []
        names = (folder.rstrip("/").rpartition("/")[2] for folder in folders)
        marks = {int(name): f"{self._root}/{name}/.metadata" for name in names if name.isdecimal()}
        whole = [step for step, mark in marks.items() if self._files.exists(mark)]
        return sorted(whole, key=lambda step: (self._files.modified(marks[step]), step))


def prime_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Takes a step with zero gradients, so that the optimizer has state to load into."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    steps.sync()
    return optimizer
