"""transformers' continuous batching: the size of its cache, and the inputs of a batch.

The patches wait for transformers, and act only on a model that is on the device.
"""

import copy
import gc
import itertools
import math
from types import SimpleNamespace
from typing import Any

import torch

from lazytpu import settings
from lazytpu.device.api import torch_module
from lazytpu.execute import barrier
from lazytpu.integrations import batches
from lazytpu.integrations.serving import paged_cache, releases
from lazytpu.lowering.private_ops import LONG
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE
from lazytpu.runtime import client

_PACKAGE = "transformers.generation.continuous_batching"
#: Each of a batch's tokens is masked against all keys that the batch reads. So by default a batch
#: has the first of these sizes whose attention takes no more than this share of the memory.
_BATCH_TOKENS, _SHARE_OF_A_BATCH = (1024, 512, 256, 128, 64), 1 / 32
#: The cache's size is a shape in every program. Rounded, it stays the same from call to call.
_SIGNIFICANT_BITS = 4


def _is_ours(device: Any) -> bool:
    return getattr(device, "type", None) == DEVICE_TYPE


def _resolve(original: AnyFunc, **given: Any) -> Any:
    if not _is_ours(given.get("device")):
        return original(**given)
    options = given["cb_config"] = copy.copy(given["cb_config"])
    if options.max_batch_tokens is None:
        room = torch_module.mem_get_info()[1] * _SHARE_OF_A_BATCH
        fits = (n for n in _BATCH_TOKENS if n * _bytes_per_key(given["config"], n) <= room)
        options.max_batch_tokens = next(fits, _BATCH_TOKENS[-1])
    if client.get().platform == "cpu" and not settings.memory_bytes():
        given["device"] = torch.device("cpu")  # transformers takes less of the host's memory
    return original(**given)


def _count_sectors(original: AnyFunc, manager: Any, cached_tensor_meta: Any) -> int:
    """transformers would ask the host for its memory, and measure batches by running seven."""
    model, options = manager.model, copy.copy(manager.continuous_batching_config)
    if not _is_ours(model.device):
        return original(manager, cached_tensor_meta)
    gc.collect()  # the cache of an earlier call may be left in a cycle
    barrier.mark_step(wait=True)
    available = int(torch_module.mem_get_info()[0] * options.max_memory_percent)
    config, options.num_sectors = model.config.get_text_config(), 1
    kind = changes.find(f"{_PACKAGE}.cache:PagedAttentionCache")
    sample = kind(config, options, torch.device("meta"), cached_tensor_meta, model.dtype)
    count = sample._max_num_sectors(available, None, 0, *_batch_bytes(config, options))
    dropped = max(count.bit_length() - _SIGNIFICANT_BITS, 0)
    return count >> dropped << dropped


def _bytes_per_key(config: Any, tokens: int) -> int:
    """What attention needs for each key that a batch reads: copies of it, a mask, and scores."""
    heads = config.num_attention_heads
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    scores = 3 * tokens if "eager" in config._attn_implementation else 2 * min(tokens, LONG)
    return 4 * (4 * width + tokens + heads * scores)


def _batch_bytes(config: Any, options: Any) -> tuple[int, int, int]:
    """Estimates for the largest batch: in the layers, for each key that it reads, and for logits.

    They count four bytes a value, and a few copies of one layer's largest tensors.
    """
    tokens, hidden = options.max_batch_tokens, config.hidden_size
    inner, per_key = getattr(config, "intermediate_size", None), _bytes_per_key(config, tokens)
    inner = inner if isinstance(inner, int) else 4 * hidden
    logits = 4 * 4 * options.max_requests_per_batch * config.vocab_size
    return tokens * (4 * (3 * inner + 8 * hidden) + per_key), per_key, logits


def _make_inputs(init: AnyFunc, inputs: Any, **given: Any) -> None:
    """A batch is put together on the host. On the device, each mix of requests would be other ops.

    The mask is left out, since it has a column for each token that the cache can hold.
    """
    if not _is_ours(given["device"]):
        return init(inputs, **given)
    unmasked = SimpleNamespace(_attn_implementation=None)
    init(inputs, **given | {"device": torch.device("cpu"), "config": unmasked})
    inputs.config, inputs._is_for_device = given["config"], True


def _model_arguments(original: AnyFunc, inputs: Any, use_padding: bool = False) -> Any:
    given = original(inputs, use_padding)
    if "_is_for_device" not in vars(inputs):
        return given
    moved = batches.map_leaves(
        lambda x: batches.to_device(x) if isinstance(x, torch.Tensor) else x, given
    )
    if changes.find(f"{_PACKAGE}.utils:attn_mask_is_needed")(inputs.config):
        masks = {kind: _mask(inputs, given, kind) for kind in given["cu_seq_lens_k"]}
        moved["attention_mask"] = masks if len(masks) > 1 else masks.popitem()[1]
        moved["is_causal"] = False
    return moved


def _mask(inputs: Any, given: Any, kind: str) -> torch.Tensor:
    """Each query sees one range of keys, so only the ends of those are uploaded."""
    allocator, queries = inputs.cache.cache_allocators[kind], given["input_ids"].size(1)
    query_bounds = itertools.pairwise(given["cu_seq_lens_q"].tolist())
    key_bounds = itertools.pairwise(given["cu_seq_lens_k"][kind].tolist())
    window, ranges = getattr(allocator, "sliding_window", math.inf), []
    for (first_query, end_query), (first, last) in zip(query_bounds, key_bounds, strict=True):
        ends = range(last - (end_query - first_query) + 1, last + 1)
        ranges += [(max(first, end - window), end) for end in ends]
    ranges += [(0, 1)] * (queries - len(ranges))  # for transformers' own padding
    start, end = torch.tensor(ranges, dtype=torch.int32).to(DEVICE).split(1, dim=1)
    count = len(given["read_index"][allocator.index]) or queries
    keys = torch.arange(count, dtype=torch.int32, device=DEVICE)
    seen, dtype = ((keys >= start) & (keys < end))[None, None], inputs.model_dtype
    if inputs.config._attn_implementation == "sdpa":
        return seen
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)


def _compute_batch(original: AnyFunc, runner: Any, *args: Any, **kwargs: Any) -> None:
    original(runner, *args, **kwargs)
    paged_cache.finish_step(runner.cache)


patch(
    When.FIRST_USE,
    "transformers' continuous batching, from 5.27: the size and the views of its cache, and the "
    "inputs of a batch",
    changes.wrap(f"{_PACKAGE}.continuous_api:resolve_continuous_batching_config", _resolve),
    changes.wrap(
        f"{_PACKAGE}.continuous_api:ContinuousBatchingManager._run_probe_and_infer_num_sectors",
        _count_sectors,
    ),
    changes.wrap(f"{_PACKAGE}.cache:PagedAttentionCache.__init__", paged_cache.make),
    changes.wrap(f"{_PACKAGE}.cache:PagedAttentionCache.restore_memory", paged_cache.restore),
    changes.wrap(f"{_PACKAGE}.input_outputs:ContinuousBatchingIOs.__init__", _make_inputs),
    changes.wrap(
        f"{_PACKAGE}.input_outputs:ContinuousBatchingIOs.get_model_kwargs", _model_arguments
    ),
    changes.wrap(f"{_PACKAGE}.model_runner:ModelRunner.compute_batch", _compute_batch),
    why="The cache would be sized for the host's memory and copied in each layer, and each mix of "
    "requests would compile",
    test="integrations/test_serving.py::test_continuous_batching_fits_and_stops_compiling",
    only_if=releases.is_supported,
    waits_for_import=True,
    dispensable=True,
)
