"""Keeps recurrent layers and packed sequences from being split into ops for each time step."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu.patching import Function, When, changes, patch
from lazytpu.record.composites import packed, recurrent
from lazytpu.untraced import untraced

_KEYS = torch._C.DispatchKey


@untraced
def _dispatch(func: OpOverload, kernel: Function, *args: Any) -> Any:
    result = kernel(*args)
    if result is not NotImplemented:
        return result
    if torch._C._dispatch_tls_is_dispatch_key_included(_KEYS.PythonDispatcher):
        return func.decompose(*args)  # a trace gets the Python kernel, which takes symbolic sizes
    return func._op_dk(_KEYS.CompositeImplicitAutograd, *args)


patch(
    When.IMPORT,
    "Autograd kernels for the device: `lstm`, `gru`, `rnn_tanh`, `rnn_relu`, "
    "`_pad_packed_sequence` and the backward of `_pack_padded_sequence`",
    changes.kernels(
        "AutogradPrivateUse1",
        {
            func: functools.partial(_dispatch, func, kernel)
            for func, kernel in (packed.COMPOSITES | recurrent.COMPOSITES).items()
        },
    ),
    why="PyTorch would record ops for each time step",
    test="lowering/ops/test_recurrent.py::test_the_program_does_not_grow_with_the_length_or_the_batch",
)
