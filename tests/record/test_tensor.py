"""Making, reading and printing device tensors."""

import numpy as np
import pytest
import torch
from torch import nn

import lazytpu
from lazytpu import LazyTPUTensor
from lazytpu.ir.types import DTYPE_NAMES
from tests.support import DEVICE, assert_same


def test_every_way_onto_the_device_gives_the_subclass():
    host = torch.ones(2)
    with torch.device(DEVICE):
        layer = nn.Linear(2, 2)
    made = [
        LazyTPUTensor(host),
        host.to(DEVICE),
        torch.tensor([1.0], device=DEVICE),
        torch.as_tensor(np.ones(2), device=DEVICE),
        torch.empty(2, device=DEVICE),
        torch.randn(2, device="lazytpu:0"),
        torch.zeros_like(host, device=DEVICE),
        nn.Linear(2, 2).to(DEVICE).weight,
        layer.weight,
    ]
    assert {(type(t), t.device) for t in made} == {(LazyTPUTensor, torch.device(DEVICE, 0))}
    assert type(torch.zeros_like(made[0], device="cpu")) is torch.Tensor


def test_recording_runs_nothing():
    x = torch.ones(60_000, 60_000, device=DEVICE)
    y = (x @ x).relu().sum(0)
    counts = lazytpu.metrics()
    assert y.shape == (60_000,)
    assert (counts.compiles, counts.executions, counts.host_reads) == (0, 0, 0)


@pytest.mark.parametrize("dtype", DTYPE_NAMES, ids=str)
def test_each_dtype_survives_a_round_trip(dtype):
    is_pair = dtype == torch.float4_e2m1fn_x2  # PyTorch converts nothing to or from it
    plain = torch.uint8 if is_pair else dtype
    host = torch.tensor([[0, 1, 2], [3, 4, 6]]).to(plain)
    back = host.view(dtype).to(DEVICE).t().clone().cpu()
    assert (back.dtype, back.view(plain).tolist()) == (dtype, host.t().tolist())


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda t: t.item(), 3.0),
        (lambda t: t.cpu().item(), 3.0),
        (lambda t: t.tolist(), 3.0),
        (lambda t: t.numpy(force=True).item(), 3.0),
        (bool, True),
        (int, 3),
        (lambda t: f"{t:.2f}", "3.00"),
        (repr, "LazyTPUTensor(3., device='lazytpu:0')"),
    ],
)
def test_a_host_read_runs_the_pending_work_once(read, expected):
    x = torch.ones((), device=DEVICE) + 2
    assert (read(x), read(x)) == (expected, expected)
    assert (lazytpu.metrics().executions, lazytpu.metrics().host_reads) == (1, 2)


def test_a_loss_read_before_backward_computes_nothing_twice():
    x = torch.ones(3, 3).to(DEVICE).requires_grad_()
    loss = (x @ x).tanh().sum()
    loss.item()
    loss.backward()
    assert "aten.tanh.default" not in str(lazytpu.graph())


def test_a_large_upload_does_not_follow_its_source():
    host = torch.zeros(2**22)
    moved = host.to(DEVICE)
    host.add_(1)
    assert moved.cpu().count_nonzero() == 0


def test_a_small_view_of_a_large_tensor_is_read_alone():
    x = torch.arange(2**23, dtype=torch.float32).to(DEVICE)
    assert x[5:8].tolist() == [5, 6, 7]
    assert lazytpu.metrics().bytes["download"] == 12


def test_a_downloaded_tensor_can_be_resized():
    assert torch.ones(2, device=DEVICE).cpu().resize_(5)[:2].tolist() == [1, 1]


def test_inference_mode_takes_normal_tensors_and_makes_its_own():
    def program(device):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)).to(device), torch.ones(2, 3)
        outside = x.to(device)
        with torch.inference_mode():
            y = model(outside.t().t()).reshape(4, 2).softmax(0)
            y[0].mul_(2)
        return y, y.is_inference(), y + 1

    assert_same(program(DEVICE), program("cpu"))


def test_the_public_names_are_the_documented_ones():
    assert all(getattr(lazytpu, name) for name in lazytpu.__all__)
    with pytest.raises(TypeError, match="takes a tensor"):
        LazyTPUTensor([1, 2])
    with pytest.raises(RuntimeError, match="only device"):
        torch.ones(1).to("lazytpu:1")
