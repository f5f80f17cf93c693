"""Sharded checkpoints, in one process. `test_hosts.py` and `distributed/` have several."""

import collections
import concurrent.futures

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import lazytpu
from lazytpu import Mesh
from lazytpu.errors import LazyTPUError
from lazytpu.parallel import (
    chunks,
    fully_shard,
    load_checkpoint,
    save_checkpoint,
    shard_batch,
    spec_of,
)
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def build(mesh, seed=0, width=8):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 3))
    if mesh:
        fully_shard(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1), eps=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}


def train(state, mesh):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(state["step"]))
    loss = state["model"](shard_batch(x, mesh) if mesh else x).sin().sum()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["schedule"].step()
    state["step"] += 1
    return loss.item()


def weights(state):
    return {name: value.cpu().clone() for name, value in state["model"].state_dict().items()}


@pytest.mark.parametrize("axes", [{"model": 2, "data": 2}, None])
def test_training_resumes_on_another_mesh_or_on_the_cpu(tmp_path, axes):
    mesh, other = Mesh({"data": 4}), axes and Mesh(axes)
    state = build(mesh)
    train(state, mesh)
    save_checkpoint(state, tmp_path)
    resumed = load_checkpoint(build(other, seed=1), tmp_path)
    assert resumed["step"] == 1
    if other:
        weight = resumed["model"][0].weight
        assert spec_of(resumed["optimizer"].state[weight]["exp_avg"]) == ("data", None)
    expected = [train(state, mesh) for _ in range(2)]
    assert [train(resumed, other) for _ in range(2)] == pytest.approx(expected, abs=1e-4)


def test_plain_pytorch_reads_it(tmp_path):
    state, plain = build(Mesh({"data": 4})), build(None, seed=1)
    save_checkpoint(state, tmp_path)
    dcp.load({"model": plain["model"]}, checkpoint_id=tmp_path)
    assert_same(weights(plain), weights(state))


def test_plain_pytorch_saves_and_loads_a_sharded_model(tmp_path):
    state, other = build(Mesh({"data": 4})), build(Mesh({"data": 2}), seed=1)
    dcp.save({"model": state["model"]}, checkpoint_id=tmp_path)
    dcp.load({"model": other["model"]}, checkpoint_id=tmp_path)
    assert_same(weights(other), weights(state))
    assert spec_of(other["model"][0].weight) == ("data", None)


def test_an_interrupted_save_leaves_the_last_one(tmp_path, monkeypatch):
    mesh = Mesh({"data": 4})
    good, later = build(mesh), build(mesh, seed=1)
    (tmp_path / "notes").mkdir()
    save_checkpoint(good, tmp_path)
    written, write = [], chunks.Outgoing.__get_tensor_shard__

    def fail_midway(self, index):
        written.append(index)
        if len(written) == 5:
            raise KeyboardInterrupt
        return write(self, index)

    monkeypatch.setattr(chunks.Outgoing, "__get_tensor_shard__", fail_midway)
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(later, tmp_path)
    assert_same(weights(load_checkpoint(build(mesh, seed=2), tmp_path)), weights(good))

    save_checkpoint(later, tmp_path)
    assert_same(weights(load_checkpoint(build(mesh, seed=2), tmp_path)), weights(later))
    assert len(list(tmp_path.glob("parts-*"))) == 1
    assert (tmp_path / "notes").is_dir()


def test_a_checkpoint_that_does_not_match_changes_nothing(tmp_path):
    mesh = Mesh({"data": 4})
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        load_checkpoint(build(mesh), tmp_path)
    save_checkpoint(build(mesh), tmp_path)
    wider = build(mesh, width=12)
    before = weights(wider)
    with pytest.raises(LazyTPUError, match="Size mismatch"):
        load_checkpoint(wider, tmp_path)
    assert_same(weights(wider), before)
    assert lazytpu.metrics().fallbacks == {}


def round_trip(folder, saved, fresh):
    save_checkpoint(saved, folder)
    return load_checkpoint(fresh, folder)


def on_device(*values):
    return torch.tensor(values).to(DEVICE)


def described(value):
    """With the type of each container, key and value, and each tensor's device."""
    if isinstance(value, torch.Tensor):
        return value.device, value.dtype, value.shape, value.requires_grad, value.tolist()
    if isinstance(value, dict):
        return type(value), [(repr(key), described(x)) for key, x in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), [*map(described, value)]
    return type(value), value


