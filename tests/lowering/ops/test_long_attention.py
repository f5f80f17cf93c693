import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import lazytpu
from tests.support import DEVICE, assert_matches_cpu, assert_same, temporary_bytes, to_device

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
QUERIES, KEYS = 530, 650  # neither is a multiple of a tile

attend = F.scaled_dot_product_attention


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def usual(heads=2, queries=QUERIES, keys=KEYS, dtype=torch.float32):
    return leaves((2, 4, queries, 4), *[(2, heads, keys, 4)] * 2, dtype=dtype)


def with_hidden_rows(mask, hidden):
    mask[..., [0, 300, QUERIES - 1], :] = hidden
    mask[..., 7, :600] = hidden  # its first tiles are empty
    return mask


CASES = {
    "causal, grouped": lambda: (usual(), None, {"is_causal": True, "enable_gqa": True}),
    "causal, more queries": lambda: (usual(4, 700, 512), None, {"is_causal": True, "scale": 0.3}),
    "bool mask": lambda: (usual(4), with_hidden_rows(torch.rand(QUERIES, KEYS) > 0.3, False), {}),
    "mask that learns": lambda: (
        usual(),
        with_hidden_rows(torch.randn(4, QUERIES, KEYS), -math.inf).requires_grad_(),
        {"enable_gqa": True},
    ),
    "mask of keys, shared head": lambda: (usual(1), leaves((2, 1, 1, KEYS))[0], {}),
    "2-d, wider values": lambda: (leaves((QUERIES, 4), (KEYS, 4), (KEYS, 6)), None, {}),
    "5-d, broadcast": lambda: (
        leaves((2, 2, 1, QUERIES, 4), (2, 1, KEYS, 4), (1, KEYS, 4)),
        torch.rand(2, 1, 1, 1, KEYS) > 0.5,
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_matches_the_cpu(case, tpu_lint):
    inputs, mask, options = CASES[case]()

    def program(*args):
        out = attend(*args, **options)
        if out.device.type == DEVICE:
            assert "tiled_attention" in str(lazytpu.graph(out))
        return out, out.is_contiguous()

    assert_matches_cpu(program, *inputs, mask, **CLOSE)


def test_bfloat16_with_the_heads_inside():
    def program(*inputs):
        out = attend(*(x.transpose(1, 2) for x in inputs), is_causal=True)
        return out, out.stride()

    inputs = leaves(*[(1, QUERIES, 2, 8)] * 3, dtype=torch.bfloat16)
    assert_matches_cpu(program, *inputs, rtol=3e-2, atol=5e-2)


@pytest.mark.parametrize("order", [1, 2])
def test_dropout_drops_what_the_whole_matrix_would(order):
    inputs = to_device(leaves((1, 2, QUERIES, 4), *[(1, 1, KEYS, 4)] * 2))

    def run(seed):
        torch.manual_seed(seed)
        out = attend(*inputs, dropout_p=0.4, is_causal=True, enable_gqa=True)
        grads = torch.autograd.grad(out.sin().sum(), inputs, create_graph=order == 2)
        if order == 2:
            grads = torch.autograd.grad(grads[0].square().sum(), inputs)
        return [x.detach().cpu() for x in (out, *grads, torch.rand(3, device=DEVICE))]

    with sdpa_kernel(SDPBackend.MATH):
        expected = run(1)
    assert_same(run(1), expected, rtol=1e-3, atol=1e-4)
    assert not torch.allclose(run(2)[0], expected[0])


def test_positions_past_32_bits_draw_as_a_whole_tensor_does():
    from lazytpu import hlo
    from lazytpu.hlo.builder import Builder
    from lazytpu.passes import pipeline
    from lazytpu.runtime import executables

    b = Builder()
    key = b.constant(5, torch.uint32), b.constant(9, torch.uint32)
    start = 3 * 2**32 - 2
    got = hlo.random_bits_at(hlo.seed_of(key, 1), b.constant(start, torch.int64), b.iota((4,), 0))
    low, high = zip(*((x % 2**32, x >> 32 | 1 << 10) for x in range(start, start + 4)), strict=True)
    want = hlo.threefry(key, *(b.tensor(torch.tensor(x, dtype=torch.uint32)) for x in (low, high)))
    code = pipeline.to_code(b.module([], [got[0] == want[0]]))
    assert executables.compile_code(code).execute([])[0].tolist() == [True] * 4


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_memory_is_linear(dropout):
    inputs = [torch.empty(1, 4, 8192, 64, device=DEVICE, requires_grad=True) for _ in range(3)]
    out = attend(*inputs, dropout_p=dropout, is_causal=True)
    assert temporary_bytes(*torch.autograd.grad(out, inputs, out)) < 64 * 2**20


def test_inference_mode_and_the_fused_encoder_take_tiles():
    layer = nn.MultiheadAttention(4, 2, batch_first=True).eval()
    x, hidden = torch.randn(2, 2048, 4), torch.rand(2, 2048) > 0.5
    hidden[1] = True

    def program(x, hidden):
        with torch.inference_mode():
            return layer(x, x, x, hidden, need_weights=False)[0], attend(x, x, x)

    expected = program(x, hidden)
    layer.to(DEVICE)
    actual = program(*to_device((x, hidden)))
    assert temporary_bytes(*actual) < 2048**2
    assert_same(actual, expected, **CLOSE)


def test_transforms_take_tiles():
    def program(q, k, v):
        return torch.func.grad(lambda q: attend(q, k, v, is_causal=True).sin().sum())(q)

    assert_matches_cpu(program, *(x.detach() for x in usual(4)), **CLOSE)


def test_heads_and_batch_stay_split_on_a_mesh():
    mesh, inputs = lazytpu.Mesh({"data": 2, "model": 2}), usual()

    def program(*inputs):
        out = attend(*inputs, is_causal=True, enable_gqa=True)
        return out, *torch.autograd.grad(out, inputs, out.detach())

    actual = program(
        *(lazytpu.shard(x, mesh, ("data", "model", None, None)) for x in to_device(inputs))
    )
    assert "all-gather" not in lazytpu.graph(*actual).hlo()
    assert_same(actual, program(*inputs), **CLOSE)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(1, 3, 512, 4), (1, 2, 512, 4), (1, 2, 512, 4)], {}),
        ([(1, 2, 512, 4)] * 3 + [(3, 512, 512)], {}),
        ([(1, 2, 512, 4)] * 3, {"dropout_p": 1.5}),
    ],
)
def test_bad_arguments_are_refused(shapes, options):
    with pytest.raises(RuntimeError):
        attend(*(torch.zeros(shape, device=DEVICE) for shape in shapes), **options)


def test_lengths_that_keep_changing_share_a_padded_program():
    def program(q, k, mask):
        out = attend(q, k, k, mask)
        return out, torch.autograd.grad(out, (q, k), out.detach())

    compiles = []
    for length in range(600, 670, 7):
        inputs = [*leaves(*[(1, 2, length, 4)] * 2), torch.rand(length, length) > 0.2]
        assert_same(program(*to_device(inputs)), program(*inputs), **CLOSE)
        compiles.append(lazytpu.metrics().compiles)
    assert compiles[-1] == compiles[-4] < 7
