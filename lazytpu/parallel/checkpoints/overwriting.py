"""Keeps the checkpoint that PyTorch's `async_save` would overwrite, until the new one is whole."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import filesystem

from lazytpu.parallel.checkpoints import folders

_TOP_LEVEL_PART = re.compile(r"__\d+_\d+\.distcp")


def is_known(writer: Any) -> bool:
    """Whether it lays out local files as PyTorch's `FileSystemWriter` does."""
    has_same_plans = all(
        getattr(type(writer), name, None) is getattr(filesystem.FileSystemWriter, name)
        for name in ("prepare_local_plan", "prepare_global_plan")
    )
    return has_same_plans and type(writer.fs) is filesystem.FileSystem


class Writer:
    """Where the folder has a checkpoint, it writes to a subfolder, as `save_checkpoint` does."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._parts: Path | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_writer"), name)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        plans, folder = self._writer.prepare_global_plan(plans), Path(self._writer.path)
        if not (self._writer.use_collectives and (folder / folders.METADATA).exists()):
            return plans
        name = folders.name_for_parts(folder)
        self._parts = folder / name
        prefixes = (filesystem._StoragePrefix(f"{name}/{x.storage_data.prefix}") for x in plans)
        return [dataclasses.replace(x, storage_data=next(prefixes)) for x in plans]

    def write_data(self, plan: Any, planner: Any) -> Any:
        Path(self._writer.path, plan.storage_data.prefix).parent.mkdir(exist_ok=True)
        return self._writer.write_data(plan, planner)

    def finish(self, metadata: Any, results: Any) -> None:
        if self._parts is None:
            return self._writer.finish(metadata=metadata, results=results)
        folder, self._writer.path = self._writer.path, self._parts
        try:  # it removes the old metadata before it renames the new
            self._writer.finish(metadata=metadata, results=results)
        finally:
            self._writer.path = folder
        parts, self._parts = self._parts, None  # they may be the checkpoint from here on
        with folders.locked(parts.parent, to_write=True):
            folders.commit(parts, metadata)
            for old in parts.parent.iterdir():
                if _TOP_LEVEL_PART.fullmatch(old.name):
                    old.unlink()

    def remove_uncommitted_parts(self) -> None:
        """Those of a failed write would keep the disk full for the next."""
        if self._parts is not None:
            folders.remove(self._parts)
