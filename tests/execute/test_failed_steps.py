"""A step whose check fails leaves what eager PyTorch leaves, which raises at the bad call."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.execute import in_flight
from lazytpu.runtime import executables
from tests.support import DEVICE, assert_same

BAD_INDEX, BAD_LABEL = "index", "label"


class Rebinding(torch.optim.Optimizer):
    """It counts in Python, and replaces tensors in place of writing to them."""

    def __init__(self, params):
        super().__init__(params, {"taken": 0})

    def step(self):
        for group in self.param_groups:
            group["taken"] += 1
            for p in group["params"]:
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                state["mean"] = 0.5 * state.get("mean", 0) + p.grad
                p.data = p.data - 0.1 * state["mean"] / state["step"]


class ByHand:
    def __init__(self, params):
        self.params = list(params)
        self.averages = [p.detach().clone() for p in self.params]
        self.decayed = torch.zeros(3).to(self.params[0].device)
        self.last = [torch.zeros_like(p) for p in self.params]

    def zero_grad(self):
        for p in self.params:
            p.grad = None

    @torch.no_grad()
    def step(self):
        for p, average, last in zip(self.params, self.averages, self.last, strict=True):
            p.view(-1).mul_(0.9)
            p -= 0.1 * p.grad
            p[0] += 0.01
            average.mul_(0.5).add_(p, alpha=0.5)
            last.copy_(p)
        self.decayed.data = 0.5 * self.decayed + self.params[-1]

    def state_dict(self):
        return [self.averages, self.last, self.decayed]


OPTIMIZERS = {
    "AdamW": lambda params: torch.optim.AdamW(params, 0.1, eps=1e-3),
    "fused Adam": lambda params: torch.optim.Adam(params, 0.1, eps=1e-3, fused=True),
    "single-tensor NAdam": lambda params: torch.optim.NAdam(params, 0.1, eps=1e-3, foreach=False),
    "foreach SGD": lambda params: torch.optim.SGD(params, 0.1, 0.9, weight_decay=0.1),
    "rebinding": Rebinding,
    "by hand": ByHand,
}


class Training:
    def __init__(self, device, optimizer="AdamW"):
        torch.manual_seed(0)
        layers = nn.Embedding(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.device, self.model = device, nn.Sequential(*layers).to(device)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())

    def loss(self, number, bad=None, rows=4):
        x, y = (torch.arange(rows) * 3 + number) % 8, (torch.arange(rows) + number) % 3
        x[1], y[2] = 9 if bad == BAD_INDEX else x[1], 5 if bad == BAD_LABEL else y[2]
        return F.cross_entropy(self.model(x.to(self.device)), y.to(self.device))

    def step(self, number, bad=None, rows=4):
        self.optimizer.zero_grad()
        self.loss(number, bad, rows).backward()
        self.optimizer.step()

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()])


def skipping(training, batches, step=Training.step):
    """The state after each batch that raises, and at the end."""
    states = []
    for number, bad in enumerate(batches):
        try:
            step(training, number, bad)
            lazytpu.mark_step(wait=True)
        except IndexError:
            states.append(training.state())
    return [*states, training.state()]


def assert_skips_as_eager(batches, step=Training.step, optimizer="AdamW"):
    ours, eager = (skipping(Training(x, optimizer), batches, step) for x in (DEVICE, "cpu"))
    assert_same(ours, eager, rtol=1e-4, atol=1e-5)


@pytest.fixture
def slow_device(monkeypatch):
    """No step is seen to be done before it is waited for."""
    monkeypatch.setattr(in_flight, "look", lambda: None)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_skipping_bad_batches_gives_eagers_state(optimizer, tpu_lint):
    batches = [BAD_INDEX, None, BAD_LABEL, None, BAD_INDEX, None]
    assert_skips_as_eager(batches, optimizer=optimizer)


@pytest.mark.parametrize("optimizer", ["AdamW", "by hand"])
def test_a_barrier_between_backward_and_the_update(optimizer, slow_device):
    def step(training, number, bad):
        training.optimizer.zero_grad()
        training.loss(number, bad).backward()
        lazytpu.mark_step()
        training.optimizer.step()

    assert_skips_as_eager([None, BAD_LABEL, None], step, optimizer)


def test_updates_that_are_pending_when_the_error_is_raised_are_dropped(slow_device):
    def step(training, number, bad):
        training.optimizer.zero_grad()
        loss = training.loss(number, bad)
        loss.backward()
        lazytpu.mark_step()
        training.optimizer.step()
        loss.item()

    assert_skips_as_eager([None, BAD_INDEX, None], step)


def test_gradients_pass_through_a_step_that_updates_nothing(slow_device):
    def run(device):
        weight = torch.ones(3).to(device)
        with contextlib.suppress(IndexError):
            picked = weight[torch.tensor([7]).to(device)]
            lazytpu.mark_step()
            doubled = picked * 2
            lazytpu.mark_step()
            weight += doubled
            lazytpu.mark_step(wait=True)
        return weight

    assert_same(run(DEVICE), run("cpu"))


@pytest.mark.parametrize("batches", [[BAD_LABEL, None, None], [None, BAD_INDEX, None]])
def test_a_bad_micro_batch_adds_nothing_to_the_gradients(batches):
    def step(training, number, bad):
        training.loss(number, bad).backward()
        if number == 2:
            training.optimizer.step()

    assert_skips_as_eager(batches, step)


def test_what_comes_before_the_bad_call_in_its_step_is_kept():
    def run(device):
        training = Training(device)
        with pytest.raises(IndexError):
            training.step(0)
            training.step(1, BAD_LABEL)
            lazytpu.mark_step(wait=True)
        return training.state()

    assert_same(run(DEVICE), run("cpu"), rtol=1e-4, atol=1e-5)


def launch_all(training, batches):
    """With no wait, so that the error comes out of a later batch's barrier."""
    errors = []
    for number, bad in enumerate(batches):
        try:
            training.step(number, bad)
            lazytpu.mark_step()
        except IndexError as error:
            errors.append(error)
    return errors


