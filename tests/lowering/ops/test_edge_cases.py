"""Behaviour that OpInfo's samples do not reach."""

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.record.signatures.trials import SMALL_ELEMENTS
from tests.support import DEVICE, assert_matches_cpu, assert_same, needs_libtpu, to_device


def test_ops_on_raw_strides_see_the_whole_storage():
    def run(x):
        view = x[1:, ::2]
        copied = torch.as_strided_copy(view, (2, 2), (1, 3))
        return copied, torch.as_strided_scatter(view, -copied, (2, 2), (2, 4), 4), x

    assert_matches_cpu(run, torch.arange(16.0).view(4, 4))


@pytest.mark.parametrize("op", [torch.logaddexp, torch.logical_and, torch.floor_divide, torch.add])
def test_large_results_have_eager_strides(op):
    x = torch.ones(SMALL_ELEMENTS, 5, 1).mT
    y = torch.ones(1, 5, 3).mT
    assert op(x.to(DEVICE), y.to(DEVICE)).stride() == op(x, y).stride()


def test_out_converts_only_where_eager_does():
    x, index = torch.ones(2, 2, device=DEVICE), torch.zeros(2, 2, dtype=torch.long, device=DEVICE)
    out = torch.zeros(2, 2, dtype=torch.float64, device=DEVICE)
    with pytest.raises(RuntimeError, match="dtype"):
        torch.gather(x, 1, index, out=out)
    assert out.tolist() == [[0, 0], [0, 0]]
    assert torch.cat([x[:1], x[1:]], out=out).tolist() == [[1, 1], [1, 1]]


@pytest.mark.filterwarnings("ignore::lazytpu.errors.FallbackWarning")
def test_a_write_that_the_schema_does_not_declare():
    def run(device):
        mean, variance = torch.zeros(2, device=device), torch.ones(2, device=device)
        x = torch.arange(6.0, device=device).view(3, 2)
        return torch.batch_norm_update_stats(x, mean, variance, 0.5), mean, variance

    assert_same(run(DEVICE), run("cpu"))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(torch.nn.Conv2d(4, 4, 3), (8, 32, 32, 4)), (torch.nn.BatchNorm1d(4), (8, 1024, 4))],
)
def test_large_layers_choose_eager_memory_format(layer, shape):
    x = torch.ones(shape).movedim(-1, 1)
    expected = layer(x).stride()
    assert layer.to(DEVICE)(x.to(DEVICE)).stride() == expected


def test_bernoulli_with_its_default_probability():
    share = torch.empty(4096, device=DEVICE).bernoulli_(0.5).mean().item()
    assert share == pytest.approx(0.5, abs=0.05)


def through_complex128(x, z):
    return x.cdouble(), z.cdouble(), (z.cdouble() + x).cfloat()


def test_conversions_of_complex128():
    assert_matches_cpu(through_complex128, torch.randn(3), torch.randn(3, dtype=torch.complex64))


@needs_libtpu
def test_the_tpu_compiler_takes_conversions_of_complex128():
    results = through_complex128(*to_device((torch.ones(3), torch.ones(3, dtype=torch.complex64))))
    assert lazytpu.graph(*results).compile_for("v5e:2x2").fits


@pytest.mark.parametrize("second", [(4,), (4, 3), (2, 4, 3)], ids=str)
def test_matmul_of_a_batch_into_out(second):
    def products(x, y):
        outs = x.new_empty(0), x.new_ones(*(x @ y).shape, 2)
        assert torch.matmul(x, y, out=outs[0]) is outs[0]
        with torch.inference_mode():
            torch.linalg.matmul(x, y, out=outs[1][..., 1])
        return outs

    assert_matches_cpu(products, torch.randn(2, 5, 4), torch.randn(second))
    x, y = torch.ones(2, 5, 4, device=DEVICE), torch.ones(second, device=DEVICE)
    with pytest.raises(RuntimeError, match="dtype"):
        torch.matmul(x, y, out=x.new_empty(0, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        torch.matmul(x.requires_grad_(), y, out=x.new_empty(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gradients_of_small_norms_in_half_precision(dtype):
    def norms(x, weight, running):
        return (
            F.layer_norm(x, (6,)),
            F.layer_norm(x, (6,), weight, weight),
            F.batch_norm(x, None, None, weight, training=True),
            F.batch_norm(x, running, running, weight),
            torch._weight_norm(x, weight[:, None], 0),
        )

    x, weight = (torch.randn(shape).to(dtype).requires_grad_() for shape in ((6, 6), 6))
    assert_matches_cpu(norms, x, weight, torch.ones(6, dtype=dtype), rtol=0.03, atol=0.06)


def test_bfloat16_product_of_a_transposed_batch_of_one():
    x, y = (torch.randn(1, 16, size).bfloat16().requires_grad_() for size in (8, 12))
    assert_matches_cpu(lambda x, y: x.mT @ y, x, y)
