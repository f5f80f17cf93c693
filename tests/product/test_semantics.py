"""Kinds of program that the parity programs only touch on. Each takes the device."""

import collections
import concurrent.futures
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import lazytpu
from lazytpu.errors import LazyTPUError
from tests.support import DEVICE, assert_same


def mlp(device):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


def checkpointing(device):
    model, x = mlp(device), torch.randn(2, 3).to(device).requires_grad_()
    for reentrant in (True, False):
        out = checkpoint(model, x, use_reentrant=reentrant)
        lazytpu.mark_step()
        out.sum().backward()
    return grads(model), x.grad


def functional_transforms(device):
    model, x = mlp(device), torch.randn(2, 3).to(device)
    weights = dict(model.named_parameters())

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).square().sum()

    return (
        torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, x),
        torch.func.hessian(loss, argnums=1)(weights, x[0]),
        torch.func.jvp(model, (x,), (x,)),
        torch.func.functionalize(lambda t: t.clone()[0].add_(1))(x),
    )


def loader_workers(device):
    total = torch.zeros(3).to(device) + 1
    with warnings.catch_warnings(action="ignore"):  # of more workers than cores
        for (batch,) in DataLoader(TensorDataset(torch.randn(8, 3)), 2, num_workers=2):
            total += batch.to(device).sum(0)
            lazytpu.mark_step()
    return total


def backward_on_several_threads(device):
    def work(model):
        for _ in range(5):
            model(torch.ones(2, 3).to(device)).sum().backward()
            lazytpu.mark_step()
        return grads(model)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, [mlp(device), mlp(device)]))


def conjugate_and_negative_views(device):
    z = torch.randn(2, 2, dtype=torch.complex64).to(device).requires_grad_()
    (z.conj() @ z.mH).abs().sum().backward()
    w = z.detach().clone()
    w.conj()[0].mul_(1j)
    w.conj().imag.add_(1)
    return z.grad, w, w.conj(), w.conj().imag, w.conj()[0, 0].item()


def float64_as_the_default(device):
    torch.set_default_dtype(torch.float64)
    try:
        n = torch.arange(3, device=device)
        return n / 3, n * 0.1, n.exp(), n < 0.5, torch.ones(1, device=device)
    finally:
        torch.set_default_dtype(torch.float32)


def gradient_checks(device):
    x, weight = (torch.randn(2, 2).double().to(device).requires_grad_() for _ in range(2))
    return torch.autograd.gradgradcheck(lambda x, w: F.linear(x, w).tanh(), (x, weight))


def embedding_and_clipping(device):
    table = nn.Embedding(5, 2).to(device)
    table(torch.tensor([1, 1, 4]).to(device)).square().sum().backward()
    return nn.utils.clip_grad_norm_(table.parameters(), 0.1), table.weight.grad


def python_protocols(device):
    x = torch.tensor([3, 1, 2]).to(device)
    counts = collections.Counter(int(item) for item in x)
    return "abcd"[x[0]], 2 in x, sorted(x)[0], len(x), dict(counts), max(x), reversed(x), x @ x


def hooks_and_retained_gradients(device):
    model, seen = mlp(device), []
    model[0].register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    model[2].weight.register_hook(lambda grad: grad * 2)
    out = model(torch.ones(2, 3).to(device).requires_grad_())
    out.retain_grad()
    out.sum().backward()
    return seen, out.grad, grads(model)


def channels_last_training(device):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    model.to(device, memory_format=torch.channels_last)
    out = model(torch.randn(2, 2, 70, 70).to(device, memory_format=torch.channels_last))
    out.permute(0, 2, 3, 1).view(-1).square().mean().backward()
    return out, out.stride(), model[0].weight.grad, model[0].weight.grad.stride()


def stock_transformer(device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).to(device), torch.randn(2, 3, 8).to(device)
    padding = torch.tensor([[False, False, True], [False] * 3]).to(device)
    model(x, src_key_padding_mask=padding).sin().sum().backward()
    with torch.no_grad():
        return grads(model), model.eval()(x), model(x, src_key_padding_mask=padding)[~padding]


@pytest.mark.parametrize(
    "program",
    [
        checkpointing,
        functional_transforms,
        loader_workers,
        backward_on_several_threads,
        conjugate_and_negative_views,
        float64_as_the_default,
        gradient_checks,
        embedding_and_clipping,
        python_protocols,
        hooks_and_retained_gradients,
        channels_last_training,
        stock_transformer,
    ],
)
def test_program_gives_eager_answer(program):
    results = []
    for device in (DEVICE, "cpu"):
        torch.manual_seed(0)
        results.append(program(device))
    assert_same(*results, rtol=1e-4, atol=1e-5)
    assert lazytpu.metrics().fallbacks == {}


def test_the_device_in_a_forked_worker_is_an_error_and_not_a_hang():
    torch.ones(1).to(DEVICE)
    loader = DataLoader(
        [0],
        num_workers=1,
        collate_fn=lambda _: torch.ones(1).to(DEVICE).item(),
        multiprocessing_context="fork",
    )
    with pytest.raises(LazyTPUError, match="forked process"):
        next(iter(loader))
