"""Keeps the checkpoint that PyTorch's `async_save` would overwrite, until the new one is whole."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import filesystem

from lazytpu.parallel.checkpoints import folders

_TOP_LEVEL_PART = re.compile(r"__\d+_\d+\.distcp")


def protected(writer: Any) -> Any:
    """Only PyTorch's writer of local files is known to lay them out as it does."""
    is_known = all(
        getattr(type(writer), name, None) is getattr(filesystem.FileSystemWriter, name)
        for name in ("prepare_local_plan", "prepare_global_plan")
    )
    return _Writer(writer) if is_known and type(writer.fs) is filesystem.FileSystem else writer


class _Writer:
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
        metadata.storage_meta = self._writer.storage_meta()
        folders.commit(self._parts, metadata)
        for old in self._parts.parent.iterdir():
            if _TOP_LEVEL_PART.fullmatch(old.name):
                old.unlink()
