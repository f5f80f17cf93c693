"""A step that cannot be run costs few compiles, and loses no work that could be saved."""

import copy
import gc

import pytest
import torch
from torch import nn

import lazytpu
from lazytpu.errors import CompileError
from lazytpu.runtime import client, executables, memory
from tests.support import DEVICE, assert_same

MIB = 2**20
OPTIMIZERS = {
    "AdamW": lambda groups: torch.optim.AdamW(groups, lr=0.1),
    "Adam, one by one": lambda groups: torch.optim.Adam(groups, lr=0.1, foreach=False),
    "NAdam": lambda groups: torch.optim.NAdam(groups, lr=0.1),
    "SGD": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9),
}


@pytest.fixture
def room(monkeypatch):
    """Leaves the device this many bytes more than are in use."""

    def leave(nbytes):
        lazytpu.mark_step(wait=True)
        gc.collect()  # or the tensors of earlier tests would make room later
        limit = memory.in_use_and_peak()[0] + nbytes
        monkeypatch.setattr(client.Client, "memory_limit", lambda _: limit)

    return leave


@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_step_is_undone_as_a_whole(name, good_steps):
    def step(model, optimizer, rows):
        x = torch.ones(1, 2, device=model[0].weight.device)
        optimizer.zero_grad()
        # Only the second layer's gradient needs the large tensor.
        wide = x[:, :1].expand(rows, rows).cumsum(1).sort().values[:1, :2]
        (model[0](x).sum() + model[1](wide).sum()).backward()
        optimizer.step()
        lazytpu.mark_step()

    host = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    models = host, copy.deepcopy(host).to(DEVICE)
    pairs = [(m, OPTIMIZERS[name]([{"params": x.parameters()} for x in m])) for m in models]
    for pair in pairs * good_steps:
        step(*pair, 2)
    with pytest.raises(CompileError, match="GiB"):
        step(*pairs[1], 10**6)
    for pair in pairs:
        step(*pair, 2)
    (want, theirs), (got, ours) = pairs
    assert_same(got.state_dict(), want.state_dict())
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_tensors_that_the_step_does_not_touch_count(room):
    room(10 * MIB)
    x = torch.ones(MIB).to(DEVICE)
    assert (x + 1)[0].item() == 2
    idle = torch.ones(MIB).to(DEVICE)
    with pytest.raises(CompileError, match=r"aten\.add.*4\.0 MiB besides"):
        (x + 1)[0].item()
    del idle
    assert (x + 1)[0].item() == 2


def test_results_that_do_not_fit_cost_no_compile_and_spare_the_earlier_ones(room):
    room(10 * MIB)
    held = [torch.full((MIB,), float(i), device=DEVICE) for i in range(6)]
    with pytest.raises(CompileError):
        lazytpu.mark_step()
    assert lazytpu.metrics().compiles == 1
    assert [x.cpu()[0] for x in held[:2]] == [0, 1]


@pytest.mark.parametrize("located", [True, False])
def test_a_refused_op_is_found_without_compiling_the_step_again(located, monkeypatch, whole):
    lengths, compile_code = [], executables._compile

    def refuse_erfc(code, placement):
        lengths.append(len(code.text))
        line = next((line for line in code.text.splitlines() if "chlo.erfc" in line), None)
        if line:
            raise executables.RefusedError(line if located else "no")
        return compile_code(code, placement)

    monkeypatch.setattr(executables, "_compile", refuse_erfc)
    good = torch.zeros(3 + located).to(DEVICE)
    for _ in range(100):
        good = good.cos().neg()
    bad = good.erfc().tanh()
    with pytest.raises(CompileError, match="erfc"):
        bad.cpu()
    assert good.tolist() == pytest.approx([-0.739085] * len(good))
    assert sum(lengths[1:-1]) < (1 if located else lengths[0] / 10)
