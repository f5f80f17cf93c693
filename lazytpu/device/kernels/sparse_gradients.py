"""Gives dense gradients where sparse ones were asked for, as by `nn.Embedding(sparse=True)`."""

from typing import Any

import torch

from lazytpu.lowering.registry import aten
from lazytpu.patching import When, changes, patch


def _gather_backward(x: torch.Tensor, dim: int, index: Any, grad: torch.Tensor) -> torch.Tensor:
    return aten.gather_backward(grad, x, dim, index, False)


patch(
    When.IMPORT,
    "Autograd kernels for the device: the sparse backwards of `embedding` and `gather`",
    changes.kernels(
        "AutogradPrivateUse1",
        {
            "embedding_sparse_backward": aten.embedding_dense_backward.default,
            "_gather_sparse_backward": _gather_backward,
        },
    ),
    why="They give dense gradients",
    test="lowering/ops/test_indexing.py::test_sparse_gradients_come_dense",
)
