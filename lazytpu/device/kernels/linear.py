"""Keeps `F.linear` one op, forward and backward. PyTorch would split it into fourteen."""

import torch
from torch.autograd import forward_ad

from lazytpu.lowering.registry import aten
from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import PLAIN_CLASSES, ref_of
from lazytpu.untraced import untraced

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
#: `linear` has a derivative of its own, which the dispatcher gives only to nested tensors.
_WHOLE = torch._C.DispatchKey.Autograd
_linear = aten.linear.default._op_dk


@untraced
def _dispatch(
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
    return _linear(_WHOLE if whole else _COMPOSITE, x, weight, bias)


patch(
    When.IMPORT,
    "An autograd kernel for the device: `linear`",
    changes.kernels("AutogradPrivateUse1", {"linear": _dispatch}),
    why="It stays one op, forward and backward",
    test="device/kernels/test_overrides.py::test_linear_is_one_op",
)
