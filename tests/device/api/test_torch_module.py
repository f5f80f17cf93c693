"""What device-agnostic code asks for: generators, random state, memory and pinning."""

import copy
import pickle
import warnings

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


def test_factories_pin():
    made = [torch.empty(2, pin_memory=True), torch.tensor([1], pin_memory=True)]
    made += [torch.zeros_like(made[0], pin_memory=True), torch.arange(2, pin_memory=True)]
    assert all(x.is_pinned() for x in made) and not torch.ones(2, pin_memory=False).is_pinned()


def zeros_and_ones(x):
    return x + torch.zeros(2, device=x.device) + torch.ones_like(x)


def test_wrapped_factories_are_still_known_to_pytorch():
    with torch.device("meta"):
        assert torch.zeros(1).is_meta
    assert {torch._C._VariableFunctions.ones: 1}[torch.ones] == 1
    assert pickle.loads(pickle.dumps(torch.ones))(1).tolist() == [1]
    compiled = torch.compile(zeros_and_ones, fullgraph=True, backend="eager")
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(zeros_and_ones)
    assert compiled(torch.ones(2)).tolist() == scripted(torch.ones(2)).tolist() == [2, 2]


def test_events_time_the_work_between_them():
    start, end, untimed = (torch.lazytpu.Event(enable_timing=x) for x in (True, True, False))
    start.record()
    x = torch.ones(2, device=DEVICE) * 2
    untimed.record()
    assert lazytpu.metrics().executions == 0
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    end.record()
    assert lazytpu.metrics().executions == 1 and start.elapsed_time(end) > 0
    assert end.query() and untimed.query() and x.tolist() == [2, 2]


def test_amp_and_properties():
    x = torch.ones(2, 2, device=DEVICE)
    with torch.lazytpu.amp.autocast():
        assert (x @ x).dtype == torch.bfloat16
    assert torch.lazytpu.amp.GradScaler(4.0).scale(x).tolist() == [[4, 4], [4, 4]]
    properties = torch.lazytpu.get_device_properties()
    assert properties.name == torch.lazytpu.get_device_name() and properties.total_memory > 0


def test_a_storage_can_be_freed_and_filled_again():
    x = torch.ones(2, 3).to(DEVICE)
    row, double = x[1], x * 2
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized to 0 bytes"):
        row + 1
    x.untyped_storage().resize_(24)
    x.copy_(double)
    assert row.tolist() == [2, 2, 2]
