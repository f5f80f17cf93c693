"""The choice and start of a platform. JAX's own code runs, with fake hardware and plugins."""

import os
import sys
from types import SimpleNamespace

import jax
import pytest
from jax._src import hardware_utils, xla_bridge

from lazytpu.errors import PlatformError
from lazytpu.runtime import client, hardware, job


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives the machine hardware. JAX knows of no platform but the one passed."""
    names = ("LAZYTPU_PLATFORM", "CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_PREALLOCATE")
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in names})
    monkeypatch.setattr(client, "_client", None)
    monkeypatch.setattr(client, "sharding_on", lambda device: None)
    for name in ("_backends", "_backend_errors", "_backend_factories"):
        monkeypatch.setattr(xla_bridge, name, {})
    monkeypatch.setattr(xla_bridge, "_default_backend", None)
    monkeypatch.setattr(xla_bridge, "_plugins_registered", True)
    monkeypatch.setattr(xla_bridge, "_at_fork_handler_installed", True)
    monkeypatch.setattr(xla_bridge, "_backend_initialization_hooks", [], raising=False)
    monkeypatch.setattr(xla_bridge, "get_backend", xla_bridge._get_backend_uncached)
    xla_bridge.register_backend_factory("cpu", backend_of)
    allowed = jax.config.jax_platforms
    jax.config.update("jax_platforms", None)

    def install(platform, factory=None, plugin="def initialize(): pass"):
        chips = (4 * (platform == "tpu"), None)
        monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: chips)
        monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: platform == "cuda")
        if factory:
            xla_bridge.register_backend_factory(platform, factory, priority=1)
        if platform == "cuda" and plugin:
            (tmp_path / "jax_plugins").mkdir()
            (tmp_path / "jax_plugins" / "xla_cuda13.py").write_text(plugin)
            monkeypatch.syspath_prepend(tmp_path)

    yield install
    jax.config.update("jax_platforms", allowed)
    for name in ("jax_plugins", "jax_plugins.xla_cuda13"):
        sys.modules.pop(name, None)


def backend_of(host_count=1):
    devices = [SimpleNamespace(process_index=host) for host in range(host_count)]
    return SimpleNamespace(
        platform="fake",
        devices=lambda: devices,
        local_devices=lambda: devices[:1],
        device_count=lambda: host_count,
        process_index=lambda: 0,
    )


def busy():
    raise RuntimeError("ABORTED: already in use by process with pid 4242")


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_busy_accelerator_is_an_error_that_gives_the_cause(machine, platform):
    machine(platform, busy)
    for _ in range(2):
        with pytest.raises(PlatformError, match=r"(?s)pid 4242.*LAZYTPU_PLATFORM=cpu"):
            client.get()
    os.environ["LAZYTPU_PLATFORM"] = "cpu"
    assert client.get().platform == "cpu"


def test_a_plugin_that_does_not_load_gives_the_cause_that_jax_only_logs(machine, monkeypatch):
    machine("cuda", plugin="def initialize(): raise RuntimeError('cuDNN is too old')")
    monkeypatch.setattr(xla_bridge, "jax_plugins", __import__("jax_plugins"))
    monkeypatch.setattr(xla_bridge, "_plugins_registered", False)
    with pytest.raises(PlatformError, match="cuDNN is too old"):
        client.get()


@pytest.mark.parametrize("why", ["CUDA plugin", "CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"])
def test_a_gpu_that_was_not_made_available_leaves_the_cpu(machine, caplog, why):
    if why == "CUDA plugin" and hardware.cuda_plugins():
        pytest.skip("the plugin is installed")
    machine("cuda", busy, plugin=why != "CUDA plugin" and "pass")
    if why == "CUDA_VISIBLE_DEVICES":
        os.environ[why] = ""
    if why == "JAX_PLATFORMS":
        jax.config.update("jax_platforms", "cpu")
    assert client.get().platform == "cpu" and why in caplog.text


@pytest.mark.parametrize("asked", [None, "true"])
def test_a_gpus_memory_is_not_taken_at_once_unless_asked(machine, asked):
    from jaxlib import xla_client

    options = {}
    machine(
        "cuda",
        lambda: options.update(xla_client.generate_pjrt_gpu_plugin_options()) or backend_of(),
    )
    if asked:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = asked
    assert client.get().platform == "cuda" and options["preallocate"] is bool(asked)


def test_a_slice_is_refused_unless_all_its_hosts_have_joined(machine, monkeypatch):
    machine("tpu", lambda: backend_of(4))
    with pytest.raises(PlatformError, match=r"join_hosts\(\).*torchrun --nnodes 4"):
        client.get()
    monkeypatch.setattr(job, "current", SimpleNamespace(count=2))
    with pytest.raises(PlatformError, match="has 2 processes, but the devices belong to 4"):
        client.get()
    job.current.count = 4
    assert client.get().platform == "tpu"
