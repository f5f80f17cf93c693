"""What `jit` says of itself, and what it keeps of lazytpu's other promises."""

import gc
import re
import signal
import sys
import time
import typing

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazytpu
from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.parallel import fully_shard, shard_batch
from lazytpu.replay import cache, function
from lazytpu.replay.tracing import natives
from lazytpu.replay.tracing.tracer import observe
from lazytpu.tape.tape import state
from tests.replay.loops import MIDDLE, STEPS, batch, compare, reasons, runs, state_of, training
from tests.support import DEVICE, assert_same


def ones():
    return torch.ones(3).to(DEVICE)


def test_counters_logs_and_prints_happen_on_each_call(capsys):
    calls, log, counts = 0, [], {"a": 0}

    class Doubler:
        runs = 0

        @lazytpu.jit
        def step(self, x, key="a"):
            nonlocal calls
            calls += 1
            self.runs += 1
            counts[key] += 1
            log.append("ran")
            print("ran")
            return x * 2

    doubler = Doubler()
    assert [doubler.step(ones() * i).sum().item() for i in range(12)] == [6 * i for i in range(12)]
    assert calls == len(log) == counts["a"] == doubler.runs == 12
    assert capsys.readouterr().out == "ran\n" * 12
    assert (runs(), lazytpu.metrics().replays) == (3, 9)


def test_explain_counts_replays_and_names_the_line():
    t = training(lazytpu.jit)
    for i in range(12):
        t.model.gain = 1 + (i > 7)
        t.step(*batch(i))
    line = sys._getframe().f_lineno - 1
    told = lazytpu.explain()
    assert "8 of 12 calls replayed" in str(told) and "replayed" in told._repr_html_()
    (change,) = [finding for finding in told.findings if "gain" in "".join(finding.causes)]
    assert change.causes == ("it depends on `t.model.gain`, which changed",)
    assert (change.file, change.line, change.count) == (__file__, line, 1)


@pytest.mark.parametrize("hidden", [lambda x, n: x * n, lambda x, n: x.sin() if n > 1 else x + 1])
def test_the_periodic_check_finds_a_gap_in_the_guards(hidden, monkeypatch):
    monkeypatch.setattr(cache, "FIRST_AUDIT", 4)
    monkeypatch.setattr(natives, "_INERT", (*natives._INERT, bytearray))  # the gap
    cell = bytearray([1])
    step = lazytpu.jit(lambda x: hidden(x, cell[0]))
    for _ in range(9):
        step(ones())
    assert runs() == 4  # one of them was a check
    cell[0] = 2
    with pytest.raises(LazyTPUError, match=rf"test_promises.py:{hidden.__code__.co_firstlineno}"):
        for _ in range(24):
            step(ones())
    assert step(ones()).tolist() == hidden(ones(), 2).tolist()


def test_a_bad_value_is_raised_at_its_line():
    table = torch.arange(4.0).to(DEVICE)

    @lazytpu.jit
    def step(index):
        return table[index] * 2

    for i in range(4):
        assert step(torch.tensor([i]).to(DEVICE)).item() == 2 * i
    with pytest.raises(IndexError, match=r"test_promises.py:\d+ \(`return table\[index\] \* 2`"):
        step(torch.tensor([9]).to(DEVICE)).item()
    assert step(torch.tensor([1]).to(DEVICE)).item() == 2 and runs() == 3


def test_an_error_in_the_function_is_its_own_and_leaves_nothing_behind():
    step, hooks = lazytpu.jit(lambda x, scale: x * (1 / scale)), (sys.gettrace(), sys.getprofile())
    assert [step(ones(), i + 1.0)[0].item() for i in (0, 1, 3, 7)] == [1, 0.5, 0.25, 0.125]
    with pytest.raises(ZeroDivisionError):
        step(ones(), 0.0)
    assert (sys.gettrace(), sys.getprofile()) == hooks and gc.isenabled()
    assert step(ones(), 16.0)[0].item() == 1 / 16 and runs() == 3
    with pytest.raises(TypeError, match="takes a function"):
        lazytpu.jit(3)


def test_a_graph_made_before_a_replay_sees_its_writes():
    w = ones()
    step = lazytpu.jit(lambda: w.add_(1))
    for _ in range(4):
        loss = (ones().requires_grad_() * w).sum()
        step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert runs() == 3


@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g.detach(), lambda g: g[:]])
def test_a_gradient_that_the_caller_keeps_stays_as_it_was(keep):
    w, kept = ones().requires_grad_(), []

    @lazytpu.jit
    def step(x):
        w.grad = None
        (w * x).sum().backward()

    for i in range(12):
        step(ones() * i)
        kept += [keep(w.grad)] if i % 3 == 0 else []
    assert [each[0].item() for each in kept] == [0, 3, 6, 9] and w.grad[0].item() == 11
    assert runs() == 3


