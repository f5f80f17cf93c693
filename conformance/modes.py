"""The ways in which an entry is called."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils import _pytree as pytree

from conformance import ambiguity, entries, harder_samples
from conformance.entries import Call, tensors_in

TPU = "tpu"
#: The modes whose programs go to the TPU compiler.
COMPILED_FOR_TPU = ("float32", "int64")
STANDARD = ("float32", "int64", "bool", "bfloat16", "gradients", TPU)


def forward(entry: OpInfo, call: Call) -> Any:
    return ambiguity.canonical(entry, call, entry.op(*call.args, **call.kwargs))


def gradients(entry: OpInfo, call: Call) -> Any:
    result = forward(entry, call)
    if not ambiguity.applies(entry):
        result = call.differentiable_part(result)
    outputs = [x for x in tensors_in(result) if x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(x.shape, generator=generator).to(x.dtype).to(x.device) for x in outputs]
    inputs = [x for x in call.tensors if x.requires_grad]
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def in_place(entry: OpInfo, call: Call) -> Any:
    return entry.inplace_variant(*call.args, **call.kwargs)


def with_out(entry: OpInfo, call: Call) -> Any:
    """Writes once to empty tensors, which must grow, and once to tensors with gaps."""

    def empty(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(0)

    def with_gaps(x: torch.Tensor) -> torch.Tensor:
        return x.new_ones(*x.shape, 2)[..., 1]

    like = entry.op(*call.args, **call.kwargs)
    like = tuple(like) if isinstance(like, tuple) else like
    outs = [pytree.tree_map_only(torch.Tensor, make, like) for make in (empty, with_gaps)]
    for out in outs:
        entry.op(*call.args, **call.kwargs, out=out)
    return [ambiguity.canonical(entry, call, out) for out in outs]


def strides(entry: OpInfo, call: Call) -> Any:
    """They decide whether a later `view` works. Those of empty or unit dimensions do not."""
    return [
        str([stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1])
        for x in tensors_in(entry.op(*call.args, **call.kwargs))
        if x.numel()
    ]


def error_type(entry: OpInfo, call: Call) -> str:
    try:
        for x in tensors_in(entry.op(*call.args, **call.kwargs)):
            x.cpu()
    except Exception as error:
        return type(error).__name__
    return "no error"


def _with_gradients(entry: OpInfo, dtype: torch.dtype) -> list[SampleInput]:
    return entries.samples(entry, dtype, requires_grad=True)


def _bad_samples(entry: OpInfo, _: torch.dtype) -> list[SampleInput]:
    return [bad.sample_input for bad in entry.error_inputs("cpu")]


@dataclass(frozen=True)
class Mode:
    dtype: torch.dtype
    run: Callable[[OpInfo, Call], Any] = forward
    suits: Callable[[OpInfo], bool] = lambda entry: True
    samples: Callable[[OpInfo, torch.dtype], list[SampleInput]] = entries.samples
    probes_cpu: bool = True
    """Small tensors have their types checked on the CPU. Without that, they act as large ones."""
    poisons: bool = False
    """Whether every size is padded, with NaN and extreme integers in the padding."""

    def applies_to(self, entry: OpInfo) -> bool:
        return self.dtype in entry.supported_dtypes("cpu") and self.suits(entry)


def _gradients_in(dtype: torch.dtype) -> Mode:
    def is_differentiable(entry: OpInfo) -> bool:
        return entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")

    return Mode(dtype, gradients, is_differentiable, _with_gradients)


_DTYPES = "float32 int64 bool bfloat16 float16 float64 complex64 int32 uint8"
MODES = {name: Mode(getattr(torch, name)) for name in _DTYPES.split()} | {
    "gradients": _gradients_in(torch.float32),
    "padded": Mode(torch.float32, poisons=True),
    "padded_int64": Mode(torch.int64, poisons=True),
    "padded_gradients": dataclasses.replace(_gradients_in(torch.float32), poisons=True),
    "bfloat16_gradients": _gradients_in(torch.bfloat16),
    "float16_gradients": _gradients_in(torch.float16),
    "in_place": Mode(torch.float32, in_place, lambda entry: entry.inplace_variant is not None),
    "out": Mode(torch.float32, with_out, lambda entry: entry.supports_out),
    "large": Mode(torch.float32, probes_cpu=False),
    "strides": Mode(torch.float32, strides, samples=harder_samples.reordered),
    "large_strides": Mode(
        torch.float32, strides, samples=harder_samples.reordered, probes_cpu=False
    ),
    "errors": Mode(torch.float32, error_type, lambda e: bool(e.error_inputs_func), _bad_samples),
    "extremes": Mode(
        torch.float32, forward, harder_samples.takes_extremes, harder_samples.extremes
    ),
    "int_extremes": Mode(
        torch.int64, forward, harder_samples.takes_extremes, harder_samples.extremes
    ),
    "promotion": Mode(
        torch.float32, forward, harder_samples.is_binary, harder_samples.mixed_dtypes
    ),
}
