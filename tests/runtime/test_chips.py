"""The variables that give each process its own TPU chip. No TPU has read them."""

import os
from unittest import mock

import pytest

from lazytpu.errors import PlatformError
from lazytpu.runtime import chips, platforms


@pytest.fixture(autouse=True)
def tpu_host(monkeypatch):
    monkeypatch.setattr(chips, "tpu_count", lambda: 4)
    monkeypatch.setattr(chips, "_met_on_host", 0)
    with mock.patch.dict(os.environ, clear=True):
        yield


def peers(workers, on_each):
    return [chips.Peer(f"m{w}", f"h{w}", 90 + i, w) for w in workers for i in range(on_each)]


def test_each_process_of_a_host_takes_its_own_chip():
    assert chips.take(peers([0], 4), 2) == 2 and chips.processes_on_host() == 4
    assert {name: text for name, text in os.environ.items() if "TPU" in name} == {
        "TPU_VISIBLE_CHIPS": "2",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "2,2,1",
        "TPU_PROCESS_ADDRESSES": "localhost:90,localhost:91,localhost:92,localhost:93",
        "TPU_PROCESS_PORT": "92",
        "CLOUD_TPU_TASK_ID": "2",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def test_hosts_are_in_the_slices_order():
    with pytest.raises(PlatformError, match="set TPU_HOST_BOUNDS"):
        chips.take(peers([1, 0], 4), 1)
    os.environ["TPU_HOST_BOUNDS"] = "1,2,1"
    chips.take(peers([1, 0], 4), 1)
    names = "TPU_PROCESS_BOUNDS", "CLOUD_TPU_TASK_ID", "TPU_VISIBLE_CHIPS"
    assert [os.environ[name] for name in names] == ["2,4,1", "5", "1"]
    assert os.environ["TPU_PROCESS_ADDRESSES"].split(",")[3:6] == ["h0:93", "h1:90", "h1:91"]


@pytest.mark.parametrize("count, message", [(8, "has 4 TPU chips"), (3, "1, 2, 4 or 8")])
def test_a_number_of_processes_that_does_not_fit(count, message):
    with pytest.raises(PlatformError, match=message):
        chips.take(peers([0], count), 0)


def test_a_process_of_torchrun_that_joins_nobody_takes_one_chip():
    os.environ.update(LOCAL_WORLD_SIZE="4", LOCAL_RANK="3")
    with (
        mock.patch("jax._src.xla_bridge.get_backend", lambda _: dict(os.environ)),
        mock.patch.object(platforms, "survive_libtpus_profiler"),
    ):
        seen = platforms.start("tpu")
    assert (seen["TPU_VISIBLE_CHIPS"], seen["TPU_PROCESS_BOUNDS"]) == ("3", "1,1,1")
