"""Saves that return while they write. `test_hosts.py` and `distributed/` have several processes."""

import contextlib
import errno
import threading
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.staging import DefaultStager

import lazytpu
from lazytpu.errors import LazyTPUError
from lazytpu.parallel import fully_shard, load_checkpoint, save_checkpoint, staging
from tests import forked
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled",
    "ignore:Detected an existing checkpoint",
    "ignore:Ignoring pin_memory",
)

SAVERS = {
    "ours": lambda state, path: save_checkpoint(state, path, wait=False),
    "async_save": lambda state, path: dcp.async_save(state, checkpoint_id=path),
    "its writer": lambda state, path: dcp.async_save(
        state, storage_writer=dcp.FileSystemWriter(path)
    ),
    "its stager": lambda state, path: (
        dcp.async_save(state, checkpoint_id=path, async_stager=DefaultStager()).upload_completion
    ),
}
FAILURES = LazyTPUError, dcp.CheckpointException


@contextlib.contextmanager
def held_back():
    """No data is written until the block ends."""
    released, write = threading.Event(), filesystem._write_files_from_queue

    def write_later(**arguments):
        assert released.wait(60)
        write(**arguments)

    with mock.patch.object(filesystem, "_write_files_from_queue", write_later):
        try:
            yield
        finally:
            released.set()


def full_disk():
    """It fills up once the files have been opened."""
    error = OSError(errno.ENOSPC, "No space left on device")
    return mock.patch.object(filesystem, "_write_item", side_effect=error)


def training(device, mesh=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4, bias=False))
    model = fully_shard(model, mesh) if mesh else model.to(device)
    optimizer, x = (
        torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3),
        torch.randn(8, 4).to(device),
    )

    def step():
        model(x).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def tensors_of(model, optimizer):
    moments = {
        f"{i}/{k}": x for i, each in enumerate(optimizer.state.values()) for k, x in each.items()
    }
    return {**model.state_dict(), **moments, "column": model[0].weight.detach()[:, 1]}


def loaded(path, like):
    found = {name: torch.empty_like(x) for name, x in like.items()}
    dcp.load(found, checkpoint_id=path)
    return found


