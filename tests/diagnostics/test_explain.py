"""Each planted cause of slowness is reported, at its line."""

import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.diagnostics import journal
from lazytpu.errors import FallbackWarning, PerformanceWarning
from tests.planted import line
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet")

TIMES = "\N{MULTIPLICATION SIGN}"


@torch.library.custom_op("diagnostics_tests::only_on_cpu", mutates_args=(), device_types="cpu")
def only_on_cpu(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def data(*shape, dtype=torch.float32):
    return torch.rand(shape).to(DEVICE, dtype)


def findings(kind):
    return [finding for finding in lazytpu.explain().findings if finding.kind == kind]


def assert_recompiled(number, cause, advice):
    (finding,) = findings("recompile")
    assert (finding.file, finding.line) == (__file__, number)
    assert cause in finding.causes[-1]
    assert advice in finding.advice if advice else not finding.advice
    assert f"test_explain.py:{number}" in str(lazytpu.explain())


def test_a_changed_batch_size_in_a_training_loop(no_padding):
    model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for size in (32, 32, 17):
        x, y = data(size, 6), data(size, 1)
        optimizer.zero_grad()
        prediction = model(x)  # here
        F.mse_loss(prediction, y).backward()
        optimizer.step()
        lazytpu.mark_step()
    assert_recompiled(line(), f"was 32{TIMES}6 and is now 17{TIMES}6 (1 other input", "Pad")


def test_a_changed_dtype():
    scale = data(3)
    for dtype in (torch.float32, torch.bfloat16):
        y = scale.exp()
        y = y * data(3, dtype=dtype)  # here
        lazytpu.mark_step()
    assert_recompiled(line(), "was float32 and is now bfloat16", "one dtype")


def test_a_changed_branch():
    x = data(3)
    for step in range(4):
        y = x * 2
        if step < 2:  # noqa: SIM108
            y = y.sin()  # before
        else:
            y = y.cos()  # here
        y = y + 1
        lazytpu.mark_step()
    cause = f"in place of sin from test_explain.py:{line('before')}, it runs cos"
    assert_recompiled(line(), cause, "torch.where")


@pytest.mark.parametrize(("taken", "cause"), [(0, "no longer runs neg"), (1, "also runs neg")])
def test_a_branch_with_one_side(taken, cause):
    x = data(3)
    for step in range(2):
        y = x
        if step == taken:
            y = -y  # here
        y = y + 1
        lazytpu.mark_step()
    assert_recompiled(line(), cause, "Each path")


def test_a_changed_trip_count():
    for count in (2, 3):
        y = data(3)
        for _ in range(count):
            y = y.tanh()  # here
        lazytpu.mark_step()
    assert_recompiled(line(), "tanh ran 2 times and now runs 3 times", "Fix the count")


def test_a_changed_argument():
    x = data(3, 3)
    for dim in (0, 1):
        _held = x.softmax(dim)  # here
        lazytpu.mark_step()
    assert_recompiled(line(), "had dim=0 and now has dim=1", "built into")


def test_a_changed_slice_of_a_fixed_tensor(no_padding):
    x = data(9, 2)
    for end in (4, 7):
        _held = x[:end].sum(0)  # here
        lazytpu.mark_step()
    assert_recompiled(line(), f"a view passed to sum was 4{TIMES}2 and is now 7{TIMES}2", "Pad")


def test_a_changed_size_of_a_new_tensor(no_padding):
    for size in (4, 7):
        _held = torch.ones(size, device=DEVICE).sum()  # here
        lazytpu.mark_step()
    assert_recompiled(line(), "the result of ones was 4 and is now 7", "Pad")


def test_an_offset_that_starts_to_move_needs_no_fix():
    x = data(9)
    for start in range(4):
        _held = x[start : start + 2].sum()  # here
        lazytpu.mark_step()
    assert_recompiled(line(), "the offset of a view was 0 and is now 1", None)


def test_a_number_of_a_decomposition_that_starts_to_move():
    x = data(4, 4)
    for limit in (0.5, 0.7):
        _held = torch.renorm(x, 2, 0, limit)  # here
        lazytpu.mark_step()
    assert_recompiled(line(), "maxnorm of renorm was 0.5 and is now 0.7", None)


def test_a_number_that_a_decomposition_branches_on():
    x = data(4, 4)
    for beta in (0.0, 0.5):
        _held = torch.addr(x, x[0], x[1], beta=beta)  # here
        lazytpu.mark_step()
    assert_recompiled(line(), "had beta=0.0 and now has beta=0.5", "Keep it fixed")


def test_another_tensor_held_at_the_barrier():
    x, kept = data(3), []
    for step in range(2):
        hidden = x.exp()  # here
        kept += [hidden.sum(), hidden] if step else [hidden.sum()]
        del hidden
        lazytpu.mark_step()
    assert_recompiled(line(), "the result of exp is now held", "del")


def test_a_changed_sharding():
    mesh = lazytpu.Mesh({"data": 1})
    for step in range(2):
        x = lazytpu.shard(data(4), mesh, ["data"]) if step else data(4)
        _held = x.exp()  # here
        lazytpu.mark_step()
    assert_recompiled(line(), "was on one device and is now", "Shard")


@pytest.mark.parametrize("make", [torch.optim.Adam, lambda p: torch.optim.SGD(p, 0.1, 0.9)])
def test_a_sound_loop_needs_no_fix(make):
    model = nn.Linear(3, 2, device=DEVICE)
    optimizer = make(model.parameters())
    with warnings.catch_warnings(action="error", category=PerformanceWarning):
        for _ in range(12):
            optimizer.zero_grad()
            model(data(4, 3)).square().mean().backward()
            optimizer.step()
            lazytpu.mark_step()
    assert findings("recompile")
    assert str(lazytpu.explain()).endswith("Nothing needs fixing.")


def test_another_part_of_the_program_is_no_recompile():
    _held = data(3).sin()
    lazytpu.mark_step()  # first
    _held = data(5).sin()
    lazytpu.mark_step()  # second
    assert {f.line for f in findings("compile")} == {line("first"), line("second")}
    assert not findings("recompile")


def test_host_reads_are_grouped_by_line():
    x = data(3)
    for _ in range(4):
        loss = x.sum()
        loss.item()  # early
        lazytpu.mark_step()
        loss.item()  # late
    reads = {finding.line: finding for finding in findings("host read")}
    early, late = reads.pop(line("early")), reads.pop(line("late"))
    assert (early.count, late.count, reads) == (4, 4, {})
    assert "launched the pending work" in early.causes[0] and "mark_step()" in early.advice
    assert "waited" in late.causes[0] and "loss.item()" in late.code


def test_a_fallback_is_not_also_a_host_read():
    x = data(3)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        for _ in range(3):
            only_on_cpu(x * 2)  # here
    (finding,) = findings("fallback")
    assert (finding.file, finding.line, finding.count) == (__file__, line(), 3)
    assert "only_on_cpu" in finding.causes[0] and "no lowering" in finding.causes[0]
    assert not findings("host read")


def test_a_loop_that_keeps_recompiling_warns_once(no_padding):
    with pytest.warns(PerformanceWarning) as caught:
        for size in range(3, 27, 3):
            y = data(size).exp()  # here
            y.sum().item()
            y = y.log()
            lazytpu.mark_step()
    (warning,) = caught
    assert warning.filename == __file__
    assert f"was 15 and is now 18, at test_explain.py:{line()}" in str(warning.message)


def test_a_costly_finding_is_not_hidden_by_cheap_ones_that_have_advice():
    x = data(1)
    for index in range(20):
        exec(compile("for _ in 'ab': x.item()", f"script{index}.py", "exec"), {"x": x})
    _held = x.erfc()
    lazytpu.mark_step()  # here
    text = str(lazytpu.explain())
    assert f"1 compile at test_explain.py:{line()}" in text
    assert "And 9 more (18 host reads)" in text


def test_history_is_bounded_and_the_costliest_fit_one_screen():
    x = data(1)
    for index in range(journal.MOST_TALLIES + 50):
        exec(compile("x.item(); x.item()", f"script{index}.py", "exec"), {"x": x})
    explanation = lazytpu.explain()
    assert len(explanation.findings) == journal.MOST_TALLIES
    costs = [finding.seconds for finding in explanation.findings]
    assert costs == sorted(costs, reverse=True)
    assert len(str(explanation).splitlines()) <= 40
    for phase in ("recording", "lowering", "compiling", "transfers", "waiting"):
        assert phase in str(explanation) and phase in explanation._repr_html_()
    lazytpu.reset_metrics()
    assert not lazytpu.explain().findings


def test_history_keeps_no_model_or_buffer_alive():
    model = nn.Linear(3, 3).to(DEVICE)
    for size in (2, 5):
        model(data(size, 3)).sum().item()
    _kept = lazytpu.explain(), lazytpu.last_graph()
    watched = [weakref.ref(x) for x in (model, model.weight._ref[0].buffer)]
    del model
    gc.collect()
    assert [ref() for ref in watched] == [None, None]


def test_phases_are_ranges_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        data(3).erf().cpu()
    phases = {f"lazytpu::{name}" for name in ("lowering", "compiling", "executing", "waiting")}
    assert phases <= {event.name for event in profile.events()}
