"""Padded programs give the exact ones' results, whatever lies in the padding."""

import random

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.ir.sizes import DivergedError
from lazytpu.lowering.target import ANY_PLATFORM
from lazytpu.padding import loops
from lazytpu.padding.symbolic import SymbolicStep
from lazytpu.tape.tape import Tape, state
from tests.support import DEVICE, assert_matches_cpu


def order(x, dim):
    return torch.arange(x.shape[dim], device=x.device).flip(0)


def put(x, index, values):
    x = x.clone()
    x[index] = values
    return x


#: Each takes a tensor of rank 3 with at least 4 elements along each dimension, and gives another.
LINKS = [
    lambda x: x.permute(2, 0, 1),
    lambda x: x.transpose(0, 1).contiguous(),
    lambda x: x.flip(1) - x.roll(2, 2),
    lambda x: x.reshape(x.shape[2], x.shape[0], -1),
    lambda x: x.flatten(0, 1).cumsum(0).view(x.shape) / 20,
    lambda x: x.flatten(1)[:, 1:].sort(1).values[:, : x.shape[2], None] + x.amax(1)[:, None],
    lambda x: torch.cat([x[:, 1:], x[:, :2], x[:, -1:]], 1),
    lambda x: F.pad(x, (2, 1, 0, x.shape[0] % 3 + 1), value=0.5)[:, :, 1:],
    lambda x: F.pad(x, (2, 3), mode="reflect"),
    lambda x: x.softmax(1) + x.logsumexp(0) - x.var(2, keepdim=True),
    lambda x: (x @ x.mT).tanh().tril(1),
    lambda x: x - x.topk(3, 1).values.mean(1, keepdim=True) + x.argmin(2, keepdim=True),
    lambda x: x[order(x, 0)].index_add(2, order(x, 2) // 2, x),
    lambda x: put(x, (slice(1, None, 2), slice(None), -1), x[0, :, 0]),
    lambda x: put(x, (slice(None), slice(1, -1)), x[:, 2:] * 2),
    lambda x: F.max_pool2d(x.repeat(1, 2, 2), 3, 2, 1),
    lambda x: x + F.max_pool1d(x, x.shape[2]) + F.avg_pool2d(x, x.shape[1:]),
    lambda x: F.conv2d(x[:, None], x[:1, None, :3, :2], padding=1)[:, 0] / 4,
    lambda x: F.interpolate(x[None], size=(x.shape[2] + 1, x.shape[0]), mode="bilinear")[0],
    lambda x: F.adaptive_avg_pool1d(x, 5) + F.adaptive_max_pool1d(x, 5),
    lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)[0],
    lambda x: F.layer_norm(x, x.shape[1:]) + F.instance_norm(x),
    lambda x: x + torch.diag_embed(x[:, :, 0]).sum(2, keepdim=True),
]


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_at_random_sizes(seed, nothing_compiled_yet, monkeypatch):
    """Half run as a user's would. The others have poison in their padding."""
    draw = random.Random(seed)
    links = random.Random(seed // 6).sample(LINKS * 2, 24)[4 * (seed % 6) :][:4]
    poisons = seed % 2 == 1
    monkeypatch.setenv("_LAZYTPU_SELF_CHECK", "programs,padding" if poisons else "programs,keys")

    def program(x):
        for link in links:
            x = link(x)
        return x

    for _ in range(2 if poisons else 8):
        x = torch.randn([draw.randint(4, 16) for _ in range(3)], dtype=torch.float64)
        assert_matches_cpu(program, x.requires_grad_())
    assert any(finding.kind == "padded step" for finding in lazytpu.explain().findings)


@pytest.mark.parametrize("link", range(len(LINKS)))
def test_sizes_do_not_change_how_an_op_is_lowered(link, monkeypatch):
    """Each way of lowering costs its own compiles. A step of 2 has one for odd sizes."""
    draw, samples = random.Random(link), {}
    for _ in range(8):
        monkeypatch.setattr(state, "tape", tape := Tape())
        x = torch.zeros(draw.sample(range(17, 60, 2), 3)).to(DEVICE).requires_grad_()
        LINKS[link](x).sum().backward()
        key, sample = loops._sample([node.value for node in tape.nodes()], tape)
        samples.setdefault(key, []).append(sample)
    monkeypatch.undo()
    assert sum(map(count_ways, samples.values())) <= 2


def count_ways(samples):
    """How many paths they take through the rules."""
    try:
        SymbolicStep(samples, ANY_PLATFORM)
    except DivergedError as error:
        sides = [[x for x, y in zip(samples, error.agrees, strict=True) if y == z] for z in (0, 1)]
        return sum(map(count_ways, sides))
    return 1
