"""Ops of our own for the parts of value-dependent ops that have a fixed shape."""

import torch

from lazytpu.lowering.private_ops import define


@define("masked_put(Tensor x, Tensor mask, Tensor values, int dim, bool accumulate) -> Tensor")
def masked_put(
    x: torch.Tensor, mask: torch.Tensor, values: torch.Tensor, dim: int, accumulate: bool
) -> torch.Tensor:
    """`index_put` by one mask that starts at `dim`. `values` has the rank of the selection."""
    merged = x.flatten(dim, dim + mask.dim() - 1)
    if merged.numel() == 0 or values.numel() == 0:
        return x.clone()
    places = (mask.flatten().cumsum(0) - 1).clamp(0, values.shape[dim] - 1)
    new = values.index_select(dim, places).to(x.dtype)
    chosen = mask.reshape(-1, *[1] * (merged.dim() - dim - 1))
    return torch.where(chosen, merged + new if accumulate else new, merged).reshape(x.shape)


@define("row_order(Tensor rows) -> Tensor")
def row_order(rows: torch.Tensor) -> torch.Tensor:
    """The permutation that puts a matrix's rows in dictionary order."""
    order = torch.arange(len(rows), device=rows.device)
    for column in () if rows.is_meta else reversed(rows.unbind(1)):
        order = order[column[order].argsort(stable=True)]
    return order
