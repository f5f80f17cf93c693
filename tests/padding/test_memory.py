"""Padding takes at most 1.3 times the memory of the largest step without it."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.execute import barrier, programs
from lazytpu.runtime import executables, memory
from lazytpu.tape.tape import Tape, state
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet")


def gradients(loss_of, shape, *weights):
    """The step's program. Nothing runs, so its tensors may be large."""
    state.tape = Tape()
    x, *weights = (torch.rand(size, device=DEVICE) for size in (shape, *weights))
    held = torch.autograd.grad(loss_of(x, *(w.requires_grad_() for w in weights)), weights)
    step = state.tape.take(False)
    assert len(step.out_spec.outputs) >= len(held)
    target = barrier.executor.target
    return step, programs.find(step, target, programs.entry_of(step, target))[0]


def layers(shape):
    def loss(x, up, down):
        return (F.gelu(x @ up) @ down).log_softmax(-1).mean()

    return gradients(loss, (*shape, 64), (64, 512), (512, 512))


def attention(shape):
    def loss(x, weight):
        q = x @ weight
        return ((q @ q.mT).softmax(-1) @ q).square().mean()

    return gradients(loss, (*shape, 16), (16, 16))


def convolution(shape):
    def loss(x, weight):
        return F.conv2d(x, weight, padding=1).tanh().mean()

    return gradients(loss, (8, 3, *shape), (32, 3, 3, 3))


def footprint(program):
    return sum(memory.Footprint.of(executables.compile_code(program.artifact.code)))


def of_one_area(area, least, most, count):
    draw = random.Random(0)
    sides = [round(least * (most / least) ** draw.random()) for _ in range(count)]
    return [(area // side, side) for side in sides]


BUDGET = of_one_area(8192, 8, 1024, 70)
CASES = {
    "budget": (layers, [*BUDGET, (1024, 8)], 32),
    "outlier": (layers, [(30, 90), (28, 70), (32, 80), (31, 60), (2, 1030), (32, 99)], 6),
    "attention": (attention, [(8, n) for n in (400, 420, 410, 300, 515, 520, 530)], 6),
    "aspects": (convolution, [*of_one_area(128**2, 64, 256, 30), (128, 128)], 16),
}


@pytest.mark.parametrize("case", CASES)
def test_changing_shapes_keep_within_the_largest_true_step(case, monkeypatch):
    """The last shape is the largest. XLA's figures are for it and for the two widest bounds."""
    program_for, shapes, most_programs = CASES[case]
    monkeypatch.setattr(state, "tape", Tape())
    artifacts = {}
    for shape in shapes:
        step, program = program_for(shape)
        artifacts[program.artifact] = program
    exact = programs.build(step.recording, step.out_spec, barrier.executor.target)
    monkeypatch.undo()
    padded = [program for program in artifacts.values() if program.padding]
    padded.sort(key=lambda program: math.prod(program.padding.choice.bucket.bounds.values()))
    assert padded and len(artifacts) <= most_programs
    assert max(map(footprint, padded[-2:])) <= 1.3 * footprint(exact)


def test_results_that_are_kept_lose_their_padding():
    before, kept = memory.in_use_and_peak()[0], []
    rows = [torch.randn(20 + i % 30, 1) for i in range(150)]
    for x in rows:
        kept.append(x.to(DEVICE).expand(-1, 1024) + 1)
        lazytpu.mark_step()
    assert memory.in_use_and_peak()[0] - before <= 1.3 * sum(x.nbytes for x in kept)
    assert lazytpu.metrics().compiles == 3
    for i in (5, 6, 7, 8, 149):
        expected = (rows[i] + 1).expand(-1, 1024)
        assert_same(kept[i], expected)
        assert_same(kept[i].mul_(2).amax(0), 2 * expected.amax(0))
