import copy
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazytpu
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


def loops(*tensors):
    return lazytpu.graph(*tensors).stablehlo().count("stablehlo.while")


def plain_loops():
    return [finding for finding in lazytpu.explain().findings if finding.kind == "plain loop"]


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
def test_dropout_draws_what_the_loop_draws_and_repeats_in_backward(recompute, reentrant):
    def checkpointed(layer, x):
        return checkpoint(dropped, layer, x, use_reentrant=reentrant)

    layers = calling(dropped if reentrant is None else checkpointed)

    def run(scan, seed):
        torch.manual_seed(seed)
        x = torch.ones(256).to(DEVICE).requires_grad_()
        out = scan(layers, x, recompute=recompute)
        out.sum().backward()
        assert loops(x.grad, out) == 2 * (scan is not looped)
        assert_same(x.grad, out)
        return out.detach().cpu()

    out = run(lazytpu.scan_layers, 0)
    assert torch.equal(out, run(looped, 0)) and not torch.equal(out, run(lazytpu.scan_layers, 1))


@pytest.mark.parametrize("recompute", [False, True])
def test_a_generator_is_drawn_from_as_in_the_loop(recompute):
    layers = calling(lambda m, x, g: x * torch.rand(3, generator=g, device=DEVICE) * m.weight)

    def run(scan):
        generator = torch.Generator(DEVICE).manual_seed(1)
        out = scan(layers, torch.ones(3).to(DEVICE), generator, recompute=recompute)
        return out, torch.autograd.grad(out.sum(), layers[1].weight), generator.get_state()

    assert_same(run(lazytpu.scan_layers), run(looped))
    assert not plain_loops()


@pytest.mark.parametrize("compiled", [False, True])
def test_recomputing_saves_memory(compiled):
    layers, x = stack(16).to(DEVICE), torch.zeros(4096, 4).to(DEVICE).requires_grad_()
    for layer in layers if compiled else ():
        layer.compile(backend="lazytpu")

    def needed(recompute):
        out = lazytpu.scan_layers(layers, x, recompute=recompute)
        return temporary_bytes(*torch.autograd.grad(out.sum(), layers[0].up.weight))

    assert needed(True) < needed(False) / 2


def test_only_inputs_and_the_weights_gradients_are_stacked():
    layers = calling(lambda m, x: x + (x * x).sin() * m.weight, count=5)
    x = torch.ones(7).to(DEVICE).requires_grad_()
    lazytpu.scan_layers(layers, x * 2, recompute=True).sum().backward()
    text = lazytpu.graph().stablehlo()
    assert len(re.findall("dynamic_update_slice.*-> tensor<5x7xf32>", text)) == 1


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


def test_assertions_hold_inside_the_loop_and_after_it():
    def below(limit):
        def layer(x):
            torch._assert_async(x.max() < limit, f"not below {limit}")
            return x * 2

        return layer

    x = torch.ones(2, device=DEVICE)
    assert lazytpu.scan_layers([below(9)] * 4, x).tolist() == [16, 16]
    assert "scan_layers" in str(lazytpu.last_graph())
    for layers in ([below(3)] * 4, [*[below(9)] * 3, below(3)]):
        with pytest.raises(RuntimeError, match="not below 3"):
            lazytpu.scan_layers(layers, x).cpu()


def test_a_failed_step_leaves_the_layers_tensors_as_they_were():
    layers = calling(lambda m, x: x + m.weight.data.mul_(0.5).add_(x.sum()))
    table, index = to_device((torch.ones(2), torch.tensor([9])))
    with pytest.raises(IndexError):
        lazytpu.scan_layers(layers, table[index]).item()
    assert [layer.weight.item() for layer in layers] == [1, 1, 1]


def test_off_the_device_it_is_the_loop():
    layers, x = stack(2), torch.randn(3, 4)
    assert_same(lazytpu.scan_layers(layers, x, recompute=True), looped(layers, x))
    assert lazytpu.scan_layers([], x) is x


