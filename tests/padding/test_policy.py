"""When a step is padded, to what, and what explain() says of it."""

import random

import pytest
import torch
from torch import nn

import lazytpu
from lazytpu.diagnostics import journal
from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier, programs
from lazytpu.padding import resizing
from lazytpu.padding.bounds import rounded
from lazytpu.runtime import executables
from lazytpu.tape.tape import Tape, state
from tests.support import DEVICE, assert_same, run_script

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet")


def run(fn, lengths):
    """Says of each step whether it was padded."""
    padded = []
    for length in lengths:
        x = torch.randn(length, 3)
        result = fn(x.to(DEVICE))
        lazytpu.mark_step()
        padded.append(bool(journal.last_launch[-1].note and journal.last_launch[-1].note.values))
        assert_same(result, fn(x), rtol=1e-4, atol=1e-5)
    return padded


def program_for(step):
    target = barrier.executor.target
    return programs.find(step, target, programs.entry_of(step, target))[0]


def centred(x):
    return x - x.mean(0)


def test_a_last_short_batch_stays_exact():
    assert not any(run(centred, [8, 8, 8, 5] * 3))
    assert lazytpu.metrics().compiles == 2


def test_a_third_size_is_padded_and_serves_later_ones():
    assert run(centred, [8, 5, 6, 30, 2, 100, 8]) == [False, False, *[True] * 4, False]
    assert lazytpu.metrics().compiles == 3


def test_a_size_that_stops_changing_gets_the_exact_text(monkeypatch):
    assert run(centred, [5, 6, *[7] * 6])[2:] == [True] * 4 + [False] * 2
    text = journal.last_launch[-1].code.text
    monkeypatch.setenv("LAZYTPU_PADDING", "off")
    programs.forget()
    run(centred, [7])
    assert journal.last_launch[-1].code.text == text


def test_the_poisoning_mode_keeps_a_steady_size_padded(poisoning):
    assert all(run(centred, [7] * 8))


def test_a_few_equal_sizes_among_many_changes_are_chance():
    assert all(run(centred, [5, 6, 7, 8, 5, 9, 6, 7, *[8] * 16])[-16:])
    assert run(centred, [8]) == [False]


def test_sorted_batches_cost_few_compiles():
    run(centred, [length for length in range(10, 40) for _ in range(6)])
    assert lazytpu.metrics().compiles <= 5


