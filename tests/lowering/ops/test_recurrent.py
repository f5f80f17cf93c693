import copy
import functools
import re

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import rnn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lazytpu
from lazytpu.parallel import fully_shard, shard_batch
from tests.lowering.ops.nn_cases import assert_cases_match, assert_float32_cases_match, randn
from tests.support import DEVICE, assert_same, to_device

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

RELU = functools.partial(nn.RNN, nonlinearity="relu")


def case(module, run, *inputs):
    """The module's parameters are arguments, so that their gradients are compared."""

    def call(parameters, *args):
        local = copy.deepcopy(module)
        return run(lambda *given: torch.func.functional_call(local, parameters, given), *args)

    return call, dict(module.named_parameters()), *inputs


def apply(layer, *args):
    return layer(*args)


def packed(layer, x, *state, lengths=(3, 2, 1)):
    """For lengths that are not in order, `pad_packed_sequence` reads from the device."""
    in_order = list(lengths) == sorted(lengths, reverse=True)
    out, last = layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=in_order), *state)
    assert out.batch_sizes.device.type == "cpu"
    return rnn.pad_packed_sequence(out), last


def pending(*results):
    """The StableHLO that would compute these."""
    return lazytpu.graph(*(x for x in pytree.tree_leaves(results) if not x.is_cpu)).stablehlo()


def trained(layer, run, x):
    results = [y for y in pytree.tree_leaves(run(layer, x)) if y.requires_grad]
    loss = sum(y.square().sum() for y in results)
    return *results, *torch.autograd.grad(loss, [x, *layer.parameters()])


def test_layers(tpu_lint):
    deep = nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2)
    shuffled = functools.partial(packed, lengths=(2, 3, 1))
    assert_float32_cases_match(
        [
            case(RELU(3, 4, bias=False), shuffled, randn(3, 3, 3)),
            case(deep, packed, randn(4, 3, 3), (randn(4, 3, 2), randn(4, 3, 4))),
            case(nn.GRU(3, 4, bidirectional=True), packed, randn(3, 3, 3), randn(2, 3, 4)),
            case(nn.RNN(3, 4, 2, batch_first=True), apply, randn(2, 5, 3)),
            case(nn.GRU(3, 4, bias=False), lambda layer, x: layer(x)[0].relu_(), randn(1, 1, 3)),
            case(nn.LSTM(3, 4, bias=False, proj_size=2), apply, randn(2, 3)),
            case(nn.LSTM(3, 4), lambda layer, x: layer(x)[1][1], randn(3, 2, 3)),
            case(nn.LSTM(3, 4), apply, randn(3, 0, 3)),
        ]
    )


def test_other_dtypes_and_autocast():
    x = randn(3, 2, 3, dtype=torch.float64)
    assert_cases_match([case(nn.GRU(3, 4).double(), apply, x)])
    host, x = nn.LSTM(3, 4), randn(3, 3, 3)
    want, layer = trained(host, packed, x), copy.deepcopy(host).to(DEVICE)
    with torch.autocast(DEVICE):
        mixed = trained(layer, packed, to_device(x))
    half = trained(copy.deepcopy(layer).half(), packed, to_device(x.half()))
    assert [y.dtype for y in mixed] == [torch.bfloat16] * 3 + [torch.float32] * 5
    assert {y.dtype for y in half} == {torch.float16}
    assert pending(mixed, half).count("stablehlo.while") == 4
    for got, tolerance in ((mixed, 2e-2), (half, 3e-3)):
        assert_same(got, want, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, RELU])
def test_the_program_does_not_grow_with_the_length_or_the_batch(kind):
    layer = kind(3, 4, 2, bidirectional=True, dropout=0.5).to(DEVICE)
    sizes = ((20, 5), (200, 7))
    texts = [pending(trained(layer, apply, to_device(randn(*size, 3)))) for size in sizes]
    assert texts[0].count("stablehlo.while") == 8
    assert len(texts[0].splitlines()) == len(texts[1].splitlines())


def test_lengths_are_data():
    def graph(lengths):
        layer, x = nn.LSTM(3, 4).to(DEVICE), to_device(randn(6, 3, 3))
        return lazytpu.graph(*trained(layer, functools.partial(packed, lengths=lengths), x))

    graphs = list(map(graph, [(6, 3, 3), (6, 4, 2), (5, 5, 5), (4, 2, 1)]))
    assert len({re.sub(r"%\w+", "%", each.stablehlo()) for each in graphs[:2]}) == 1
    (ops,) = {tuple(re.findall(r"= +([\w.]+)", str(each))) for each in graphs}
    assert sum("recurrence" in name for name in ops) == 2


def test_packing_and_padding():
    def round_trip(x):
        sequence = rnn.pack_padded_sequence(x, [3, 3, 1], batch_first=True)
        padded, lengths = rnn.pad_packed_sequence(sequence, True, -1.0, total_length=5)
        assert lengths.is_cpu
        return sequence[:2], padded, lengths, padded.stride(), sequence.data.stride()

    inputs = randn(3, 4, 2, 3).mT, torch.randint(9, (3, 3)), randn(3, 5, dtype=torch.bool)
    assert_cases_match((round_trip, x) for x in inputs)


