"""Weight normalization, forward and backward."""

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.arguments import axis
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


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
