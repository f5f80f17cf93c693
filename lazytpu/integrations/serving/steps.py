"""A decoder's forward pass for a loop on the host. After the prompt, it is a replay.

The cache and the new tokens are each padded to one of a few sizes. Their true numbers are inputs,
so a step has the same shapes as the last.
"""

import itertools
import weakref
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from transformers import cache_utils, masking_utils
from transformers.modeling_outputs import CausalLMOutputWithPast

from lazytpu.integrations import batches
from lazytpu.record import transfers
from lazytpu.replay.function import jit
from lazytpu.tape.tape import state

Tensor = torch.Tensor
_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_INPUTS = {"input_ids", "position_ids", "attention_mask"}
_OPTIONS = {"use_cache", "return_dict", "logits_to_keep"}
_LEAST_CAPACITY = 128
_replayed_steps: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _PaddedCache(cache_utils.Cache):
    """Has the layers of a `DynamicCache`. To crop or reorder it only tells the next step."""

    def __init__(self, dynamic: Any) -> None:
        super().__init__(layers=dynamic.layers)
        self.dynamic, self.length, self.capacity = dynamic, dynamic.get_seq_length(), 0
        self.order = np.arange(len(self.layers[0].keys))
        self.reserve(1)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        self.length -= abs(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.order = self.order[beam_idx.numpy()]

    def reserve(self, count: int) -> None:
        """Capacities are 128, 256, 384, 512, 768 and so on."""
        if (needed := self.length + count) > self.capacity:
            unit = max(_LEAST_CAPACITY, 2 ** needed.bit_length() // 4)
            self.capacity = -(-needed // unit) * unit
            for layer in self.layers:
                room = (0, 0, 0, self.capacity - layer.keys.size(-2))
                layer.keys, layer.values = F.pad(layer.keys, room), F.pad(layer.values, room)


def released(cache: Any) -> Any:
    """The cache that the loop would have by now with no padding."""
    if not isinstance(cache, _PaddedCache):
        return cache
    order = batches.to_device(torch.from_numpy(cache.order))
    for layer in cache.layers:
        layer.keys, layer.values = (x[order, :, : cache.length] for x in (layer.keys, layer.values))
        if layer.is_sliding:
            layer.cumulative_length = cache.length
    return cache.dynamic


def run_decoder(model: Any, /, cache: Any = None, **inputs: Any) -> Any:
    """Takes CPU tensors, and returns logits on the CPU."""
    with state.lock:  # or other threads' ops would join the step, and make it a new program
        return _run(model, cache, inputs)


def _run(model: Any, cache: Any, inputs: dict[str, Any]) -> Any:
    given = {name for name, value in inputs.items() if value is not None} - _OPTIONS
    is_usual = _INPUTS - {"attention_mask"} <= given <= _INPUTS
    if is_usual and isinstance(cache, _PaddedCache):
        width = _width(*inputs["input_ids"].shape)
        if _is_within_windows(cache, width):
            return CausalLMOutputWithPast(logits=_replay(model, cache, width, inputs), cache=cache)
    output = model(cache=released(cache), **batches.to_device(inputs))
    is_padded = is_usual and _can_pad(model, output.cache)
    cache = _PaddedCache(output.cache) if is_padded else output.cache
    return CausalLMOutputWithPast(logits=output.logits.cpu(), cache=cache)


def _width(rows: int, count: int) -> int:
    """Beams grow by one token. Drafts vary, and each width of theirs is another program."""
    widths = (4, 16) if rows == 1 else (1,)
    return next((x for x in widths if count <= x), 2 ** (count - 1).bit_length())


def _can_pad(model: Any, cache: Any) -> bool:
    return (
        model.config._attn_implementation in ("sdpa", "eager")
        and not hasattr(model, "create_masks_for_generate")
        and not getattr(model.config, "alibi", False)  # its bias is made from a flat mask
        and type(cache) is cache_utils.DynamicCache
        and all(type(x) in _LAYERS and x.is_initialized for x in cache.layers)
        and all(x.keys.size(-2) == cache.get_seq_length() for x in cache.layers)
        and _is_within_windows(cache, 1)
    )


def _is_within_windows(cache: Any, count: int) -> bool:
    """Past its window a layer drops old tokens, which a padded cache would keep."""
    length = cache.get_seq_length() + count
    return all(length < layer.sliding_window for layer in cache.layers if layer.is_sliding)


def _replay(model: Any, cache: _PaddedCache, width: int, inputs: dict[str, Any]) -> Tensor:
    cache.reserve(width)
    (rows, count), mask = inputs["input_ids"].shape, inputs.get("attention_mask")
    # The last token is repeated. No other sees the copies, and the next step overwrites them.
    columns = np.minimum(np.arange(width), count - 1)
    packed = np.zeros((rows, 3 * width + 1 + cache.capacity), np.int64)  # for one upload
    packed[:, :width] = inputs["input_ids"].numpy()[:, columns]
    packed[:, width : 2 * width] = inputs["position_ids"].numpy()[:, columns]
    packed[:, 2 * width : 3 * width] = np.arange(cache.length, cache.length + width)
    packed[:, 3 * width] = cache.order
    packed[:, -cache.capacity :][:, : cache.length + count] = 1 if mask is None else mask.numpy()
    if model not in _replayed_steps:
        _replayed_steps[model] = jit(_step)
    states = [(layer.keys, layer.values) for layer in cache.layers]
    logits = _replayed_steps[model](
        model, states, transfers.upload(torch.from_numpy(packed)), width
    )
    cache.length, cache.order = cache.length + count, np.arange(rows)
    return transfers.download(logits)[:, :count]


class _Layer(cache_utils.StaticLayer):
    """A static layer for one step, around tensors that are there already."""

    def __init__(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        self.keys, self.values, self.slots, self.cumulative_length = keys, values, slots, slots[0]
        self.max_cache_len, self.is_initialized = keys.size(2), True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.keys.index_copy_(2, self.slots, keys), self.values.index_copy_(
            2, self.slots, values
        )


def _step(model: Any, states: list[tuple[Tensor, Tensor]], packed: Tensor, width: int) -> Tensor:
    ids, positions, slots, order, mask = packed.split(
        [width, width, width, 1, states[0][0].size(2)], dim=1
    )
    if len(packed) > 1:
        for held in itertools.chain(*states):
            held.copy_(held.index_select(0, order[:, 0]))
    cache = cache_utils.Cache(layers=[_Layer(*pair, slots[0]) for pair in states])
    # Given a mask of two dimensions, the model would read it to see if attention can do without.
    like = ids.new_empty((*ids.shape, 0), dtype=model.dtype)
    mask = masking_utils.create_causal_mask(
        model.config, like, mask, cache, allow_is_causal_skip=False
    )
    options = {"position_ids": positions, "attention_mask": mask, "cache": cache, "use_cache": True}
    return model(input_ids=ids, return_dict=True, **options).logits
