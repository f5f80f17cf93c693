"""A step that does not fit raises as on CUDA, applies nothing, and can be tried again."""

import copy
import gc
import re

import pytest
import torch
from torch import nn

import lazytpu
from lazytpu.errors import CompileError, LazyTPUError
from lazytpu.parallel import data_parallel, shard_batch
from lazytpu.runtime import buffers, executables
from tests.support import DEVICE, Hungry, assert_same, leave_room

MIB, SMALL, LARGE = 2**20, 8, 4096


def batch(rows, device=DEVICE):
    return Hungry.batch(rows).to(device)


def loss_of(model, rows):
    return model(batch(rows, model.linear.weight.device))


def plain(model, optimizer, rows):
    optimizer.zero_grad()
    loss_of(model, rows).backward()
    optimizer.step()


def zeroing_last(model, optimizer, rows):
    loss_of(model, rows).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def reading_the_loss_first(model, optimizer, rows):
    loss = loss_of(model, rows)
    loss.item()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def reading_before_the_update(model, optimizer, rows):
    (loss := loss_of(model, rows)).backward()
    loss.item()
    optimizer.step()
    optimizer.zero_grad()


def by_hand(model, optimizer, rows):
    gradients = torch.autograd.grad(loss_of(model, rows), [*model.parameters()])
    model.linear.bias.data.mul_(0.5)
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.data = parameter.data - 0.1 * gradient


def pair(make=Hungry):
    models = (host := make()), copy.deepcopy(host).to(DEVICE)
    return [(x, torch.optim.AdamW(x.parameters(), 0.01, eps=1e-3)) for x in models]


def assert_alike(ours, theirs):
    def state(model, optimizer):
        gradients = [p.grad for p in model.parameters()]
        return model.state_dict(), optimizer.state_dict()["state"], gradients

    assert_same(state(*ours), state(*theirs), atol=1e-4, rtol=1e-4)


def run(step, rows, *pairs, barrier=True):
    for model, optimizer in pairs:
        step(model, optimizer, rows)
        if barrier:
            lazytpu.mark_step()


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    leave_room(monkeypatch, 8 * MIB)


@pytest.mark.parametrize(
    ("step", "good_steps"),
    [(plain, 0), (plain, 1), (zeroing_last, 1), (reading_the_loss_first, 0), (by_hand, 1)],
)
def test_nothing_of_the_step_is_applied(step, good_steps):
    theirs, ours = pair()
    run(step, SMALL, *[theirs, ours] * good_steps)
    with pytest.raises(torch.OutOfMemoryError, match="Nothing of the step was applied"):
        run(step, LARGE, ours)
    assert_same(ours[0].state_dict(), theirs[0].state_dict(), atol=1e-4, rtol=1e-4)
    run(step, SMALL, theirs, ours)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("how", ["in pieces", "under jit", "on a mesh", "padded"])
def test_it_holds_with_other_features(how, request):
    theirs, ours = pair()
    step, sizes = plain, [SMALL]
    if how == "in pieces":
        request.getfixturevalue("cut_everywhere")
    elif how == "under jit":
        step, sizes = lazytpu.jit(plain), [SMALL] * 3
    elif how == "on a mesh":
        data_parallel(ours[0], lazytpu.Mesh({"data": 2}))
    else:
        sizes = [9, 10, 11]
    for rows in sizes:
        run(plain, rows, theirs), run(step, rows, ours)
    for _ in range(3 if how == "under jit" else 1):
        with pytest.raises(torch.OutOfMemoryError):
            run(step, LARGE, ours)
    run(plain, SMALL, theirs), run(step, SMALL, ours)
    assert_alike(ours, theirs)