def test_a_function_that_cannot_replay_is_seldom_traced(monkeypatch):
    log, traced = [0], []
    monkeypatch.setattr(function, "observe", lambda *args: traced.append(1) or observe(*args))
    step = lazytpu.jit(lambda x: log.append(log[-1] + 1) or x + sum(log) % 2)
    for _ in range(300):
        step(ones())
    assert log == list(range(301)) and runs() == 300 and len(traced) <= 32


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_bad_label_leaves_what_the_plain_function_does(reads_first):
    def loop(wrap):
        t, seen = training(lambda fn: fn), []
        t.model.eval()

        @wrap
        def step(x, y):
            t.optimizer.zero_grad()
            loss = F.cross_entropy(t.model(x), y)
            seen.append(reads_first and loss.item())
            loss.backward()
            t.optimizer.step()

        for i in range(10):
            x, y = batch(i, device="cpu")
            try:
                step(x.to(DEVICE), (y + 9 * (i == 7)).to(DEVICE))
                lazytpu.mark_step(wait=True)
            except IndexError:
                seen.append("error")
        return seen, dict(t.model.state_dict()), t.optimizer.state_dict()

    compare(loop, most_runs=4)


def test_ctrl_c_waits_for_the_whole_step(usual_ctrl_c):
    t, expected = training(lazytpu.jit), training(lambda fn: fn)
    t.model.eval(), expected.model.eval().load_state_dict(t.model.state_dict())
    presses = []
    t.optimizer.register_step_pre_hook(
        lambda *_: signal.raise_signal(presses.pop()) if presses else None
    )
    for i in range(6):
        expected.step(*batch(i))
        lazytpu.mark_step()
        if i != 4:
            t.step(*batch(i))
            continue
        presses.append(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            t.step(*batch(i))
        lazytpu.mark_step()
    torch.testing.assert_close(state_of(t.model), state_of(expected.model), rtol=0, atol=0)
    assert runs() == 4


def test_the_collectors_callbacks_are_no_part_of_the_function():
    gc.callbacks.append(callback := lambda *_: time.perf_counter())
    step = lazytpu.jit(lambda x: sum(x + i for i in range(200)))
    try:
        for _ in range(5):
            step(torch.ones(2).to(DEVICE))
    finally:
        gc.callbacks.remove(callback)
    assert lazytpu.metrics().replays == 2


def test_replays_keep_nothing():
    t, (x, y) = training(lazytpu.jit), batch(0)
    counts = []
    for steps in (10, 50):
        for i in range(steps):
            t.step(x, y, 1 + i / 100)
        lazytpu.mark_step(wait=True)
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 25 and runs() < 6


def test_a_traced_call_may_be_the_first_at_its_size():
    """Its ops then get their types from the formulas of symbolic sizes, which are generated."""
    step = lazytpu.jit(lambda x: x.cumsum(0)[1::2].exp())
    for size in (211, 223, *[227] * 4):
        x = torch.rand(size) / size
        assert_same(step(x.to(DEVICE)), x.cumsum(0)[1::2].exp())
    assert lazytpu.metrics().replays >= 2, reasons()
    assert "<string>" not in str(lazytpu.explain())


def test_on_a_mesh_and_under_autocast():
    mesh = lazytpu.Mesh({"data": 2})

    def loop(wrap):
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        optimizer = torch.optim.SGD(fully_shard(model, mesh).parameters(), 0.1, momentum=0.9)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            with torch.autocast(DEVICE):
                loss = F.cross_entropy(model(x.to(DEVICE)), shard_batch(y, mesh))
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [step(*batch(i, 4, "cpu")) for i in range(12)], state_of(model)

    compare(loop, most_runs=4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_on_a_mesh(reentrant):
    """Placing a gradient ends a segment, while fences hold weights and an unused bias gradient."""
    mesh = lazytpu.Mesh({"data": 2})

    def loop(wrap):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=i % 2) for i in range(4)))
        optimizer = torch.optim.SGD(fully_shard(model, mesh).parameters(), 0.1, momentum=0.9)

        @wrap
        def step(x, y):
            x = model[0](x.to(DEVICE))
            for layer in (model[1], model[2], model[1]):
                x = checkpoint(
                    lambda x, f: F.dropout(f(x).tanh()), x, layer, use_reentrant=reentrant
                )
            (loss := F.cross_entropy(model[3](x), shard_batch(y, mesh))).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return [step(*batch(i, 4, "cpu")) for i in range(12)], state_of(model)

    compare(loop, most_runs=4)


