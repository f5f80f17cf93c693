"""Layer, batch and weight normalization, forward and backward."""

import math
from collections.abc import Sequence

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number
from lazytpu.lowering.arguments import axis
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

Optional = Value | None


def _average(x: Value, dims: Sequence[int]) -> Value:
    return hlo.sum(x, dims) * (1 / max(math.prod(x.shape[dim] for dim in dims), 1))


class _Groups:
    """The sets of elements that are normalized together: those that differ only along `dims`."""

    def __init__(self, x: Value, dims: Sequence[int]) -> None:
        self.x, self.dims = wide(x), list(dims)
        self.kept = [dim for dim in range(x.rank) if dim not in dims]

    def spread(self, statistic: Value) -> Value:
        x = self.x
        flat = hlo.reshape(statistic.to(x.dtype), [x.shape[dim] for dim in self.kept])
        return x.builder.broadcast(flat, x.shape, self.kept)

    def moments(self) -> tuple[Value, Value]:
        mean = _average(self.x, self.dims)
        centred = self.x - self.spread(mean)
        return mean, _average(centred * centred, self.dims)

    def normalized(self, mean: Value, rstd: Value) -> Value:
        return (self.x - self.spread(mean)) * self.spread(rstd)

    def input_grad(self, grad: Value, normalized: Value, scale: Value) -> Value:
        shift = self.spread(_average(grad, self.dims))
        stretch = self.spread(_average(grad * normalized, self.dims))
        return (grad - shift - normalized * stretch) * self.spread(scale)


def _check_dtypes(x: Value, *parameters: Optional) -> None:
    for parameter in parameters:
        if parameter is not None and parameter.dtype not in (x.dtype, dtypes.widened(x.dtype)):
            raise RuntimeError(f"mixed dtype: a {x.dtype} input with a {parameter.dtype} parameter")


@rule(aten.native_layer_norm)
def layer_norm(
    b: Context, x: Value, shape: Sequence[int], weight: Optional, bias: Optional, eps: Number
) -> tuple[Value, Value, Value]:
    _check_dtypes(x, weight, bias)
    groups = _Groups(x, range(x.rank - len(shape), x.rank))
    mean, variance = groups.moments()
    rstd = hlo.rsqrt(variance + eps)
    out = groups.normalized(mean, rstd)
    out = out if weight is None else out * weight.to(out.dtype)
    out = out if bias is None else out + bias.to(out.dtype)
    return out, hlo.reshape(mean, b.results[1].shape), hlo.reshape(rstd, b.results[2].shape)


@rule(aten.native_layer_norm_backward)
def layer_norm_backward(
    b: Context,
    grad: Value,
    x: Value,
    shape: Sequence[int],
    mean: Value,
    rstd: Value,
    weight: Optional,
    bias: Optional,
    wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:
    groups = _Groups(x, range(x.rank - len(shape), x.rank))
    normalized, grad = groups.normalized(mean, rstd), wide(grad)
    weighted = grad if weight is None else grad * weight.to(grad.dtype)
    x_grad = groups.input_grad(weighted, normalized, rstd)
    return x_grad, hlo.sum(grad * normalized, groups.kept), hlo.sum(grad, groups.kept)


def _channels(x: Value) -> _Groups:
    return _Groups(x, [0, *range(2, x.rank)])


@rule(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def batch_norm(
    b: Context,
    x: Value,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    training: bool,
    momentum: Number,
    eps: Number,
) -> tuple[Value, ...]:
    _check_dtypes(x, weight, bias, running_mean, running_var)
    groups = _channels(x)
    dtype = groups.x.dtype
    if training:
        mean, variance = groups.moments()
        count = math.prod(x.shape[dim] for dim in groups.dims)
        unbiased = variance * (Number.of(count) / (count - 1))
        for running, current in ((running_mean, mean), (running_var, unbiased)):
            if running is not None:
                b.write(running, running.to(dtype) * (1 - momentum) + current * momentum)
    elif running_mean is None or running_var is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    else:
        mean, variance = running_mean.to(dtype), running_var.to(dtype)
    rstd = hlo.rsqrt(variance + eps)
    out = groups.normalized(mean, rstd if weight is None else rstd * weight.to(dtype))
    out = out if bias is None else out + groups.spread(bias)
    saved = zip((mean, rstd), b.results[1:], strict=False)
    return out, *(hlo.narrow(statistic, 0, 0, type_.numel) for statistic, type_ in saved)


@rule(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    b: Context, x: Value, weight: Optional, bias: Optional, *settings: Number
) -> tuple[Value, ...]:
    return batch_norm(b, x, weight, bias, None, None, *settings)  # type: ignore[arg-type]


@rule(aten.native_batch_norm_backward)
def batch_norm_backward(
    b: Context,
    grad: Value,
    x: Value,
    weight: Optional,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    rstd: Value,
    training: bool,
    eps: Number,
    wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:
    groups, grad = _channels(x), wide(grad)
    if not training:
        mean, rstd = running_mean, hlo.rsqrt(running_var.to(grad.dtype) + eps)
    normalized = groups.normalized(mean, rstd)
    scale = rstd if weight is None else rstd.to(grad.dtype) * weight.to(grad.dtype)
    x_grad = groups.input_grad(grad, normalized, scale) if training else grad * groups.spread(scale)
    return x_grad, hlo.sum(grad * normalized, groups.dims), hlo.sum(grad, groups.dims)


def _dot(x: Value, y: Value, dim: int) -> Value:
    others = [other for other in range(x.rank) if other != axis(dim, x.rank)]
    return hlo.sum(x * y, others, keepdim=True)


@rule(aten._weight_norm_interface)
def weight_norm(b: Context, direction: Value, gain: Value, dim: int) -> tuple[Value, Value]:
    direction = wide(direction)
    norm = hlo.sqrt(_dot(direction, direction, dim))
    scale = hlo.reshape(gain.to(norm.dtype), norm.shape) / norm
    return direction * scale, hlo.reshape(norm, b.results[1].shape)


@rule(aten._weight_norm_interface_backward)
def weight_norm_backward(
    b: Context, grad: Value, direction: Value, gain: Value, norm: Value, dim: int
) -> tuple[Value, Value]:
    grad, direction = wide(grad), wide(direction)
    along = _dot(grad, direction, dim)
    scale, norm = (hlo.reshape(x.to(along.dtype), along.shape) for x in (gain, norm))
    direction_grad = (grad - direction * (along / (norm * norm))) * (scale / norm)
    return direction_grad, hlo.reshape(along / norm, gain.shape)
