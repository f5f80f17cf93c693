"""What programs for a GPU or a TPU must look like, and that they give eager CPU's values.

`python -m benchmarks.gpu` shows why each form matters. Here the CPU runs the programs.
"""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.execute.one_device import OneDevice
from lazytpu.ir import TensorType, collectives
from lazytpu.lowering.context import Context
from lazytpu.lowering.ops.collectives import collective
from lazytpu.lowering.target import Target
from lazytpu.passes import pipeline, tpu_lint
from lazytpu.runtime import client, meshes, options
from lazytpu.runtime.code import Code
from tests.support import DEVICE, assert_matches_cpu, assert_same, needs_gpu_compiler, to_device

HALF = torch.bfloat16


@pytest.fixture
def platform(request, monkeypatch):
    name = getattr(request, "param", "cuda")
    monkeypatch.setattr(OneDevice, "target", Target(name))
    return name


on_accelerators = pytest.mark.parametrize("platform", ["cuda", "tpu"], indirect=True)


def text_of(fn, *args):
    """Of the forward and the backward pass."""
    args = to_device(args)
    result = fn(*args)
    leaves = [x for x in args if x.requires_grad]
    grads = torch.autograd.grad(result, leaves, result.detach()) if leaves else ()
    return lazytpu.graph(result, *grads).stablehlo()


def result_types(text, op):
    return re.findall(rf"stablehlo\.{op}\b.* -> \(?tensor<(\w+)>", text)


def leaves(*shapes, dtype=HALF):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


PRODUCTS = {
    "mm": (torch.mm, (8, 32), (32, 8)),
    "bmm": (torch.bmm, (2, 8, 32), (2, 32, 8)),
    "addmm": (torch.addmm, (8,), (8, 32), (32, 8)),
    "linear": (F.linear, (2, 4, 32), (8, 32), (8,)),
    "conv": (F.conv2d, (2, 4, 6, 6), (8, 4, 3, 3), (8,)),
    "transposed": (F.conv_transpose1d, (2, 4, 6), (4, 8, 3), (8,)),
}


@on_accelerators
@pytest.mark.parametrize("dtype", [HALF, torch.float16])
def test_half_products_have_half_results(platform, dtype):
    for fn, *shapes in PRODUCTS.values():
        types = result_types(
            text_of(fn, *leaves(*shapes, dtype=dtype)), "(?:dot_general|convolution)"
        )
        assert len(types) == 3 and all(x.endswith("f16") for x in types)


def test_half_products_keep_their_values(platform):
    def every_product(*groups):
        return [fn(*args) for (fn, *_), args in zip(PRODUCTS.values(), groups, strict=True)]

    # Where a bias cancels its product, the product's rounding is all that is left.
    groups = [leaves(*shapes) for _, *shapes in PRODUCTS.values()]
    assert_matches_cpu(every_product, *groups, atol=2**-4, rtol=1.6e-2)


@pytest.mark.parametrize("dtype", [HALF, torch.float16])
def test_half_products_accumulate_in_float32(dtype):
    x = torch.ones(1, 1, 8192, dtype=dtype)
    assert_matches_cpu(lambda x: (x[0] @ x[0].T, F.conv1d(x, x)), x, atol=0, rtol=0)


def test_a_product_that_is_scaled_or_wanted_in_float32_is_not_rounded(platform):
    x = torch.ones(4, 4, dtype=HALF)
    for fn in (lambda x: torch.addmm(x, x, x, alpha=3), lambda x: torch.mm(x, x, torch.float32)):
        assert result_types(text_of(fn, x), "dot_general") == ["4x4xf32"]


@on_accelerators
@pytest.mark.parametrize("dtype", [HALF, torch.float16])
def test_a_sum_of_halves_is_not_widened(platform, dtype):
    x, y = torch.randn(2, 999).to(dtype) * torch.logspace(-2, 3, 999).to(dtype).roll(9)
    assert "f32" not in text_of(torch.add, x, y)
    assert_matches_cpu(
        lambda x, y: (x + y.flip(0), x + y[0], x.add(y, alpha=2), torch.ops.aten.add.Scalar(x, 3)),
        x,
        y,
        atol=0,
        rtol=0,
    )


