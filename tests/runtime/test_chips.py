"""How each process gets its own chip. The hardware is fake: no TPU has read these variables."""

import ctypes
import os
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from jax._src import hardware_utils, xla_bridge

from lazytpu.errors import PlatformError
from lazytpu.runtime import chips, client, hardware, options, platforms
from lazytpu.runtime.code import Code

BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


@pytest.fixture(autouse=True)
def tpus(monkeypatch):
    client.get()  # on the real platform

    def install(count, version="v5e"):
        found = count, hardware_utils.TpuVersion[version]
        monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: found)

    install(4)
    monkeypatch.setattr(chips, "_met_on_host", 0)
    allowed = jax.config.jax_platforms
    jax.config.update("jax_platforms", None)
    with mock.patch.dict(os.environ, clear=True):
        yield install
    jax.config.update("jax_platforms", allowed)


@pytest.fixture
def gpus(tpus, monkeypatch):
    """The list of the GPUs that NVML shows, with None for one that the process is denied."""
    present = [f"GPU-{i}" for i in range(4)]

    def count(into):
        into[0] = len(present)

    def handle(index, into):
        into[0] = index + 1
        return 0 if present[index] else 4

    def uuid(handle, into, size):
        into.value = present[handle.value - 1].encode()
        return 0

    nvml = SimpleNamespace(nvmlInit_v2=lambda: 0, nvmlShutdown=lambda: 0, nvmlDeviceGetUUID=uuid)
    nvml.nvmlDeviceGetCount_v2, nvml.nvmlDeviceGetHandleByIndex_v2 = count, handle
    tpus(0)
    monkeypatch.setattr(ctypes, "CDLL", {"libnvidia-ml.so.1": nvml}.get)
    monkeypatch.setattr(hardware, "_gpu_uuids", hardware._gpu_uuids.__wrapped__)
    monkeypatch.setattr(hardware, "cuda_plugins", lambda: ["jax_plugins.xla_cuda13"])
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: True)
    yield present
    jax.config.update("jax_cuda_visible_devices", "all")


def peer(worker, index):
    return chips.Peer(f"m{worker}", f"h{worker}", 90 + index, worker, chips=chips.visible())


def take(workers, on_each, rank):
    return chips.take([peer(w, i) for w in workers for i in range(on_each)], rank, True)


def variables(*names):
    return [os.environ.get(f"TPU_{name}") for name in names]


def started_alone(platform):
    os.environ.update(LOCAL_WORLD_SIZE="4", LOCAL_RANK="3")
    with (
        mock.patch("jax._src.xla_bridge.get_backend", lambda _: dict(os.environ)),
        mock.patch.object(platforms, "survive_libtpus_profiler"),
    ):
        return platforms.start(platform)


def test_each_process_of_a_host_takes_its_own_chip():
    os.environ["LIBTPU_INIT_ARGS"] = f"--mine=1 {BARRIER}=true"  # as importing JAX leaves it
    assert take([0], 4, 2) == 2 and chips.processes_on_host() == 4
    assert {name: text for name, text in os.environ.items() if "TPU" in name} == {
        "TPU_VISIBLE_CHIPS": "2",
        "TPU_VISIBLE_DEVICES": "2",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "2,2,1",
        "TPU_PROCESS_ADDRESSES": "localhost:90,localhost:91,localhost:92,localhost:93",
        "TPU_PROCESS_PORT": "92",
        "CLOUD_TPU_TASK_ID": "2",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "LIBTPU_INIT_ARGS": f"--mine=1 {BARRIER}=false",
    }


def test_a_process_for_each_host_keeps_its_chips_and_jaxs_launch_barrier():
    before = dict(os.environ)
    assert chips.take([peer(0, 0), peer(1, 0)], 1, has_ranks=False) is None
    assert os.environ == before


def test_hosts_are_in_the_slices_order():
    with pytest.raises(PlatformError, match="set TPU_HOST_BOUNDS"):
        take([1, 0], 4, 1)
    os.environ["TPU_HOST_BOUNDS"] = "1,2,1"
    take([1, 0], 4, 1)
    assert variables("PROCESS_BOUNDS", "VISIBLE_CHIPS") == ["2,4,1", "1"]
    assert os.environ["CLOUD_TPU_TASK_ID"] == "5"
    assert os.environ["TPU_PROCESS_ADDRESSES"].split(",")[3:6] == ["h0:93", "h1:90", "h1:91"]


