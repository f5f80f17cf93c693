"""The kernels' values, with Pallas interpreted and a stand-in for cuDNN, and their programs."""

import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from jax._src.cudnn import fused_attention_stablehlo as fused

import lazytpu
from lazytpu.errors import CompileError, LazyTPUError
from lazytpu.execute import programs
from lazytpu.ir.attention import CAUSAL, refused
from lazytpu.lowering.math import attention_kernels
from lazytpu.lowering.target import Target
from lazytpu.record.composites.attention import Visibility, attend
from lazytpu.runtime import executables
from lazytpu.runtime.attention import calls
from lazytpu.tape.tape import state
from tests.support import DEVICE, assert_same, to_device

H100, V5E = Target("cuda", "NVIDIA H100 80GB HBM3"), Target("tpu", "TPU v5 lite")
CLOSE = {torch.float32: {"rtol": 1e-4, "atol": 1e-4}, torch.float16: {"rtol": 1e-2, "atol": 1e-2}}
needs_triton = pytest.mark.skipif(
    not attention_kernels._has_triton(), reason="this JAX has no Triton back end"
)
TRITON = pytest.param("triton", marks=needs_triton)


def _like_cudnn(q, k, v, bias, q_lengths, k_lengths, *rest, **options):
    """What cuDNN's manual says that its forward and backward passes compute."""
    order = (0, 2, 1, 3) if options["layout"] == fused.AttentionLayout.BTNH.value else (0, 1, 2, 3)
    q, k, v = (x.transpose(order).astype(jnp.float32) for x in (q, k, v))
    rows, columns, kind = (
        jnp.arange(q.shape[2])[:, None],
        jnp.arange(k.shape[2]),
        options["mask_type"],
    )
    is_seen = columns <= rows if "CAUSAL" in kind.name else True
    if window := options["sliding_window_length"]:
        is_seen &= columns > rows - window
    if "PADDING" in kind.name:
        is_seen &= (columns < k_lengths[0]) & (rows < q_lengths[0])
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    scores = q @ k.mT * options["scale"] + (bias if options["variadic_args"][0] else 0)
    scores = jnp.where(is_seen, scores, -jnp.inf)

    def given(x):
        return x.transpose(order).astype(jnp.float16)

    log_total = rest[4] if rest[4:] else jax.nn.logsumexp(scores, 3)
    weights = jnp.where(is_seen, jnp.exp(scores - log_total[..., None]), 0)
    if not rest[4:]:
        return given(weights @ v), log_total
    out, grad = (x.transpose(order).astype(jnp.float32) for x in rest[5:])
    scores_grad = weights * (grad @ v.mT - (out * grad).sum(3, keepdims=True)) * options["scale"]
    shared = (
        x.reshape(len(x), -1, group, *x.shape[2:]).sum(2)
        for x in (scores_grad.mT @ q, weights.mT @ grad)
    )
    return [*map(given, (scores_grad @ k, *shared))]


@pytest.fixture
def use(monkeypatch):
    """Makes one kernel the CPU's. It gives a dtype that the kernel takes."""

    def choose(name):
        monkeypatch.setitem(attention_kernels.CANDIDATES["auto"], "cpu", (name,))
        if name.startswith("cudnn"):
            for primitive in (
                fused._dot_product_attention_fwd_p,
                fused._dot_product_attention_bwd_p,
            ):
                monkeypatch.setattr(primitive, "bind", _like_cudnn)
        programs.forget()
        return torch.float16 if name.startswith("cudnn") else torch.float32

    yield choose
    refused.clear()
    calls.lowered.cache_clear()
    programs.forget()


def inputs(queries, keys, dtype, batch=2, heads=4, groups=2, width=8, values=8, inside=False):
    shapes = (heads, queries, width), (groups, keys, width), (groups, keys, values)
    tensors = [torch.randn(batch, *shape).to(dtype) for shape in shapes]
    if inside:
        tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    return [x.requires_grad_() for x in tensors]


def with_gradients(out, tensors):
    seed = torch.linspace(-1, 1, out.shape[2] * out.shape[3]).view(out.shape[2:]).expand_as(out)
    return out, *torch.autograd.grad(out, tensors, seed.to(out))


def check(tensors, visible, has_kernel=True):
    q, k, v = wide = [x.detach().float().requires_grad_() for x in tensors]
    bias = visible.as_bias(q, k)
    expected = with_gradients(F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True), wide)
    tensors = to_device(tensors)
    actual = with_gradients(attend(*tensors, to_device(visible)), tensors)
    lazytpu.mark_step()
    assert bool(lazytpu.last_graph()._code.kernels) == has_kernel
    assert_same([x.cpu().float() for x in actual], list(expected), **CLOSE[tensors[0].dtype])


