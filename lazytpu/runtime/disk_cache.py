"""Serialized executables on disk. Any fault here costs a compile and nothing else."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from lazytpu import settings

_CHECKSUM_BYTES = hashlib.sha256().digest_size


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


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def load(key: str) -> bytes | None:
    if not settings.cache_bytes():
        return None
    try:
        path = _private_folder() / key
        content = path.read_bytes()
    except OSError:
        return None
    payload = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(key, payload):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return payload


def store(key: str, payload: bytes) -> None:
    limit = settings.cache_bytes()
    if len(payload) + _CHECKSUM_BYTES > limit:
        return
    with contextlib.suppress(OSError):
        directory = _private_folder()
        descriptor, partial = tempfile.mkstemp(dir=directory, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(partial, directory / key)
        finally:
            Path(partial).unlink(missing_ok=True)
        _evict(directory, limit)


def entries(directory: Path) -> list[tuple[float, int, str]]:
    """The time of last use, size and path of each file, oldest first."""
    found = []
    for entry in os.scandir(directory):
        with contextlib.suppress(FileNotFoundError):  # another process evicted it
            status = entry.stat()
            found.append((status.st_mtime, status.st_size, entry.path))
    return sorted(found)


def _evict(directory: Path, limit: int) -> None:
    found = entries(directory)
    excess = sum(size for _, size, _ in found) - limit
    for _, size, path in found:
        if excess <= 0:
            break
        Path(path).unlink(missing_ok=True)
        excess -= size
