"""Training on many chips and hosts. XLA's partitioner writes the collectives."""

from lazytpu.parallel.batches import shard_batch
from lazytpu.parallel.marking import shard, spec_of
from lazytpu.parallel.mesh import Mesh
from lazytpu.parallel.modules import data_parallel, fully_shard

__all__ = ["Mesh", "data_parallel", "fully_shard", "shard", "shard_batch", "spec_of"]
