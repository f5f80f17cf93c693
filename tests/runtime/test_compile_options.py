from types import SimpleNamespace

import jax
import pytest
from jax._src import cache_key, compiler

from lazytpu.runtime import client, executables, options
from lazytpu.runtime.code import Code


@pytest.mark.parametrize("platform", ["tpu", "cuda", "cpu"])
def test_only_the_overrides_differ_from_jaxs_options(platform):
    ours = options.compile_options(platform, Code(""), [2, 3])
    assert dict(ours.env_option_overrides)["xla_allow_excess_precision"] is False
    ours.env_option_overrides = []
    theirs = compiler.get_compile_options(1, 2, [[2, 3]], detailed_logging=False)
    assert ours.SerializeAsString() == theirs.SerializeAsString()


@pytest.mark.parametrize("place", ["XLA_FLAGS", "LIBTPU_INIT_ARGS", "file"])
def test_the_users_flags_win(monkeypatch, tmp_path, place):
    before = dict(options.overrides("cpu", Code("")))
    flags = "--xla_dump_to=/nowhere --xla_allow_excess_precision=true"
    if place == "file":
        (tmp_path / "flags").write_text(flags)
        place, flags = "XLA_FLAGS", str(tmp_path / "flags")
    monkeypatch.setenv(place, flags)
    del before["xla_allow_excess_precision"]
    assert dict(options.overrides("cpu", Code(""))) == before


def test_jaxs_settings_are_in_the_key():
    code = Code("")
    key, level = executables.key_of(code), jax.config.jax_optimization_level
    jax.config.update("jax_optimization_level", "O1")
    try:
        assert executables.key_of(code) != key
    finally:
        jax.config.update("jax_optimization_level", level)
    assert executables.key_of(code) == key


def test_the_topology_is_in_the_key(monkeypatch):
    def environment(width, links="mesh"):
        chips = [SimpleNamespace(id=i, coords=divmod(i, width)) for i in range(8)]
        backend = SimpleNamespace(platform_version="", devices=lambda: chips)
        device = SimpleNamespace(id=0, device_kind="TPU v5 lite")
        monkeypatch.setattr(client, "_client", client.Client("tpu", "", backend, device, None))
        monkeypatch.setattr(
            cache_key, "_hash_accelerator_config", lambda digest, _: digest.update(links.encode())
        )
        return executables._environment.__wrapped__()

    assert len({environment(2), environment(2), environment(4), environment(4, "torus")}) == 3
