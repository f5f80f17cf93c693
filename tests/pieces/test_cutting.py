"""Which steps are cut, and that their compiles follow the amount of distinct code."""

import random
from unittest import mock

import pytest
import torch
from torch import nn

import lazytpu
from lazytpu.errors import LazyTPUError
from lazytpu.runtime import executables
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet")


def counts(work):
    """The compiles and the executions of a step."""
    before = lazytpu.metrics()
    result = work()
    lazytpu.mark_step()
    after = lazytpu.metrics()
    del result
    return after.compiles - before.compiles, after.executions - before.executions


def recurrence(x, turns):
    x = x.exp()
    for turn in range(turns):
        x = (x * (1 + turn / 64)).sin() + x.cos().abs().sqrt()
    return x.sum()


def trainer(layers, make_optimizer=torch.optim.AdamW, width=4):
    blocks = [(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(layers)]
    model = nn.Sequential(*(part for block in blocks for part in block)).to(DEVICE)
    optimizer = make_optimizer(model.parameters())

    def step():
        model(torch.ones(2, width).to(DEVICE)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def test_another_number_of_turns_compiles_nothing():
    x = torch.linspace(0, 1, 5).to(DEVICE)
    assert counts(lambda: recurrence(x, 30)) == (3, 32)
    for turns in (31, 200, 25):
        assert counts(lambda: recurrence(x, turns)) == (0, turns + 2)  # noqa: B023
    assert_same(recurrence(x, 40), recurrence(x.cpu(), 40), rtol=1e-3, atol=1e-3)


def test_more_layers_compile_nothing():
    compiles, executions = counts(trainer(24))
    assert 1 < compiles <= 8 < executions
    assert counts(trainer(48))[0] == 0


def test_a_first_step_shares_its_pieces_with_the_second():
    step = trainer(96, lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9))
    counts(step)
    with mock.patch.object(executables, "_compile", wraps=executables._compile) as compiler:
        counts(step)
    assert not any("dot_general" in call.args[0].text for call in compiler.call_args_list)
    assert counts(step)[0] == 0


def test_a_small_step_is_one_program_from_the_start():
    step = trainer(3, lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9))
    assert [counts(step) for _ in range(4)] == [(1, 1), (1, 1), (0, 1), (0, 1)]


def test_steps_that_only_gain_or_lose_lines_do_not_count_as_differing():
    x = torch.ones(3).to(DEVICE)

    def step(stage):
        y = x.cos() if stage == 0 else x
        y = (y * 2).tanh().exp().sqrt()
        y = y.neg() if stage == 1 else y
        return y.sin() if stage == 2 else y

    assert [counts(lambda: step(stage)) for stage in range(4)] == [(1, 1)] * 4  # noqa: B023


def test_one_model_after_another_does_not_count_as_differing():
    for layers in (2, 3, 4, 5):
        step = trainer(layers, lambda parameters: torch.optim.SGD(parameters, 0.1))
        assert counts(step) == (1, 1)


def test_random_subsets_of_ops_stop_compiling():
    changes = [
        lambda x: x.sin(),
        lambda x: x.flip(0),
        lambda x: x * x,
        lambda x: x.cumsum(0),
        lambda x: x.tanh(),
        lambda x: x - x.mean(),
        lambda x: x.abs().sqrt(),
    ]

    def step(x, seed):
        chosen = random.Random(seed)
        x = x.exp().log1p()
        for change in changes:
            x = change(x) if chosen.random() < 0.5 else x
        return x.sigmoid().square()

    x = torch.linspace(0, 1, 4)
    for seed in range(60):
        if seed == 30:
            lazytpu.reset_metrics()
        assert_same(step(x.to(DEVICE), seed), step(x, seed), rtol=1e-3, atol=1e-3)
    assert lazytpu.metrics().compiles <= 1


@pytest.mark.parametrize(
    "join",
    [
        lambda parts: torch.stack(parts, 1),
        lambda parts: torch.cat(parts, -1),
        lambda parts: torch.cat([x[: 1 + i % 2] if i else x.double() for i, x in enumerate(parts)]),
    ],
    ids=["stack", "cat", "uneven cat"],
)
def test_a_join_of_any_number_of_parts(join):
    def joined(device, count):
        parts = [(torch.arange(6.0).view(2, 3) + i).to(device) for i in range(count)]
        return join(parts).cpu()

    for count in [9, 30, 12, 3, 10, 5, 14, 31, 11, 300, 17, 40, 13]:
        assert_same(joined(DEVICE, count), joined("cpu", count))
    lazytpu.reset_metrics()
    for count in range(18, 29):
        assert_same(joined(DEVICE, count), joined("cpu", count))
    assert lazytpu.metrics().compiles <= 1


def test_blocks_of_other_widths_are_not_padded_to_each_other():
    layers = [(nn.Linear(4 + i // 8, 4 + (i + 1) // 8), nn.Tanh()) for i in range(48)]
    model = nn.Sequential(*(part for layer in layers for part in layer)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 4).to(DEVICE)).sum().backward()
    optimizer.step()
    assert counts(lambda: None)[1] > 1
    assert lazytpu.metrics().bytes["download"] == 0
    assert "padded step" not in [finding.kind for finding in lazytpu.explain().findings]


def test_models_of_other_widths_are_not_padded_to_each_other():
    for width in (5, 6, 7):
        counts(trainer(24, width=width))
    assert "padded step" not in [finding.kind for finding in lazytpu.explain().findings]


def test_whole_turns_pieces_off(whole):
    x = torch.ones(5).to(DEVICE)
    assert counts(lambda: recurrence(x, 30)) == (1, 1)


def test_an_unknown_mode_is_an_error_and_loses_nothing(monkeypatch):
    x = torch.ones(2).to(DEVICE) + 1
    with monkeypatch.context() as patch:
        patch.setenv("LAZYTPU_COMPILE", "pieces")
        with pytest.raises(LazyTPUError, match="LAZYTPU_COMPILE must be auto or whole"):
            lazytpu.mark_step()
    assert x.tolist() == [2, 2]


def test_the_diagnostics_show_the_pieces_and_the_whole_step():
    x = torch.ones(5).to(DEVICE)
    counts(lambda: recurrence(x, 30))
    (finding,) = (x for x in lazytpu.explain().findings if x.kind == "cut step")
    assert "32 pieces, of which 3 differ" in finding.causes[0] and not finding.advice
    assert finding.causes[1].startswith("30 x 6 ops from test_cutting.py")
    graph = lazytpu.last_graph()
    assert graph.stablehlo().count("stablehlo.sine") == str(graph).count("= sin(") == 30
    assert lazytpu.metrics().compiles == 3
