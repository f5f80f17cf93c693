"""What is compiled when, and what is kept."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.execute import in_flight
from lazytpu.lru import LRU
from lazytpu.runtime import disk_cache, executables
from tests.forked import output_of, run_script
from tests.support import DEVICE, assert_same

MOVING = {
    "float": lambda x, i: x * (0.5 + i) + i / 7,
    "int": lambda x, i: (x.long() + i) // (i + 1),
    "keyword": lambda x, i: x.add(x, alpha=0.1 * i).clamp(max=3.0 * i),
    "row": lambda x, i: x[i] + x[:, i % 4].sum(),
    "slice": lambda x, i: x[i : i + 3, 1:] * 2,
    "write": lambda x, i: x.clone().narrow(0, i, 2).zero_()._base,
    "exponent": lambda x, i: x ** (1.1 + 0.1 * i),
    "activations": lambda x, i: F.elu(9 - x, i / 3) + F.softshrink(x, i / 2) + x.hardshrink(i),
    "smoothing": lambda x, i: F.cross_entropy(x, x.argmax(1), label_smoothing=i / 20),
    "arange": lambda x, i: torch.arange(i, i + 4, device=x.device),
    "fill": lambda x, i: x.masked_fill(x > i, -1.0 * i) + torch.full_like(x, i),
    "roll and mask": lambda x, i: x.roll(i, 0).tril(-i),
    "decomposed": lambda x, i: (
        (x / 48).logit(i / 30) + (x - 9).log().nan_to_num(i / 7, neginf=-i / 2) + x.renorm(2, 0, i)
    ),
    "order of a norm": lambda x, i: x.norm(p=1.1 + i / 7, dim=1),
    "slice gradient": lambda x, i: torch.autograd.grad(
        (x.requires_grad_()[i] + x[i : i + 2]).sum(), x
    ),
}


@pytest.mark.parametrize("name", MOVING)
def test_a_changing_number_stops_compiling(name):
    host = torch.arange(48.0).view(12, 4)
    moved = host.to(DEVICE)
    for i in range(1, 9):
        if i == 3:
            lazytpu.reset_metrics()
        assert_same(MOVING[name](moved, i), MOVING[name](host, i))
    assert lazytpu.metrics().compiles == 0


def test_a_branch_on_a_number_is_guarded():
    bias, x = torch.full((2, 2), torch.nan), torch.ones(2, 2)
    for beta in (1.5, 0.0, 2.0, 0.0):
        actual = torch.addmm(bias.to(DEVICE), x.to(DEVICE), x.to(DEVICE), beta=beta)
        assert_same(actual, torch.addmm(bias, x, x, beta=beta))


def test_a_decompositions_branches_survive_its_numbers_moving():
    bias, v = torch.tensor([[torch.nan, 1.0]]), torch.tensor([2.0, 3.0])
    for beta, alpha in [(1.5, 1.0), (2.5, 1.0), (0.0, 1.0), (2.5, 3.0), (0.0, -0.5), (1.5, 1.0)]:
        actual = torch.addr(bias.to(DEVICE), v.to(DEVICE), v.to(DEVICE), beta=beta, alpha=alpha)
        assert_same(actual, torch.addr(bias, v, v, beta=beta, alpha=alpha))


def test_the_garbage_collectors_timing_costs_no_compile():
    x = torch.ones(5, 7).to(DEVICE)
    for collect in (False, True, False):
        cycle = [x.sin()]
        cycle.append(cycle)
        y = cycle[0] + 1
        del cycle
        if collect:
            gc.collect(1)
        lazytpu.mark_step()
        assert y[0, 0].item() == pytest.approx(1.84147, abs=1e-4)
    assert lazytpu.metrics().compiles == 1


@pytest.mark.parametrize(("setting", "level"), [("high", "HIGH"), ("medium", "DEFAULT")])
def test_precision_is_the_setting_at_the_call(setting, level):
    x = torch.ones(1, 4, 4).to(DEVICE)
    exact = x @ x, F.conv1d(x, x)
    torch.set_float32_matmul_precision(setting)
    try:
        rough = x @ x, F.conv1d(x, x)
    finally:
        torch.set_float32_matmul_precision("highest")
    for result in exact:
        assert "HIGHEST" in lazytpu.graph(result).stablehlo()
    for result in rough:
        text = lazytpu.graph(result).stablehlo()
        assert level in text and "HIGHEST" not in text


def test_weights_and_optimizer_state_are_updated_in_place():
    model = nn.Linear(64, 64).to(DEVICE)
    optimizer, addresses = torch.optim.AdamW(model.parameters()), []
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.ones(2, 64, device=DEVICE)).sum().backward()
        optimizer.step()
        lazytpu.mark_step(wait=True)
        held = [
            model.weight,
            *(optimizer.state[model.weight][k] for k in ("exp_avg", "exp_avg_sq")),
        ]
        addresses.append([tensor._ref[0].buffer.unsafe_buffer_pointer() for tensor in held])
    assert addresses[1] == addresses[2] == addresses[3]


def test_a_dropped_tensor_frees_its_buffer_without_the_collector():
    x = torch.ones(3).to(DEVICE)
    y = x + 1
    lazytpu.mark_step(wait=True)
    buffers = [weakref.ref(tensor._ref[0].buffer) for tensor in (x, y)]
    del x, y
    assert [buffer() for buffer in buffers] == [None, None]


def test_the_steps_in_flight_are_limited():
    x = torch.ones(400, 400).to(DEVICE)
    for _ in range(10):
        x = x @ x / 400
        lazytpu.mark_step()
        assert len(in_flight._steps) <= in_flight.MOST_IN_FLIGHT


def test_an_evicted_executable_is_compiled_again(monkeypatch):
    monkeypatch.setattr(executables, "_loaded", LRU(capacity=2))
    for size in (1, 2, 3, 3, 1):
        assert torch.ones(size, device=DEVICE).sum().item() == size
    assert lazytpu.metrics().compiles == 4


@pytest.fixture
def disk(monkeypatch, tmp_path):
    monkeypatch.setenv("LAZYTPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("LAZYTPU_CACHE_MB", "1")
    return disk_cache.folder()


def in_a_new_process(monkeypatch):
    """The compiles and disk hits of one step, with nothing cached in memory."""
    monkeypatch.setattr(executables, "_loaded", LRU(capacity=2))
    lazytpu.reset_metrics()
    assert (torch.ones(3, device=DEVICE) * 2).tolist() == [2, 2, 2]
    return lazytpu.metrics().compiles, lazytpu.metrics().disk_hits


def test_a_second_process_compiles_nothing(disk):
    script = """
        import torch, lazytpu
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).to("lazytpu")
        optimizer = torch.optim.AdamW(model.parameters())
        for i in range(4):
            optimizer.zero_grad()
            model(torch.randn(9, 4).to("lazytpu")[i]).sum().backward()
            optimizer.step()
            lazytpu.mark_step()
        print(lazytpu.metrics().compiles, lazytpu.metrics().disk_hits)
    """
    first, second = output_of(script).split(), output_of("\n\n" + script).split()
    assert first[0] != "0" and second == ["0", first[0]]
    assert disk.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", ["truncated", "flipped", "empty", "not an executable"])
def test_a_damaged_entry_costs_one_compile(damage, disk, monkeypatch):
    assert in_a_new_process(monkeypatch) == (1, 0)
    (entry,) = disk.iterdir()
    content = entry.read_bytes()
    if damage == "not an executable":
        disk_cache.store(entry.name, b"junk")
    else:
        flipped = content[:-1] + bytes([content[-1] ^ 1])
        entry.write_bytes({"truncated": content[:99], "flipped": flipped, "empty": b""}[damage])
    assert [in_a_new_process(monkeypatch) for _ in range(2)] == [(1, 0), (0, 1)]


def test_an_unusable_folder_costs_only_compiles(disk, monkeypatch):
    disk.parent.write_text("a file, which even root cannot write into")
    assert [in_a_new_process(monkeypatch) for _ in range(2)] == [(1, 0), (1, 0)]


def test_a_folder_that_others_can_write_is_not_trusted(disk, monkeypatch):
    in_a_new_process(monkeypatch)
    disk.chmod(0o777)
    assert in_a_new_process(monkeypatch) == (1, 0)


def test_the_platform_is_announced_once_and_an_absent_one_is_an_error():
    script = """
        import os, sys, torch, lazytpu
        from jax._src import hardware_utils
        hardware_utils.has_visible_nvidia_gpu = lambda: False
        hardware_utils.num_available_tpu_chips_and_device_id = lambda: (0, None)
        for name in ("tpu", "gpu", "", ""):
            os.environ["LAZYTPU_PLATFORM"] = name
            try:
                print(torch.ones(1).to("lazytpu").item())
            except RuntimeError as error:
                print(error)
    """
    result = run_script(script)
    absent, unknown, *values = result.stdout.splitlines()
    assert "no TPU was found" in absent and "one of tpu, cuda, cpu" in unknown
    assert values == ["1.0", "1.0"] and result.stderr.count("XLA's CPU back end") == 1
