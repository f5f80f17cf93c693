"""The figures of memory are exact, and the peak has a step's temporaries."""

import gc

import pytest
import torch

import lazytpu
from lazytpu.padding import resizing
from lazytpu.parallel import shard_batch
from lazytpu.runtime import memory
from tests.support import DEVICE, temporary_bytes

MIB = 2**20


@pytest.fixture
def base():
    torch.lazytpu.init()
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    return torch.lazytpu.memory_allocated()


def figures(base, module=torch.lazytpu):
    return module.memory_allocated() - base, module.max_memory_allocated() - base


def test_the_peak_has_an_upload_that_nobody_measured(base):
    torch.ones(MIB).to(DEVICE)
    assert figures(base) == figures(base, torch.accelerator) == (0, 4 * MIB)
    torch.lazytpu.reset_peak_memory_stats()
    assert figures(base) == (0, 0)


def test_the_peak_has_a_steps_temporaries(base):
    x = torch.ones(512, 4).to(DEVICE)
    for _ in range(2):  # the second time with nothing to compile
        torch.lazytpu.reset_peak_memory_stats()
        y = (x @ x.T).tanh() @ x
        temporaries = temporary_bytes()
        lazytpu.mark_step(wait=True)
        del y
        assert temporaries >= MIB
        assert figures(base) == (x.nbytes, pytest.approx(2 * x.nbytes + temporaries, abs=64))
    summary = torch.lazytpu.memory_summary()
    assert f"temporaries{memory.size_text(temporaries):>13}" in summary
    assert f"allocated{memory.size_text(base + x.nbytes):>17}" in summary


@pytest.mark.parametrize("is_cut", [False, True])
def test_an_update_in_place_takes_no_memory(base, is_cut, request):
    if is_cut:
        request.getfixturevalue("cut_everywhere")
    tensors = [torch.ones(MIB // 4).to(DEVICE) for _ in range(12)]
    for tensor in tensors * 2:
        tensor.add_(1)
    lazytpu.mark_step(wait=True)
    assert figures(base) == (12 * MIB, pytest.approx(12 * MIB, abs=1024))
    del tensors[6:], tensor
    assert figures(base)[0] == 6 * MIB


def test_a_sharded_tensor_counts_for_one_devices_part(base):
    x = shard_batch(torch.ones(4, MIB // 4), lazytpu.Mesh({"data": 4}))
    y = x + 1
    assert y.cpu().sum() == 2 * MIB
    assert figures(base)[0] == 2 * MIB


def test_an_upload_that_waits_for_its_padding_counts(base):
    resizing.expect(torch.float32, (None, 64))
    x = torch.ones(16, 64).to(DEVICE)
    assert resizing.is_staged(x._ref[0].buffer) and figures(base)[0] == x.nbytes
    x.add_(1)
    lazytpu.mark_step(wait=True)
    assert figures(base)[0] == x.nbytes


def test_a_platforms_own_figures_are_the_reserved_ones(base, monkeypatch):
    monkeypatch.setenv("LAZYTPU_MEMORY_MB", str(base / MIB + 100))
    monkeypatch.setattr(memory, "in_use_and_peak", lambda: (base + 90 * MIB, base + 95 * MIB))
    stats = torch.accelerator.memory_stats()
    assert stats["reserved_bytes.all.peak"] - stats["allocated_bytes.all.peak"] == 95 * MIB
    assert torch.lazytpu.mem_get_info()[0] == 10 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1).expand(15 * MIB).to(DEVICE)
    assert torch.lazytpu.memory_stats()["num_ooms"] == stats["num_ooms"] + 1
