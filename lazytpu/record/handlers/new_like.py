"""`x.new_zeros(shape)` and its kin, recorded without `x`, whose shape may be changing."""

from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call
from lazytpu.record.routes import handler


def _by_factory(factory: Any) -> Any:
    def make(x: torch.Tensor, shape: Sequence[int], *fill: Any, **options: Any) -> torch.Tensor:
        return call(factory, shape, *fill, dtype=options.get("dtype") or x.dtype, device=x.device)

    return make


handler(aten.new_zeros)(_by_factory(aten.zeros.default))
handler(aten.new_ones)(_by_factory(aten.ones.default))
handler(aten.new_full)(_by_factory(aten.full.default))
