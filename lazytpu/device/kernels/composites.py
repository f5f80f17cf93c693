"""Autograd kernels that take the place of PyTorch's composite ones, which split an op up."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch.autograd import forward_ad

from lazytpu.lowering.registry import aten
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.composites import packed, recurrent
from lazytpu.record.tensor import PLAIN_CLASSES, ref_of
from lazytpu.untraced import untraced

_KEY = "AutogradPrivateUse1"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
#: `linear` has a derivative of its own, which the dispatcher gives only to nested tensors.
_WHOLE = torch._C.DispatchKey.Autograd
_call_linear = aten.linear.default._op_dk


@untraced
def _linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    whole = (
        type(x) in PLAIN_CLASSES
        and type(weight) in PLAIN_CLASSES
        and (layout := ref_of(x)[1]).dtype.is_floating_point
        and len(layout.shape) >= len(shape := ref_of(weight)[1].shape) == 2
        and (bias is None or (type(bias) in PLAIN_CLASSES and ref_of(bias)[1].shape == shape[:1]))
        and forward_ad._current_level < 0  # that derivative has no forward mode
        and not torch._C._len_torch_dispatch_stack()  # modes such as FlopCounterMode expect mm
    )
    return _call_linear(_WHOLE if whole else _COMPOSITE, x, weight, bias)


@untraced
def _unless_declined(func: OpOverload, kernel: AnyFunc, *args: Any) -> Any:
    result = kernel(*args)
    if result is not NotImplemented:
        return result
    if torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher):
        return func.decompose(*args)  # a trace gets the Python kernel, which takes symbolic sizes
    return func._op_dk(_COMPOSITE, *args)


@untraced
def _silu_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return aten.silu_backward.default._op_dk(_WHOLE, grad, x)


def _ctc_loss(log_probs: torch.Tensor, *rest: Any) -> torch.Tensor:
    moved = [tensor.to(log_probs.device) for tensor in rest[:3]]
    return aten.ctc_loss.Tensor._op_dk(_COMPOSITE, log_probs, *moved, *rest[3:])


patch(
    When.IMPORT,
    "An autograd kernel for the device: `linear`",
    changes.kernels(_KEY, {"linear": _linear}),
    why="It stays one op, forward and backward, and not fourteen",
    test="device/kernels/test_overrides.py::test_linear_is_one_op",
)
patch(
    When.IMPORT,
    "An autograd kernel for the device: `silu_backward`",
    changes.kernels(_KEY, {"silu_backward": _silu_backward}),
    why="It stays one op that rounds once, as on the CPU, and not eight that each round",
    test="device/kernels/test_overrides.py::test_silus_backward_is_one_op",
)
patch(
    When.IMPORT,
    "Autograd kernels for the device: `lstm`, `gru`, `rnn_tanh`, `rnn_relu`, "
    "`_pad_packed_sequence` and the backward of `_pack_padded_sequence`",
    changes.kernels(
        _KEY,
        {
            func: functools.partial(_unless_declined, func, kernel)
            for func, kernel in (packed.COMPOSITES | recurrent.COMPOSITES).items()
        },
    ),
    why="PyTorch would record ops for each time step",
    test="lowering/ops/test_recurrent.py::test_the_program_does_not_grow_with_the_length_or_the_batch",
)
patch(
    When.IMPORT,
    "An autograd kernel for the device: `ctc_loss`",
    changes.kernels(_KEY, {"ctc_loss.Tensor": _ctc_loss}),
    why="It takes lengths and targets on the CPU, as CUDA does. PyTorch moves them only for "
    "plain tensors",
    test="device/kernels/test_overrides.py::test_ctc_loss_takes_targets_and_lengths_from_the_cpu",
)