def test_models_of_other_sizes_are_other_loops():
    for width in range(3, 7):
        model = nn.Linear(2, width).to(DEVICE)
        model(torch.ones(4, 2).to(DEVICE)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        lazytpu.mark_step()
        assert journal.last_launch[-1].note is None


def test_a_fixed_loop_that_reads_tensors_of_many_sizes_settles():
    weights = [torch.ones(size, 2).to(DEVICE) for size in range(2, 7)]
    for _ in range(4):
        lazytpu.reset_metrics()
        torch._foreach_mul_(weights, 2)
        lazytpu.mark_step()
        sums = [weight.sum().item() for weight in weights]
    assert sums == [32 * size for size in range(2, 7)]
    assert (lazytpu.metrics().compiles, lazytpu.metrics().bytes["upload"]) == (0, 0)


def test_a_few_sizes_in_any_order_are_moved_rather_than_compiled_for():
    tensors = {size: torch.ones(size, 2).to(DEVICE) for size in range(2, 9)}
    for size in [*tensors, *random.Random(0).choices([*tensors], k=30)]:
        torch._foreach_mul_([*tensors.values()], 1)
        lazytpu.mark_step()
        assert tensors[size].sum().item() == 2 * size
    assert lazytpu.metrics().compiles == 4


def test_large_tensors_are_not_moved_to_save_a_small_compile(monkeypatch):
    monkeypatch.setattr(resizing, "seconds", lambda nbytes: 1.0)
    tensors = [torch.ones(size, 5, 2).to(DEVICE) * 1 for size in range(2, 7)]
    lazytpu.mark_step()
    lazytpu.reset_metrics()
    assert [x.sum().item() for x in tensors] == [20, 30, 40, 50, 60]
    assert lazytpu.metrics().bytes["upload"] == 0


def test_a_dimension_too_long_for_int32_stays_exact(monkeypatch):
    monkeypatch.setattr(state, "tape", Tape())
    for extra in range(4):
        state.tape = Tape()
        held = torch.ones(2**31 + extra, dtype=torch.int8, device=DEVICE).amax()
        program = program_for(state.tape.take(False))
    monkeypatch.undo()
    assert held.shape == () and program.padding is None and "2³¹" in program.note.obstacle


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("LAZYTPU_PADDING", "off")
    assert not any(run(centred, range(4, 8)))
    monkeypatch.setenv("LAZYTPU_PADDING", "sometimes")
    x = torch.ones(9).to(DEVICE) + 1
    with pytest.raises(LazyTPUError, match="LAZYTPU_PADDING"):
        lazytpu.mark_step()
    monkeypatch.delenv("LAZYTPU_PADDING")
    assert x.tolist() == [2] * 9


def test_bounds_suit_a_tpu():
    assert [rounded(n, 2, 128) for n in (1, 3, 9, 17, 33, 65, 200)] == [1, 4, 16, 24, 48, 96, 256]
    assert {rounded(n, 8, 128) % 128 for n in range(257, 5000)} == {0}


def test_waste_pays_for_a_tighter_program():
    weight = torch.randn(512, 512).to(DEVICE)
    for length in [2000, 1900, 1800, *range(20, 40)]:
        result = torch.ones(length, 512).to(DEVICE) @ weight
        lazytpu.mark_step()
    assert result.shape == (39, 512)
    assert journal.last_launch[-1].note.values[0].padded_to[0] <= 48
    assert lazytpu.metrics().compiles <= 7


def planned(monkeypatch, shapes):
    """The padding of each step, which has a costly size and a cheap one. Nothing runs."""
    with monkeypatch.context() as patch:
        for rows, few in shapes:
            patch.setattr(state, "tape", Tape())
            x, weight, small = (torch.ones(n, 1024, device=DEVICE) for n in (rows, 1024, few))
            held = (x @ weight).sum() + small[:, 0].sum()
            yield program_for(state.tape.take(False)).padding
            del held


def test_a_cheap_size_has_room_beside_a_tight_one(monkeypatch):
    shapes = [(1100, 2), (1090, 5), (1080, 3), (1085, 14), (1070, 30)]
    assert len({x.choice.bucket for x in planned(monkeypatch, shapes) if x}) == 1


def test_a_minor_saving_takes_long_to_pay_for_a_program(monkeypatch):
    shapes = [(700, 2), (690, 2), (680, 2), *[(580 + i % 9, 2) for i in range(400)]]
    bounds = [max(x.choice.bucket.bounds.values()) for x in planned(monkeypatch, shapes) if x]
    assert bounds[0] == bounds[100] > bounds[-1] == 640


@pytest.mark.parametrize("out_of_memory", [True, False])
def test_a_padded_program_that_is_refused_gives_way(out_of_memory, monkeypatch):
    get = executables.get

    def refuse_padding(key, code):
        if "stablehlo.select" in code.text:
            raise executables.RefusedError("RESOURCE_EXHAUSTED" if out_of_memory else "no")
        return get(key, code)

    monkeypatch.setattr(executables, "get", refuse_padding)
    assert not any(run(lambda x: x.sum(0), range(9, 13)))
    why = "would not fit" if out_of_memory else "XLA refused"
    assert why in " ".join(str(lazytpu.explain()).split())


def test_explain_shows_the_sizes_and_the_waste():
    run(centred, [8, 5, 6, 64])
    (finding,) = (x for x in lazytpu.explain().findings if x.kind == "padded step")
    assert (finding.count, finding.code) == (2, "lazytpu.mark_step()")
    assert "64\N{MULTIPLICATION SIGN}3 padded to 256\N{MULTIPLICATION SIGN}3" in finding.causes[0]
    assert "about 85% of their work" in finding.causes[1]
    assert not any(x.advice for x in lazytpu.explain().findings if x.kind == "recompile")


def test_explain_finds_no_fault_in_a_padded_shape_that_gets_its_own_program():
    run(centred, [8, 5, 6, *[9] * 6])
    findings = [x for x in lazytpu.explain().findings if x.kind == "recompile"]
    assert any("got its own program" in cause for x in findings for cause in x.causes)
    assert not any(x.advice for x in findings)


def test_explain_names_the_op_that_prevents_it():
    def spectrum(x):
        return torch.fft.fft(x, dim=0).abs()

    assert not any(run(spectrum, range(5, 9)))
    (finding,) = (x for x in lazytpu.explain().findings if x.kind == "recompile" and x.advice)
    assert "cannot be padded because of fft_r2c" in finding.causes[-1]
    assert "torch.fft.fft(x, dim=0)" in finding.causes[-1]


def test_explain_blames_a_loop_over_the_length(monkeypatch):
    monkeypatch.setenv("LAZYTPU_COMPILE", "whole")
    run(lambda x: sum((x * 2).unbind()), range(5, 8))
    (finding,) = (x for x in lazytpu.explain().findings if x.kind == "recompile")
    assert "add ran 6 times and now runs 7 times" in finding.causes[-1]
    assert "Each length needs its own program" in finding.advice


def test_a_second_run_compiles_nothing(tmp_path):
    script = """
        import torch, lazytpu
        for length in [5, 9, 7, 300, 20, *[11] * 6]:
            torch.ones(length, 3).to("lazytpu").softmax(0).sum().item()
        print(lazytpu.metrics().compiles, lazytpu.metrics().disk_hits)
    """
    cache = {"LAZYTPU_CACHE_DIR": tmp_path, "LAZYTPU_CACHE_MB": None}
    first, second = (run_script(script, **cache).stdout for _ in range(2))
    assert (first.split(), second.split()) == (["5", "0"], ["0", "5"])