def documents(length, *ends):
    rows = [torch.bucketize(torch.arange(length), torch.tensor(x), right=True) for x in ends]
    return torch.stack(rows).int()


def left_padded(keys):
    return (torch.arange(keys) >= torch.tensor([[0], [300]]))[:, None, None]


def packed():
    segments = documents(600, [10, 400], [129, 130, 520])
    return Visibility(left_padded(600), segments, segments, window=(200, 0))


def uneven():
    """Two documents, whose queries are aligned with their last keys. The first has too few."""
    diagonal = torch.cat([torch.arange(-100, 200), torch.arange(470, 700)]).int()[None]
    return Visibility(None, documents(530, [300]), documents(700, [200]), diagonal, CAUSAL)


CASES = {
    "causal, heads inside": lambda t: (inputs(512, 512, t, inside=True), Visibility(window=CAUSAL)),
    "packed, padded, in a window": lambda t: (inputs(600, 600, t), packed()),
    "uneven documents": lambda t: (inputs(530, 700, t, batch=1, groups=1), uneven()),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernel", ["cudnn with a bias", TRITON, "splash", "tiles"])
def test_each_lowering_matches_the_cpu(kernel, case, use):
    dtype = torch.float32 if kernel == "tiles" else use(kernel)
    check(*CASES[case](dtype), has_kernel=kernel != "tiles")


def test_cudnn_has_its_own_sliding_window(use):
    check(inputs(100, 100, use("cudnn")), Visibility(window=(30, 0)))


@needs_triton
@pytest.mark.parametrize("shape", [(2, 1, 70, 130), (1, 4, 1, 130)])
def test_triton_takes_any_mask_and_width(shape, use):
    use("triton")
    mask = torch.randn(shape).masked_fill(torch.rand(shape) > 0.7, -math.inf)
    mask[0, 0, 0] = -math.inf
    mask = mask > 0 if shape[2] > 1 else mask
    check(inputs(70, 130, torch.float16, width=24, values=40), Visibility(mask, window=(90, 20)))


@needs_triton
def test_triton_drops_what_tiles_do_and_has_a_gradient_for_the_totals(use):
    tensors = to_device(inputs(70, 130, torch.float16))

    def run():
        torch.manual_seed(0)
        out, log_totals = attend(*tensors, Visibility(window=CAUSAL), 0.3, with_log_totals=True)
        results = with_gradients(out.float() + log_totals[..., None], tensors)
        return [x.cpu() for x in results]

    expected = run()
    use("triton")
    assert_same(run(), expected, **CLOSE[torch.float16])
    assert lazytpu.last_graph()._code.kernels


@pytest.mark.parametrize("kernel", ["cudnn", TRITON, "splash"])
def test_padding_does_not_reach_the_results(kernel, use, monkeypatch):
    monkeypatch.setenv("_LAZYTPU_SELF_CHECK", "programs,padding")
    length = 520 if kernel != "cudnn" else 70
    check(inputs(length, length, use(kernel), batch=3), Visibility())
    assert "padded step" in str(lazytpu.explain())


def test_a_scale_that_changes_compiles_once_more(use):
    tensors = inputs(70, 70, use("cudnn"))
    moved = to_device(tensors)
    for scale in (0.1, 0.2, 0.3):
        actual = with_gradients(attend(*moved, Visibility(), scale=scale), moved)
        out = F.scaled_dot_product_attention(*tensors, scale=scale, enable_gqa=True)
        assert_same(actual, with_gradients(out, tensors), **CLOSE[torch.float16])
    assert lazytpu.metrics().compiles == 2


def layer(x, weights):
    q, k, v = (F.linear(x, w).unflatten(2, (-1, 8)).transpose(1, 2) for w in weights[:3])
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return F.linear(out.transpose(1, 2).flatten(2), weights[3])


@pytest.mark.parametrize("axes", [("model", "data"), ("data", "model")])
def test_on_a_mesh_each_device_calls_the_kernel_on_its_own_part(axes, use):
    use("splash")
    mesh = lazytpu.Mesh(dict.fromkeys(axes, 2))
    x, weights = torch.randn(2, 512, 32), [torch.randn(n, 32) / 6 for n in (32, 16, 16, 32)]
    weights = [w.requires_grad_() for w in weights]
    specs = [("model", None)] * 3 + [(None, "model")]
    split = [lazytpu.shard(w, mesh, s) for w, s in zip(to_device(weights), specs, strict=True)]
    out = layer(lazytpu.shard(x.to(DEVICE), mesh, ("data", None, None)), split)
    actual = out, torch.autograd.grad(out.square().mean(), split)
    graph = lazytpu.graph()
    assert graph._code.kernels and not re.search("all-gather|all-to-all|permute", graph.hlo())
    out = layer(x, weights)
    assert_same(actual, (out, torch.autograd.grad(out.square().mean(), weights)), atol=1e-4, rtol=0)


def text_for(target, dropout=0.0, mask=None, length=2048):
    tensors = to_device(inputs(length, length, torch.bfloat16, width=128, values=128))
    out = F.scaled_dot_product_attention(*tensors, mask, dropout, mask is None, enable_gqa=True)
    results = with_gradients(out, tensors)
    step = state.tape.take(False)
    text = programs.build(step.recording, step.out_spec, target).artifact.code.text
    del results
    return text


@pytest.mark.parametrize(
    ("target", "dropout", "kernel", "calls"),
    [
        (H100, 0.0, "__cudnn$fmhaSoftmax", 2),
        pytest.param(H100, 0.1, "__gpu$xla.gpu.triton", 2, marks=needs_triton),
        (V5E, 0.0, "tpu_custom_call", 3),
    ],
)
def test_accelerators_get_their_kernels_once_and_no_loop(target, dropout, kernel, calls):
    text = text_for(target, dropout)
    assert text.count(kernel) == text.count("custom_call @") == calls
    assert "stablehlo.while" not in text and "2048x2048" not in text


def test_a_kernels_flops_are_counted(use):
    tensors = to_device(inputs(100, 100, use("cudnn")))
    results = with_gradients(attend(*tensors, Visibility(window=CAUSAL)), tensors)
    pairs = 2 * 4 * 100 * 101 // 2
    assert lazytpu.graph(*results)._code.kernel_flops == pairs * 8 * 2 * 6


def test_the_setting_turns_kernels_off(monkeypatch):
    monkeypatch.setenv("LAZYTPU_ATTENTION", "tiles")
    assert "custom_call" not in text_for(H100)
    monkeypatch.setenv("LAZYTPU_ATTENTION", "flash")
    with pytest.raises(LazyTPUError, match="auto, tiles or pallas"):
        text_for(H100)


def test_dropout_multiplies_halves():
    assert_multiplies_halves(text_for(V5E, 0.1, length=128))


def test_a_mask_that_learns_multiplies_halves():
    mask = torch.randn(16, 16, dtype=torch.bfloat16).to(DEVICE).requires_grad_()
    assert_multiplies_halves(text_for(V5E, mask=mask, length=16))


def assert_multiplies_halves(text):
    products = re.findall(r"dot_general.*: \((.*)\) ->", text)
    assert products and not any("f32" in operands for operands in products)


def refusing(monkeypatch, word, message="INTERNAL: no such kernel"):
    compile_code = executables._compile

    def compile_unless(code, *args, **kwargs):
        if word in code.text:
            raise executables.RefusedError(message)
        return compile_code(code, *args, **kwargs)

    monkeypatch.setattr(executables, "_compile", compile_unless)


@pytest.mark.parametrize("fault", ["compiler", "fast memory", "jax"])
def test_a_refused_kernel_gives_way_to_tiles(fault, use, monkeypatch):
    dtype = use("cudnn")
    if fault == "jax":
        monkeypatch.setattr(calls, "lowered", mock.Mock(side_effect=ImportError("no such kernel")))
        calls.lowered.cache_clear = lambda: None
    else:
        prefix = "RESOURCE_EXHAUSTED: Shared memory" if fault == "fast memory" else "INTERNAL"
        refusing(monkeypatch, "@jax_", f"{prefix}: no such kernel")
    check(inputs(520 + len(fault), 520 + len(fault), dtype), Visibility(), has_kernel=False)
    (finding,) = (x for x in lazytpu.explain().findings if x.kind == "refused kernel")
    assert "cudnn" in finding.causes[0] and "no such kernel" in finding.causes[0]


def test_a_kernel_is_not_blamed_for_another_op(use, monkeypatch):
    tensors = to_device(inputs(70, 70, use("cudnn")))
    refusing(monkeypatch, "stablehlo.cosine")
    out = F.scaled_dot_product_attention(*tensors, enable_gqa=True)
    bad = out.cos()
    with pytest.raises(CompileError, match="cos"):
        lazytpu.mark_step()
    assert not refused and "refused kernel" not in str(lazytpu.explain())
    assert out.isfinite().all() and bad.shape == out.shape
