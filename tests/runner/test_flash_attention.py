"""Against transformers' own code for flash attention, around a kernel that is a plain loop."""

import itertools

import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as utilities

import lazytpu
from lazytpu.runner import attention_choice, flash_attention
from tests.support import DEVICE, assert_same, to_device


def one_document(q, k, v, causal, softmax_scale, window_size=(-1, -1), softcap=0, s_aux=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    ahead = torch.arange(-len(k), 0) - torch.arange(-len(q), 0)[:, None]
    before, after = (side if side >= 0 else 99 for side in window_size)
    weights = scores.exp() * ((ahead >= -before) & (ahead <= (0 if causal else after)))
    total = weights.sum(2, True) + (1e-30 if s_aux is None else s_aux.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


def batched(q, k, v, dropout_p=0, **options):
    return torch.stack([one_document(*row, **options) for row in zip(q, k, v, strict=True)])


def varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, window_size=(-1, -1), softcap=0, s_aux=None, **rest
):
    options = rest["causal"], rest["softmax_scale"], window_size, softcap, s_aux
    sizes = (bounds.diff().tolist() for bounds in (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k))
    documents = zip(*map(torch.split, (q, k, v), sizes), strict=True)
    return torch.cat([one_document(*document, *options) for document in documents])


@pytest.fixture
def reference(monkeypatch):
    kernels = [batched, varlen, *[None] * hasattr(utilities, "_flash_with_kvcache_fn")]
    kernels += [utilities._pad_input, utilities._unpad_input]
    options = utilities._lazy_define_process_function(varlen)
    options = (options, dict) if len(kernels) == 5 else options
    monkeypatch.setattr(utilities, "lazy_import_flash_attention", lambda *_: (kernels, options))
    return utilities._flash_attention_forward


def mask(*rows):
    return {"attention_mask": torch.tensor([[digit == "1" for digit in row] for row in rows])}


def bounds(queries, keys):
    given = {"cu_seq_lens_q": torch.tensor(queries), "cu_seq_lens_k": torch.tensor(keys)}
    return given | {"max_length_q": 6, "max_length_k": 6}


RESTARTS = {"position_ids": torch.tensor([[0, 1, 0, 1, 2, 0]])}
#: The batch, the queries, the keys, and what tells their documents.
CASES = {
    "plain": (2, 6, 6, {}),
    "positions": (1, 6, 6, RESTARTS),
    "positions_and_padding": (1, 6, 6, RESTARTS | mask("111110")),
    "positions_of_two_rows": (2, 6, 6, RESTARTS),
    "bounds": (1, 6, 6, bounds([0, 2, 2, 6], [0, 2, 2, 6])),
    "bounds_over_two_rows": (2, 3, 3, bounds([0, 1, 4, 6], [0, 1, 4, 6])),
    "bounds_with_a_cache": (1, 3, 6, bounds([0, 1, 3], [0, 2, 6])),
    "padding": (3, 6, 6, mask("001111", "111100", "101101")),
    "cache": (2, 2, 6, {}),
    "one_token": (2, 1, 6, {}),
    "one_token_and_padding": (2, 1, 6, mask("001111", "110101")),
    "cache_and_padding": (2, 3, 6, mask("000011", "011111")),
    "static_cache": (2, 4, 6, mask("0111", "1111")),
}
OPTIONS = [
    {},
    {"sliding_window": 2, "softmax_scale": 0.3},
    {"softcap": 0.5, "s_aux": torch.ones(4)},
]


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_flash_attentions(case, reference):
    batch, queries, keys, given = CASES[case]
    states = [torch.randn(batch, *sizes, 4) for sizes in ((queries, 4), (keys, 2), (keys, 2))]

    def results(attend, states, given, causal):
        states = [x.detach().requires_grad_() for x in states]
        out = attend(
            *states, **{"attention_mask": None} | given, query_length=queries, is_causal=causal
        )
        return out, torch.autograd.grad(out.sin().sum(), states)

    # Before version 5, transformers took cross-attention's mask for that of its queries too.
    causes = (
        [True] if case == "cache_and_padding" and transformers.__version__ < "5" else [True, False]
    )
    ways = [(given | options, causal) for options, causal in itertools.product(OPTIONS, causes)]
    place = to_device if case in ("positions", "bounds", "padding") else tuple
    found = [results(flash_attention.attend, *place((states, *way))) for way in ways]
    assert lazytpu.metrics().host_reads == 0
    lazytpu.mark_step()
    assert_same(found, [results(reference, states, *way) for way in ways], rtol=1e-4, atol=1e-5)


@pytest.fixture
def as_under_run():
    with attention_choice.FLASH_ATTENTION.applied():
        yield


SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "initializer_range": 1.0,
}
MODELS = {
    "flash_attention_2": ("llama", {}),
    "flash_attention_3": ("gemma2", {"sliding_window": 2, "attn_logit_softcapping": 1.0}),
    "kernels-community/flash-attn2": ("mistral", {"sliding_window": 2}),
}


def model_with(attention, kind="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


@pytest.mark.parametrize("name", MODELS)
def test_packed_documents_stay_apart(name, as_under_run):
    kind, options = MODELS[name]
    model, eager = (model_with(attention, kind, **options) for attention in (name, "eager"))
    documents = [[3, 4, 5, 6], [7], [8, 9, 10]]
    expected = torch.cat([eager(torch.tensor([ids])).logits for ids in documents], 1)
    model.to(DEVICE)
    for with_bounds in (False, True):
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_bounds)
        batch = to_device(collate([{"input_ids": ids} for ids in documents]))
        for more in ({}, {"attention_mask": torch.ones(1, 8, device=DEVICE)}):
            found = model(**batch, **more, use_cache=True).logits
            assert_same(found, expected, rtol=1e-3, atol=1e-3)


def test_an_attention_of_the_users_own_is_kept(as_under_run, monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "my_flash", functions["sdpa"])
    monkeypatch.setattr(transformers.modeling_utils, "lazy_import_flash_attention", lambda *_: None)
    assert model_with("my_flash").config._attn_implementation == "my_flash"


class RemotePreTrainedModel(transformers.LlamaForCausalLM):
    def attend(self, *states):
        return flash_attn_func(*states)  # noqa: F821  which it imports only where there is one


def test_a_model_with_kernels_of_its_own_refuses_packing(as_under_run):
    config = transformers.LlamaConfig(**SIZES, attn_implementation="flash_attention_2")
    model, ids = (
        RemotePreTrainedModel(config).to(DEVICE),
        torch.ones(1, 6, dtype=torch.int64, device=DEVICE),
    )
    assert model.config._attn_implementation == "sdpa"
    model(ids, position_ids=ids.cumsum(1)).logits.cpu()
    for given in (RESTARTS, bounds([0, 6], [0, 6])):
        with pytest.raises(RuntimeError, match="packed documents"):
            model(ids, **to_device(given)).logits.cpu()