Pair = collections.namedtuple("Pair", "left right")
X, Y = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])
CHANGED = {
    "grown": lambda x, y: ({"a": 1, "b": {"c": [x, y]}}, {"b": {"c": [x * 0]}}),
    "shrunken": lambda x, y: ({"a": [x]}, {"a": [y, y * 2], "b": 1}),
    "emptied": lambda x, y: ([{}, [], (), {"a": {}}], [{"a": x}, [y], (1,)]),
    "placeholder": lambda x, y: ({"a": x, "b": [{"c": y.long()}], "d": None}, dict(a=None, d=y)),
    "none": lambda x, y: (Pair(x, (y.requires_grad_(), 2)), None),
    "keys": lambda x, y: ({1: x, "1": y, (2, 3): 4, None: 5, "a.b": 6, "a": {"b": 7}}, {1: y * 0}),
    "deque": lambda x, y: (collections.deque([(x, 1)], 5), collections.deque()),
    "counter": lambda x, y: (collections.Counter({3: 2}), collections.Counter({3: 1, 4: 1})),
    "default": lambda x, y: (collections.defaultdict(list, a=[x]), {}),
    "longer": lambda x, y: ({"a": x, "b": [y, x[:0]]}, {"a": x[:0].int(), "b": [x[:1] * 0]}),
    "expanded": lambda x, y: (x, y[:1].expand(2)),
    "one tensor twice": lambda x, y: ([x, y, x], [x * 0] * 3),
    "one list twice": lambda x, y: ([[x], [y], [1], [2]], [[]] * 4),
}


@pytest.mark.parametrize("device", ["cpu", DEVICE])
@pytest.mark.parametrize("case", CHANGED)
def test_a_value_comes_back_as_it_was_saved(tmp_path, case, device):
    saved, fresh = CHANGED[case](X.to(device, copy=True), Y.to(device, copy=True))
    expected = described(saved)
    assert described(round_trip(tmp_path, {"x": saved}, {"x": fresh})["x"]) == expected


def test_containers_and_tensors_are_filled_in_place(tmp_path):
    losses, total = [], on_device(0.0)
    groups = collections.defaultdict(lambda: 7)
    saved = {"losses": [0.5], "sums": {"all": on_device(3.0)}, "groups": groups | {"a": 1}}
    round_trip(tmp_path, saved, {"losses": losses, "sums": {"all": total}, "groups": groups})
    assert (losses, total.item(), groups["a"], groups["b"]) == ([0.5], 3, 1, 7)


def test_a_state_gains_the_values_that_it_lacks_but_no_optimizer(tmp_path):
    saved = build(None) | {"best": {"loss": on_device(0.5)}}
    loaded = round_trip(tmp_path, saved, {"model": build(None, seed=1)["model"]})
    assert [*loaded] == ["model", "step", "best"] and loaded["best"]["loss"].item() == 0.5


def test_the_best_weights_do_not_overwrite_the_model_that_they_alias(tmp_path):
    model, best, fresh = (nn.Linear(2, 2).to(DEVICE) for _ in range(3))
    saved = {"best": best.state_dict(), "model": model, "bias": model.bias}
    state = {"best": fresh.state_dict(), "model": fresh, "bias": fresh.bias}
    round_trip(tmp_path, saved, state)
    assert_same([state["best"], fresh.state_dict()], [best.state_dict(), model.state_dict()])
    assert state["bias"] is fresh.bias


class Noting(nn.Sequential):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def test_state_that_is_made_on_first_use(tmp_path):
    def fresh():
        model = Noting(nn.LazyLinear(2))
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
        return {"parts": [model, {"optimizer": optimizer}], "schedule": schedule}

    def step(state):
        def loss():
            model.zero_grad()
            (value := model(torch.eye(3)).cos().sum()).backward()
            return value

        model, rest = state["parts"]
        rest["optimizer"].step(loss)
        return model[0].weight

    saved, resumed = fresh(), fresh()
    model = resumed["parts"][0]
    step(saved)
    saved["parts"][0].notes = {7: [X]}
    saved["schedule"].milestones[9] = 2
    round_trip(tmp_path, saved, resumed)
    assert_same(model.notes, {7: [X]})
    assert resumed["parts"][0] is model and resumed["schedule"].milestones == {5: 1, 9: 2}
    assert_same(step(resumed), step(saved), rtol=0, atol=0)


