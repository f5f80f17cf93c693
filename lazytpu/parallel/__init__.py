"""Training on many chips and hosts. XLA's partitioner writes the collectives."""

import importlib as _importlib
import typing as _typing

from lazytpu.parallel.batches import data_group, shard_batch
from lazytpu.parallel.joining import join_hosts
from lazytpu.parallel.marking import shard, spec_of
from lazytpu.parallel.mesh import Mesh
from lazytpu.parallel.modules import data_parallel, fully_shard
from lazytpu.parallel.preflighting import preflight

if _typing.TYPE_CHECKING:
    from lazytpu.parallel.checkpoints import load_checkpoint, save_checkpoint

__all__ = [
    "Mesh",
    "data_group",
    "data_parallel",
    "fully_shard",
    "join_hosts",
    "load_checkpoint",
    "preflight",
    "save_checkpoint",
    "shard",
    "shard_batch",
    "spec_of",
]


def __getattr__(name: str) -> _typing.Any:
    if name in ("load_checkpoint", "save_checkpoint"):  # PyTorch's part is slow to import
        return getattr(_importlib.import_module(f"{__name__}.checkpoints"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
