"""Jagged nested tensors, which PyTorch wraps around ours."""

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from tests.support import DEVICE, assert_matches_cpu, assert_same, to_device

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
OFFSETS, CLOSE = torch.tensor([0, 2, 7, 10]), {"rtol": 1e-4, "atol": 1e-4}


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=2, max_seqlen=5)


def attend(x, **options):
    heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
    out = F.scaled_dot_product_attention(heads, heads, heads, **options)
    return out.transpose(1, 2).flatten(-2)


PROGRAMS = {
    "a layer": lambda x, w: attend(F.linear(F.layer_norm(x, [8]), w)).values(),
    "padded": lambda x, w: x.to_padded_tensor(0.5),
    "along the rows": lambda x, w: x.softmax(1).values(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_and_gradients(name, tpu_lint):
    def program(values, offsets, weight):
        return PROGRAMS[name](jagged(values, offsets), weight)

    values, weight = (torch.randn(n, 8, requires_grad=True) for n in (10, 8))
    assert_matches_cpu(program, values, OFFSETS, weight, **CLOSE)


@pytest.mark.parametrize("way", [lambda fn: fn, torch.compile, lazytpu.jit])
def test_attention_reads_nothing(way):
    values, compiles = torch.randn(10, 8), []
    step = way(lambda x: attend(x, is_causal=True).values())
    for offsets in (OFFSETS, torch.tensor([0, 5, 8, 10]), torch.tensor([0, 3, 5, 10])):
        out = step(jagged(values.to(DEVICE), offsets.to(DEVICE)))
        assert lazytpu.metrics().host_reads == len(compiles)
        rows = values.split(offsets.diff().tolist())
        assert_same(out, torch.cat([attend(x[None], is_causal=True)[0] for x in rows]), **CLOSE)
        compiles.append(lazytpu.metrics().compiles)
    assert compiles[0] == compiles[-1]


def test_holes_between_rows_reach_no_result():
    values = torch.randn(12, 2, 4)
    values[3:5] = values[9:] = torch.nan
    parts = to_device((values, torch.tensor([0, 5, 12]), torch.tensor([3, 4])))
    x = torch.nested.nested_tensor_from_jagged(*parts).transpose(1, 2)
    rows = (values[span].transpose(0, 1) for span in (slice(3), slice(5, 9)))
    expected = tuple(F.scaled_dot_product_attention(row, row, row) for row in rows)
    assert_same(F.scaled_dot_product_attention(x, x, x).unbind(), expected, **CLOSE)


def test_cross_attention_has_rows_of_other_lengths():
    def program(q, k, q_offsets, k_offsets):
        q, k = (jagged(*x).transpose(1, 2) for x in ((q, q_offsets), (k, k_offsets)))
        return F.scaled_dot_product_attention(q, k, k).transpose(1, 2).contiguous().values()

    inputs = torch.randn(10, 2, 4), torch.randn(12, 2, 4), OFFSETS, torch.tensor([0, 5, 7, 12])
    assert_same(program(*to_device(inputs)), program(*inputs), **CLOSE)
