"""An op that recurs with other sizes is typed once, and still gives what eager does."""

import random

import pytest
import torch
import torch.nn.functional as F

from lazytpu.record.signatures import building
from lazytpu.tape.tape import Tape, state
from tests.support import DEVICE


@pytest.fixture(autouse=True)
def nothing_runs(monkeypatch):
    monkeypatch.setenv("_LAZYTPU_SELF_CHECK", "")
    monkeypatch.setattr(state, "tape", Tape())


@pytest.mark.parametrize(
    "op",
    [
        lambda x, n: x.t() * 2,
        lambda x, n: x.sum(0, keepdim=True),
        lambda x, n: F.avg_pool1d(x, n),
        lambda x, n: x.topk(n).values,
        lambda x, n: F.pad(x, (n, 1)),
        lambda x, n: torch.cat([x, x[:2]]),
        lambda x, n: torch.linalg.qr(x).R,
        lambda x, n: x @ x.new_ones(n, 5),
        lambda x, n: x.t()[::2].cumsum(1),
        lambda x, n: x.expand(n, -1, -1) + x.t()[:, 0],
        lambda x, n: x.roll(n, 0).flip(1).t().kthvalue(n, 0).values,
        lambda x, n: F.conv2d(x[None, None], x.new_ones(2, 1, n, 2), stride=2),
        lambda x, n: F.max_pool2d(x[None], n, ceil_mode=True),
        lambda x, n: F.group_norm(x, n),
        lambda x, n: F.glu(x),
        lambda x, n: F.pad(x, (n, 1), mode="reflect"),
        lambda x, n: F.pad(x, (-n, -1)),
        lambda x, n: F.fold(x.t()[:4], (n, 3), 2),
        lambda x, n: x.slice_scatter(x[:n], 0, 2),
        lambda x, n: x.char().masked_fill(x > 0, 20 * n),
    ],
)
def test_layouts_and_errors_do_not_depend_on_earlier_calls(op):
    def outcome(x, n):
        try:
            result = op(x, n)
            return result.shape, [
                s for s, n in zip(result.stride(), result.shape, strict=True) if n > 1
            ]
        except (RuntimeError, ValueError) as error:
            return type(error)

    draw = random.Random(0)
    for _ in range(40):
        rows, columns, n = (draw.randint(5, 14) for _ in range(3))
        x = torch.ones(rows, columns)
        assert outcome(x.to(DEVICE), n) == outcome(x, n)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.log_softmax(0),
        lambda x: F.layer_norm(F.linear(x, x.new_ones(5, 7)), [5]).relu(),
        lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)[None]] * 3, is_causal=True),
        lambda x: F.dropout(torch.cat([x, x[1:]]), 0.5).masked_fill(x[0] > 0, -1e9),
        lambda x: F.max_pool2d(F.conv2d(x.transpose(0, 1), x.new_ones(2, 3, 3, 3), stride=2), 2),
        lambda x: torch.arange(len(x), device=DEVICE) * x[:, 0, 0],
    ],
)
def test_later_sizes_need_neither_meta_kernel_nor_rule(op, monkeypatch):
    def run(lengths):
        for length in lengths:
            state.tape = Tape()
            op(torch.ones(length, 3, 7).to(DEVICE).requires_grad_()).sum().backward()

    run(range(41, 51))
    monkeypatch.setattr(building, "_exactly", lambda entry, *_: pytest.fail(entry.name))
    run(range(51, 61))
