import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazytpu
from lazytpu.errors import LazyTPUError
from lazytpu.parallel import fully_shard, shard_batch, spec_of
from tests.support import DEVICE, assert_same, temporary_bytes, to_device

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


class Layer(nn.Module):
    def __init__(self, width=4, rate=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.act, self.drop = nn.Tanh(), nn.Dropout(rate)
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, x, shift=0, *, gain=1.0):
        return x + self.down(self.drop(self.act(self.up(x + shift)))) * gain


class Calls(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.weight = fn, nn.Parameter(torch.ones(()))

    def forward(self, *args):
        return self.fn(self, *args)


def stack(count, make=Layer):
    return nn.ModuleList(make() for _ in range(count))


def calling(fn, count=3):
    return stack(count, lambda: Calls(fn)).to(DEVICE)


def looped(layers, x, *extras, recompute=False, **keywords):
    for layer in layers:
        x = layer(x, *extras, **keywords)
    return x


def assert_trains_alike(layers, *args, scan=lazytpu.scan_layers, tolerances=CLOSE, **options):
    def run(scan, layers, args):
        out = scan(layers, *args, **options)
        (out[0] if isinstance(out, tuple) else out).float().sin().sum().backward()
        grads = [x.grad for x in (*args, *layers.parameters()) if torch.is_tensor(x)]
        return out, grads, list(layers.state_dict().values())

    actual = run(scan, copy.deepcopy(layers).to(DEVICE), to_device(args))
    assert_same(actual, run(looped, layers, args), **tolerances)
    assert not lazytpu.metrics().fallbacks


@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_reach_each_layer_and_the_extras(recompute, tpu_lint):
    layers, (x, shift) = stack(4), torch.randn(2, 3, 4)
    layers[1].requires_grad_(False)
    for layer in layers:
        layer.down.bias = layers[0].down.bias
    layers[2].up.bias = layers[3].up.bias
    args = x.requires_grad_(), shift.requires_grad_()
    assert_trains_alike(layers, *args, gain=0.5, recompute=recompute)


@pytest.mark.parametrize("recompute", [False, True])
def test_buffers_are_updated_once(recompute):
    def make():
        return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.ReLU(inplace=True))

    assert_trains_alike(stack(3, make), torch.randn(8, 4), recompute=recompute)


def test_several_tensors_are_handed_on():
    layers = stack(3, lambda: Calls(lambda m, pair: (pair[0] * m.weight + pair[1], pair[1] + 1)))
    assert_trains_alike(layers, (torch.randn(3), torch.arange(3)))


def test_inside_a_checkpoint():
    def scan(layers, x):
        return checkpoint(lazytpu.scan_layers, layers, x, use_reentrant=False)

    assert_trains_alike(stack(2), torch.randn(3, 4), scan=scan)


def test_under_autocast_the_first_layer_changes_the_dtype():
    layers, x = stack(3, lambda: nn.Linear(4, 4)).to(DEVICE), torch.randn(3, 4).to(DEVICE)

    def run(scan):
        with torch.autocast(DEVICE):
            out = scan(layers, x)
        return out, torch.autograd.grad(out.sum(), list(layers.parameters()))

    assert_same(run(lazytpu.scan_layers), run(looped))


def test_a_training_loop_is_one_program_that_does_not_grow():
    def products(count):
        layers, x = stack(count).to(DEVICE), torch.randn(3, 4).to(DEVICE)
        before = dict(layers.named_parameters())
        for step in range(4):
            compiles = lazytpu.metrics().compiles
            lazytpu.scan_layers(layers, x, gain=1 / (step + 2)).sum().backward()
            torch.optim.SGD(layers.parameters(), lr=0.1).step()
            layers.zero_grad()
            lazytpu.mark_step()
        assert lazytpu.metrics().compiles == compiles
        assert all(before[name] is p for name, p in layers.named_parameters())
        assert list(layers.state_dict()) == list(before)
        return lazytpu.last_graph().stablehlo().count("dot_general")

    assert products(3) == products(24) == 6


def dropped(layer, x):
    return F.dropout(x * layer.weight, 0.5)


