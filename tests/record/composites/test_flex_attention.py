"""Against the whole matrix of scores, since the CPU has no backward pass for `flex_attention`."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.utils.checkpoint import checkpoint

import lazytpu
from tests.support import DEVICE, assert_matches_cpu, assert_same, temporary_bytes, to_device

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
CLOSE = {"rtol": 2e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def attend(q, k, v, score_mod, mask_mod, kernel=flex_attention):
    """The output and the logarithms of the totals. The functions must broadcast."""
    sizes = *q.shape[:3], k.shape[2]
    if not q.is_cpu:
        mask = create_block_mask(mask_mod, sizes[0], None, *sizes[2:], device=DEVICE)
        out, aux = kernel(
            q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return out, aux.lse.clamp(min=-99)
    indices = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = score_mod(q @ k.mT / math.sqrt(q.shape[3]), *indices)
    is_seen = mask_mod(*indices)
    totals = scores.masked_fill(~is_seen, -1e9).logsumexp(3).clamp(min=-99)
    return torch._safe_softmax(scores.masked_fill(~is_seen, -math.inf), 3) @ v, totals


def packed(q, k, v, documents, slopes, table, **options):
    def score_mod(score, b, h, i, j):
        return (score / 3).tanh() * 3 + slopes[h] * (j - i) / 100 + table[(i - j).abs() % 7, 1]

    def mask_mod(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & (i > j)

    return attend(q, k, v, score_mod, mask_mod, **options)


def packed_inputs(length=300, first=100):
    documents = torch.stack([torch.arange(length) // size for size in (first, 170)])
    tensors = leaves((2, 4, length, 4), (2, 2, length, 4), (2, 2, length, 6))
    return [*tensors, documents, *leaves((4,), (7, 2))]


def with_gradients(program, *inputs):
    out, totals = program(*inputs)
    learners = [x for x in inputs if x.requires_grad]
    return out, torch.autograd.grad(out.sin().sum() + totals.cos().sum(), learners)


WAYS = {
    "plain": packed,
    "compiled": lambda *inputs: packed(*inputs, kernel=torch.compile(flex_attention)),
    "checkpoint": lambda *inputs: checkpoint(packed, *inputs, use_reentrant=False),
}


@pytest.mark.parametrize("way", WAYS)
def test_functions_captured_tensors_and_totals_have_gradients(way, tpu_lint):
    inputs = packed_inputs()
    actual = with_gradients(WAYS[way], *to_device(inputs))
    text = lazytpu.graph(*actual[1])._code.text
    assert "stablehlo.while" in text and "4x300x300" not in text
    assert_same(actual, with_gradients(packed, *inputs), **CLOSE)
    assert not lazytpu.metrics().fallbacks


def test_poisoned_padding(monkeypatch):
    monkeypatch.setenv("_LAZYTPU_SELF_CHECK", "programs,padding")
    assert_matches_cpu(packed, *packed_inputs(200), **CLOSE)
    assert "padded step" in str(lazytpu.explain())


def test_other_documents_compile_nothing():
    compiles = []
    for first in (100, 30):
        inputs = packed_inputs(first=first)
        actual = with_gradients(packed, *to_device(inputs))
        assert_same(actual, with_gradients(packed, *inputs), **CLOSE)
        compiles.append(lazytpu.metrics().compiles)
    assert compiles[0] == compiles[1]


def test_a_replay_follows_what_the_functions_close_over():
    x, held = torch.randn(1, 2, 20, 4), {"gain": 1.0, "bias": torch.zeros(20)}

    def program(x):
        bias = held["bias"].to(x.device).detach().requires_grad_()
        if x.is_cpu:
            out = (x @ x.mT / 2 * held["gain"] + bias).softmax(3) @ x
        else:
            out = flex_attention(x, x, x, lambda s, b, h, i, j: s * held["gain"] + bias[j])
        return out.detach(), torch.autograd.grad(out.sin().sum(), bias)

    step = lazytpu.jit(program)
    for gain in (1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 0.5):
        held.update(gain=gain, bias=torch.randn(20).to(DEVICE))
        assert_same(step(x.to(DEVICE)), program(x), **CLOSE)
    assert lazytpu.metrics().replays


def test_blocks_that_are_not_listed_are_not_read():
    q, k, v = (torch.randn(1, 1, 512, 4) for _ in range(3))
    counts, columns = torch.ones(1, 1, 4).int(), torch.tensor([3, 0, 1, 2]).int().repeat(1, 1, 4, 1)
    mask = BlockMask.from_kv_blocks(*to_device((counts, columns)))
    expected = (q @ k[:, :, 384:].mT / 2).softmax(3) @ v[:, :, 384:]
    v[:, :, :384] = math.nan
    assert_same(flex_attention(*to_device((q, k, v)), block_mask=mask), expected, **CLOSE)


def test_memory_is_linear():
    n = 4096
    q = torch.empty(1, 2, n, 16, device=DEVICE, requires_grad=True)
    documents = torch.arange(n).to(DEVICE) // 1000
    mask = create_block_mask(lambda b, h, i, j: documents[i] == documents[j], 1, 1, n, n, DEVICE)
    out = flex_attention(q, q, q, block_mask=mask)
    assert temporary_bytes(*torch.autograd.grad(out, q, out)) < n * n // 4


def test_shared_keys_autocast_and_largest_scores():
    q, k = torch.randn(2, 2, 5, 4), torch.randn(1, 2, 140, 4)

    def program(q, k):
        mask = create_block_mask(lambda b, h, i, j: j < i * b, 2, None, 5, 140, q.device)
        with torch.autocast(q.device.type, torch.bfloat16):
            out, aux = flex_attention(q, k, k, None, mask, return_aux=AuxRequest(max_scores=True))
        return out, aux.max_scores

    q, k = to_device((q, k))
    out, tops = program(q, k)
    scores = (q @ k.mT / 2).cpu()
    is_seen = torch.arange(140) < torch.arange(5)[:, None] * torch.arange(2).view(2, 1, 1, 1)
    scores = scores.masked_fill(~is_seen, -math.inf)
    expected = (torch._safe_softmax(scores, 3) @ k.cpu()).bfloat16(), scores.amax(3)
    assert_same((out, tops), expected, rtol=3e-2, atol=3e-2)


def test_a_function_that_must_be_read_gets_the_reference():
    q = torch.randn(1, 1, 4, 4)
    gain = torch.tensor(2.0).to(DEVICE)
    attend = lazytpu.jit(lambda q: flex_attention(q, q, q, lambda s, *_: s * gain.item()))
    assert_same(attend(q.to(DEVICE)), (q @ q.mT).softmax(3) @ q, **CLOSE)


def test_an_index_out_of_range_is_reported():
    q, short = to_device((torch.randn(1, 1, 300, 4), torch.randn(200)))
    with pytest.raises(IndexError):
        flex_attention(q, q, q, lambda score, b, h, i, j: score + short[j]).cpu()


def test_heads_and_batch_stay_split_on_a_mesh():
    mesh, inputs = lazytpu.Mesh({"data": 2, "model": 2}), packed_inputs()
    moved = to_device(inputs)
    moved[:3] = (lazytpu.shard(x, mesh, ("data", "model", None, None)) for x in moved[:3])
    assert_same(with_gradients(packed, *moved), with_gradients(packed, *inputs), **CLOSE)