@pytest.mark.parametrize(
    "saver, way",
    [(saver, "pending") for saver in SAVERS]
    + [(saver, way) for saver in ("ours", "async_save") for way in ("mesh", "jit", "pieces")],
)
def test_it_saves_the_state_at_the_call(tmp_path, request, monkeypatch, saver, way):
    monkeypatch.setattr(staging, "_LARGE_BYTES", 64)
    if way == "pieces":
        request.getfixturevalue("cut_everywhere")
    *ours, step = training(DEVICE, lazytpu.Mesh({"data": 4}) if way == "mesh" else None)
    *oracle, step_on_cpu = training("cpu")
    step = lazytpu.jit(step) if way == "jit" else step
    for _ in range(5):
        lazytpu.mark_step()
        step(), step_on_cpu()
    assert way != "jit" or lazytpu.metrics().replays
    with held_back():
        future = SAVERS[saver](tensors_of(*ours), tmp_path)
        step(), lazytpu.mark_step(wait=True)
        assert not future.done()
    future.result()
    expected = tensors_of(*oracle)
    assert_same(loaded(tmp_path, expected), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("saver", ["ours", "async_save"])
def test_large_tensors_of_any_layout(tmp_path, saver):
    def kinds(x):
        z = torch.complex(x, x + 1)
        own = {"half": x.bfloat16(), "bool": x > 0, "transposed": x.T.clone(), "conj": z.conj()}
        return own | {"x": x, "rows": x[1:], "view": x.T, "bits": x.view(torch.int32)}

    x = torch.randn(600, 500)
    SAVERS[saver](kinds(x.to(DEVICE)), tmp_path).result()
    assert_same(load_checkpoint({}, tmp_path), kinds(x))


def test_memory_is_used_again_only_once_its_save_has_ended():
    def stage():
        with staging.staged() as copies:
            return copies.copy(x)

    x = torch.ones(2**17).to(DEVICE)
    first = stage()
    address, part = first.data_ptr(), first[:2]
    del first
    x += 1
    lazytpu.mark_step()
    second = stage()
    assert (part.tolist(), second[-1].item()) == ([1, 1], 2)
    del part
    assert [len(x) for x in staging._spare.values()] == [1]
    assert stage().data_ptr() == address


def test_modules_optimizers_and_plain_values_are_copied_too(tmp_path, monkeypatch):
    model, optimizer, step = training(DEVICE)
    step()
    state, before = {"model": model, "optimizer": optimizer, "seen": [1]}, model[0].weight.cpu()
    monkeypatch.chdir(tmp_path)
    with held_back():
        save_checkpoint(state, "run", wait=False)
        monkeypatch.chdir("/")
        step(), state["seen"].append(2)
    load_checkpoint(state, tmp_path / "run")
    assert_same([model[0].weight, state["seen"]], [before, [1]])
    assert optimizer.state[model[0].weight]["step"] == 1


@pytest.mark.parametrize("saver", ["ours", "async_save"])
def test_the_writer_leaves_the_device_alone(tmp_path, saver):
    x = torch.ones(2**22).to(DEVICE)  # PyTorch would wait for the device after 10 MB
    with held_back():
        future = SAVERS[saver]({"x": x}, tmp_path)
        x += 1
    future.result()
    assert lazytpu.metrics().executions == 0


@pytest.mark.parametrize("saver", SAVERS)
def test_a_pending_error_is_raised_at_the_call(tmp_path, saver):
    x = torch.ones(2).to(DEVICE)
    x[torch.tensor([5]).to(DEVICE)]
    with pytest.raises(IndexError):
        SAVERS[saver]({"x": x}, tmp_path / "new")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("saver", SAVERS)
def test_a_failed_write_is_raised_and_the_last_one_stays(tmp_path, saver):
    x = torch.arange(4.0)
    SAVERS[saver]({"x": x.to(DEVICE)}, tmp_path).result()
    with full_disk(), pytest.raises(FAILURES, match="No space left"):
        SAVERS[saver]({"x": x.to(DEVICE) + 1}, tmp_path).result()
    assert_same(loaded(tmp_path, {"x": x}), {"x": x})
    assert len(list(tmp_path.rglob("*.distcp"))) == 1
    SAVERS[saver]({"x": x.to(DEVICE) + 2}, tmp_path).result()
    assert_same(load_checkpoint({}, tmp_path), {"x": x + 2})
    assert len(list(tmp_path.rglob("*.distcp"))) == 1


@pytest.mark.parametrize("next_call", ["load", "blocking save", "background save"])
def test_a_failure_that_nobody_asked_for_is_raised_once_by_the_next_call(tmp_path, next_call):
    save_checkpoint({"step": 1}, tmp_path)
    with full_disk():
        done = threading.Event()
        save_checkpoint({"step": 2}, tmp_path, wait=False).add_done_callback(lambda _: done.set())
        assert done.wait(60)
    with pytest.raises(LazyTPUError, match=r"(?s)No space left.*an earlier save"):
        if next_call == "load":
            load_checkpoint({}, tmp_path)
        else:
            save_checkpoint({"step": 3}, tmp_path, wait=next_call == "blocking save")
    assert load_checkpoint({}, tmp_path) == {"step": 1 if next_call == "load" else 3}


def test_saves_are_written_in_their_order(tmp_path):
    for step in range(5):
        save_checkpoint({"step": step, "x": torch.zeros(10 ** (6 - step))}, tmp_path, wait=False)
    assert load_checkpoint({}, tmp_path)["step"] == 4


@pytest.mark.parametrize(
    "first, then", [("async_save", x) for x in ("ours", "async_save")] + [("ours", "async_save")]
)
def test_a_slow_save_does_not_replace_a_later_one_of_either_kind(tmp_path, first, then):
    x, write = torch.zeros(2).to(DEVICE), filesystem._write_files_from_queue
    save_checkpoint({"x": x}, tmp_path)
    is_first, has_begun, has_ended = iter([True, False]), threading.Event(), threading.Event()

    def write_first_slowly(**arguments):
        if next(is_first):
            has_begun.set()
            has_ended.wait(0.2)
        write(**arguments)

    with mock.patch.object(filesystem, "_write_files_from_queue", write_first_slowly):
        slow = SAVERS[first]({"x": x + 1}, tmp_path)
        assert has_begun.wait(60)
        SAVERS[then]({"x": x + 2}, tmp_path).result()
        has_ended.set()
        slow.result()
    assert_same(load_checkpoint({}, tmp_path), {"x": torch.full((2,), 2.0)})


AT_EXIT = """
import sys, time, torch, lazytpu
import torch.distributed.checkpoint as dcp
from lazytpu.parallel import save_checkpoint

class Slow(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        time.sleep(0.2)
        if "bad" in str(self.path):
            raise OSError(f"no room for {self.path}")
        return super().write_data(plan, planner)

dcp.FileSystemWriter, x = Slow, torch.ones(2).to("lazytpu")
dcp.async_save({"x": x}, storage_writer=Slow(f"{sys.argv[1]}/bad of theirs"))
save_checkpoint({"x": x}, f"{sys.argv[1]}/good", wait=False)
save_checkpoint({"x": x}, f"{sys.argv[1]}/bad of ours", wait=False)
"""


def test_exit_waits_for_the_writes_and_fails_with_them(tmp_path):
    result = forked.run_script(AT_EXIT, tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("a background save failed") == 2, result.stderr
    assert "no room for" in result.stderr
    assert_same(load_checkpoint({}, tmp_path / "good"), {"x": torch.ones(2)})


def test_saving_only_cpu_state_does_not_start_the_device(tmp_path):
    code = """
import sys, torch, lazytpu
from lazytpu.parallel import save_checkpoint
lazytpu.mark_step()
save_checkpoint({"x": torch.ones(2)}, sys.argv[1], wait=False).result()
sys.exit(lazytpu.runtime.client.started())
"""
    result = forked.run_script(code, tmp_path)
    assert result.returncode == 0, result.stderr
