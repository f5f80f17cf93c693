"""Layer, batch, group and weight normalization, forward and backward."""

import math
from collections.abc import Sequence
from typing import Any

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number
from lazytpu.lowering.arguments import axis
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import Unsupported, aten, rule

Optional = Value | None

#: An element is within √n deviations of the mean of n, so centring on it cancels at most 14 of
#: float32's 24 bits. The moments of shorter runs would take more memory than a second pass reads.
_SHORTEST_RUN, _LONGEST_RUN = 32, 2**14


def _average(x: Value, dims: Sequence[int]) -> Value:
    return hlo.sum(x, dims) * (1 / max(math.prod(x.shape[dim] for dim in dims), 1))


class _Groups:
    """The sets of elements that are normalized together: those that differ only along `dims`."""

    def __init__(self, x: Value, dims: Sequence[int]) -> None:
        self.x, self.dims, self.is_half = wide(x), list(dims), x.dtype.itemsize < 4
        self.kept = [dim for dim in range(x.rank) if dim not in dims]

    def spread(self, statistic: Value) -> Value:
        x = self.x
        flat = hlo.reshape(statistic.to(x.dtype), [x.shape[dim] for dim in self.kept])
        return x.builder.broadcast(flat, x.shape, self.kept)

    def moments(self) -> tuple[Value, Value]:
        mean = _average(self.x, self.dims)
        centred = self.x - self.spread(mean)
        return mean, _average(centred * centred, self.dims)

    def image_moments(self, b: Context) -> tuple[Value, Value]:
        """On an accelerator, half-precision images are read once for both.

        Each run of elements is centred on its own first one, and the runs' moments are merged.
        """
        x = self.x
        if b.target.platform == "cpu" or b.any_size or not self.is_half:
            return self.moments()
        lengths = {dim: math.prod(x.shape[dim:]) for dim in range(2, x.rank)}
        within = [dim for dim, length in lengths.items() if length <= _LONGEST_RUN]
        if not within or lengths[within[0]] < _SHORTEST_RUN:
            return self.moments()
        # With the channels last, as convolutions have them, or XLA would transpose the images.
        x, within = hlo.movedim(x, 1, x.rank - 1), [dim - 1 for dim in within]
        limits = [1 if dim in within else size for dim, size in enumerate(x.shape)]
        first = hlo.slice(x, [0] * x.rank, limits)
        errors, squares = (_average(y, within) for y in (x - first, (x - first) * (x - first)))
        runs = hlo.reshape(first, errors.shape) + errors, hlo.maximum(squares - errors * errors, 0)
        means, variances = (hlo.movedim(y, y.rank - 1, 1) for y in runs)
        others = [dim for dim in self.dims if dim < means.rank]
        mean, between = _Groups(means, others).moments()
        return mean, between + _average(variances, others)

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
        mean, variance = groups.image_moments(b)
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


class _Images(_Groups):
    """For group normalization, which reshapes only statistics, so that images keep any layout."""

    def __init__(self, x: Value, batch: int, channels: int, _area: int, groups: int) -> None:
        if x.shape[:2] != (batch, channels):
            raise Unsupported("sizes that are not the input's")
        super().__init__(x, range(2, x.rank))
        self.grouped = (x.shape[0], groups, x.shape[1] // groups)

    def by_group(self, statistic: Value) -> Value:
        """The average of one for each channel."""
        return _average(hlo.reshape(statistic, self.grouped), [2])

    def by_channel(self, statistic: Value) -> Value:
        flat = hlo.reshape(statistic.to(self.x.dtype), self.grouped[:2])
        return hlo.reshape(flat.builder.broadcast(flat, self.grouped, [0, 1]), self.x.shape[:2])


def _along_channels(x: Value, parameter: Value) -> Value:
    return x.builder.broadcast(parameter.to(x.dtype), x.shape, [1])


def _weighted(x: Value, weight: Optional) -> Value:
    return x if weight is None else x * _along_channels(x, weight)


@rule(aten.native_group_norm.default)
def group_norm(
    b: Context, x: Value, weight: Optional, bias: Optional, *sizes_and_eps: Any
) -> tuple[Value, Value, Value]:
    _check_dtypes(x, weight, bias)
    *sizes, eps = sizes_and_eps
    images = _Images(x, *sizes)
    means, variances = images.image_moments(b)
    mean = images.by_group(means)
    offsets = means - images.by_channel(mean)
    rstd = hlo.rsqrt(images.by_group(variances + offsets * offsets) + eps)
    out = _weighted(images.normalized(images.by_channel(mean), images.by_channel(rstd)), weight)
    return out if bias is None else out + _along_channels(out, bias), mean, rstd


@rule(aten.native_group_norm_backward.default)
def group_norm_backward(
    b: Context, grad: Value, x: Value, mean: Value, rstd: Value, weight: Optional, *sizes: Any
) -> tuple[Value, Value, Value]:
    images, grad = _Images(x, *sizes[:4]), wide(grad)
    mean, rstd = images.by_channel(mean), images.by_channel(rstd)
    normalized, area = images.normalized(mean, rstd), max(math.prod(x.shape[2:]), 1)
    # These serve all three gradients. Unfenced, XLA reads the images again for the last two.
    sums = hlo.fence([hlo.sum(y, images.dims) for y in (grad * normalized, grad)])
    stretch, shift = (
        images.spread(images.by_channel(images.by_group(_weighted(y, weight)) * (1 / area)))
        for y in sums
    )
    x_grad = (_weighted(grad, weight) - shift - normalized * stretch) * images.spread(rstd)
    return x_grad, hlo.sum(sums[0], [0]), hlo.sum(sums[1], [0])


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
