"""Ops of our own that are recorded in place of an aten op."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("lazytpu", "FRAGMENT")


def define(
    schema: str, key: str = "CompositeExplicitAutograd"
) -> Callable[[Callable[..., Any]], Any]:
    """Turns a function that works on CPU and meta tensors into an op, which then needs a rule.

    With the key `"Meta"`, the function only gives the result types.
    """

    def register(reference: Callable[..., Any]) -> Any:
        name = _library.define(schema)
        _library.impl(name, reference, key)
        return getattr(torch.ops.lazytpu, name).default

    return register


@define(
    "ramp(SymInt length, Scalar start, Scalar step, *, ScalarType dtype, Device device) -> Tensor"
)
def ramp(length: int, start: Any, step: Any, *, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """`arange` by its length, so that its start can move without a recompile."""
    return (torch.arange(length, device=device) * step + start).to(dtype)
