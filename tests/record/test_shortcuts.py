"""The generated code for usual calls records what the general path does."""

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.record import dispatch, shortcuts
from lazytpu.tape.tape import state
from tests.support import DEVICE, assert_matches_cpu

# Calls in one row differ in what a careless key would miss.
CALLS = {
    "kinds of number": lambda x: [x.long() * n for n in (1, 1.0, True, 2, 0.5, False, 1j)],
    "static ints and bools": lambda x: [x.sum(d, keep) for d in (0, 1) for keep in (True, False)],
    "lists": lambda x: [x.flip(dims) for dims in ([0], [1], [0, 1], [])],
    "keywords": lambda x: [x.div(2, rounding_mode=mode) for mode in ("floor", "trunc", None)],
    "numbers by keyword": lambda x: [x.add(x, alpha=alpha) for alpha in (2, 3, 0.5)],
    "dtypes": lambda x: [x.cumsum(0, dtype=dtype) for dtype in (torch.float64, torch.int32)],
    "views": lambda x: [y + y for y in (x, x.T, x[1:], x[:-1], x[0].expand(3, 3))],
    "absent tensors": lambda x: [F.layer_norm(x, [3], *p) for p in ([x[0]], [None, x[0]], [])],
    "several results": lambda x: [*x.max(0), *x.sort(1), *x.topk(2)],
    "a number on the cpu": lambda x: [x * torch.tensor(2.0), x * x[0, 0]],
}


def values():
    return torch.arange(-4.0, 5.0).view(3, 3)


def recorded(call):
    x = values().to(DEVICE)
    lazytpu.mark_step()
    results = call(x)
    nodes = [
        (repr(n.op), n.op.args, n.op.kwargs, n.operands, n.numbers) for n in state.tape.nodes()
    ]
    return repr(nodes), [(y._ref[0].value, *y._ref[1:]) for y in results]


@pytest.mark.parametrize("name", CALLS)
def test_shortcuts_record_what_the_general_path_does(name, monkeypatch):
    assert_matches_cpu(CALLS[name], values())
    with_shortcuts = recorded(CALLS[name])
    monkeypatch.setattr(shortcuts, "write", lambda entry, args, kwargs, general: general)
    for entry in dispatch._entries.values():
        monkeypatch.setattr(entry, "shortcuts", {})
    assert recorded(CALLS[name]) == with_shortcuts


def test_a_shortcut_follows_the_default_dtype_and_the_precision():
    x = values().to(DEVICE)
    whole_numbers = x.long()

    def settings_seen():
        return (whole_numbers * 0.5).dtype, lazytpu.graph(x @ x).stablehlo().count("HIGHEST")

    assert settings_seen() == (torch.float32, 2)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    try:
        assert settings_seen() == (torch.float64, 0)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
