"""The fused ops that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` use in inference."""

import math

from torch import Tensor
from torch.nn import functional

from lazytpu.lowering.private_ops import is_long
from lazytpu.lowering.registry import aten, decomposition

_KEY_PADDING_MASK = 1


@decomposition(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        functional.linear(*parts).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for parts in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    if mask is not None:
        # Like PyTorch's kernel, it hides every place where a float mask is not zero.
        per_key = mask_type == _KEY_PADDING_MASK and mask.dim() == 2
        mask = (mask[:, None, None] if per_key else mask) == 0

    def project(attended: Tensor) -> Tensor:
        return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)

    if not need_weights and is_long(q.shape[2], k.shape[2]):
        attended = functional.scaled_dot_product_attention(q, k, v, mask)
        if mask is not None:  # this kernel gives NaN for a row that is all hidden
            attended = attended.masked_fill(~mask.any(-1, keepdim=True), math.nan)
        return project(attended), None
    scores = (q / math.sqrt(width // heads)) @ k.mT
    weights = (scores if mask is None else scores.masked_fill(~mask, -math.inf)).softmax(-1)
    if not need_weights:
        return project(weights @ v), None
    return project(weights @ v), weights.mean(1) if average_weights else weights


@decomposition(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(h: Tensor) -> Tensor:
        layer = (width, heads, in_weight, in_bias, out_weight, out_bias)
        return multi_head_attention(h, h, h, *layer, mask, False, False, mask_type)[0]

    def feed_forward(h: Tensor) -> Tensor:
        h = functional.linear(h, up_weight, up_bias)
        return functional.linear(
            functional.gelu(h) if use_gelu else h.relu(), down_weight, down_bias
        )

    blocks = ((attend, first_scale, first_shift), (feed_forward, second_scale, second_shift))
    for block, scale, shift in blocks:
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, eps)
    return x
