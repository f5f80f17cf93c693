import copy
from contextlib import ExitStack, nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import lazytpu
from benchmarks.workloads import GPT
from lazytpu.diagnostics import debug
from tests.support import DEVICE, assert_same, temporary_bytes
from tests.tape import test_recomputing


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(fn, **options):
    return torch.compile(fn, backend="lazytpu", **options)


def train(model, forward, x, y, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range(steps):
        lazytpu.reset_metrics()
        optimizer.zero_grad()
        loss = F.cross_entropy(forward(x), y)
        loss.backward()
        optimizer.step()
        lazytpu.mark_step()
        losses.append(loss.detach())
    return losses, dict(model.named_buffers())


@pytest.mark.parametrize("kind", ["gpt", "batch_norm"])
def test_a_compiled_model_trains_as_one_program(kind):
    if kind == "gpt":
        model, x, y = GPT(16, 8, 2, 1, 4), torch.randint(16, (2, 4)), torch.randint(16, (8,))
    else:
        model = nn.Sequential(nn.Conv1d(2, 3, 3, bias=False), nn.BatchNorm1d(3), nn.Flatten())
        x, y = torch.randn(4, 2, 5), torch.randint(9, (4,))
    ours = copy.deepcopy(model).to(DEVICE)
    expected = train(model, model, x, y, 4)
    actual = train(ours, compiled(ours, fullgraph=True), x.to(DEVICE), y.to(DEVICE), 4)
    counts = lazytpu.metrics()
    assert (counts.compiles, counts.executions, counts.fallbacks) == (0, 1, {})
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)
    text = str(lazytpu.last_graph())
    assert "compiled.forward" in text and "compiled.backward" in text


def test_outputs_keep_their_aliasing_and_strides():
    def fn(x):
        y = x * 2
        return y, y.t()[1], x[1:]

    def program(fn, device):
        x = torch.arange(12.0).view(4, 3).to(device)[1:]
        whole, column, tail = fn(x)
        column.add_(100)
        tail.neg_()
        return x, whole, column.stride()

    assert_same(program(compiled(fn), DEVICE), program(fn, "cpu"))


AFTER_BATCH_NORM = {
    "linear": lambda y: F.linear(y.transpose(1, 2), y.new_ones(3, 8)),
    "complex": lambda y: torch.view_as_complex(y.mT.contiguous().unflatten(2, (4, 2))).abs(),
    "as_strided": lambda y: y.mT.contiguous().as_strided((3, 5), (8, 2), 1),
    "a part": lambda y: y.chunk(2)[1].mT.flatten().sin(),
    "a write": lambda y: y.clone().mT.flatten(0, 1).relu_(),
}


@pytest.mark.parametrize("name", AFTER_BATCH_NORM)
def test_a_kernel_whose_strides_are_not_its_fake_ones(name):
    """Batch norm's result is contiguous, but its fake result follows its input."""

    def fn(x):
        return AFTER_BATCH_NORM[name](F.batch_norm(x.mT, None, None, training=True))

    ours = compiled(fn, fullgraph=True)
    for length in (6, 5, 7):
        x = torch.randn(4, length, 8, requires_grad=True)
        actual, expected = (
            (y := f(leaf), torch.autograd.grad(y.sin().sum(), leaf))
            for f, leaf in ((ours, x.detach().to(DEVICE).requires_grad_()), (fn, x))
        )
        assert_same(actual, expected, rtol=1e-4, atol=1e-4)
    assert "plain region" not in str(lazytpu.explain())


def test_changing_shapes_numbers_and_input_writes():
    def fn(x, scale):
        x.add_(1)
        return x.view(-1)[: x.shape[0]] * scale

    ours = compiled(fn)
    for rows, scale in [(2, 0.5), (3, 0.25), (5, 2.0), (3, -1.0)]:
        x = torch.randn(rows, 2)
        moved = x.to(DEVICE)
        assert_same((ours(moved, scale), moved), (fn(x, scale), x))


def test_dropout_draws_anew_and_backward_reuses_its_mask():
    fn = compiled(lambda x: (F.dropout(x, 0.5), F.dropout(x, 0.5)))
    x = torch.ones(256, device=DEVICE, requires_grad=True)
    (first, second), (again, _) = fn(x), fn(x)
    first.sum().backward()
    assert_same(x.grad, first.cpu())
    assert not torch.equal(first, second) and not torch.equal(first, again)


DRAWS = {
    "several": lambda x: F.dropout(F.dropout1d(x + torch.randn_like(x)), 0.2),
    "attention": lambda x: F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)),
    "a branch": lambda x: F.dropout(torch.cond(x.sum() > 0, F.dropout, torch.sin, (F.dropout(x),))),
    "an unused draw": lambda x: (torch.rand_like(x), F.dropout(x), F.dropout(x))[1],
    "only an unused draw": lambda x: (F.dropout(x), x * 2)[1],
    "a rate of 1": lambda x: F.dropout(x, 1.0) + F.dropout(x),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", DRAWS)
