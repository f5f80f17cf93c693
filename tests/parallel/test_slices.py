"""Meshes over fake TPU slices, laid out by JAX's own code."""

import dataclasses
import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import lazytpu
from lazytpu.parallel import data_group
from lazytpu.runtime import client, job, meshes


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    coords: tuple[int, int, int]
    process_index: int
    slice_index: int
    core_on_chip = 0
    platform = "tpu"
    device_kind = "TPU v5 lite"


def chips_of(width, height, slices=1):
    """Each host has a square of four. Every slice has the same coordinates."""
    places = itertools.product(range(slices), range(height), range(width))
    return [
        Chip(i, (x, y, 0), (index * height + y) // 2 * (width // 2) + x // 2, index)
        for i, (index, y, x) in enumerate(places)
    ]


@pytest.fixture
def groups_on(monkeypatch):
    """What `data_group` says on each host."""
    monkeypatch.setattr(jax.sharding, "Mesh", lambda *args: None)
    monkeypatch.setattr(meshes, "grid", meshes.Grid)

    def on(chips, host, axes):
        own = [chip for chip in chips if chip.process_index == host]
        backend = SimpleNamespace(
            devices=lambda: chips, local_devices=lambda: own, device_count=lambda: len(chips)
        )
        monkeypatch.setattr(client, "_client", client.Client("tpu", "", backend, own[0], None))
        monkeypatch.setattr(job, "current", job.Job(None, len(chips) // len(own), 1))
        return data_group(lazytpu.Mesh(axes))

    return lambda chips, **axes: [
        on(chips, host, axes) for host in sorted({chip.process_index for chip in chips})
    ]


@pytest.mark.parametrize(
    "axes",
    [{"data": 16}, {"data": 4, "model": 4}, {"data": 2, "model": 8}, {"data": 1, "model": 16}],
)
def test_hosts_share_a_data_group_exactly_when_they_hold_the_same_rows(groups_on, axes):
    chips = chips_of(4, 4)
    groups = groups_on(chips, **axes)
    mesh = np.reshape(meshes._arranged(tuple(axes.items()), chips), (axes["data"], -1))
    rows = [
        {i for i, row in enumerate(mesh) if any(chip.process_index == host for chip in row)}
        for host in range(4)
    ]
    for a, b in itertools.combinations(range(4), 2):
        assert (groups[a] == groups[b]) == (rows[a] == rows[b])
    assert sorted(set(groups)) == [(rank, groups[0].size) for rank in range(groups[0].size)]
    assert len(rows[0]) * groups[0].size == axes["data"]


def test_hosts_that_share_only_some_rows_are_refused(groups_on):
    devices = [Chip(i, (i, 0, 0), i // 3, 0) for i in range(6)]
    with pytest.raises(ValueError, match="equal and separate shares"):
        groups_on(devices, data=3, model=2)


def test_one_host_is_one_data_group():
    assert data_group(lazytpu.Mesh({"data": 1})) == (0, 1)
    with pytest.raises(ValueError, match="rows"):
        data_group(lazytpu.Mesh({"data": 1}), "rows")


@pytest.mark.parametrize("shape", [(4, 4), (8, 2), (2, 8), (16, 1), (1, 16)])
def test_the_first_axes_cross_between_slices(shape):
    chips = chips_of(2, 2, slices=4)
    shuffled = sorted(chips, key=lambda chip: chip.coords)
    arranged = meshes._arranged(tuple(zip("ab", shape, strict=True)), shuffled)
    assert sorted(chip.id for chip in arranged) == list(range(16))
    assert [chip.slice_index for chip in arranged] == sorted(chip.slice_index for chip in chips)