@pytest.mark.parametrize(
    "on_each, on_host, across, bounds",
    [
        (8, "", "", "2,2,1,2"),
        (4, "2,2,1", "", "1,2,1,2"),
        (2, "", "", "1,1,1,2"),
        (8, "2,2,1", "1,1,2", "2,2,2,2"),
        (8, "2,2,1,2", "1,1,2,1", "2,2,2,2"),
    ],
)
def test_tpu_7x_has_a_process_for_each_core(tpus, on_each, on_host, across, bounds):
    tpus(8, "tpu7x")
    os.environ.update(TPU_CHIPS_PER_HOST_BOUNDS=on_host, TPU_HOST_BOUNDS=across)
    take([0, 1] if across else [0], on_each, 1)
    assert variables("PROCESS_BOUNDS", "CHIPS_PER_PROCESS_BOUNDS") == [bounds, "1,1,1,1"]


@pytest.mark.parametrize("name", ["TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"])
def test_ranks_share_out_a_list_of_chips(name):
    os.environ.update({name: "2,3", "TPU_PROCESS_BOUNDS": "1,1,1"})
    assert chips.most_processes() == 2
    with pytest.raises(PlatformError, match="has 2 TPU chips"):
        take([0], 4, 1)
    take([0], 2, 1)
    assert variables("VISIBLE_CHIPS", "VISIBLE_DEVICES", "PROCESS_BOUNDS") == ["3", "3", "1,2,1"]


@pytest.mark.parametrize("bounds", [{}, {"TPU_PROCESS_BOUNDS": "2,1,1"}])
def test_a_launcher_that_hands_out_the_chips_may_set_the_rest_too(bounds):
    os.environ.update(bounds, TPU_VISIBLE_CHIPS="3")
    chips.take([peer(0, 0)._replace(chips=["2"]), peer(0, 1)], 1, True)
    expected = ["3", "2,1,1", None] if bounds else ["3", "1,2,1", "91"]
    assert variables("VISIBLE_CHIPS", "PROCESS_BOUNDS", "PROCESS_PORT") == expected
    assert os.environ["LIBTPU_INIT_ARGS"] == f"{BARRIER}=false"


@pytest.mark.parametrize("count, message", [(8, "has 4 TPU chips"), (3, "1, 2, 4 or 8")])
def test_a_number_of_processes_that_does_not_fit(count, message):
    with pytest.raises(PlatformError, match=message):
        take([0], count, 0)


@pytest.mark.parametrize("listed, chip", [("", "3"), ("4,5,6,7", "7")])
def test_a_process_of_torchrun_that_joins_nobody_takes_one_chip(tpus, listed, chip):
    tpus(8)
    os.environ["TPU_VISIBLE_CHIPS"] = listed
    seen = started_alone("tpu")
    assert (seen["TPU_VISIBLE_CHIPS"], seen["TPU_PROCESS_BOUNDS"]) == (chip, "1,1,1")


def test_such_a_process_takes_one_gpu(gpus):
    started_alone("cuda")
    assert xla_bridge._options_from_jax_configs("cuda")["visible_devices"] == [3]


@pytest.mark.parametrize(
    "listed, count", [(None, 4), ("3, 1", 2), ("0,1,-1,2", 2), ("0,1,2,7", 3), ("MIG-a,MIG-b", 2)]
)
def test_a_hosts_gpus_are_counted(gpus, listed, count):
    if listed:
        os.environ["CUDA_VISIBLE_DEVICES"] = listed
    assert chips.most_processes() == count
    os.environ["LAZYTPU_PLATFORM"] = "cpu"
    assert chips.most_processes() == 1


def test_ranks_that_see_the_same_gpus_take_one_each(gpus):
    assert take([0, 1], 4, 6) == 2
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    with pytest.raises(PlatformError, match="has 1 GPU for them"):
        take([0], 2, 1)


def test_a_task_that_sees_one_gpu_takes_that_one(gpus):
    """Each knows it as GPU 0, as under Slurm's `--gpus-per-task`."""
    os.environ["CUDA_VISIBLE_DEVICES"], peers = "0", []
    for rank in range(2):
        gpus[:] = [f"GPU-{i}" if i == rank else None for i in range(2)]
        peers.append(peer(0, rank))
    assert chips.take(peers, 1, True) is None


def test_a_gpu_program_is_tuned_by_each_process_alone():
    chosen = options.compile_options("cuda", Code(""))
    assert dict(chosen.env_option_overrides)["xla_gpu_shard_autotuning"] is False
    running = client.get()  # any back end refuses an option that XLA does not know
    text = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    assert running.backend.compile_and_load(text, [running.device], chosen)
