"""The sum of sparse tensors over ranks, which DDP takes of a sparse embedding's gradient."""

from typing import Any

import torch

from lazytpu.record.sparse import entries
from lazytpu.record.sparse.entries import Entries


@torch.no_grad()
def all_reduce(group: Any, x: torch.Tensor, *options: Any) -> None:
    """Ranks have different numbers of entries, so they exchange it as a dense tensor."""
    e = Entries.of(x)
    ones = e.indices.new_ones(len(e.values), dtype=torch.int32)
    total, uses = x.to_dense(), e._replace(values=ones).added_to(ones.new_zeros(e.sparse_shape))
    group.allreduce([total], *options).wait()
    group.allreduce([uses], torch.distributed.AllreduceOptions()).wait()
    indices = uses.nonzero().t()
    entries.overwrite(x, Entries(indices, entries.values_at(total, indices), e.shape, True).like(x))
