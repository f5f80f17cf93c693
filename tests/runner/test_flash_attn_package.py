"""The `flash_attn` package and `varlen_attn`, against a loop over documents."""

import math

import pytest
import torch
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import lazytpu
from lazytpu.runner.flash_attn import interface, padding, rotary
from tests import forked
from tests.runner.test_scripts import ON_DEVICE
from tests.support import DEVICE, ROOT, assert_matches_cpu, assert_same, temporary_bytes, to_device

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def document(q, k, v, window=(-1, -1), softcap=0, slopes=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[2])
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    ahead = torch.arange(-len(k), 0) - torch.arange(-len(q), 0)[:, None]
    scores = scores if slopes is None else scores - slopes[:, None, None] * ahead.abs()
    before, after = (side if side >= 0 else math.inf for side in window)
    scores = scores.masked_fill((ahead < -before) | (ahead > after), -math.inf)
    return torch.einsum("hqk,khd->qhd", torch._safe_softmax(scores, 2), v)


def documents(q, k, v, q_bounds, k_bounds, slopes=None, **options):
    sizes = (bounds.diff().tolist() for bounds in (q_bounds, k_bounds, k_bounds))
    parts = zip(*map(torch.split, (q, k, v), sizes), strict=True)
    slopes = [None] * len(q_bounds) if slopes is None else slopes
    return torch.cat([document(*x, **options, slopes=slopes[i]) for i, x in enumerate(parts)])


def leaves(*shapes):
    return [torch.randn(*shape, 4, requires_grad=True) for shape in shapes]


def bounds(*ends):
    return torch.tensor([0, *ends], dtype=torch.int32)


def either(on_device, on_cpu):
    return lambda *args: (on_cpu if args[0].is_cpu else on_device)(*args)


@pytest.mark.parametrize("padded", [False, True])
def test_varlen_attn_has_gradients(padded, tpu_lint, monkeypatch):
    monkeypatch.setenv("_LAZYTPU_SELF_CHECK", "programs" + ",padding" * padded)
    inputs = (
        *leaves(*[(n, 2) for n in (530, 700, 700)]),
        bounds(300, 300, 530),
        bounds(200, 210, 700),
    )
    program = either(
        lambda *args: varlen_attn(*args, 300, 490, window_size=(250, 0)),
        lambda *args: documents(*args, window=(250, 0)),
    )
    assert_matches_cpu(program, *inputs, **CLOSE)


def test_other_documents_compile_nothing_and_read_nothing():
    (x,), compiles = leaves((40, 2)), []
    moved = to_device(x)
    for first in (3, 20, 39):
        ends = bounds(first, 40)
        given = *[ends.to(DEVICE)] * 2, *[max(first, 40 - first)] * 2
        out, sums = varlen_attn(moved, moved, moved, *given, return_aux=AuxRequest(lse=True))
        out.sum().backward()
        moved.grad = None
        reads = lazytpu.metrics().host_reads
        assert reads == 2 * len(compiles)
        head = torch.einsum("qhd,khd->hqk", x[:first], x[:first]).div(2).logsumexp(2)
        assert_same((out, sums.cpu()[:, :first]), (documents(x, x, x, ends, ends), head), **CLOSE)
        compiles.append(lazytpu.metrics().compiles)
    assert compiles[0] == compiles[-1]


@pytest.mark.parametrize("attend", [varlen_attn, interface.flash_attn_varlen_func])
def test_tokens_after_the_last_document_reach_no_result(attend):
    x, ends = torch.randn(12, 2, 4), bounds(4, 9)
    x[9:] = math.nan
    expected = torch.cat([documents(*[x[:9]] * 3, ends, ends), torch.zeros(3, 2, 4)])
    assert_same(attend(*to_device((x, x, x, ends, ends)), 5, 5), expected, **CLOSE)


def test_memory_is_linear():
    x = torch.empty(16384, 2, 16, device=DEVICE, requires_grad=True)
    ends = torch.arange(0, 16385, 64, dtype=torch.int32).to(DEVICE)
    out = varlen_attn(x, x, x, ends, ends, 64, 64, window_size=(-1, 0))
    assert temporary_bytes(*torch.autograd.grad(out, x, out)) < 32 * 2**20


@pytest.mark.parametrize("ends", [bounds(5, 3, 8), bounds(9), torch.tensor([0.0, 8.0])])
def test_bad_bounds_are_refused(ends):
    x, ends = to_device((torch.randn(8, 1, 4), ends))
    with pytest.raises(RuntimeError, match="bounds of packed sequences"):
        varlen_attn(x, x, x, ends, ends, 8, 8).cpu()
    assert x.isfinite().all()