def test_a_replayed_step_that_no_longer_fits(monkeypatch):
    theirs, ours = pair()
    step = lazytpu.jit(lambda x: (ours[0](x).backward(), ours[1].step())[1])
    for _ in range(5):
        run(plain, 512, theirs), ours[1].zero_grad(), step(batch(512))
    assert lazytpu.metrics().replays
    leave_room(monkeypatch, MIB // 2)
    with pytest.raises(torch.OutOfMemoryError):
        ours[1].zero_grad(), step(batch(512))
    theirs[1].zero_grad()
    assert_alike(ours, theirs)


@pytest.mark.parametrize("step", [reading_the_loss_first, reading_before_the_update])
def test_an_earlier_step_that_is_still_pending_is_applied(step):
    theirs, ours = pair()
    run(step, SMALL, theirs, ours, barrier=False)
    with pytest.raises(torch.OutOfMemoryError):
        run(step, LARGE, ours, barrier=False)
    assert_alike(ours, theirs)


def test_what_was_pending_before_the_step_is_kept():
    def prepare(model):
        device = model.linear.weight.device
        nn.init.constant_(model.linear.weight, 0.3)
        model.norm.running_mean.add_(1)
        with torch.no_grad():
            return model.linear(batch(SMALL, device)) / 2

    theirs, ours = pair()
    want, got = prepare(theirs[0]), prepare(ours[0])
    with pytest.raises(torch.OutOfMemoryError):
        run(plain, LARGE, ours)
    assert_same(got, want)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("is_last", [False, True])
def test_accumulated_gradients_are_kept(is_last):
    theirs, ours = pair()
    run(lambda model, _, rows: loss_of(model, rows).backward(), SMALL, theirs, ours)
    loss_of(ours[0], LARGE).backward()
    if is_last:
        ours[1].step(), ours[1].zero_grad()
    with pytest.raises(torch.OutOfMemoryError):
        lazytpu.mark_step()
    assert_alike(ours, theirs)


def test_a_leaf_outside_any_module_loses_the_gradient_that_the_step_made():
    weights = {"scale": torch.ones(4, device=DEVICE, requires_grad=True)}
    x = batch(LARGE)
    ((x @ x.T).sort(0).values[-4:].T * weights["scale"]).sum().backward()
    with pytest.raises(torch.OutOfMemoryError):
        lazytpu.mark_step()
    assert weights["scale"].grad is None


def test_a_gradient_scaler_starts_over():
    theirs, ours = pair()
    scaler = torch.amp.GradScaler(DEVICE, init_scale=256)

    def step(model, optimizer, rows):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, rows)).backward()
        scaler.step(optimizer)
        scaler.update()

    with pytest.raises(torch.OutOfMemoryError):
        run(step, LARGE, ours)
    run(plain, SMALL, theirs), run(step, SMALL, ours)
    assert_alike(ours, theirs)


def test_an_optimizers_state_that_does_not_fit_is_not_left_half_made(monkeypatch):
    _, (model, optimizer) = pair(lambda: nn.Linear(512, 512))
    model(torch.ones(512).to(DEVICE)).sum().backward()
    leave_room(monkeypatch, 3 * MIB // 2)
    before = torch.lazytpu.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step(), lazytpu.mark_step()
    assert not optimizer.state and torch.lazytpu.memory_allocated() == before


def test_the_error_names_the_largest_tensors_and_their_lines_and_holds_no_memory():
    _, ours = pair()
    before = torch.lazytpu.memory_allocated()
    with pytest.raises(CompileError) as caught:
        run(plain, LARGE, ours)
    (text,) = caught.value.args
    assert " out of memory." in text and "CUDA" in text  # what accelerate and Lightning look for
    line = r"support\.py:\d+ \(`largest = "
    assert re.search(rf"64\.0 MiB  f32\[4096, 4096\], from sort at \S+{line}", text)
    assert torch.lazytpu.memory_allocated() - before == ours[0].table.nbytes
    assert not lazytpu.graph()._lowered.graph.nodes


def test_results_of_the_step_say_why_they_have_no_value():
    loss = loss_of(pair()[1][0], LARGE)
    with pytest.raises(torch.OutOfMemoryError):
        loss.item()
    with pytest.raises(LazyTPUError, match=r"no value.*out of memory"):
        loss.item()


def test_an_upload_that_does_not_fit_ends_the_forward_pass_that_it_interrupts(monkeypatch):
    theirs, ours = pair()
    leave_room(monkeypatch, 2 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"upload f32\[524288, 2\].*torch\.ones"):
        ours[0](batch(MIB // 9)) + torch.ones(MIB // 2, 2).to(DEVICE)
    gc.collect()
    room = torch.ones(MIB // 4).to(DEVICE)  # there is none while the first batch is held
    run(plain, SMALL, theirs, ours)
    assert_alike(ours, theirs)
    assert room.sum().item() == MIB // 4


def test_an_upload_to_a_mesh_counts_each_devices_part():
    mesh, rows = lazytpu.Mesh({"data": 4}), torch.ones(4, MIB)
    assert shard_batch(rows, mesh).shape == rows.shape
    with pytest.raises(torch.OutOfMemoryError):
        rows.to(DEVICE)


def test_tensors_in_reference_cycles_are_collected_first():
    before = torch.lazytpu.memory_allocated()
    gc.disable()
    try:
        for _ in range(3):
            cycle = [torch.ones(MIB).to(DEVICE)]
            cycle.append(cycle)
            del cycle
        assert torch.lazytpu.memory_allocated() - before <= 8 * MIB
    finally:
        gc.enable()


def test_a_launch_that_xla_has_no_room_for(monkeypatch):
    def refuse(*_):
        raise executables.RefusedError("RESOURCE_EXHAUSTED: Error allocating device buffer")

    (theirs, ours), launch = pair(), executables.launch
    monkeypatch.setattr(executables, "launch", refuse)
    with pytest.raises(torch.OutOfMemoryError, match="allocating device buffer"):
        run(plain, SMALL, ours)
    monkeypatch.setattr(executables, "launch", launch)
    assert_alike(ours, theirs)


def test_an_upload_that_xla_has_no_room_for(monkeypatch):
    def refuse(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")

    monkeypatch.setattr(buffers, "put", refuse)
    with pytest.raises(torch.OutOfMemoryError, match=r"upload f32\[2\].*trying to allocate"):
        torch.ones(2).to(DEVICE)