@pytest.mark.parametrize(
    ("recompute", "reentrant"), [(False, None), (True, None), (False, False), (False, True)]
)
def test_dropout_differs_by_layer_and_step_and_repeats_in_backward(recompute, reentrant):
    def checkpointed(layer, x):
        return checkpoint(dropped, layer, x, use_reentrant=reentrant)

    layers = calling(dropped if reentrant is None else checkpointed)
    x = torch.ones(4096, device=DEVICE, requires_grad=True)

    def run(seed):
        torch.manual_seed(seed)
        out = lazytpu.scan_layers(layers, x, recompute=recompute)
        assert_same(torch.autograd.grad(out.sum(), x)[0], out)
        return out.detach().cpu()

    out = run(0)
    assert (out != 0).float().mean().item() == pytest.approx(1 / 8, abs=0.03)
    assert torch.equal(out, run(0)) and not torch.equal(out, run(1))


def test_recomputing_saves_memory():
    layers, x = stack(16).to(DEVICE), torch.zeros(4096, 4).to(DEVICE)

    def needed(recompute):
        out = lazytpu.scan_layers(layers, x, recompute=recompute)
        return temporary_bytes(*torch.autograd.grad(out.sum(), layers[0].up.weight))

    assert needed(True) < needed(False) / 2


def test_fully_sharded():
    mesh, layers, x = lazytpu.Mesh({"data": 4}), stack(3), torch.randn(8, 4)
    moved = fully_shard(copy.deepcopy(layers), mesh)
    lazytpu.scan_layers(moved, shard_batch(x, mesh), recompute=True).sum().backward()
    looped(layers, x).sum().backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (moved, layers)), **CLOSE)
    assert spec_of(moved[1].up.weight.grad) == ("data", None)


def test_a_bad_index_in_a_layer_is_raised():
    layers, index = calling(lambda m, i, table: table[i]), torch.tensor([0]).to(DEVICE)
    with pytest.raises(IndexError, match="9"):
        lazytpu.scan_layers(layers, index, torch.tensor([1, 9]).to(DEVICE)).item()


def test_off_the_device_it_is_the_loop():
    layers, x = stack(2), torch.randn(3, 4)
    assert_same(lazytpu.scan_layers(layers, x, recompute=True), looped(layers, x))
    assert lazytpu.scan_layers([], x) is x


DIFFERENCES = {
    r"up.weight is f32\[8, 4\], and not f32\[16, 4\]": lambda x: setattr(x, "up", nn.Linear(4, 8)),
    "relu.*tanh.*act is ReLU, and not Tanh": lambda x: setattr(x, "act", nn.ReLU()),
    r"\[0.25\].*drop.p is 0.25, and not 0.5": lambda x: setattr(x.drop, "p", 0.25),
    "training is False": lambda x: x.eval(),
    "down.bias is not on the device": lambda x: setattr(x.down, "bias", None),
}


@pytest.mark.parametrize("message", DIFFERENCES)
def test_a_difference_is_named(message):
    layers = stack(3, lambda: Layer(rate=0.5))
    DIFFERENCES[message](layers[2])
    with pytest.raises(ValueError, match=f"layer 2 differs.*{message}"):
        lazytpu.scan_layers(layers.to(DEVICE), torch.ones(3, 4).to(DEVICE))


def test_what_a_layer_cannot_do_is_an_error_that_leaves_all_usable():
    x, outside, kept = torch.ones(2).to(DEVICE), torch.ones(2).to(DEVICE) * 3, []
    for fn, error, message in [
        (lambda m, x: x * x.sum().item(), LazyTPUError, r"on the host, at .*test_scanning.py:\d+"),
        (lambda m, x: x * outside, LazyTPUError, "not one of its arguments"),
        (lambda m, x: outside.copy_(x), LazyTPUError, "writes to a tensor"),
        (lambda m, x: x[:1], ValueError, r"takes f32\[2\] and returns f32\[1\]"),
        (lambda m, x: (x,), TypeError, "nested as x is"),
    ]:
        layers = calling(fn)
        with pytest.raises(error, match=message):
            lazytpu.scan_layers(layers, x)
        assert layers[0].weight.item() == 1
    lazytpu.scan_layers(calling(lambda m, x: kept.append(x) or x), x)
    with pytest.raises(LazyTPUError, match="inside the body"):
        kept[0].cpu()
    assert outside.tolist() == [3, 3]


def test_a_stock_llama_trains_as_on_the_cpu():
    from examples import scanned_llama

    assert_same(*scanned_llama.main(layers=2, steps=3), rtol=1e-3, atol=1e-3)
