"""Refuses sparse, nested and quantized tensors by name, where PyTorch would try to make one."""

import functools
from typing import Any, NoReturn

import torch

from lazytpu.record import transfers

_KINDS = {
    "SparsePrivateUse1": "sparse",
    "SparseCsrPrivateUse1": "sparse",
    "NestedTensorPrivateUse1": "nested",
    "QuantizedPrivateUse1": "quantized",
}

_library = torch.library.Library("_", "IMPL")


def _refuse(kind: str, /, *_: Any, **__: Any) -> NoReturn:
    raise transfers.unsupported(kind)


def register() -> None:
    for key, kind in _KINDS.items():
        _library.fallback(functools.partial(_refuse, kind), key)