def test_softcapping_and_alibi_in_documents():
    inputs = *leaves((9, 4), (12, 2), (12, 2)), bounds(4, 9), bounds(6, 12), torch.rand(2, 4)
    program = either(
        lambda *args: interface.flash_attn_varlen_func(
            *args[:5], 5, 6, causal=True, softcap=2.0, alibi_slopes=args[5]
        ),
        lambda *args: documents(*args, window=(-1, 0), softcap=2.0),
    )
    assert_matches_cpu(program, *inputs, **CLOSE)


def test_a_batch_with_stacked_keys_and_alibi():
    def by_hand(q, kv, slopes):
        return torch.stack(
            [document(x, *y.unbind(1), slopes=slopes) for x, y in zip(q, kv, strict=True)]
        )

    program = either(
        lambda q, kv, x: interface.flash_attn_kvpacked_func(q, kv, alibi_slopes=x), by_hand
    )
    assert_matches_cpu(program, *leaves((2, 3, 2), (2, 7, 2, 1)), torch.rand(2), **CLOSE)


def test_dropout_is_the_same_with_a_function_of_the_scores():
    (qkv,) = to_device(leaves((1, 20, 3, 2)))

    def run(softcap):
        torch.manual_seed(0)
        out = interface.flash_attn_qkvpacked_func(qkv, 0.5, causal=True, softcap=softcap)
        return out, torch.autograd.grad(out.sin().sum(), qkv)

    assert_same(run(1e4), run(0.0), rtol=1e-3, atol=1e-3)


def turned(x, angles):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * (1j * angles[:, None]).exp()).flatten(-2)


@pytest.mark.parametrize("paged", [False, True])
def test_a_cache_is_written_and_attended_to(paged):
    q, k, v, *caches = (x.detach() for x in leaves((2, 2, 2), *[(2, 2, 1)] * 2, *[(2, 8, 1)] * 2))
    ends, angles = torch.tensor([3, 5], dtype=torch.int32), torch.randn(8, 2)
    caches[0][0, 5:] = caches[1][0, 5:] = math.nan
    table = torch.tensor([[3, 2], [1, 0]], dtype=torch.int32)
    ours = [x.view(4, 4, 1, 4).flip(0) if paged else x.clone() for x in caches]
    given = to_device([q, *ours, k, v, angles.cos(), angles.sin(), ends])
    out = interface.flash_attn_with_kvcache(
        *given, block_table=table.to(DEVICE) if paged else None, causal=True
    )
    for row, end in enumerate(ends.tolist()):
        new = slice(end, end + 2)
        caches[0][row, new], caches[1][row, new] = turned(k[row], angles[new]), v[row]
        seen = (x[row, : end + 2] for x in caches)
        assert_same(out[row], document(turned(q[row], angles[new]), *seen, (-1, 0)), **CLOSE)
    assert_same([x.flip(0).view(2, 8, 1, 4) if paged else x for x in given[1:3]], caches, **CLOSE)


def test_packed_tokens_are_turned_by_their_places_and_padded_again():
    x, angles, mask = (
        torch.randn(2, 3, 1, 4),
        torch.randn(3, 2),
        torch.tensor([[1, 1, 0], [1, 1, 1]]),
    )
    tokens, places, ends, longest, _ = padding.unpad_input(*to_device((x, mask)))
    tables = to_device((angles.cos(), angles.sin()))
    tokens = rotary.apply_rotary_emb(tokens, *tables, True, cu_seqlens=ends, max_seqlen=longest)
    expected = torch.stack([turned(row, angles) for row in x]) * mask[:, :, None, None]
    assert_same((padding.pad_input(tokens, places, 2, 3), longest), (expected, 3), **CLOSE)


def test_a_script_imports_it_under_run(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "from flash_attn import flash_attn_func\n"
        "from flash_attn.bert_padding import pad_input\n"
        "x = torch.ones(1, 3, 2, 8, dtype=torch.float16, device='cuda')\n"
        "print(flash_attn_func(x, x, x, causal=True).sum().item())\n"
        "import flash_attn.ops.fused_dense\n"
    )
    done = forked.run_script(ON_DEVICE, tmp_path / "script.py", PYTHONPATH=ROOT)
    assert done.stdout == "48.0\n" and "lazytpu has no flash_attn.ops" in done.stderr
