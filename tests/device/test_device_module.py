"""What device-agnostic code asks for: generators, random state, memory and pinning."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import lazytpu
from tests.support import DEVICE, assert_same


@pytest.fixture(autouse=True)
def chosen():
    torch.lazytpu.init()


def test_generator_has_its_own_stream():
    generator = torch.Generator(device=DEVICE).manual_seed(1)
    assert isinstance(generator, torch.Generator) and generator.device.type == DEVICE
    twins, before = (
        [copy.deepcopy(generator), generator.clone_state()],
        torch.lazytpu.get_rng_state(),
    )
    first, *same, second = (
        torch.rand(4, device=g.device, generator=g) for g in (generator, *twins, generator)
    )
    assert_same(same, [first, first])
    assert first.tolist() != second.tolist()
    assert torch.equal(torch.lazytpu.get_rng_state(), before)


def test_fork_rng_restores_the_stream():
    with torch.random.fork_rng(device_type=DEVICE):
        inside = torch.rand(4, device=DEVICE)
    assert_same(torch.rand(4, device=DEVICE), inside)


@pytest.mark.parametrize("reentrant, by_closure", [(True, False), (False, False), (False, True)])
def test_checkpoint_recomputes_the_same_dropout(reentrant, by_closure):
    x = torch.ones(64, device=DEVICE, requires_grad=True)
    if by_closure:
        y = checkpoint(lambda: F.dropout(x), use_reentrant=False)
    else:
        y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    torch.rand(1, device=DEVICE)
    y.sum().backward()
    assert_same(x.grad, y)


def test_accelerator_answers():
    accelerator = torch.accelerator
    assert accelerator.is_available() and accelerator.device_count() == 1
    assert accelerator.current_accelerator().type == DEVICE
    assert torch.get_device_module() is torch.lazytpu and torch.lazytpu.get_device_name()
    accelerator.set_device_index(0)
    with accelerator.device_index(0), torch.lazytpu.stream(torch.lazytpu.Stream()):
        x = torch.ones(2, device=accelerator.current_device_index()) * 2
    accelerator.synchronize()
    assert lazytpu.metrics().executions == 1 and x.tolist() == [2, 2]
    accelerator.current_stream().synchronize()
    accelerator.empty_cache()
    with pytest.raises(RuntimeError, match="invalid device"):
        accelerator.set_device_index(1)


@pytest.mark.skipif(not hasattr(torch.accelerator, "random"), reason="new in torch 2.14")
def test_accelerator_gives_the_random_state():
    torch.manual_seed(7)
    torch.rand(2, device=DEVICE)
    assert torch.accelerator.random.initial_seed() == 7
    assert_same(torch.accelerator.random.get_rng_state(), torch.lazytpu.get_rng_state())


def test_memory_follows_tensors():
    accelerator = torch.accelerator
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    x = torch.ones(2**24, dtype=torch.uint8).to(DEVICE)
    assert accelerator.memory_allocated() - before == pytest.approx(x.nbytes, rel=0.2)
    del x
    assert torch.lazytpu.max_memory_allocated() - torch.lazytpu.memory_allocated() >= 2**24
    free, total = accelerator.get_memory_info()
    assert 0 < free <= total


def test_pinned_batches():
    data = torch.arange(4.0)
    batches = list(torch.utils.data.DataLoader(data, batch_size=2, pin_memory=True))
    assert all(batch.is_pinned() for batch in batches) and not data.is_pinned()
    moved = torch.cat([batch.to(DEVICE, non_blocking=True) for batch in batches])
    assert_same(moved.to("cpu", non_blocking=True), data)
