"""The fused optimizer steps, and the ops behind `GradScaler`. A whole list is one node."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir.numbers import Number, apply
from lazytpu.lowering.context import Context
from lazytpu.lowering.missing_meta import meta_kernel
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

Values = Sequence[Value]
Optional = Value | None


@meta_kernel(
    aten._fused_adam_,
    aten._fused_adamw_,
    aten._fused_sgd_,
    aten._fused_adagrad_,
    aten._amp_foreach_non_finite_check_and_unscale_,
)
def _returns_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _single(x: Value) -> Value:
    if x.numel != 1:
        raise RuntimeError(f"expected a tensor of one element, but got shape {list(x.shape)}")
    return hlo.reshape(x, ())


class _Update:
    """One parameter's step. It computes in `dtype`, and writes nothing after an overflow."""

    def __init__(
        self, b: Context, param: Value, grad: Value, rest: Values, settings: dict[str, Any]
    ) -> None:
        self.b, self.param, self.state = b, param, rest
        self.old = wide(param)
        self.dtype = self.old.dtype
        found_inf, scale = settings["found_inf"], settings["grad_scale"]
        self.skipped = None if found_inf is None else _single(found_inf) == 1
        self.grad = grad.to(self.dtype)
        if scale is not None:
            self.grad = self.grad / self.scalar(scale)
            self.write(grad, self.grad)
        if settings["maximize"]:
            self.grad = -self.grad
        self.lr = self.scalar(settings["lr"])

    def scalar(self, operand: Operand) -> Value:
        return _single(self.b.value(operand, self.dtype))

    def read(self, index: int) -> Value:
        return self.state[index].to(self.dtype)

    def write(self, target: Value, new: Value) -> None:
        new = new.to(target.dtype)
        self.b.write(target, new if self.skipped is None else hlo.where(self.skipped, target, new))

    def decayed_grad(self, decay: Number) -> Value:
        return self.grad + self.old * decay if decay != 0 else self.grad


def _updates(b: Context, lists: Sequence[Values], settings: dict[str, Any]) -> Iterator[_Update]:
    if len({len(tensors) for tensors in lists}) > 1:
        raise RuntimeError("Tensor lists must have the same number of tensors")
    for param, grad, *state in zip(*lists, strict=True):
        if not param.dtype.is_floating_point:
            raise RuntimeError(f"a fused optimizer needs floating-point tensors, not {param.dtype}")
        if grad.shape != param.shape:
            raise RuntimeError(f"a gradient is {grad.type}, but its parameter is {param.type}")
        yield _Update(b, param, grad, state, settings)


def _log(beta: float) -> float:
    return math.log(beta) if beta > 0 else -math.inf


@rule(aten._fused_adam_, aten._fused_adamw_)
def adam(
    b: Context,
    params: Values,
    grads: Values,
    means: Values,
    squares: Values,
    peaks: Values,
    steps: Values,
    **settings: Any,
) -> None:
    beta1, beta2, decay = settings["beta1"], settings["beta2"], settings["weight_decay"]
    decoupled = "adamw" in b.op.name
    lists = [params, grads, steps, means, squares, *([peaks] if settings["amsgrad"] else [])]
    for u in _updates(b, lists, settings):
        grad = u.grad if decoupled else u.decayed_grad(decay)
        mean = u.read(1) + (grad - u.read(1)) * (1 - beta1)
        square = u.read(2) * beta2 + grad * (1 - beta2) * grad
        u.write(u.state[1], mean)
        u.write(u.state[2], square)
        if settings["amsgrad"]:
            square = hlo.maximum(square, u.read(3))
            u.write(u.state[3], square)
        # In float32, `1 - beta ** step` would keep only four digits on the first steps.
        step = u.scalar(u.state[0])
        first, second = (-hlo.expm1(step * apply(_log, beta)) for beta in (beta1, beta2))
        old = u.old * (1 - u.lr * decay) if decoupled else u.old
        spread = hlo.sqrt(square) / hlo.sqrt(second) + settings["eps"]
        u.write(u.param, old - (u.lr / first) * mean / spread)


@rule(aten._fused_sgd_)
def sgd(b: Context, params: Values, grads: Values, velocities: Values, **settings: Any) -> None:
    momentum = settings["momentum"]
    for u in _updates(b, [params, grads, *([velocities] if velocities else [])], settings):
        grad = velocity = u.decayed_grad(settings["weight_decay"])
        if velocities:
            if not settings["is_first_step"]:
                velocity = u.read(0) * momentum + grad * (1 - settings["dampening"])
            u.write(u.state[0], velocity)
            grad = grad + velocity * momentum if settings["nesterov"] else velocity
        u.write(u.param, u.old - u.lr * grad)


@rule(aten._fused_adagrad_)
def adagrad(
    b: Context, params: Values, grads: Values, totals: Values, steps: Values, **settings: Any
) -> None:
    for u in _updates(b, [params, grads, steps, totals], settings):
        grad = u.decayed_grad(settings["weight_decay"])
        total = u.read(1) + grad * grad
        u.write(u.state[1], total)
        lr = u.lr / (1 + (u.scalar(u.state[0]) - 1) * settings["lr_decay"])
        u.write(u.param, u.old - lr * grad / (hlo.sqrt(total) + settings["eps"]))


@rule(aten._amp_foreach_non_finite_check_and_unscale_)
def unscale(b: Context, grads: Values, found_inf: Value, inverse_scale: Value) -> None:
    finite = b.constant(True, torch.bool)
    for grad in grads:
        finite = finite & hlo.all(hlo.is_finite(grad), range(grad.rank))
        b.write(grad, wide(grad) * _single(inverse_scale).to(wide(grad).dtype))
    b.write(found_inf, hlo.where(finite, found_inf, 1))


@rule(aten._amp_update_scale_, moving=("growth_interval",))
def update_scale(
    b: Context,
    scale: Value,
    good_steps: Value,
    found_inf: Value,
    growth: Number,
    backoff: Number,
    interval: Number,
) -> None:
    overflowed, count, old = _single(found_inf) != 0, _single(good_steps) + 1, _single(scale)
    grows = (count == interval) & hlo.is_finite(old * growth)
    b.write(scale, hlo.where(overflowed, old * backoff, hlo.where(grows, old * growth, old)))
    b.write(good_steps, hlo.where(overflowed | (count == interval), 0, count))