def test_padding_does_not_reach_results_or_gradients():
    x = torch.randn(3, 3, 3)
    x[2, 1] = x[1:, 2] = torch.nan
    assert_cases_match([case(nn.GRU(3, 4, bidirectional=True), packed, x.requires_grad_())])


def test_dropout_is_between_layers_and_only_in_training():
    x = randn(3, 2, 3)
    layers = [nn.RNN(3, 4, 2, dropout=1.0).train(training) for training in (True, False)]
    assert_cases_match(case(layer, apply, x) for layer in layers)


def test_inference_mode():
    host, x = nn.GRU(3, 4, batch_first=True), torch.randn(3, 3, 3)
    layer = copy.deepcopy(host).to(DEVICE)
    with torch.inference_mode():
        got = layer(x.to(DEVICE)), packed(layer, x.to(DEVICE))
        assert pending(got).count("stablehlo.while") == 2
        assert got[0][0].stride() == host(x)[0].stride()
        assert_same(got, (host(x), packed(host, x)))


def test_second_derivatives():
    def slope(run, layer, x):
        loss = sum(y.square().sum() for y in pytree.tree_leaves(run(layer, x)) if y.requires_grad)
        return torch.autograd.grad(loss, x, create_graph=True)

    def twice(layer, x):
        return layer(x, layer(x)[1])

    def of(run):
        return functools.partial(slope, run)

    short = functools.partial(packed, lengths=(2, 1))
    assert_cases_match(
        [
            case(nn.LSTM(3, 4, proj_size=2), of(apply), randn(2, 3)),
            case(nn.RNN(3, 4, bidirectional=True), of(short), randn(2, 2, 3)),
            case(nn.RNN(3, 4), of(twice), randn(2, 3)),
            case(nn.LSTMCell(3, 4), of(apply), randn(2, 3)),
            case(nn.GRUCell(3, 4), of(apply), randn(2, 3)),
        ]
    )


def test_cells():
    assert_cases_match(
        [
            case(nn.LSTMCell(3, 4), lambda cell, x: cell(x)[1], randn(2, 3)),
            case(nn.GRUCell(3, 4), apply, randn(2, 3), randn(2, 4)),
        ]
    )


def test_transforms_and_modes():
    def run(layer, x):
        def out(x):
            return layer(x)[0]

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(out(forward_ad.make_dual(x, x))).tangent
        with FlopCounterMode(display=False) as counter:
            out(x)
        batched = torch.autograd.functional.jacobian(out, x, vectorize=True)
        leaf = x.clone().requires_grad_()
        recomputed = torch.autograd.grad(checkpoint(out, leaf, use_reentrant=False).sum(), leaf)
        return tangent, counter.get_total_flops(), batched, torch.func.jacrev(out)(x), recomputed

    host, x = nn.RNN(2, 2), torch.randn(2, 1, 2)
    assert_same(run(copy.deepcopy(host).to(DEVICE), x.to(DEVICE)), run(host, x))


def test_a_compiled_model_on_a_mesh():
    mesh, host, x = lazytpu.Mesh({"data": 4}), nn.GRU(4, 4, batch_first=True), randn(4, 3, 4)
    layer = fully_shard(copy.deepcopy(host), mesh)
    run = torch.compile(lambda layer, x: layer(x.sin())[0].cos(), backend="lazytpu")
    got = trained(layer, run, shard_batch(x.detach(), mesh).requires_grad_())
    assert pending(got).count("stablehlo.while") == 2
    assert_same(got, trained(host, run.__wrapped__, x))


def _with_other_weight(layer, x):
    layer.weight_hh_l0 = nn.Parameter(x.new_zeros(12, 5))
    return layer(x)


@pytest.mark.parametrize(
    "bad",
    [
        lambda layer, x: layer(x[:0]),
        lambda layer, x: layer(x, x.new_zeros(1, 3, 4)),
        lambda layer, x: layer(x.double()),
        lambda layer, x: layer(rnn.PackedSequence(x[0], torch.tensor([2, 2]))),
        lambda layer, x: rnn.pack_padded_sequence(x, [1, 2]),
        lambda layer, x: rnn.pack_padded_sequence(x, [2, 0]),
        lambda layer, x: rnn.pack_padded_sequence(x, [2]),
        lambda layer, x: rnn.pad_packed_sequence(rnn.PackedSequence(x[0], torch.tensor([2, 2]))),
        _with_other_weight,
    ],
)
def test_errors_are_the_cpus(bad):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        bad(nn.GRU(3, 4), torch.ones(3, 2, 3))
    with pytest.raises(expected.type) as raised:
        bad(nn.GRU(3, 4).to(DEVICE), torch.ones(3, 2, 3).to(DEVICE))
    assert str(raised.value) == str(expected.value)


def test_a_state_of_another_dtype_is_refused():
    x = torch.ones(3, 2, 3).to(DEVICE)
    with pytest.raises(RuntimeError, match="same dtype"):
        nn.GRU(3, 4).to(DEVICE)(x, x.new_zeros(1, 2, 4).double())
