"""What eviction removes. `execute/test_caching.py` has the cache in use."""

import os

import pytest

from lazytpu.runtime import disk_cache

A, B, C, D, E, F = (digit * 64 for digit in "abcdef")


@pytest.fixture
def disk(monkeypatch, tmp_path):
    monkeypatch.setenv("LAZYTPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LAZYTPU_CACHE_MB", "1")
    disk_cache.folder().mkdir(0o700)
    return disk_cache.folder()


def fill(disk):
    for age, key in enumerate((A, B, C), 100):
        disk_cache.store(key, bytes(300_000))
        os.utime(disk / key, (age, age))


def test_the_least_recently_used_goes_first(disk):
    fill(disk)
    assert disk_cache.load(A) == bytes(300_000)
    disk_cache.store(D, bytes(300_000))
    assert set(os.listdir(disk)) == {A, C, D}


def test_other_files_stay_and_take_none_of_the_room(disk):
    others = {"server", "download.partial", E, f"{E}.txt"}
    for name in others:
        (disk / name).write_bytes(bytes(2**20))
    (disk / "folder").mkdir()
    (disk / F).symlink_to("server")
    for path in disk.iterdir():
        os.utime(path, (0, 0))
    fill(disk)
    disk_cache.store(D, bytes(300_000))
    assert set(os.listdir(disk)) == {B, C, D, F, "folder", *others}
    assert len(disk_cache.entries(disk)) == 3


def test_what_a_killed_process_left_is_evicted(disk, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", lambda *_: None)
        killed.setattr(disk_cache.Path, "unlink", lambda *_, **__: None)
        disk_cache.store(D, bytes(300_000))
    (partial,) = disk.iterdir()
    os.utime(partial, (0, 0))
    fill(disk)
    assert set(os.listdir(disk)) == {A, B, C}
