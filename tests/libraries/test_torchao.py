"""torchao's float8 training and quantized weights give the CPU's results with no fallback."""

import copy

import pytest
import torch
from torch import nn
from torchao import float8, optim, quantization
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.quantization import qat

import lazytpu
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.usefixtures("tpu_lint")


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("LAZYTPU_STRICT", "1")


def blocks(width=32):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3)))


def losses(model, x, device, way="plain"):
    model, x = model.to(device), x.to(device)
    optimizer, way = torch.optim.SGD(model.parameters(), 0.3), way if device == DEVICE else "plain"
    forward = torch.compile(model) if way == "compile" else model

    def step():
        y = lazytpu.scan_layers(model, x) if way == "scan" else forward(x)
        loss = (y - x.tanh()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run = lazytpu.jit(step) if way == "jit" else step
    return [run().item() for _ in range(8)]


@pytest.mark.parametrize(
    ("recipe", "way"),
    [("rowwise", "plain"), *(("tensorwise", way) for way in ("plain", "jit", "scan", "compile"))],
)
def test_float8_training(recipe, way):
    config, x = float8.Float8LinearConfig.from_recipe_name(recipe), torch.randn(32, 32)
    model = float8.convert_to_float8_training(blocks(), config=config)
    with torch.backends.mkldnn.flags(enabled=False):
        expected = losses(copy.deepcopy(model), x, "cpu")
    assert_same(losses(model, x, DEVICE, way), expected, rtol=2e-3, atol=0)
    assert expected[-1] < expected[0]
    assert way != "jit" or lazytpu.metrics().replays, str(lazytpu.explain())


@pytest.mark.parametrize(
    "config",
    [
        quantization.Int8WeightOnlyConfig(),
        quantization.Int8DynamicActivationInt8WeightConfig(),
        quantization.Float8WeightOnlyConfig(),
        quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    ],
    ids=lambda config: type(config).__name__,
)
@torch.no_grad()
def test_quantized_weights(config):
    model, x = blocks(), torch.randn(32, 32)
    there = copy.deepcopy(model).to(DEVICE)
    for each in (model, there):
        quantization.quantize_(each, config)
    expected, moved, x = model(x), copy.deepcopy(model).to(DEVICE), x.to(DEVICE)
    replayed = lazytpu.jit(there)
    actual = [moved(x), lazytpu.scan_layers(there, x), *(replayed(x).cpu() for _ in range(5))]
    assert_same(actual, [expected] * 7, rtol=1e-3, atol=2e-3)
    assert lazytpu.metrics().replays, str(lazytpu.explain())


def test_quantization_aware_training():
    model, x = blocks(), torch.randn(32, 32)
    weights = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)
    activations = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    quantization.quantize_(model, qat.QATConfig(None, activations, weights, step="prepare"))
    expected = losses(copy.deepcopy(model), x, "cpu")
    assert_same(losses(model, x, DEVICE), expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float4_e2m1fn_x2])
def test_microscaling(dtype):
    x = torch.randn(32, 64)
    there, here = (MXTensor.to_mx(x.to(device), dtype, 32) for device in (DEVICE, "cpu"))
    assert_same(there.dequantize(torch.float32), here.dequantize(torch.float32), rtol=0, atol=0)


def test_optimizer_with_8bit_state():
    def train(device):
        model, found = copy.deepcopy(start).to(device), []
        optimizer = optim.AdamW8bit(model.parameters(), 1e-2)
        for _ in range(4):
            loss = model(x.to(device)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    start, x = nn.Linear(64, 64), torch.randn(8, 64)
    with torch.compiler.set_stance("force_eager"):  # Inductor would need a C++ compiler
        expected = train("cpu")
    assert_same(train(DEVICE), expected, rtol=1e-3, atol=0)