def appends(layer, x, seen):
    seen.append((x * layer.weight).square().sum())
    return x * layer.weight


def averages(layer, x, seen):
    layer.kept.data = 0.5 * layer.kept + x.detach()
    layer.weight.data.clamp_(max=1.3)
    return x * layer.weight + layer.kept


def assigns(layer, x, seen):
    layer.kept, layer.calls = layer.kept + x.detach(), layer.calls + 1
    return x * layer.weight + layer.kept


def hooks_a_tensor(layer, x, seen):
    y = x * layer.weight
    y.register_hook(lambda grad: seen.append(grad.sum()) or grad * 2)
    return y.sin()


def writes_its_input(layer, x, seen):
    return x.add_(layer.weight).relu_().clone()


def draws_on_the_cpu(layer, x, seen):
    return x * layer.weight + torch.randn(3).to(x.device)


def reads_a_closure(layer, x, seen):
    return x * layer.weight + seen[0]


def counts_its_calls(layer, x, seen):
    seen.append(len(seen))
    return x * layer.weight * len(seen)


def draws_in_python(layer, x, seen):
    return x * layer.weight + random.random()


def reads_a_value(layer, x, seen):
    seen.append((x * layer.weight).sum().item())
    return x * layer.weight


def reads_an_earlier_layer(layer, x, seen):
    seen.append(x * layer.weight)
    return seen[-1] + seen[max(len(seen) - 3, 0)]


def grows(layer, x, seen):
    return torch.cat([x, x * layer.weight])


SCANNED = appends, averages, assigns, hooks_a_tensor, writes_its_input, draws_on_the_cpu
UNSCANNED = {
    counts_its_calls: r"mul.*with \[3\] where layer 0 runs .* with \[2\]",
    draws_in_python: "layer 1 runs .*add",
    reads_a_value: "launches the pending work",
    grows: r"layer 1 runs .*f32\[6\]",
}


def outcome(scan, device, body, recompute=False, prepare=lambda layers, seen: None):
    """All that two steps of four layers leave behind."""
    torch.manual_seed(0)
    random.seed(0)
    layers, found = stack(4, lambda: Calls(body)), []
    for index, layer in enumerate(layers):
        layer.weight.data += index / 4
        layer.register_buffer("kept", torch.zeros(3))
        layer.calls = 0
    seen = [torch.ones(()).to(device)]
    prepare(layers.to(device), seen)
    for _ in range(2):
        del seen[1:]
        x = torch.tensor([1.0, -2.0, 3.0]).to(device).requires_grad_()
        out = scan((layer for layer in layers), x + 1, seen, recompute=recompute)
        (out + sum(seen)).sum().backward()
        lazytpu.mark_step()
        found += [out, x.grad, list(seen)]
    states = [(x.weight, x.weight.grad, x.kept, x.calls) for x in layers]
    return found, states, torch.rand(1), random.random()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("body", [*SCANNED, reads_a_closure, reads_an_earlier_layer, *UNSCANNED])
def test_all_that_a_layer_does_happens_once(body, recompute):
    actual = outcome(lazytpu.scan_layers, DEVICE, body, recompute)
    assert_same(actual, outcome(looped, "cpu", body), **CLOSE)
    if body in SCANNED:
        assert not plain_loops() and "scan_layers" in str(lazytpu.last_graph())
    elif body in UNSCANNED:
        (finding,) = plain_loops()
        assert finding.file == __file__ and finding.count == 2 and finding.advice
        place = r".*test_scanning.py:\d+"
        assert re.search(f"4 of 4 layers.*{UNSCANNED[body]}{place}", finding.causes[0])


def test_a_bad_index_in_a_loop_undoes_the_assignments_after_it():
    def body(layer, x, index):
        y = x[index] * layer.weight
        layer.kept.data = layer.kept + y.detach()
        return y

    layers = stack(4, lambda: Calls(body))
    for layer in layers:
        layer.register_buffer("kept", torch.zeros(3))
    x, index = torch.ones(3).to(DEVICE), torch.tensor([0, 1, 7]).to(DEVICE)
    y = lazytpu.scan_layers(layers.to(DEVICE), x, index)
    with pytest.raises(IndexError):
        y.cpu()
    assert not plain_loops()
    assert_same([layer.kept for layer in layers], [torch.zeros(3)] * 4)


