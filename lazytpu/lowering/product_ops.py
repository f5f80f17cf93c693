"""Ops of our own for matrix products."""

import torch

from lazytpu.lowering.private_ops import define


@define("grouped_product(Tensor x, Tensor y, Tensor ends) -> Tensor")
def grouped_product(x: torch.Tensor, y: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`_grouped_mm` without its demands on dtypes and alignment. What no group covers is zero."""
    out = x.new_zeros((*[len(ends)] * (x.dim() == y.dim()), x.shape[-2], y.shape[-1]))
    stops = [] if x.is_meta else ends.tolist()
    for group, part in enumerate(map(slice, [0, *stops], stops)):
        if x.dim() == y.dim():
            out[group] = x[:, part] @ y[part]
        elif x.dim() == 2:
            out[part] = x[part] @ y[group]
        else:
            out[:, part] = x[group] @ y[:, part]
    return out
