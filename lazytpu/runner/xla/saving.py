"""Files that one process writes for all."""

import os
from typing import Any

import torch

from lazytpu.execute import barrier
from lazytpu.integrations import batches
from lazytpu.runner import checkpoints
from lazytpu.runner.xla import runtime


def save(
    data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False
) -> None:
    barrier.mark_step()
    if not master_only or runtime.is_master_ordinal(local=not global_master):
        checkpoints.save_for_cpu(data, file_or_path)


class TensorReference:
    """PyTorch/XLA's `serialization.save` left these, with each tensor in a file of its own."""

    tid: int


def load(path: str | os.PathLike[str]) -> Any:
    def read(leaf: Any) -> Any:
        is_apart = isinstance(leaf, TensorReference)
        return torch.load(f"{os.fspath(path)}.tensors/tensor_{leaf.tid}.pt") if is_apart else leaf

    return batches.map_leaves(read, torch.load(path, weights_only=False))
