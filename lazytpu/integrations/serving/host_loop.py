"""Beam search and assisted decoding keep their books on the host, and run the model on the device.

Their loops are a hundred small ops and up to ten reads for each token, which cost more to record
than to compute. So `generate` is given a stand-in for the model that takes and returns CPU tensors.
"""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import nn

from lazytpu.execute import barrier
from lazytpu.integrations import batches
from lazytpu.integrations.serving import releases
from lazytpu.parallel.marking import sharding_of
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE

#: With more logits than this in a step, the host would take longer over them than over recording.
_MOST_LOGITS = 2**20
_PROMPTS = ("inputs", "input_ids", "attention_mask")
#: Any other argument may hold device tensors, or be code that expects them.
_OTHERS = ("generation_config", "assistant_model", "streamer", "tokenizer")
#: These use the device's random stream, another cache or more of the model than its logits.
_UNSERVED = (
    *("do_sample", "watermarking_config", "cache_implementation", "prefill_chunk_size"),
    *("use_mtp", "assistant_early_exit", "speculation_type", "guidance_scale", "token_healing"),
)
_MODES = ("beam_search", "assisted_generation")


def _generate(original: AnyFunc, model: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or len(args) > 2:
        return original(model, *args, **kwargs)
    given = dict(zip(("inputs", "generation_config"), args, strict=False))
    if given.keys() & kwargs.keys() or not _is_served(model, given := given | kwargs):
        return original(model, *args, **kwargs)
    prompts = {name: given[name] for name in _PROMPTS if given.get(name) is not None}
    device = next(iter(prompts.values())).device
    given |= {name: tensor.cpu() for name, tensor in prompts.items()}
    if (assistant := given.get("assistant_model")) is not None:
        given["assistant_model"] = _on_host(assistant)
    result = original(_on_host(model), **given)
    if isinstance(result, torch.Tensor):
        return result.to(device)
    from lazytpu.integrations.serving import steps

    cache = steps.released(result.cache)
    found = {name: value for name, value in result.items() if name != "cache"}
    return type(result)(**batches.map_leaves(lambda x: x.to(device), found), cache=cache)


def _is_served(model: Any, given: dict[str, Any]) -> bool:
    assistant, chosen = given.get("assistant_model"), given.get("generation_config")
    sources = given, getattr(chosen, "__dict__", {}), vars(model.generation_config)
    asks = (
        x.get("num_beams") not in (None, 1) or x.get("prompt_lookup_num_tokens") for x in sources
    )
    if assistant is None and not any(asks):
        return False
    if barrier.executor.why_no_values() or torch.get_default_device().type != "cpu":
        return False
    if not all(_is_plain(x) for x in (model, assistant) if x is not None):
        return False
    options = {name: value for name, value in given.items() if name not in _PROMPTS + _OTHERS}
    config, rest = model._prepare_generation_config(chosen, **options)
    prompt = given.get("input_ids") if given.get("inputs") is None else given["inputs"]
    return (
        isinstance(prompt, torch.Tensor)
        and all(isinstance(given.get(name), torch.Tensor | None) for name in _PROMPTS)
        and not sharding_of(prompt)
        and all(value is None or (isinstance(value, list) and not value) for value in rest.values())
        and not any(getattr(config, name, None) for name in _UNSERVED)
        and config.use_cache
        and config.get_generation_mode(assistant) in _MODES
        and prompt.shape[:1].numel() * config.num_beams * model.config.vocab_size <= _MOST_LOGITS
    )


def _is_plain(model: Any) -> bool:
    """One of transformers' own text decoders, all on one device, whose layers no hook watches."""
    return (
        type(model).__module__.startswith("transformers.models.")
        and model.device.type == DEVICE_TYPE
        and model._can_compile_fullgraph
        and not model.config.is_encoder_decoder
        and model.config.get_text_config() is model.config
        and not hasattr(model, "_reorder_cache")
        and {"position_ids", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys()
        and all(x.device.type == DEVICE_TYPE and not sharding_of(x) for x in model.parameters())
        and not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())
    )


def _on_host(model: Any) -> Any:
    """A shallow copy, so that other threads still see the model as it is."""
    from lazytpu.integrations.serving import steps

    stand_in = copy.copy(model)
    # transformers takes a model's device and dtype from its first parameter.
    marker = nn.Parameter(torch.empty(0, dtype=model.dtype), requires_grad=False)
    stand_in._parameters = {"marker": marker, **model._parameters}
    stand_in.forward = functools.partial(steps.run_decoder, model)
    stand_in.forward.__signature__ = inspect.signature(model.forward)
    return stand_in


patch(
    When.FIRST_USE,
    "transformers' `generate`, from 5.27, for beam search and assisted decoding",
    changes.wrap("transformers.generation.utils:GenerationMixin.generate", _generate),
    why="Their loops would record many small ops, and read the device several times a token",
    test="integrations/test_decoding.py::test_each_call_of_a_model_is_one_replay_and_one_read",
    only_if=releases.is_supported,
    waits_for_import=True,
    dispensable=True,
)