def test_a_region_draws_what_its_ops_would(name, training):
    def results(fn):
        torch.manual_seed(1)
        x = torch.randn(2, 4, 8).to(DEVICE).requires_grad_(training)
        y = fn(x) + fn(x)
        return y, torch.autograd.grad(y.sum(), x) if training else (), torch.rand(2, device=DEVICE)

    assert_same(results(compiled(DRAWS[name])), results(DRAWS[name]))


@pytest.mark.parametrize(("dtype", "length"), [(torch.bfloat16, 6), (torch.float32, 512)])
def test_a_checkpoint_in_a_region_repeats_the_dropout_of_attention(dtype, length):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3).sin()

    def results(fn):
        torch.manual_seed(1)
        x = torch.randn(1, 2, length, 8, dtype=dtype).to(DEVICE).requires_grad_()
        return (y := fn(x)), torch.autograd.grad(y.sum(), x), torch.rand(2, device=DEVICE)

    checkpointed = compiled(lambda x: checkpoint(attend, x, use_reentrant=False), fullgraph=True)
    assert_same(results(checkpointed), results(attend), rtol=2e-2, atol=1e-3)


def test_scanned_regions_draw_what_the_loop_would():
    block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh(), nn.Dropout()).to(DEVICE)
    x = torch.ones(16, 8, device=DEVICE)
    torch.manual_seed(1)
    expected = block(block(block(x))).cpu()
    torch.manual_seed(1)
    with torch.no_grad():
        result = lazytpu.scan_layers([compiled(block)] * 3, x)
    assert "stablehlo.while" in lazytpu.graph(result).stablehlo()
    assert_same(result, expected)


def test_jit_leaves_a_compiled_models_draws_as_they_are():
    model = compiled(nn.Sequential(nn.Dropout(), nn.Dropout(0.2)))
    x = torch.ones(64, device=DEVICE)

    def results(step):
        torch.manual_seed(1)
        return [step(x).cpu() for _ in range(6)]

    assert_same(results(lazytpu.jit(lambda x: model(x))), results(model))
    assert lazytpu.metrics().replays


def test_explain_names_a_region_that_is_recorded_op_by_op():
    compiled(DRAWS["an unused draw"])(torch.ones(4, device=DEVICE, requires_grad=True))
    text = " ".join(str(lazytpu.explain()).split())
    assert "plain region" in text and "aten.rand_like" in text and "test_torch_compile.py" in text


def test_a_generator_on_the_device_draws_as_in_eager():
    def draws(wrap):
        generator = torch.Generator(DEVICE).manual_seed(1)
        fn = wrap(lambda x: x + torch.rand(3, device=DEVICE, generator=generator))
        return [fn(torch.ones(3, device=DEVICE)) for _ in range(2)]

    assert_same(draws(compiled), draws(lambda fn: fn))


def test_autocast_in_a_frame_that_dynamo_skips_costs_no_recompiles():
    @torch.compiler.disable(recursive=False)
    def square(x):
        with torch.autocast(DEVICE):
            return x @ x

    fn, x = compiled(lambda x: square(x + 1)), torch.ones(2, 2, device=DEVICE)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(3):
            assert_same(fn(x), torch.full((2, 2), 8.0, dtype=torch.bfloat16))


def test_tensors_are_made_from_lists():
    def fn(x):
        made = torch.tensor([1.0, 2.0], device=x.device).add_(x)
        return torch.cat([torch.tensor([], device=x.device), made * x.new_tensor(3), x[[1, 0]]])

    ours = compiled(fn, fullgraph=True)
    for x in torch.randn(2, 2):
        assert_same(ours(x.to(DEVICE)), fn(x))


def test_graph_breaks_barriers_and_host_reads():
    def fn(x):
        y = x.sin()
        lazytpu.mark_step()
        return y * 2 if y.sum().item() > 0 else y - 1

    for x in (torch.ones(3), -torch.ones(3)):
        assert_same(compiled(fn)(x.to(DEVICE)), fn(x))


def test_a_bad_index_inside_a_region_raises():
    fn = compiled(F.embedding)
    with pytest.raises(IndexError):
        fn(torch.tensor([7], device=DEVICE), torch.ones(3, 2, device=DEVICE)).cpu()


def test_cpu_tensors_stay_on_the_cpu():
    assert_same(compiled(torch.sin)(torch.ones(3)), torch.ones(3).sin())
    assert lazytpu.metrics().executions == 0


def layered(x, w):
    hidden = (x @ w.t()).sin()
    return (hidden.t() * hidden.t().cos()).exp()


def gradients(fn, device, between=lambda x, w, y: None):
    x, w = (torch.linspace(-1, 1, 6).view(2, 3).to(device).requires_grad_() for _ in range(2))
    y = fn(x, w)
    with torch.no_grad():
        between(x, w, y)
    return torch.autograd.grad(y.sum(), [x, w])


def test_saved_tensors_outlive_a_barrier():
    actual = gradients(compiled(layered), DEVICE, lambda *_: lazytpu.mark_step())
    assert_same(actual, gradients(layered, "cpu"))


