"""A step that runs in pieces does what the one program would, wherever it is cut."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazytpu
from lazytpu.errors import CompileError, ExecutionError
from lazytpu.execute import in_flight
from lazytpu.parallel import fully_shard, shard_batch, spec_of
from lazytpu.runtime import client, executables, memory
from tests.execute import test_failed_steps as failing
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.usefixtures("cut_everywhere")


def network(dropout=0.0):
    layers = [(nn.Linear(8, 8), nn.Dropout(dropout), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(*(part for layer in layers for part in layer))


def train(model, forward=lambda model, x: model(x), wrap=lambda step: step, rows=(4,) * 4):
    torch.manual_seed(1)
    device, optimizer = next(model.parameters()).device, torch.optim.AdamW(model.parameters(), 0.01)

    @wrap
    def step(x):
        optimizer.zero_grad()
        (loss := forward(model, x).float().square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss.detach()

    losses = [step(torch.randn(count, 8).to(device)).item() for count in rows]
    return losses, [p.detach().cpu() for p in model.parameters()]


def under_autocast(model, x):
    with torch.autocast(DEVICE):
        return model(x)


FORWARDS = {
    "plain": lambda model, x: model(x),
    "autocast": under_autocast,
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "scan": lambda model, x: lazytpu.scan_layers([model, model], x, recompute=True),
    "compiled": lambda model, x: torch.compile(model, backend="lazytpu")(x),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_training_with_dropout_draws_what_the_whole_step_does(name, monkeypatch):
    model = network(dropout=0.5)
    cut = train(copy.deepcopy(model).to(DEVICE), FORWARDS[name])
    assert lazytpu.metrics().executions > 12
    monkeypatch.setenv("LAZYTPU_COMPILE", "whole")
    tolerance = 2e-2 if name == "autocast" else 1e-4
    assert_same(cut, train(model.to(DEVICE), FORWARDS[name]), rtol=tolerance, atol=tolerance)


def test_a_compiled_model_in_pieces_draws_what_the_plain_one_does():
    model = network(dropout=0.5)
    rows = (3, 9, 5, 7, 4, 6)  # which get padded
    ours = train(copy.deepcopy(model).to(DEVICE), FORWARDS["compiled"], rows=rows)
    assert_same(ours, train(model.to(DEVICE), rows=rows), rtol=1e-4, atol=1e-4)


def test_a_replayed_step():
    model, rows = network(), (4,) * 8
    ours = train(copy.deepcopy(model).to(DEVICE), wrap=lazytpu.jit, rows=rows)
    assert lazytpu.metrics().replays, lazytpu.explain()
    assert_same(ours, train(model, rows=rows), rtol=1e-4, atol=1e-5)


def test_changing_sizes_are_padded_and_stop_compiling():
    def rows():
        yield from (3, 9, 5, 7, 4, 11, 6, 10)
        lazytpu.reset_metrics()
        yield from (12, 13, 2)

    ours = train(copy.deepcopy(model := network()).to(DEVICE), rows=rows())
    assert lazytpu.metrics().compiles == 0
    assert_same(ours, train(model, rows=rows()), rtol=1e-4, atol=1e-5)


def test_a_mesh_keeps_its_shardings():
    mesh, model = lazytpu.Mesh({"data": 4}), network()
    sharded = fully_shard(copy.deepcopy(model).to(DEVICE), mesh)
    specs = [spec_of(p) for p in sharded.parameters()]
    ours = train(sharded, lambda model, x: model(shard_batch(x, mesh)))
    assert_same(ours, train(model), rtol=1e-4, atol=1e-5)
    assert [spec_of(p) for p in sharded.parameters()] == specs
    assert [spec_of(p.grad) for p in sharded.parameters()] == specs


@pytest.mark.parametrize("optimizer", ["AdamW", "by hand"])
def test_a_failed_check_stops_the_updates_of_later_pieces(optimizer):
    batches = [failing.BAD_INDEX, None, failing.BAD_LABEL, None]
    failing.assert_skips_as_eager(batches, optimizer=optimizer)


def test_a_failed_check_names_its_own_line():
    table, good, bad = (torch.tensor(x).to(DEVICE) for x in ([1.0, 2.0], [1], [7]))
    total = sum(table[good].cos() for _ in range(6))
    total = total + table.index_select(0, bad)
    with pytest.raises(IndexError, match=r"(?s)index_select.*total = total \+ table"):
        total.sin().exp().item()


def test_outputs_that_are_equal_or_are_inputs_get_buffers_of_their_own():
    x = torch.ones(3).to(DEVICE)
    before, y = x.clone(), x.add_(1).cos().sin().exp()
    twin = y.clone()
    lazytpu.mark_step()
    y.zero_(), x.mul_(5), x.add_(0), x.add_(0)
    assert_same([before, twin, x], [torch.ones(3), torch.full((3,), 2.0).cos().sin().exp(), x])
    assert x.tolist() == [10] * 3


def test_a_refused_piece_loses_only_what_depends_on_its_op(nothing_compiled_yet, monkeypatch):
    compile_code = executables._compile

    def refuse_erfc(code, placement):
        if "chlo.erfc" in code.text:
            raise executables.RefusedError("no")
        return compile_code(code, placement)

    monkeypatch.setattr(executables, "_compile", refuse_erfc)
    early, late, spoiled = (torch.ones(3).to(DEVICE) for _ in range(3))
    for _ in range(8):
        early.add_(1)
    spoiled.add_(early.erfc())
    late.add_(early)
    with pytest.raises(CompileError, match=r"erfc.*spoiled\.add_"):
        lazytpu.mark_step()
    assert [x[0].item() for x in (early, late, spoiled)] == [9, 10, 1]


def test_pieces_that_would_not_fit_together_run_as_one_program(monkeypatch):
    x = torch.ones(2**18).to(DEVICE)
    lazytpu.mark_step(wait=True)
    limit = memory.in_use_and_peak()[0] + 3 * x.nbytes
    monkeypatch.setattr(client.Client, "memory_limit", lambda _: limit)
    total = sum([x * k for k in range(8)])
    lazytpu.reset_metrics()
    assert total.cpu()[0] == 28 and lazytpu.metrics().executions == 1


@pytest.mark.parametrize("at", [0, 1, 2])
@pytest.mark.parametrize(("owner", "name"), [(executables, "results"), (in_flight, "add")])
def test_an_interruption_between_pieces_applies_each_update_once(owner, name, at, monkeypatch):
    tensors = [torch.zeros(2).to(DEVICE) for _ in range(12)]
    for tensor in tensors:
        tensor.add_(1)
    original, calls = getattr(owner, name), iter(range(at if owner is executables else 0, -1, -1))

    def interrupt(*args):
        result = original(*args)
        if next(calls, None) == 0:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, interrupt)
    with pytest.raises(KeyboardInterrupt):
        lazytpu.mark_step()
    assert [tensor.tolist() for tensor in tensors] == [[1, 1]] * 12


def test_a_launch_that_fails_after_a_donation_says_that_the_step_is_lost(monkeypatch):
    tensors, launch = [torch.zeros(2).to(DEVICE) for _ in range(4)], executables.launch
    for tensor in tensors:
        tensor.add_(1)

    def fail(*args):
        raise executables.RefusedError("the chip halted")

    def launch_once(*args):
        patch.setattr(executables, "launch", fail)
        launch(*args)

    with monkeypatch.context() as patch, pytest.raises(ExecutionError, match="chip halted"):
        patch.setattr(executables, "launch", launch_once)
        lazytpu.mark_step()
    with pytest.raises(lazytpu.errors.LazyTPUError, match="chip halted"):
        tensors[0].tolist()
