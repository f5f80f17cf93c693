import jax
import pytest
import torch
import torch.nn.functional as F
from jaxlib import xla_client

import lazytpu
from lazytpu.execute import programs
from lazytpu.lowering.private_ops import grouped_outer_product, grouped_product
from lazytpu.lowering.registry import rules
from lazytpu.lowering.target import Target
from lazytpu.passes import printer
from lazytpu.tape.tape import state
from tests.support import DEVICE, assert_matches_cpu, assert_same, temporary_bytes, to_device

pytestmark = pytest.mark.usefixtures("tpu_lint")


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def ragged_by_jax(p, x, contract, precision):
    """Prints a ragged product, which XLA's CPU back end lacks, as JAX's dense form of it."""
    groups = [0] * (len(p.shape(x.operands[1])) == 3)
    dims = jax.lax.RaggedDotDimensionNumbers((contract, ((), ())), [0], groups)
    types = map(jax.ShapeDtypeStruct, map(p.shape, x.operands), ["float32", "float32", "int32"])
    text = jax.jit(lambda *args: jax.lax.ragged_dot_general(*args, dims)).lower(*types).as_text()
    name, functions = f"ragged{x.results[0]}_", text[text.index("func.func") : text.rindex("}")]
    functions = functions.replace("@", f"@{name}").replace("public", "private")
    return printer._foreign(p, x, f"{name}main", functions)


@pytest.fixture(params=["tiles", "ragged"])
def lowering(request, nothing_compiled_yet, monkeypatch):
    monkeypatch.setitem(printer._FORMS, "chlo.ragged_dot", ragged_by_jax)
    for op in (grouped_product, grouped_outer_product) * (request.param == "ragged"):
        monkeypatch.setitem(rules()[op].by_platform, "cpu", rules()[op].by_platform["tpu"])
    yield request.param
    programs.forget()


def grouped(x, y, ends):
    return F.grouped_mm(x, y, offs=ends)


@pytest.mark.parametrize(
    ("left", "right", "ends"),
    [
        ((12, 4), (3, 4, 8), offsets(0, 9, 12)),
        ((2, 4), (5, 4, 4), offsets(0, 0, 1, 1, 2)),
        ((3, 4, 8), (8, 12), offsets(4, 4, 12)),
        ((4, 12), (12, 8), offsets(4, 12, 12)),
        ((2, 4, 4), (2, 4, 8), None),
    ],
)
def test_grouped_mm(left, right, ends, lowering):
    x, y = torch.randn(left, requires_grad=True), torch.randn(right, requires_grad=True)
    assert_matches_cpu(grouped, x, y, ends)


def test_padded_tokens_and_rows_that_no_expert_has(lowering, poisoning):
    x, weights = torch.randn(3, 7, 4), torch.randn(3, 8, 4)
    x[2, 4:] = torch.nan

    def run(x, weights, ends):
        return grouped(x.flatten(0, 1), weights.mT, ends)[:18]

    def by_hand(x, weights):
        rows = x.flatten(0, 1)
        return torch.cat([rows[:13] @ weights[0].T, rows[13:18] @ weights[2].T])

    def with_gradients(fn, *args):
        y = fn(*args)
        return y, torch.autograd.grad(y.square().sum(), args[:2])

    args = x.requires_grad_(), weights.requires_grad_()
    actual = with_gradients(run, *to_device((*args, offsets(13, 13, 18))))
    assert_same(actual, with_gradients(by_hand, *args))
    assert ("@ragged" in lazytpu.last_graph().stablehlo()) == (lowering == "ragged")


def test_a_tpu_gets_ragged_products_that_xla_can_read():
    x, weights = to_device((torch.randn(8, 4), torch.randn(2, 4, 4)))
    y = grouped(x.requires_grad_(), weights.requires_grad_(), offsets(3, 8).to(DEVICE))
    y.sum().backward()
    step = state.tape.take(False)
    code = programs.build(step.recording, step.out_spec, Target("tpu")).artifact.code
    assert (code.text.count('"chlo.ragged_dot"'), code.text.count("while")) == (3, 0)
    module = xla_client._xla.mlir.mlir_module_to_xla_computation(code.text)
    assert module.as_hlo_text().count(" ragged-dot(") == 3


def test_changing_numbers_of_tokens_stop_compiling(lowering):
    weights = torch.randn(4, 8, 4)
    for length in range(33, 48):
        if length == 42:
            lazytpu.reset_metrics()
        args = torch.randn(length, 8), weights, offsets(3, 3, 20, length)
        assert_same(grouped(*to_device(args)), grouped(*args))
    assert lazytpu.metrics().compiles == 0


def test_groups_stay_apart_and_compile_once():
    x, weights = torch.randn(8, 4), torch.randn(3, 4, 4)
    weights[1] = torch.nan
    for ends in (offsets(8, 8, 8), offsets(1, 2, 8), offsets(0, 7, 8)):
        assert_same(grouped(*to_device((x, weights, ends))), grouped(x, weights, ends))
    assert lazytpu.metrics().compiles == 1


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
def test_no_pass_copies_the_experts(dtype, transposed):
    x, weights = torch.randn(64, 64, dtype=dtype), torch.randn(32, 64, 64, dtype=dtype)
    ends = torch.arange(2, 65, 2, dtype=torch.int32)
    x, weights, ends = to_device((x.requires_grad_(), weights.requires_grad_(), ends))
    y = grouped(x, weights.mT if transposed else weights, ends)
    y.square().sum().backward()
    assert temporary_bytes(y, x.grad, weights.grad) < weights.nbytes / 2


def test_bad_offsets_are_refused():
    x, weights = to_device((torch.randn(8, 4), torch.randn(2, 4, 4)))
    with pytest.raises(RuntimeError, match="one offset for each matrix"):
        grouped(x, weights, offsets(8).to(DEVICE))
    with pytest.raises(RuntimeError, match="must not decrease"):
        grouped(x, weights, offsets(8, 2).to(DEVICE)).cpu()


@pytest.mark.parametrize(
    ("left", "right"),
    [((12, 4), (3, 4, 8)), ((3, 4, 8), (8, 12)), ((4, 12), (12, 8)), ((3, 4, 4), (3, 4, 8))],
)
def test_float8_experts_with_scales_for_rows_and_columns(left, right):
    x, y = torch.randn(left).to(torch.float8_e4m3fn), torch.randn(right).to(torch.float8_e5m2)
    ends = None if x.dim() == y.dim() == 3 else offsets(4, 4, 12)
    rows = torch.rand(3, left[-2]) if x.dim() >= y.dim() else torch.rand(12)
    columns = torch.rand(3, right[-1]) if y.dim() >= x.dim() else torch.rand(12)
    if x.dim() == y.dim() == 2:
        expected = grouped(x.float(), y.float(), ends) * rows[:, :, None] * columns[:, None]
        rows, columns = rows.flatten(), columns.flatten()
    else:
        expected = grouped(x.float() * rows[..., None], y.float() * columns[..., None, :], ends)
    x, y, rows, columns, ends = to_device((x, y, rows, columns, ends))
    recipe = F.ScalingType.RowWise
    actual = F.scaled_grouped_mm(x, y, rows, recipe, columns, recipe, offs=ends)
    assert_same(actual, expected.bfloat16())
