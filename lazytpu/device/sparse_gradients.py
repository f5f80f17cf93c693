"""Gives dense gradients where sparse ones were asked for, as by `nn.Embedding(sparse=True)`."""

from typing import Any

import torch

from lazytpu.lowering.registry import aten

_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    dense_embedding = aten.embedding_dense_backward.default
    _library.impl("embedding_sparse_backward", dense_embedding, "AutogradPrivateUse1")
    _library.impl("_gather_sparse_backward", _gather_backward, "AutogradPrivateUse1")


def _gather_backward(x: torch.Tensor, dim: int, index: Any, grad: torch.Tensor) -> torch.Tensor:
    return aten.gather_backward(grad, x, dim, index, False)
