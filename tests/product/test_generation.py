"""Decoding loops, whose tokens and masks grow while their program stays the same."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import lazytpu
from lazytpu.lowering.program import Lowering
from tests.support import DEVICE, assert_same


@pytest.mark.parametrize("padded", [False, True])
def test_a_static_cache_stops_compiling(padded, monkeypatch):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        initializer_range=1.0,
    )
    model, prompt = transformers.LlamaForCausalLM(config), torch.randint(3, 50, (1 + padded, 5))
    prompt[1:, :2] = 0
    lowerings, lower = [], Lowering.run
    monkeypatch.setattr(Lowering, "run", lambda *args: lowerings.append(1) or lower(*args))

    def generate(device):
        tokens, moved = prompt.to(device), copy.deepcopy(model).to(device).eval()
        lengths = {"min_new_tokens": 30, "max_new_tokens": 30}
        mask = (tokens != 0).long()
        return moved.generate(tokens, attention_mask=mask, cache_implementation="static", **lengths)

    assert_same(generate(DEVICE), generate("cpu"))
    assert lazytpu.metrics().fallbacks == {}
    assert lazytpu.metrics().compiles <= len(lowerings) <= 12


@pytest.mark.filterwarnings("error::lazytpu.errors.PerformanceWarning")
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_the_default_cache_stops_compiling(options, nothing_compiled_yet):
    sizes = {"vocab_size": 50, "n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 1.0}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    moved, options = copy.deepcopy(model).to(DEVICE), options | {"min_new_tokens": 8}
    for length in (5, 9, 14, 23):
        prompt, before = torch.randint(3, 50, (1, length)), lazytpu.metrics().compiles
        actual = moved.generate(prompt.to(DEVICE), max_new_tokens=8, **options)
        assert_same(actual, model.generate(prompt, max_new_tokens=8, **options))
    assert before == lazytpu.metrics().compiles <= 20


def test_a_grown_tensor_is_an_ordinary_tensor():
    def program(device):
        x, results = torch.arange(3 * 339).view(339, 3).to(device).t(), []
        for i in range(5):
            x = torch.cat([x, x[:, -2:-1] + i], dim=1)
            lazytpu.mark_step()
            x[1, i] = -5
            results += [x, x.stride(), x.t()[i:], x.float(), x[1:].bool(), x.view(torch.int32)]
            results += [F.pad(x, (0, 2), value=7), F.pad(x[:2], (0, 1)), x.view(-1).sum()]
        return results, copy.deepcopy(x)

    assert_same(program(DEVICE), program("cpu"))
