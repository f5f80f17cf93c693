"""Gives `nn.EmbeddingBag(sparse=True)` dense gradients."""

from typing import Any

from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call
from lazytpu.record.routes import handler


@handler(aten._embedding_bag_backward.default)
def _embedding_bag_backward(*args: Any) -> Any:
    before, sparse, after = args[:9], args[9], args[10:]
    if not sparse:
        return NotImplemented
    return call(aten._embedding_bag_backward.default, *before, False, *after)