def test_log_softmax_reads_a_long_row_once(platform):
    x = torch.randn(6, 5000) * 30
    x[1, ::2], x[2], x[3, 7], x[4, 9] = -math.inf, -math.inf, math.inf, math.nan
    assert text_of(lambda x: x.log_softmax(1), x).count("stablehlo.reduce") == 1
    assert_matches_cpu(lambda x: (x.log_softmax(1), x.T.log_softmax(0), x[0, 0].log_softmax(0)), x)


IMAGE_NORMS = {
    "batch": lambda x: torch.native_batch_norm(x, *[None] * 4, True, 0.1, 1e-5)[0],
    "group": lambda x: F.group_norm(x, 2),
}


@pytest.mark.parametrize("norm", IMAGE_NORMS.values(), ids=IMAGE_NORMS)
def test_the_moments_of_half_images_take_one_pass(platform, norm):
    """No sum over the image waits for another."""
    text, reduced, count = text_of(norm, torch.ones(3, 4, 8, 8, dtype=HALF)), set(), 0
    for result, rest in re.findall(r"^ *(%\w+) = (.*)", text, re.MULTILINE):
        is_late = not reduced.isdisjoint(re.findall(r"%\w+", rest))
        if "stablehlo.reduce(" in rest and "8x8" in rest:
            assert not is_late
            count, is_late = count + 1, True
        reduced |= {result} if is_late else set()
    assert count == 2


@pytest.mark.parametrize("norm", IMAGE_NORMS.values(), ids=IMAGE_NORMS)
def test_one_pass_survives_a_large_mean_and_an_outlier(platform, norm):
    images = [torch.randn(2, 4, *size) for size in ((128, 128), (130, 130), (40,))]
    for x in images:
        x[:, :2] += 1000
        x[:, 2].flatten(1)[:, 0] = 3e4
    images = [x.half() for x in images]
    actual = [norm(x.to(DEVICE)) for x in images]
    assert_same(actual, [norm(x.double()).half() for x in images], atol=2e-3, rtol=4e-3)


def test_group_norm_never_reshapes_its_images():
    x, weight, bias = leaves((3, 4, 8, 8), (4,), (4,))
    text = text_of(lambda x, *affine: F.group_norm(x, 2, *affine), x, weight, bias)
    sizes = [math.prod(map(int, x.split("x")[:-1])) for x in result_types(text, "reshape")]
    assert max(sizes) < x.numel()


def test_max_pooling_by_taps(platform):
    def pooled(x, volume):
        return [
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x, (2, 3), 2, 1, (2, 1), ceil_mode=True, return_indices=True),
            F.max_pool2d(x[0].repeat(1, 1, 20), 3, 1, return_indices=True),
            F.max_pool3d(volume, 2, padding=1, return_indices=True),
        ]

    x = torch.randint(3, (2, 2, 7, 8)).float()
    x[0, 0, :3], x[1, 1, 2:4, 2:5] = -math.inf, math.nan
    assert_matches_cpu(pooled, x.requires_grad_(), *leaves((1, 3, 4, 5), dtype=torch.float32))
    assert_matches_cpu(lambda x: F.max_pool2d(x, 2, 2, 1, return_indices=True), x[:1, 1].long() - 1)
    text = text_of(lambda x: F.max_pool2d(x, 3, 2, 1), x)
    assert "reduce_window" not in text
    assert result_types(text, "optimization_barrier") == ["2x2x4x4xui8"]


def test_a_large_tables_gradient_is_summed_in_rows_for_its_uses(platform):
    def embedded(table, index):
        return F.embedding(index, table, padding_idx=3)

    (table,), index = leaves((50, 4), dtype=torch.float32), torch.tensor([[7, 3, 49], [7, 0, 7]])
    assert_matches_cpu(embedded, table, index)
    assert result_types(text_of(embedded, table, index), "scatter") == ["50xi32", "6x4xf32"]


def test_the_gradient_of_nearest_upsampling_has_no_reduction():
    text = text_of(lambda x: F.interpolate(x, scale_factor=2), *leaves((1, 2, 4, 4)))
    assert "stablehlo.reduce(" not in text


def test_a_gpu_resizes_with_no_product(platform):
    def resized(x):
        return F.adaptive_avg_pool2d(F.interpolate(x, (7, 6), mode="bilinear"), 3)

    (x,) = leaves((2, 3, 4, 4), dtype=torch.float32)
    assert "dot_general" not in text_of(resized, x)
    assert_matches_cpu(resized, x)


