"""Refuses nested and quantized tensors by name, where PyTorch would try to make one."""

import functools
from typing import Any, NoReturn

from lazytpu.patching import When, changes, patch
from lazytpu.record import transfers

_KINDS = {
    "NestedTensorPrivateUse1": "nested",
    "QuantizedPrivateUse1": "quantized",
}


def _refuse(kind: str, /, *_: Any, **__: Any) -> NoReturn:
    raise transfers.unsupported(kind)


patch(
    When.IMPORT,
    "Kernels for the device that refuse nested and quantized tensors",
    *(changes.fallback(key, functools.partial(_refuse, kind)) for key, kind in _KINDS.items()),
    why="The error then names them",
    test="record/test_unsupported_tensors.py::test_refused_by_name",
)