def test_hooks_of_every_kind_run_as_in_the_loop():
    handles = []

    def prepare(layers, seen):
        def note(tensor):
            seen.append(tensor.detach().sum())

        for layer in layers:
            layer.register_forward_pre_hook(lambda _, args: (args[0] + 1, args[1]))
            layer.register_forward_hook(lambda _, args, out: note(out) or out * 0.5)
            layer.register_full_backward_hook(lambda _, grads, given: note(given[0]))
            layer.register_full_backward_pre_hook(lambda _, given: (given[0] * 3,))
            layer.weight.register_hook(lambda grad: note(grad) or grad * 2)
            layer.weight.register_post_accumulate_grad_hook(lambda weight: note(weight.grad))
        handles.append(nn.modules.module.register_module_forward_hook(lambda *args: note(args[2])))

    def run(*args):
        try:
            return outcome(*args, reads_a_closure, prepare=prepare)
        finally:
            handles.pop().remove()

    assert_same(run(lazytpu.scan_layers, DEVICE), run(looped, "cpu"), **CLOSE)
    assert not plain_loops()


def test_an_unused_output_gives_no_gradient():
    def body(layer, pair):
        return layer(pair[0]), (pair[0] * 0 * layer.unused).square().sum().sqrt()

    class Pairs(Layer):
        def forward(self, x):
            return body(self, x) if isinstance(x, tuple) else super().forward(x)

    assert_trains_alike(stack(3, Pairs), (torch.randn(3, 4), torch.zeros(())))


@pytest.mark.parametrize("recompute", [False, True])
def test_second_derivatives_and_a_barrier_before_backward(recompute):
    layers, x = stack(3), torch.randn(3, 4, requires_grad=True)

    def run(scan, layers, x):
        out = scan(layers, x, recompute=recompute).square().sum()
        total = out.item()
        (grad,) = torch.autograd.grad(out, x, create_graph=True)
        return total, torch.autograd.grad(grad.square().sum(), [x, layers[1].up.weight])

    actual = run(lazytpu.scan_layers, copy.deepcopy(layers).to(DEVICE), to_device(x))
    assert_same(actual, run(looped, layers, x), **CLOSE)


def test_a_weight_that_changes_before_backward_is_noticed():
    layers = stack(3).to(DEVICE)
    out = lazytpu.scan_layers(layers, torch.ones(3, 4).to(DEVICE), recompute=True)
    with torch.no_grad():
        layers[1].up.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


def test_each_run_of_like_layers_is_a_loop():
    layers = nn.ModuleList([*stack(3), *stack(2, lambda: Layer(4).eval()), nn.Linear(4, 4)])
    layers[3].act = layers[4].act = nn.ReLU()
    assert_trains_alike(layers, torch.randn(3, 4))
    assert re.search("1 of 6 layers.*layer 3 runs aten.relu.*tanh", plain_loops()[0].causes[0])
    assert loops(lazytpu.scan_layers(layers.to(DEVICE), torch.ones(3, 4).to(DEVICE))) == 2


def test_an_error_in_a_layer_leaves_the_earlier_ones_applied():
    layers = stack(4, lambda: nn.BatchNorm1d(2)).to(DEVICE)
    with pytest.raises(TypeError, match="layer 3 is NoneType"):
        lazytpu.scan_layers([*layers[:3], None], torch.randn(4, 2).to(DEVICE))
    assert [layer.num_batches_tracked.item() for layer in layers] == [1, 1, 1, 0]


def test_a_stock_llama_trains_as_on_the_cpu():
    from examples import scanned_llama

    assert_same(*scanned_llama.main(layers=2, steps=3), rtol=1e-3, atol=1e-3)
    assert not plain_loops()
