"""PyTorch's transformer layers take fused paths in inference."""

import copy

import pytest
import torch
from torch import nn

import lazytpu
from tests.support import DEVICE, assert_same, to_device

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RIGHT_PADDED = torch.arange(5) >= torch.tensor([[5], [2]])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


def check(module, run, *args):
    with torch.no_grad():
        actual = [run(copy.deepcopy(module).to(DEVICE).eval(), *to_device(a)) for a in args]
        assert lazytpu.metrics().fallbacks == {}
        assert_same(actual, [run(module.eval(), *a) for a in args], rtol=1e-4, atol=1e-5)


def test_attention():
    def run(module, x, options):
        return module(x, x, x, **options)

    x = torch.randn(2, 5, 8)
    check(
        nn.MultiheadAttention(8, 2, batch_first=True),
        run,
        (x, {"key_padding_mask": RIGHT_PADDED}),
        (x, {"attn_mask": CAUSAL, "need_weights": False}),
        (x, {"attn_mask": CAUSAL, "key_padding_mask": RIGHT_PADDED, "average_attn_weights": False}),
    )


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_encoder_with_padding(options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    encoder, x = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)), torch.randn(2, 5, 8)
    nn.init.normal_(encoder.norm.bias)
    masks = [(None, RIGHT_PADDED), (None, RIGHT_PADDED.flip(1)), (CAUSAL, RIGHT_PADDED)]
    check(encoder, lambda module, *args: module(*args), *((x, *pair) for pair in masks))


def test_the_encoder_can_still_be_scripted():
    torch.ones(1, device=DEVICE)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), 1)
    x = torch.randn(5, 2, 8)
    assert_same(torch.jit.script(encoder)(x), encoder(x))
