"""Ops that write, and have a default that their functional twin lacks.

The dispatcher leaves out an argument that equals its default, even if the user passed it.
"""

from typing import Any

import torch

from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call
from lazytpu.record.routes import handler


def _with_even_odds(func: Any) -> None:
    @handler(func)
    def bernoulli(x: torch.Tensor, p: float | None = None, **options: Any) -> Any:
        return call(func, x, 0.5, **options) if p is None else NotImplemented


_with_even_odds(aten.bernoulli_.float)
_with_even_odds(aten.bernoulli.float_out)