def test_optimizer_state_goes_by_name(tmp_path):
    model, fresh = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    model(X).sum().backward()
    (optimizer := torch.optim.Adam(model.parameters())).step()
    backwards = torch.optim.Adam([*fresh.parameters()][::-1])
    saved = {
        "model": torch.compile(model, backend="eager"),
        "other": nn.ReLU(),
        "optimizer": optimizer,
    }
    round_trip(tmp_path, saved, {"model": fresh, "optimizer": backwards})
    states = [optimizer.state[x] for x in model.parameters()]
    assert_same([backwards.state[x] for x in fresh.parameters()], states)


def with_two_groups():
    return torch.optim.SGD([{"params": [torch.ones(1)]}, {"params": [torch.ones(1)]}])


@pytest.mark.parametrize(
    "saved, fresh, named",
    [
        (nn.Linear(2, 2), nn.Linear(2, 2, bias=False), "has 'x.bias'"),
        (nn.Linear(2, 2, bias=False), nn.Linear(2, 2), "lacks 'x.bias'"),
        (nn.Linear(2, 2), nn.Linear(2, 2, device="meta"), "'x.weight' is on the meta"),
        ([nn.ReLU()], [], "'x.0' is the state of a ReLU"),
        (None, nn.ReLU(), "'x' is not a state dict"),
        (with_two_groups(), torch.optim.SGD([torch.ones(1)]), "'x.param_groups' has 2"),
        ({"a": X}, {"a": torch.zeros(3)}, "Size mismatch for 'x.a'"),
        (X / 4, torch.tensor([0, 0]), "Type mismatch for 'x'"),
        (X.double(), torch.zeros(2), "Type mismatch for 'x'"),
    ],
)
def test_what_cannot_be_restored_is_named_before_any_change(tmp_path, saved, fresh, named):
    state = {"first": torch.zeros(2), "log": [], "x": fresh}
    with pytest.raises(LazyTPUError, match=named):
        round_trip(tmp_path, {"first": X, "log": [1], "x": saved}, state)
    assert (state["first"].tolist(), state["log"]) == ([0, 0], [])


def test_a_checkpoint_without_an_outline_is_restored_whole(tmp_path):
    """Format 1, like PyTorch's own, has only the leaves' names."""
    saved = {"x": {"best": {"top": 0.9}, "log": [{}, {"a": X}, Y], "at": {1: 2, 3: 4}, "no": {}}}
    dcp.save(saved | {"step": 3}, checkpoint_id=tmp_path)
    state = {"x": {"best": {}, "log": [], "at": {1: 0}, "no": {}, "gone": 1}, "none": nn.ReLU()}
    load_checkpoint(state, tmp_path)
    assert_same([state["x"], state["step"]], [saved["x"], 3])


def test_a_late_error_comes_before_any_file_is_touched(tmp_path):
    failed = on_device(1.0)[on_device(5)]
    with pytest.raises(IndexError):
        save_checkpoint({"x": failed}, tmp_path / "new")
    with pytest.raises(LazyTPUError, match=r"cannot save 'x\.f'"):
        save_checkpoint({"x": {"f": lambda: 0}}, tmp_path / "new")
    assert not any(tmp_path.iterdir())


def test_files_of_others_are_kept(tmp_path):
    save_checkpoint({"step": 1}, tmp_path)
    (old,) = tmp_path.glob("parts-*")
    (old / "notes").write_text("mine")
    save_checkpoint({"step": 2}, tmp_path)
    assert [file.name for file in old.iterdir()] == ["notes"]
    (old / ".metadata").write_text("mine")
    with pytest.raises(LazyTPUError, match="not a checkpoint's"):
        save_checkpoint({"step": 3}, old)
    assert (old / ".metadata").read_text() == "mine"


def test_saves_at_the_same_time_leave_a_whole_checkpoint(tmp_path):
    def save_and_load(number):
        return round_trip(tmp_path, {"a": X * number, "b": number}, {})

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for state in pool.map(save_and_load, range(12)):
            assert_same(state["a"], X * state["b"])