@pytest.mark.parametrize("written", range(3), ids=["input", "transposed_weight", "output"])
@pytest.mark.parametrize("fn", [layered, lambda x, w: (x @ w.t()).exp()], ids=["deep", "shallow"])
def test_a_write_to_what_backward_needs_raises(fn, written):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(compiled(fn), DEVICE, lambda *tensors: tensors[written].add_(1))


@pytest.mark.parametrize("way", ["save_on_cpu", "checkpoint", "debug"])
def test_saved_tensors_can_be_offloaded_recomputed_or_stepped_through(way):
    fn = compiled(layered)

    def wrapped(x, w):
        if way == "checkpoint":
            return torch.utils.checkpoint.checkpoint(fn, x, w, use_reentrant=False)
        with torch.autograd.graph.save_on_cpu() if way == "save_on_cpu" else nullcontext():
            return fn(x, w)

    with ExitStack() as stack:
        begin = lambda *_: way == "debug" and stack.enter_context(debug())  # noqa: E731
        assert_same(gradients(wrapped, DEVICE, begin), gradients(layered, "cpu"))


def test_saved_tensors_stand_beside_changing_sizes():
    fn = compiled(layered, dynamic=True)
    for rows in (2, 5):
        x, w = torch.randn(rows, 3, requires_grad=True), torch.randn(4, 3, requires_grad=True)
        actual = torch.autograd.grad(fn(x.to(DEVICE), w.to(DEVICE)).sum(), [x, w])
        assert_same(actual, torch.autograd.grad(layered(x, w).sum(), [x, w]))


@pytest.mark.parametrize("learns", [False, True])
def test_a_tangent_goes_through_a_function_that_was_compiled_without_one(learns):
    def tangent(fn, device):
        x, w = (torch.linspace(-1, 1, 6).view(2, 3).to(device) for _ in range(2))
        fn(x, w.requires_grad_(learns))
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x + 1), w)))

    assert_same(tangent(compiled(layered), DEVICE), tangent(layered, "cpu"))


def test_a_gradient_keeps_its_tangent():
    def tangent(fn, device):
        x = torch.linspace(-1, 1, 4).view(2, 2).to(device).requires_grad_()
        y, seed = fn(x, x), x.detach()
        with forward_ad.dual_level():
            (grad,) = torch.autograd.grad(y, x, forward_ad.make_dual(seed, seed + 1))
            return tuple(forward_ad.unpack_dual(grad))

    assert_same(tangent(compiled(layered), DEVICE), tangent(layered, "cpu"))


def test_stock_gpt2_with_gradient_checkpointing_and_dropout():
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).to(DEVICE), torch.arange(6)[None].to(DEVICE)
    model.gradient_checkpointing_enable()

    def step(forward):
        torch.manual_seed(1)
        loss = forward(ids, labels=ids, use_cache=False).loss
        return loss, torch.autograd.grad(loss, [*model.parameters()])

    assert_same(step(torch.compile(model)), step(model), rtol=1e-4, atol=1e-5)


def test_a_custom_op_runs_at_each_call():
    factors = iter([2, 3])

    @torch.library.custom_op("lazytpu_tests::next_factor", mutates_args=(), device_types=DEVICE)
    def next_factor(x: torch.Tensor) -> torch.Tensor:
        return x * next(factors)

    next_factor.register_fake(torch.empty_like)
    fn, x = compiled(lambda x: next_factor(x) + 1), torch.ones((), device=DEVICE)
    assert [fn(x).item(), fn(x).item()] == [3, 4]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_checkpoint_inside_a_region_cuts_the_temporaries(dropout):
    layers, x = test_recomputing.blocks(6, dropout=dropout), torch.randn(4096, 8).to(DEVICE)

    def forward(x):
        for layer in layers:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
        return x

    def run(fn):
        torch.manual_seed(0)
        grads = torch.autograd.grad(fn(x).square().mean(), [*layers.parameters()])
        return temporary_bytes(*grads), [grad.cpu() for grad in grads]

    (plain, expected), (size, found) = run(nn.Sequential(*layers)), run(compiled(forward))
    assert size < plain / 2
    assert_same(found, expected)


def test_a_step_that_makes_modules_replays_once_dynamo_lists_them():
    compiled(torch.neg)(x := torch.ones(2, 3).to(DEVICE))
    layers, others = nn.Sequential(nn.Tanh(), nn.ReLU()), []

    def step(x):
        return nn.MSELoss()(layers[:1](x), x)

    replayed = lazytpu.jit(step)
    for _ in range(8):
        others.append(nn.Identity())
        assert_same(replayed(x), step(x.cpu()))
    assert lazytpu.metrics().replays == 5, str(lazytpu.explain())


@pytest.mark.parametrize("backend", ["lazytpu", "eager", "aot_eager"])
def test_an_assignment_to_data_is_kept(backend):
    def clip(weight, x):
        weight.data = weight.clamp(-1, 1)
        return (weight * x).sum()

    def run(device, fn):
        weight = torch.tensor([-3.0, 0.5, 2.0], device=device, requires_grad=backend != "aot_eager")
        return fn(weight, torch.arange(3.0, device=device)), weight

    assert_same(run(DEVICE, torch.compile(clip, backend=backend)), run("cpu", clip))
