"""What each release stored still opens, whole. A folder here is named after its revision.

Both files hold a small model and its AdamW after three steps. `plain.pt` has the device's random
state too, and the draw that follows from it.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

import lazytpu
from lazytpu.parallel import fully_shard, load_checkpoint, shard_batch, spec_of
from tests.support import DEVICE, assert_same

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/plain.pt"))
EXACT = dict(rtol=0, atol=0)

pytestmark = [
    pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def untrained(device="cpu", mesh=None):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(device)
    if mesh:
        fully_shard(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=7.0, betas=(0.1, 0.2), weight_decay=0.5)
    return {"model": model, "optimizer": optimizer}


def from_plain(release, device):
    stored, state = torch.load(release / "plain.pt", device, weights_only=True), untrained(device)
    for name, part in state.items():
        part.load_state_dict(stored[name])
    return state


def contents(state):
    """Every tensor and setting. The settings are those that the release's torch had."""
    optimizer = state["optimizer"].state_dict()
    (group,) = optimizer["param_groups"]
    settings = [group[name] for name in ("lr", "eps", "weight_decay", "amsgrad")]
    moments = [sorted(entry.items()) for _, entry in sorted(optimizer["state"].items())]
    return [dict(state["model"].state_dict()), moments, settings, list(group["betas"])]


def train(state, place):
    x = place(torch.linspace(-1, 1, 32).view(8, 4))
    state["model"](x).square().sum().backward()
    state["optimizer"].step()
    return contents(state)


def test_plain_file_resumes_on_the_device(release):
    stored = torch.load(release / "plain.pt", weights_only=True)
    assert set(stored) == {"model", "optimizer", "rng", "next_draw"}
    assert [entry["step"] for entry in stored["optimizer"]["state"].values()] == [3] * 4
    state, expected = from_plain(release, DEVICE), from_plain(release, "cpu")
    assert_same(dict(state["model"].state_dict()), dict(stored["model"]), **EXACT)
    assert_same(contents(state), contents(expected), **EXACT)
    assert_same(train(state, lambda x: x.to(DEVICE)), train(expected, torch.clone))


@pytest.mark.parametrize("location", ["cpu", DEVICE])
def test_random_state_gives_the_same_draw(release, location):
    stored = torch.load(release / "plain.pt", location, weights_only=True)
    torch.lazytpu.set_rng_state(stored["rng"])
    assert_same(torch.rand(4, device=DEVICE), stored["next_draw"], **EXACT)


@pytest.mark.parametrize("device, axes", [("cpu", None), (DEVICE, None), (DEVICE, {"data": 4})])
def test_sharded_checkpoint_resumes_anywhere(release, device, axes):
    mesh = axes and lazytpu.Mesh(axes)
    state = load_checkpoint(untrained(device, mesh) | {"step": 0}, release / "sharded")
    expected = from_plain(release, "cpu")
    assert state["step"] == 3
    assert ("data" in spec_of(state["model"][0].weight)) == bool(mesh)
    assert_same(contents(state), contents(expected), **EXACT)
    trained = train(state, lambda x: shard_batch(x, mesh) if mesh else x.to(device))
    assert_same(trained, train(expected, torch.clone))
