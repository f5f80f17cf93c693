import math

import pytest
import torch
from torch import optim

import lazytpu
from tests.support import DEVICE, assert_same

SHAPES = [(3, 4), (5, 2)]
DENSE = "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD Muon NAdam RAdam RMSprop Rprop SGD"
FUSED = [
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    (optim.AdamW, {}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
    (optim.SGD, {}),
    (optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1}),
]


def train(device, make, steps=5):
    """The parameters after a changing schedule, and the number of compiles after each step."""
    generator = torch.Generator().manual_seed(0)

    def draw():
        return [torch.randn(shape, generator=generator).to(device) for shape in SHAPES]

    params = [torch.nn.Parameter(x) for x in draw()]
    optimizer, compiles = make(params), []
    for _ in range(steps):
        for param, grad in zip(params, draw(), strict=True):
            param.grad = grad
        optimizer.step()
        group = optimizer.param_groups[0]
        group["lr"] *= 0.9
        if "betas" in group:
            group["betas"] = (group["betas"][0] - 0.01, group["betas"][1])
        lazytpu.mark_step()
        compiles.append(lazytpu.metrics().compiles)
    return params, compiles


def assert_trains_like_cpu(make, **tolerances):
    params, compiles = train(DEVICE, make)
    assert_same(params, train("cpu", make)[0], **tolerances)
    assert not lazytpu.metrics().fallbacks
    assert compiles[-1] == compiles[-3]


@pytest.mark.parametrize(("kind", "options"), FUSED)
def test_fused_optimizers(kind, options):
    assert_trains_like_cpu(lambda params: kind(params, lr=0.1, fused=True, **options))


@pytest.mark.parametrize("name", [name for name in DENSE.split() if hasattr(optim, name)])
def test_default_optimizers(name):
    # Muon orthogonalizes in bfloat16.
    tolerances = {"rtol": 0, "atol": 2e-3} if name == "Muon" else {}
    assert_trains_like_cpu(lambda params: getattr(optim, name)(params, lr=0.01), **tolerances)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
def test_fused_optimizers_take_a_tensor_as_learning_rate(kind):
    assert_trains_like_cpu(lambda params: kind(params, lr=torch.tensor(0.1), fused=True))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_overflows_and_grows(fused):
    def run(device):
        param = torch.nn.Parameter(torch.arange(3.0).to(device))
        optimizer = optim.AdamW([param], lr=0.1, fused=fused)
        scaler, seen = torch.amp.GradScaler(device, init_scale=8.0, growth_interval=2), []
        for factor in (1.0, math.inf, 2.0, 3.0, 1.0):
            optimizer.zero_grad()
            scaler.scale((param * param * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append((scaler.get_scale(), param.detach().cpu().clone()))
        return seen

    assert_same(run(DEVICE), run("cpu"))
    assert not lazytpu.metrics().fallbacks


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.AdamW, {}),
        (optim.AdamW, {"weight_decay": 0, "amsgrad": True}),
        (optim.Adam, {"weight_decay": 0.1, "maximize": True}),
    ],
)
def test_a_step_of_adam_is_one_op(kind, options):
    params, _ = train(DEVICE, lambda params: kind(params, lr=0.1, **options))
    assert str(lazytpu.last_graph()).count("foreach_") == 1
    assert_same(params, train("cpu", lambda params: kind(params, lr=0.1, **options))[0])


def test_adam_with_missed_steps_shared_memory_and_mixed_dtypes():
    def run(device):
        flat = torch.linspace(-1, 1, 6).to(device)
        tensors = [flat[:4], flat[4:], flat.bfloat16(), flat.double()]
        params = [torch.nn.Parameter(x) for x in tensors]
        optimizer = optim.AdamW(params, lr=0.1)
        for step in range(3):
            for index, param in enumerate(params):
                param.grad = None if (step, index) == (1, 1) else param.detach() + 0.5
            optimizer.step()
        return flat, params, [optimizer.state[param]["step"].item() for param in params]

    assert_same(run(DEVICE), run("cpu"))


def test_a_step_of_adam_between_forward_and_backward_raises():
    param = torch.nn.Parameter(torch.ones(2, device=DEVICE))
    loss, param.grad = (param * param).sum(), torch.ones_like(param)
    optim.Adam([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_averaging_a_model_with_integer_buffers():
    def run(device):
        norm = torch.nn.BatchNorm1d(2).to(device)
        averaged = torch.optim.swa_utils.AveragedModel(norm, use_buffers=True)
        for step in range(4):
            norm(torch.arange(6.0, device=device).view(3, 2) * step)
            averaged.update_parameters(norm)
        return dict(averaged.state_dict())

    assert_same(run(DEVICE), run("cpu"))
