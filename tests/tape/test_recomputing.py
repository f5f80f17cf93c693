import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import lazytpu
from lazytpu.parallel import fully_shard, shard_batch
from lazytpu.tape.tape import state
from tests.support import DEVICE, assert_same, temporary_bytes


def blocks(count, width=8, dropout=0.0):
    def block():
        wide = nn.Linear(width, 4 * width)
        return nn.Sequential(wide, nn.Tanh(), nn.Dropout(dropout), nn.Linear(4 * width, width))

    return nn.ModuleList(block() for _ in range(count)).to(DEVICE)


def gradients(layers, x, call):
    x = x.detach().requires_grad_()
    for layer in layers:
        x = call(layer, x)
    x.square().sum().backward()
    grads = [p.grad for p in layers.parameters()]
    layers.zero_grad()
    return grads


def keeping_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


WAYS = {
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "not reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "by closure": lambda layer, x: checkpoint(lambda: layer(x), use_reentrant=False),
    "nested": lambda layer, x: checkpoint(WAYS["not reentrant"], layer, x, use_reentrant=False),
    "selective": lambda f, x: checkpoint(f, x, use_reentrant=False, context_fn=keeping_products),
}


@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "by closure"])
def test_checkpoints_cut_the_temporaries(way):
    layers, x = blocks(8, dropout=0.1), torch.zeros(4096, 8).to(DEVICE)
    plain = temporary_bytes(*gradients(layers, x, nn.Module.__call__))
    assert temporary_bytes(*gradients(layers, x, WAYS[way])) < plain / 2


@pytest.mark.parametrize("way", WAYS)
def test_gradients_are_the_same_and_the_step_repeats(way):
    layers, x = blocks(2, dropout=0.5), torch.randn(4, 8).to(DEVICE)

    def run(call):
        torch.manual_seed(1)
        return [grad.cpu() for grad in gradients(layers, x, call)]

    assert_same(run(WAYS[way]), run(nn.Module.__call__))
    compiles = lazytpu.metrics().compiles
    run(WAYS[way])
    assert lazytpu.metrics().compiles == compiles


def test_weights_are_only_read():
    layers = blocks(2)
    grads = gradients(layers, torch.randn(4, 8).to(DEVICE), WAYS["not reentrant"])
    assert len(state.tape.pending_storages()) == len(grads)


def test_a_read_and_a_write_inside_a_recomputation():
    def program(device):
        norm, x = nn.BatchNorm1d(2).to(device), torch.arange(8.0, device=device).view(4, 2)
        for scale in (lambda y: y.abs().max().item(), lambda y: 2):
            leaf = x.clone().requires_grad_()
            out = checkpoint(lambda y, s=scale: (norm(y) * s(y)).sin(), leaf, use_reentrant=False)
            out.sum().backward()
        return leaf.grad, norm.weight.grad, list(norm.buffers())

    assert_same(program(DEVICE), program("cpu"), rtol=1e-3, atol=1e-4)


def test_gathered_weights_are_not_kept():
    mesh, layers = lazytpu.Mesh({"data": 4}), blocks(8, width=64)
    fully_shard(layers, mesh)
    x = shard_batch(torch.zeros(8, 64), mesh)
    plain = temporary_bytes(*gradients(layers, x, nn.Module.__call__))
    assert temporary_bytes(*gradients(layers, x, WAYS["not reentrant"])) < plain / 2