@pytest.mark.parametrize("kind", ["Llama", "Bert"])
def test_a_stock_transformers_model_with_a_mask_that_changes(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 9}
    config = getattr(transformers, f"{kind}Config")(**sizes, num_hidden_layers=1, eos_token_id=1)
    build = {"Llama": "LlamaForCausalLM", "Bert": "BertForMaskedLM"}[kind]

    def loop(wrap):
        model = getattr(transformers, build)(config).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(inputs):
            output = model(**inputs, labels=inputs["input_ids"])
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return output.loss.item()

        losses = []
        for i in range(STEPS):
            mask = torch.tensor([[1, 1, 1, 1], [1, 1, 1, i < MIDDLE or i % 2]])
            inputs = {"input_ids": torch.randint(9, (2, 4)), "attention_mask": mask}
            losses.append(step(transformers.BatchEncoding(inputs).to(DEVICE)))
        return losses, state_of(model)

    compare(loop, most_runs=8)


def test_a_replayed_read_is_reported_at_its_own_line():
    @lazytpu.jit
    def step(x):
        total = x.sum().item()
        return x + total

    for _ in range(8):
        step(ones())
    report = str(lazytpu.explain())
    assert lazytpu.metrics().replays == 5
    places = re.findall(r"(\d+) host reads at test_promises.py:\d+\n +\| total = x.sum", report)
    assert places == ["8"]


@pytest.fixture
def launches_beside_tape(monkeypatch):
    launches, launch = [], barrier.launch_beside_tape

    def counted(step):
        tape = state.tape
        launch(step)
        launches.extend([1] * (state.tape is not tape))

    monkeypatch.setattr(barrier, "launch_beside_tape", counted)
    return launches


ARGUMENTS = {
    "uploaded": lambda x, kept: x.to(DEVICE),
    "pending": lambda x, kept: x.to(DEVICE).double().div_(2).float(),
    "pending, and kept": lambda x, kept: kept.append(x.to(DEVICE) * 2) or kept[-1],
    "beside other work": lambda x, kept: kept.append(x.to(DEVICE).sum()) or x.to(DEVICE),
    "on a mesh": lambda x, kept: shard_batch(x, lazytpu.Mesh({"data": 2})),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_step_is_launched_beside_the_tape(name, launches_beside_tape):
    def loop(wrap):
        w, kept = torch.ones(4).to(DEVICE).requires_grad_(), []
        optimizer = torch.optim.SGD([w], 0.1, momentum=0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := (w * x).sin().sum()).backward()
            optimizer.step()
            return loss

        batches = (batch(i, 4, "cpu")[0] for i in range(12))
        return [step(ARGUMENTS[name](x, kept)) for x in batches], w, w.grad, kept

    compare(loop, most_runs=4)
    assert len(launches_beside_tape) >= 7


def test_a_new_shape_is_traced_only_once_it_has_recurred(monkeypatch):
    traced = []
    monkeypatch.setattr(function, "observe", lambda *args: traced.append(1) or observe(*args))
    step = lazytpu.jit(lambda x: x.shape[0] + 1)
    for size in (1, 1, 1, 2, 3, *range(4, 30), *[4] * 6):
        assert step(torch.ones(size)) == size + 1
    assert (len(traced), lazytpu.metrics().replays) == (4, 0)
    assert [step(torch.ones(4)) for _ in range(3)] == [5] * 3
    assert (len(traced), lazytpu.metrics().replays) == (5, 2)


def test_the_work_after_a_read_is_launched_beside_the_tape(launches_beside_tape):
    def run(wrap):
        w, seen = ones().requires_grad_(), []
        optimizer = torch.optim.Adam([w], lr=0.1)

        @wrap
        def step(x):
            hidden = x * 2
            if (hidden > 0).all():
                hidden += 1
            optimizer.zero_grad()
            (w * hidden).square().sum().backward()
            optimizer.step()
            seen.append(hidden)

        for i in range(30):
            step(ones() * (i + 1) * (-1 if i % 10 == 9 else 1))
        return w.detach(), seen

    assert_same(run(lazytpu.jit), run(lambda step: step))
    assert len(launches_beside_tape) >= 8


def test_a_new_type_elsewhere_does_not_stop_a_replay():
    step = lazytpu.jit(lambda x: typing.cast(typing.Sequence[int], x) + 1)
    for i in range(8):
        assert typing.Sequence[type(f"New{i}", (), {})]
        assert step(ones())[0].item() == 2
    assert lazytpu.metrics().replays == 5


def test_two_functions_that_register_hooks_both_replay():
    w = torch.ones(3).to(DEVICE).requires_grad_()

    def scaled(factor):
        def fn(x):
            (y := w * x).register_hook(lambda gradient: gradient * factor)
            return torch.autograd.grad(y.sum(), w)[0]

        return lazytpu.jit(fn)

    functions, x = [scaled(2), scaled(3)], torch.ones_like(w)
    for _ in range(6):
        lazytpu.reset_metrics()
        found = [fn(x) for fn in functions]
    assert lazytpu.metrics().replays == 2
    assert_same(found, [2 * x, 3 * x])
