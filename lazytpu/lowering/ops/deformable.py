"""Deformable convolution: a product of the weights with columns that are sampled at offsets."""

from collections.abc import Sequence

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering import vision_ops
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.sampling import Sampler, linear_taps
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import rule


class _Columns:
    """Each group of offsets is an image to the sampler, with a point for each tap of each place."""

    def __init__(
        self, x: Value, weight: Value, offset: Value, mask: Value | None, *steps: Sequence[int]
    ) -> None:
        b, (batch, channels, *sizes) = x.builder, x.shape
        kernel, out = weight.shape[2:], offset.shape[2:]
        taps, places = kernel[0] * kernel[1], out[0] * out[1]
        sets, groups = offset.shape[1] // (2 * taps), channels // weight.shape[1]
        images, grid = batch * sets, (batch * sets, *kernel, *out)
        offset = hlo.reshape(wide(offset), (images, *kernel, 2, *out))
        axes = []
        for axis, (stride, padding, dilation) in enumerate(zip(*steps, strict=True)):
            regular = b.iota(grid, 3 + axis) * stride - padding + b.iota(grid, 1 + axis) * dilation
            moved = regular.to(offset.dtype) + hlo.select(offset, 3, axis)
            axes.append(linear_taps(hlo.reshape(moved, (images, taps * places, 1))))
        self.sampler = Sampler(hlo.reshape(x, (images, channels // sets, *sizes)), axes)
        self.samples = self.sampler.samples(self.sampler.weights())
        self.mask = None if mask is None else hlo.reshape(wide(mask), (images, taps * places, 1))
        self._unmerged = (batch, sets, taps, places, channels // sets)
        #: (batch, place, group, channel and tap)
        self.matrix = hlo.reshape(
            hlo.transpose(hlo.reshape(self.masked(self.samples), self._unmerged), (0, 3, 1, 4, 2)),
            (batch, places, groups, weight.shape[1] * taps),
        ).to(x.dtype)
        #: (group, output channel, channel and tap)
        self.weight = hlo.reshape(weight, (groups, weight.shape[0] // groups, self.matrix.shape[3]))

    def masked(self, samples: Value) -> Value:
        return samples if self.mask is None else samples * self.mask

    def as_samples(self, matrix: Value) -> Value:
        shape = [self._unmerged[dim] for dim in (0, 3, 1, 4, 2)]
        return hlo.reshape(
            hlo.transpose(hlo.reshape(matrix, shape), (0, 2, 4, 1, 3)), self.samples.shape
        )


@rule(vision_ops.deformable_convolution, precision="conv")
def deformable_convolution(
    b: Context, x: Value, weight: Value, offset: Value, mask: Value | None, *steps: Sequence[int]
) -> Value:
    c, precision = _Columns(x, weight, offset, mask, *steps), b.op.precision
    out = hlo.dot_general(c.weight, c.matrix, ([2], [3]), ([0], [2]), precision)
    return hlo.reshape(hlo.movedim(out, 2, 0), b.result.shape)


@rule(vision_ops.deformable_convolution_backward, precision="conv")
def deformable_convolution_backward(
    b: Context,
    grad: Value,
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value | None,
    *steps: Sequence[int],
) -> list[Value]:
    c, precision = _Columns(x, weight, offset, mask, *steps), b.op.precision
    grad = hlo.reshape(grad, (x.shape[0], *c.weight.shape[:2], c.matrix.shape[1]))
    weight_grad = hlo.dot_general(grad, c.matrix, ([0, 3], [0, 1]), ([1], [2]), precision)
    matrix_grad = hlo.dot_general(grad, c.weight, ([2], [1]), ([1], [0]), precision)
    samples_grad = c.as_samples(wide(hlo.movedim(matrix_grad, 0, 2)))
    x_grad, pulls = c.sampler.gradients(c.masked(samples_grad))
    by_tap = (pulls[0].shape[0], weight.shape[2] * weight.shape[3], c.matrix.shape[1])
    offset_grad = hlo.stack([hlo.reshape(pull, by_tap) for pull in pulls], 2)
    grads = [x_grad, weight_grad, offset_grad, hlo.sum(samples_grad * c.samples, [2])]
    return [hlo.reshape(part, type_.shape) for part, type_ in zip(grads, b.results, strict=False)]
