"""In inference, `nn.TransformerEncoder` packs a padded batch into a nested tensor.

That kind is not supported, so the batch stays padded. Unpacking would have left zeros at the padded
positions, and so does this.
"""

import copy
import functools
import types
from typing import Any

import torch
from torch import Tensor

from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import LazyTPUTensor


def _scriptable_wrapper(original: Any) -> Any:
    ours = functools.partial(_forward, original)

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        return ours(*args, **kwargs)

    # TorchScript compiles the wrapped function's source, but looks its names up in the wrapper.
    wrapper = types.FunctionType(
        forward.__code__, original.__globals__, closure=forward.__closure__
    )
    return functools.wraps(original)(wrapper)


def _forward(
    original: Any,
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    padding = src_key_padding_mask
    if not isinstance(src, LazyTPUTensor) or padding is None or self.layers[0].training:
        return original(self, src, mask, padding, is_causal)
    layers = copy.copy(self)
    vars(layers).update(use_nested_tensor=False, norm=None)
    out = original(layers, src, mask, padding, is_causal)
    if mask is None and _would_pack(self, src):
        padded = padding != 0
        if getattr(self, "mask_check", True):  # it packs only if all padding is on the right
            padded = padded & ~(padded[:, :-1] & ~padded[:, 1:]).any()
        out = out.masked_fill(padded[..., None], 0)
    return out if self.norm is None else self.norm(out)


def _would_pack(encoder: Any, src: Tensor) -> bool:
    inputs = (src, *encoder.layers[0].parameters())
    return (
        getattr(encoder, "use_nested_tensor", False)
        and torch.backends.mha.get_fastpath_enabled()
        and src.dim() == 3
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs))
    )


patch(
    When.FIRST_USE,
    changes.derive("torch.nn:TransformerEncoder.forward", _scriptable_wrapper),
    why="In evaluation with a padding mask it would make a nested tensor",
    test="lowering/ops/test_transformer_inference.py::test_encoder_with_padding",
)
