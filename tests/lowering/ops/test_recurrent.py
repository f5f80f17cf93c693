import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from tests.lowering.ops.nn_cases import assert_cases_match, assert_float32_cases_match, randn


def case(module, run, *inputs):
    """The module's parameters are arguments, so that their gradients are compared."""

    def call(parameters, *args):
        local = copy.deepcopy(module)
        return run(lambda *given: torch.func.functional_call(local, parameters, given), *args)

    return call, dict(module.named_parameters()), *inputs


def apply(layer, *args):
    return layer(*args)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_layers(kind):
    def packed(layer, x):
        out, state = layer(rnn.pack_padded_sequence(x, [2, 3, 1], enforce_sorted=False))
        assert out.batch_sizes.device.type == "cpu"
        return rnn.pad_packed_sequence(out), state

    assert_float32_cases_match(
        [
            case(kind(3, 4, 2, bias=False, batch_first=True), apply, randn(2, 2, 3)),
            case(kind(3, 4, bidirectional=True), packed, randn(3, 3, 3)),
        ]
    )


def test_cells_with_unused_results_and_double_backward():
    def penalty(layer, x):
        (slope,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
        return slope

    assert_cases_match(
        [
            case(nn.LSTMCell(3, 4), lambda cell, x: cell(x)[1], randn(2, 3)),
            case(nn.LSTM(3, 4, proj_size=2), apply, randn(2, 3)),
            case(nn.LSTMCell(3, 4), penalty, randn(2, 3)),
            case(nn.GRUCell(3, 4), penalty, randn(2, 3)),
        ]
    )