def test_later_steps_that_do_not_depend_on_the_bad_one_are_applied(slow_device):
    ours, eager = Training(DEVICE, "foreach SGD"), Training("cpu", "foreach SGD")
    batches = [None, BAD_LABEL, None, None, None]
    assert len(launch_all(ours, batches)) == len(launch_all(eager, batches)) == 1
    assert_same(ours.state(), eager.state(), rtol=1e-4, atol=1e-5)


def test_a_step_count_is_put_right_before_the_next_step_if_the_bad_one_is_done(monkeypatch):
    ours, eager = Training(DEVICE), Training("cpu")
    batches = [None, BAD_LABEL, None, None]
    launch_all(eager, batches)
    ours.model.register_forward_hook(lambda *_: in_flight.wait())
    finish_old = in_flight.finish_old

    def finish_without_looking():
        with monkeypatch.context() as patch:
            patch.setattr(in_flight, "look", lambda: None)
            finish_old()

    monkeypatch.setattr(in_flight, "finish_old", finish_without_looking)
    assert len(launch_all(ours, batches)) == 1
    assert_same(ours.state(), eager.state(), rtol=1e-4, atol=1e-5)


def test_later_steps_that_counted_the_bad_one_are_dropped_and_the_error_says_so(slow_device):
    ours, eager = Training(DEVICE), Training("cpu")
    (error,) = launch_all(ours, [None, BAD_INDEX, None, None, None])
    assert "2 later steps" in error.__notes__[0]
    for number in (0, 4):
        eager.step(number)
    assert_same(ours.state(), eager.state(), rtol=1e-4, atol=1e-5)


WRITES = {
    "slice": lambda cache, new, at: cache[:, 2:3].copy_(new),
    "index_copy_": lambda cache, new, at: cache.index_copy_(1, at, new),
    "index_put_": lambda cache, new, at: cache.__setitem__((slice(None), at), new),
    "transposed": lambda cache, new, at: cache.transpose(0, 1)[5].add_(new[:, 0]),
}


