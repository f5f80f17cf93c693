"""Entries with more than one right answer, reduced to what all right answers share."""

from collections.abc import Callable
from typing import Any

import torch
from torch.testing._internal.opinfo.core import OpInfo

from conformance.entries import Call


def _top_k(call: Call, values: torch.Tensor, indices: torch.Tensor) -> Any:
    x, _, *rest = call.args
    if x.dim() == 0:
        return values, indices
    dim = rest[0] if rest else call.kwargs.get("dim", -1)
    is_sorted = rest[2] if len(rest) > 2 else call.kwargs.get("sorted", True)
    x, values, indices = x.cpu(), values.cpu(), indices.cpu()
    distinct = indices.sort(dim).values.diff(dim=dim).ne(0).all()
    found = x.gather(dim, indices).eq(values).all()
    return values if is_sorted else values.sort(dim).values, distinct, found


def _selection(call: Call, values: torch.Tensor, indices: torch.Tensor, position: int) -> Any:
    x = call.args[0]
    if x.dim() == 0:
        return values, indices
    dim = call.args[position] if len(call.args) > position else call.kwargs.get("dim", -1)
    shape = list(x.shape)
    shape[dim] = 1
    return values, x.cpu().gather(dim, indices.cpu().reshape(shape)), indices.shape, indices.dtype


def _low_rank(call: Call, u: torch.Tensor, s: torch.Tensor, v: torch.Tensor) -> Any:
    return s, u.cpu() * s.cpu().unsqueeze(-2) @ v.cpu().mH


def _aligned(vectors: torch.Tensor) -> torch.Tensor:
    """The columns, without the sign or phase that each has."""
    vectors = vectors.cpu()
    return vectors.unsqueeze(-2) * vectors.unsqueeze(-3).conj()


def _eigenpairs(call: Call, values: torch.Tensor, vectors: torch.Tensor) -> Any:
    return values, _aligned(vectors)


def _singular_triples(call: Call, u: torch.Tensor, s: torch.Tensor, v: torch.Tensor) -> Any:
    """Columns beyond the singular values need only complete the bases."""
    count, (u, v) = s.shape[-1], (x.cpu() for x in (u, v))
    pairs = u[..., :count].unsqueeze(-2) * v[..., :count].unsqueeze(-3).conj()
    return s, pairs, u.detach().mH @ u.detach(), v.detach().mH @ v.detach()


_TIES = "Which of several equal elements it picks is unspecified; the index must point at one."
_SIGNS = "Singular vectors have no fixed sign, so their product is compared."

_EIGENVECTORS = "Eigenvectors have no fixed sign, so each one's outer product is compared."
_SINGULAR = "Singular vectors have no fixed sign, so each pair's outer product is compared."

#: For each entry, the reason, and the function of its results that is compared.
AMBIGUOUS: dict[str, tuple[str, Callable[..., Any]]] = {
    "topk": (_TIES, _top_k),
    "kthvalue": (_TIES, lambda call, *results: _selection(call, *results, position=2)),
    "mode": (_TIES, lambda call, *results: _selection(call, *results, position=1)),
    "linalg.eigh": (_EIGENVECTORS, _eigenpairs),
    "svd": (_SINGULAR, _singular_triples),
    "linalg.svd": (_SINGULAR, lambda call, u, s, vh: _singular_triples(call, u, s, vh.mH)),
    "svd_lowrank": (_SIGNS, _low_rank),
    "pca_lowrank": (_SIGNS, _low_rank),
}


def applies(entry: OpInfo) -> bool:
    return entry.full_name in AMBIGUOUS


def canonical(entry: OpInfo, call: Call, result: Any) -> Any:
    return AMBIGUOUS[entry.full_name][1](call, *result) if applies(entry) else result
