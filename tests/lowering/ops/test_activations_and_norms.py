"""Activations, normalization, convolution and softmax."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.ops.nn_cases import assert_cases_match, assert_float32_cases_match, randn
from tests.support import DEVICE

ACTIVATIONS = """
relu relu6 elu selu celu gelu silu mish softplus softsign hardtanh hardswish hardsigmoid hardshrink
softshrink tanhshrink logsigmoid leaky_relu rrelu glu
"""


def test_activations():
    kinks = torch.tensor([0.0, 0.5, -0.5, 1.0, -1.0, 3.0, -3.0, 6.0, 30.0, -100.0])
    x = torch.cat([torch.randn(22) * 3, kinks]).requires_grad_()
    cases = [(getattr(F, name), x) for name in ACTIVATIONS.split()]
    assert_float32_cases_match([*cases, (F.prelu, randn(2, 3, 4), randn(3))])


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_reuses_its_random_slopes_in_the_backward_pass(inplace):
    x = torch.linspace(-2, 1, 200, device=DEVICE).requires_grad_()
    out = F.rrelu(x.clone(), 0.1, 0.3, training=True, inplace=inplace)
    (slopes,) = torch.autograd.grad(out.sum(), x)
    x, out, slopes = (tensor.detach().cpu() for tensor in (x, out, slopes))
    torch.testing.assert_close(out, x * slopes)
    assert (slopes[x > 0] == 1).all()
    assert 0.1 <= slopes[x < 0].min() < 0.12 and 0.28 < slopes[x < 0].max() <= 0.3


def test_normalization():
    def tracked(fn):
        def run(x, weight):
            mean, variance = torch.zeros(4, device=x.device), torch.ones(4, device=x.device)
            return fn(x, mean, variance, weight, None, True), mean, variance

        return run

    assert_float32_cases_match(
        [
            (F.group_norm, randn(2, 4, 3), 2, randn(4), randn(4)),
            (F.group_norm, randn(2, 4, 3, 2), 4),
            (tracked(F.instance_norm), randn(2, 4, 5), randn(4)),
            (tracked(F.batch_norm), randn(5, 4), randn(4)),
            (F.layer_norm, randn(2, 3, 4), (3, 4), None, randn(3, 4)),
            (F.rms_norm, randn(2, 4), (4,), randn(4)),
            (F.local_response_norm, randn(2, 4, 3), 2),
            (torch._weight_norm, randn(3, 4, 2), randn(3, 1, 1), 0),
            (torch._weight_norm, randn(3, 4, 2), randn(1, 1, 2), 2),
        ]
    )


def test_half_precision_inputs_with_float32_parameters():
    x = randn(6, 4, 8, dtype=torch.bfloat16)
    assert_cases_match(
        [
            (F.layer_norm, x, (8,), randn(8), randn(8)),
            (F.group_norm, x, 2, randn(4), randn(4)),
            (F.batch_norm, x, None, None, randn(4), randn(4), True),
            (F.batch_norm, x, torch.randn(4), torch.rand(4), randn(4), randn(4)),
            (partial(F.softmax, dim=1, dtype=torch.float32), x),
            (
                partial(F.log_softmax, dim=1, dtype=torch.float32),
                x.detach().half().requires_grad_(),
            ),
        ],
        rtol=3e-2,
        atol=3e-2,
    )


def test_convolutions():
    assert_cases_match(
        [
            (F.conv1d, randn(2, 4, 9), randn(6, 2, 3), randn(6), 2, 3, 2, 2),
            (F.conv2d, randn(3, 6, 5), randn(6, 1, 2, 3), None, 1, "same", 1, 3),
            (F.conv2d, randn(0, 2, 4, 4), randn(3, 2, 2, 2), randn(3)),
            (F.conv3d, randn(1, 2, 4, 5, 4), randn(2, 2, 2, 3, 1), None, (1, 3, 2), (0, 2, 1)),
            (F.conv_transpose1d, randn(2, 4, 5), randn(4, 3, 3), randn(6), 1, 1, 2, 2, 3),
            (F.conv_transpose2d, randn(1, 2, 3, 4), randn(2, 1, 3, 2), None, (3, 2), 1, (2, 1), 2),
            (F.conv1d, randn(1, 2, 5, dtype=torch.cfloat), randn(2, 2, 2, dtype=torch.cfloat)),
        ]
    )
