import random

import pytest
import torch
import torch.nn.functional as F

from lazytpu.record.signatures import trials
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
    ],
)
def test_layouts_and_errors_do_not_depend_on_earlier_calls(op):
    def outcome(x, n):
        try:
            return op(x, n).shape, op(x, n).is_contiguous()
        except RuntimeError:
            return "error"

    draw = random.Random(0)
    for _ in range(25):
        rows, columns, n = (draw.randint(5, 14) for _ in range(3))
        x = torch.ones(rows, columns)
        assert outcome(x.to(DEVICE), n) == outcome(x, n)


def test_later_sizes_need_no_meta_kernel(monkeypatch):
    calls, on_meta = [], trials.on_meta
    monkeypatch.setattr(trials, "on_meta", lambda *args: calls.append(1) or on_meta(*args))
    for length in range(41, 61):
        assert torch.ones(length, 3, 7).to(DEVICE).log_softmax(0).shape == (length, 3, 7)
    assert len(calls) <= 4