@needs_gpu_compiler
def test_products_that_triton_cannot_tile_are_compiled():
    x, weight = to_device([torch.ones(2, 3, 4, 4), torch.ones(6, 4)])
    report = lazytpu.graph(torch.einsum("nchw,ph,qw->ncpq", x, weight, weight)).compile_for("h100")
    assert report.kernels


def test_only_a_refusal_of_a_triton_product_is_tried_again(monkeypatch):
    def attempt(message):
        def compile_():
            if dict(chosen.env_option_overrides).get("xla_gpu_enable_triton_gemm", True):
                raise RuntimeError(message)
            return "compiled"

        chosen = options.compile_options("cuda", Code(""))
        return options.falling_back(compile_, chosen)

    assert attempt("Couldn't find output tile sizes") == "compiled"
    with pytest.raises(RuntimeError, match="memory"):
        attempt("out of memory")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    with pytest.raises(RuntimeError, match="tile"):
        attempt("Couldn't find output tile sizes")


EXTREMES = torch.tensor(
    [
        [2**63 - 1, -(2**63), 2**32, 2**32 - 1],
        [-1, -(2**32), 2**32 + 5, 2**31],
        [-2, -(2**32) - 1, 2**32 + 2**31, 2**31 - 1],
        [0, -(2**63) + 1, 7, 2**31 + 1],
    ]
)


@pytest.mark.parametrize("platform", ["tpu"], indirect=True)
def test_a_tpus_mesh_never_reduces_int64_by_maximum_or_minimum(platform):
    def extremes(x, index):
        scattered = [
            x[0].scatter_reduce(0, index.flatten(), x.flatten(), how) for how in ("amax", "amin")
        ]
        return x.amax(0), x.amin(0, keepdim=True), x.max(), x.amin(1), *scattered

    mesh, index = lazytpu.Mesh({"rows": 4}), torch.arange(16).view(4, 4) % 3
    actual = extremes(
        *(lazytpu.shard(x.to(DEVICE), mesh, ["rows", None]) for x in (EXTREMES, index))
    )
    reduced = re.findall(r"= (.*) all-reduce\(", lazytpu.graph().hlo())
    assert reduced and not any("s64" in types for types in reduced)
    assert_same(actual, extremes(EXTREMES, index))
    rows = lazytpu.shard(torch.tensor([0, 1, -(2**40), 1]).to(DEVICE), mesh, ["rows"])
    with pytest.raises(IndexError, match=str(-(2**40))):
        F.embedding(rows, torch.ones(2, 2, device=DEVICE)).cpu()


def exchange(target, kind, reduction):
    b, type_ = Context(target), TensorType((4,), torch.int64)
    call = collectives.Call("", "", (0, 1, 2, 3), True, 1.0)
    b.op, x = collectives.collective_op(type_, kind, reduction, call), b.fresh(type_)
    return b.module([x], [collective(b, x, *b.op.args[1:])])


@pytest.mark.parametrize("kind", [collectives.ALL_REDUCE, collectives.REDUCE_SCATTER])
@pytest.mark.parametrize(
    ("reduction", "expected"), [("maximum", torch.amax), ("minimum", torch.amin)]
)
def test_ranks_on_a_tpu_find_extremes_of_int64_by_halves(kind, reduction, expected):
    assert "maximum or minimum" in tpu_lint.findings(exchange(Target("cpu"), kind, reduction))[0]
    module = exchange(Target("tpu"), kind, reduction)
    assert tpu_lint.findings(module) == []
    results = torch.tensor(np.stack(on_four_replicas(pipeline.to_code(module), EXTREMES.numpy())))
    whole = expected(EXTREMES, 0)
    assert_same(results, whole.expand(4, 4) if kind == collectives.ALL_REDUCE else whole[:, None])


def on_four_replicas(code, rows):
    backend = client.get().backend
    placement = meshes.placement(replace(code, ranks=(0, 1, 2, 3)), backend.devices()[:4], "cpu")
    argument = meshes.grid((("ranks", 4),)).put(list(rows), (("ranks",),), (rows.size,))
    launched = backend.compile_and_load(code.text, *placement).execute_sharded([argument])
    return launched.disassemble_into_single_device_arrays()[0]
