"""transformers' continuous batching, with no import of an integration."""

import copy
import random

import pytest
import torch
import transformers

import lazytpu
from lazytpu.integrations.serving import paged_cache, releases
from tests.support import DEVICE

pytestmark = pytest.mark.skipif(not releases.is_supported(), reason="its classes are older")
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2}


def pair(kind="Llama", **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES | {"num_hidden_layers": 1} | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return model, copy.deepcopy(model).to(DEVICE)


def prompts(seed, count=5, longest=30):
    draw = random.Random(seed)
    return [draw.choices(range(3, 64), k=draw.randint(5, longest)) for _ in range(count)]


def tokens(model, inputs, count=6, **options):
    config = transformers.GenerationConfig(max_new_tokens=count, eos_token_id=[5, 6, 7, 8])
    if model.device.type == "cpu":  # or the cache would take most of this machine's memory
        options = {"num_blocks": 16, "max_batch_tokens": 64} | options
    results = model.generate_batch(inputs, config, transformers.ContinuousBatchingConfig(**options))
    assert [result.error for result in results.values()] == [None] * len(inputs)
    return [result.generated_tokens for result in results.values()]


def cache_of(model, **options):
    options = transformers.ContinuousBatchingConfig(**options)
    return model.init_continuous_batching(None, options)._get_batch_processor().cache


def test_continuous_batching_fits_and_stops_compiling(monkeypatch):
    held = torch.lazytpu.memory_allocated() / 2**20
    monkeypatch.setenv("LAZYTPU_MEMORY_MB", str(held + 16))
    eager, model = pair()
    for seed in range(4):
        if seed == 2:
            lazytpu.reset_metrics()
        assert tokens(model, prompts(seed)) == tokens(eager, prompts(seed))
    assert (lazytpu.metrics().compiles, lazytpu.metrics().fallbacks) == (0, {})
    small = cache_of(model, max_batch_tokens=64).cache_tensor.nbytes
    monkeypatch.setenv("LAZYTPU_MEMORY_MB", str(held + 64))
    assert 3 * small < cache_of(model, max_batch_tokens=64).cache_tensor.nbytes < 64 * 2**20


def test_sliding_windows_and_prompts_in_chunks():
    kinds = ["sliding_attention", "full_attention"]
    eager, model = pair("Gemma3Text", num_hidden_layers=2, layer_types=kinds, sliding_window=8)
    options = {"num_blocks": 16, "max_batch_tokens": 24, "page_size": 8}
    inputs = prompts(0, count=2)
    assert tokens(model, inputs, 3, **options) == tokens(eager, inputs, 3, **options)


@pytest.mark.parametrize("kind", ["Llama", "Mistral", "DeepseekV3"])
def test_the_cache_is_updated_in_place_and_copied_and_released(kind, monkeypatch):
    latent = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
    options, shapes = {
        "Llama": ({}, [(2, 16)] * 2),
        "Mistral": ({"sliding_window": 8}, [(2, 16)] * 2),
        "DeepseekV3": (latent, [(1, 8), (1, 4)]),
    }[kind]
    caches = [cache_of(model, num_blocks=64, max_batch_tokens=8) for model in pair(kind, **options)]
    states, found = [torch.randn(3, *shape) for shape in shapes], []
    for cache in caches:
        (allocator,), device = cache.cache_allocators.values(), cache.device
        index = torch.arange(3, device=device) + 2 * allocator.block_physical_stride
        cache.release_memory()
        cache.restore_memory()
        with monkeypatch.context() as patch:  # a copy of the cache would not fit
            room = torch.lazytpu.memory_allocated() + cache.cache_tensor.nbytes // 2
            patch.setenv("LAZYTPU_MEMORY_MB", str(room / 2**20))
            read = allocator.update(*(x.to(device) for x in states), 0, index, index)
            paged_cache.finish_step(cache)
            lazytpu.mark_step()
            allocator.copy_blocks([2], [5])
            lazytpu.mark_step(wait=True)
        found.append([x.cpu() for x in (*read, cache.cache_tensor)])
    torch.testing.assert_close(*found)
