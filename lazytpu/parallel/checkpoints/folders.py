"""A checkpoint's folder. Each save writes a subfolder of parts, and `.metadata` names the last."""

import contextlib
import dataclasses
import fcntl
import os
import pickle
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lazytpu.errors import LazyTPUError

METADATA = ".metadata"
_PARTS_FOLDER = re.compile(r"parts-[0-9a-f]{32}")
_OWN_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|commit")


@contextlib.contextmanager
def locked(folder: Path, to_write: bool) -> Iterator[None]:
    """Keeps a save from removing parts that another process is writing or reading."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # not every file system has locks
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
        yield


def name_for_parts(folder: Path) -> str:
    if (metadata := folder / METADATA).exists():
        with metadata.open("rb") as file:
            start = file.read(256)
        if start and b"torch.distributed.checkpoint" not in start:
            raise LazyTPUError(f"{metadata} is not a checkpoint's, and saving would replace it")
    return f"parts-{uuid.uuid4().hex}"


def commit(parts: Path, metadata: Any) -> None:
    """One rename makes the new parts the checkpoint. Only then are the old ones removed."""
    # In torch 2.11 the writer's `finish` completes only its own copy of the metadata.
    finished = pickle.loads((parts / METADATA).read_bytes())
    folder, places = parts.parent, finished.storage_data
    metadata.storage_data, metadata.version = places, finished.version
    metadata.storage_meta = dataclasses.replace(finished.storage_meta, checkpoint_id=folder)
    names = {Path(place.relative_path).name for place in places.values()}
    if not all((parts / name).is_file() for name in names):
        raise LazyTPUError(f"{folder} lacks another host's part: it must be on a shared disk")
    for index, place in places.items():
        moved = f"{parts.name}/{Path(place.relative_path).name}"
        places[index] = dataclasses.replace(place, relative_path=moved)
    with open(parts / "commit", "wb") as file:
        pickle.dump(metadata, file)
        file.flush()
        os.fsync(file.fileno())
    _sync(parts)
    os.replace(parts / "commit", folder / METADATA)
    _sync(folder)
    for old in folder.iterdir():
        if _PARTS_FOLDER.fullmatch(old.name) and old != parts and not old.is_symlink():
            remove(old)


def remove(parts: Path) -> None:
    """What someone else has put among the parts stays, and so does its folder."""
    with contextlib.suppress(OSError):
        for file in parts.iterdir():
            if _OWN_FILE.fullmatch(file.name):
                file.unlink()
        parts.rmdir()


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
