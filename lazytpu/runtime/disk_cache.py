"""Serialized executables on disk. Any fault here costs a compile and nothing else."""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import threading
from pathlib import Path
from typing import Any

from lazytpu import settings

_CHECKSUM_BYTES = hashlib.sha256().digest_size
#: A key, or what a process that was killed in `store` has left.
_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.\w+\.lazytpu-partial)?")

#: Files that are named like entries, and have turned out to hold something else.
_foreign: set[str] = set()
_writing, _is_closed = threading.Lock(), False


def folder() -> Path:
    return settings.cache_dir() / "executables"


def _private_folder() -> Path:
    """Entries are machine code, so a folder that others can write to is not used."""
    path = folder()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.stat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"{path} is not private to this user")
    return path


def _hash(key: str, payload: bytes = b"") -> Any:
    return hashlib.sha256(key.encode() + payload)


def load(key: str) -> bytes | None:
    if not settings.cache_bytes():
        return None
    try:
        path = _private_folder() / key
        content = path.read_bytes()
    except OSError:
        return None
    payload = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _hash(key, payload).digest():
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return payload


def store(key: str, payload: bytes) -> None:
    limit = settings.cache_bytes()
    if len(payload) + _CHECKSUM_BYTES > limit:
        return
    with _writing, contextlib.suppress(OSError):
        if _is_closed:
            return
        directory = _private_folder()
        descriptor, partial = tempfile.mkstemp(".lazytpu-partial", f"{key}.", directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_hash(key, payload).digest() + payload)
            os.replace(partial, directory / key)
            _foreign.discard(str(directory / key))
        finally:
            Path(partial).unlink(missing_ok=True)
        _evict(directory, limit)


def close() -> None:
    """Waits for a store that is under way and allows no more, so that an exit cuts none short."""
    global _is_closed
    _is_closed = True
    with _writing:
        pass


def entries(directory: Path) -> list[tuple[float, int, str]]:
    """The time of last use, size and path of each, oldest first. The folder may hold more."""
    found = []
    for entry in os.scandir(directory):
        with contextlib.suppress(FileNotFoundError):  # another process evicted it
            is_file = entry.is_file(follow_symlinks=False)
            if is_file and _OWN_NAME.fullmatch(entry.name) and entry.path not in _foreign:
                status = entry.stat()
                found.append((status.st_mtime, status.st_size, entry.path))
    return sorted(found)


def _evict(directory: Path, limit: int) -> None:
    found = entries(directory)
    excess = sum(size for _, size, _ in found) - limit
    for _, size, path in found:
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            if _was_written_here(Path(path)):
                os.unlink(path)
            else:
                _foreign.add(path)
        excess -= size


def _was_written_here(path: Path) -> bool:
    """Other programs name files by their hash too, so only the checksum tells."""
    if path.suffix:
        return True
    with path.open("rb") as file:
        checksum = file.read(_CHECKSUM_BYTES)
        return checksum == hashlib.file_digest(file, lambda: _hash(path.name)).digest()
