"""Convolutions of any rank, plain and transposed, and their gradients.

A transposed convolution is the input gradient of a plain one, so the two share their code.
Channels go last, which is what XLA's back ends want.
"""

from dataclasses import dataclass
from typing import Any

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.ir.types import Shape
from lazytpu.lowering.arguments import per_dimension
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import rounds_product, wide
from lazytpu.lowering.registry import Unsupported, aten, rule

Pads = list[tuple[int, int]]


@dataclass(frozen=True)
class _Geometry:
    """Of a plain convolution from (N, C, *space), by a weight (O, C / groups, *kernel)."""

    strides: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    groups: int
    precision: str
    rounded: bool

    @classmethod
    def of(cls, b: Context, x: Value, bias: Value | None, *arguments: Any) -> "_Geometry":
        """From the arguments that `convolution` and its backward share."""
        if not dtypes.is_inexact(x.dtype):
            raise Unsupported("integer convolutions")
        *lists, transposed, _output_padding, groups = arguments
        strides, padding, dilation = (per_dimension(values, x.rank - 2) for values in lists)
        return cls(
            strides, padding, dilation, transposed, groups, b.op.precision, rounds_product(b, bias)
        )

    def apply(self, x: Value, weight: Value, shape: Shape, transposed: bool) -> Value:
        if _is_empty(shape, x, weight):
            return x.builder.full(shape, 0, dtypes.widened(x.dtype))
        if transposed:
            return self._input_grad(x, weight, shape)
        pads = [(pad, pad) for pad in self.padding]
        return self._convolve(x, _kernel(weight, 1, 0), self.strides, pads, [1] * len(pads))

    def _input_grad(self, grad: Value, weight: Value, shape: Shape) -> Value:
        outputs, inputs, *window = weight.shape
        grouped = hlo.reshape(weight, (self.groups, outputs // self.groups, inputs, *window))
        swapped = hlo.reshape(
            hlo.movedim(grouped, 0, 1), (outputs // self.groups, shape[1], *window)
        )
        kernel = hlo.reverse(_kernel(swapped, 0, 1), range(len(window)))
        pads = [
            ((k - 1) * d - pad, size + pad - (out - 1) * stride - 1)
            for size, out, k, stride, pad, d in self._rows(shape, grad.shape, weight.shape)
        ]
        return self._convolve(grad, kernel, [1] * len(pads), pads, self.strides)

    def _convolve(
        self, x: Value, kernel: Value, strides: list[int], pads: Pads, input_dilation: list[int]
    ) -> Value:
        channels_last = hlo.movedim(x, 1, x.rank - 1)
        window = strides, pads, input_dilation, self.dilation
        out = hlo.convolution(
            channels_last, kernel, *window, self.groups, 1, self.precision, self.rounded
        )
        return hlo.movedim(out, x.rank - 1, 1)

    def weight_grad(self, x: Value, grad: Value, shape: Shape) -> Value:
        """A convolution of the input by the gradient, in which strides and dilations swap roles."""
        if _is_empty(shape, x, grad):
            return x.builder.full(shape, 0, dtypes.widened(x.dtype))
        pads = [
            (pad, (out - 1) * stride + (k - 1) * d + 1 - size - pad)
            for size, out, k, stride, pad, d in self._rows(x.shape, grad.shape, shape)
        ]
        by_channel, kernel = hlo.transpose(x, [1, *range(2, x.rank), 0]), _kernel(grad, 0, 1)
        window = self.dilation, pads, [1] * len(pads), self.strides
        out = hlo.convolution(
            by_channel, kernel, *window, 1, self.groups, self.precision, self.rounded
        )
        return hlo.movedim(out, x.rank - 1, 0)

    def _rows(self, *shapes: Shape) -> list[tuple[int, ...]]:
        spaces = (shape[2:] for shape in shapes)
        return list(zip(*spaces, self.strides, self.padding, self.dilation, strict=True))


def _kernel(weight: Value, inputs: int, outputs: int) -> Value:
    return hlo.transpose(weight, [*range(2, weight.rank), inputs, outputs])


def _is_empty(shape: Shape, *operands: Value) -> bool:
    return 0 in shape or any(operand.numel == 0 for operand in operands)


@rule(aten.convolution, precision="conv")
def convolution(b: Context, x: Value, weight: Value, bias: Value | None, *rest: Any) -> Value:
    for other in (weight, bias):
        if other is not None and other.dtype != x.dtype:
            types = f"Input type ({x.dtype}) and weight or bias type ({other.dtype})"
            raise RuntimeError(f"{types} should be the same")
    geometry = _Geometry.of(b, x, bias, *rest)
    out = geometry.apply(x, weight, b.result.shape, geometry.transposed)
    return out if bias is None else out + b.broadcast(bias.to(out.dtype), out.shape, [1])


@rule(aten.convolution_backward, precision="conv")
def convolution_backward(
    b: Context, grad: Value, x: Value, weight: Value, _bias_shape: Any, *rest: Any
) -> tuple[Value, Value, Value]:
    geometry = _Geometry.of(b, x, None, *rest[:-1])
    x_grad = geometry.apply(grad, weight, x.shape, not geometry.transposed)
    x_grad = hlo.slice(x_grad, [0] * x.rank, x.shape)
    pair = (grad, x) if geometry.transposed else (x, grad)
    weight_grad = geometry.weight_grad(*pair, weight.shape)
    return x_grad, weight_grad, hlo.sum(wide(grad), [0, *range(2, grad.rank)])