@pytest.mark.optimized
@pytest.mark.parametrize("name", WRITES)
def test_a_cache_is_still_written_in_place(name):
    cache, table = torch.ones(8, 512, 16).to(DEVICE), torch.full((4, 16), 5.0).to(DEVICE)
    tokens, at = torch.full((8, 1), 4).to(DEVICE), torch.tensor([2]).to(DEVICE)
    WRITES[name](cache, F.embedding(tokens, table), at)
    total = cache.sum()
    sizes = executables.compile_code(lazytpu.graph()._code).get_compiled_memory_stats()
    assert sizes.alias_size_in_bytes == cache.nbytes > 4 * sizes.temp_size_in_bytes
    assert "tensor<8x512x16xi1>" not in lazytpu.graph().stablehlo()
    with pytest.raises(IndexError):
        total.item()
    assert cache.cpu().unique().tolist() == [1]


def test_a_write_of_a_value_from_before_the_bad_call_is_not_made():
    first, second, table = (torch.ones(2).to(DEVICE) for _ in range(3))
    doubled = table * 2
    first.copy_(doubled)
    table[torch.tensor([2]).to(DEVICE)]
    second.copy_(doubled)
    first.add_(1)
    with pytest.raises(IndexError):
        lazytpu.mark_step(wait=True)
    assert [x.tolist() for x in (first, second, doubled)] == [[2, 2], [1, 1], [2, 2]]


def test_a_write_with_a_bad_index_of_its_own_is_not_made():
    x = torch.zeros(3).to(DEVICE)
    x[torch.tensor([5, 0]).to(DEVICE)] = 1.0
    with pytest.raises(IndexError):
        x.cpu()
    assert x.tolist() == [0, 0, 0]


def test_a_check_inside_a_loop():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.ones(3))

        def forward(self, x, index):
            return x * self.table[index]

    layers = nn.ModuleList([Lookup(), Lookup()]).to(DEVICE)
    optimizer = torch.optim.AdamW(layers.parameters())
    x, index = torch.ones(2).to(DEVICE), torch.tensor([0, 3]).to(DEVICE)
    lazytpu.scan_layers(layers, x, index).sum().backward()
    optimizer.step()
    with pytest.raises(IndexError):
        lazytpu.mark_step(wait=True)
    assert [p.tolist() for p in layers.parameters()] == [[1, 1, 1]] * 2
    assert not optimizer.state


def test_a_check_inside_a_compiled_region():
    def step(training, number, bad):
        if training.device == DEVICE and not number:
            training.model.compile()
        training.step(number, bad)

    assert_skips_as_eager([None, BAD_INDEX, BAD_LABEL, None], step)


def test_a_padded_step(poisoning):
    def step(training, number, bad):
        training.step(number, bad, rows=5 + number)

    assert_skips_as_eager([None, BAD_INDEX, None], step)


def test_a_step_on_a_mesh(slow_device):
    def step(training, number, bad):
        if training.device == DEVICE and not number:
            lazytpu.shard(training.model[0].weight, lazytpu.Mesh({"data": 4}), ("data", None))
        training.optimizer.zero_grad()
        training.loss(number, bad).backward()
        lazytpu.mark_step()
        training.optimizer.step()

    assert_skips_as_eager([None, BAD_LABEL, None], step)


def test_a_replayed_step():
    def run(device):
        training = Training(device)

        def step(x, y):
            training.optimizer.zero_grad()
            F.cross_entropy(training.model(x), y).backward()
            training.optimizer.step()

        step = lazytpu.jit(step) if device == DEVICE else step
        for number in range(8):
            x, y = torch.arange(4) + 9 * (number == 5), torch.arange(4) % 3
            with contextlib.suppress(IndexError):
                step(x.to(device), y.to(device))
                lazytpu.mark_step(wait=True)
        return training.state()

    assert_same(run(DEVICE), run("cpu"), rtol=1e-4, atol=1e-5)
    assert lazytpu.metrics().replays
