"""Attention as one call of a platform's kernel, and which calls each kernel takes."""

import functools
import importlib.util
from collections.abc import Callable

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import TensorType
from lazytpu.ir.attention import ATTENTION, EVERYTHING, Kernel, refused
from lazytpu.ir.numbers import Number
from lazytpu.ir.sizes import is_one, pinned
from lazytpu.lowering.math.attention import Attention, Saved, Span

_HALVES = (torch.bfloat16, torch.float16)
#: With fewer queries or keys, most of a GPU kernel's block would be empty.
_SHORTEST_ON_A_GPU = 64
#: cuDNN takes segments only as a matrix for each row of the batch. This bounds its elements.
_LARGEST_BIAS = 8192**2
_LARGEST_GRID = 2**16 - 1

#: For each value of `LAZYTPU_ATTENTION` and each platform, the kernels to try in turn.
CANDIDATES: dict[str, dict[str, tuple[str, ...]]] = {
    "auto": {"cuda": ("cudnn", "triton", "cudnn with a bias"), "tpu": ("splash",)},
    "pallas": {"cuda": ("triton",), "tpu": ("splash",), "cpu": ("splash",)},
    "tiles": {},
}


def _hides_only_keys(mask: Value) -> bool:
    return mask.dtype == torch.bool and is_one(mask.shape[1]) and is_one(mask.shape[2])


def _fills_gpu_blocks(a: Attention) -> bool:
    is_long_enough = a.q.shape[2] >= _SHORTEST_ON_A_GPU and a.k.shape[2] >= _SHORTEST_ON_A_GPU
    return is_long_enough and a.q.shape[0] <= _LARGEST_GRID


def _cudnn_with_bias(a: Attention, is_long: bool) -> bool:
    (queries, width), keys = a.q.shape[2:], a.k.shape[2]
    return (
        a.q.dtype in _HALVES
        and _fills_gpu_blocks(a)
        and width == a.v.shape[3] <= 128
        and width % 8 == 0
        and a.dropout is None
        and (a.mask is None or a.mask.dtype == torch.bool)
        and (_is_plain(a) or queries * keys <= _LARGEST_BIAS)
    )


def _is_plain(a: Attention) -> bool:
    """Whether cuDNN needs no bias. It was not made for causal masks that are not square."""
    is_sliding = a.window[1] == 0 and a.q.shape[2] == a.k.shape[2]
    has_tensors = any(x is not None for x in (a.mask, a.segments, a.diagonal))
    return not has_tensors and (a.window == EVERYTHING or is_sliding)


@functools.cache
def _has_triton() -> bool:
    """Newer releases of JAX have dropped this back end of Pallas."""
    return importlib.util.find_spec("jax._src.pallas.triton") is not None


def _triton(a: Attention, is_long: bool) -> bool:
    has_dtype = a.q.dtype in _HALVES or (a.q.dtype == torch.float32 and is_long)
    fits = a.q.shape[3] <= 256 and a.v.shape[3] <= 256
    return has_dtype and fits and _fills_gpu_blocks(a) and _has_triton()


def _splash(a: Attention, is_long: bool) -> bool:
    return (
        is_long
        and a.q.dtype in (torch.bfloat16, torch.float32)
        and a.q.shape[3] <= 256
        and a.v.shape[3] <= 256
        and a.dropout is None
        and (a.mask is None or _hides_only_keys(a.mask))
    )


_TAKES: dict[str, Callable[[Attention, bool], bool]] = {
    "cudnn": lambda a, is_long: _is_plain(a) and _cudnn_with_bias(a, is_long),
    "cudnn with a bias": _cudnn_with_bias,
    "triton": _triton,
    "splash": _splash,
}


def choose(
    a: Attention, setting: str, platform: str, chip: str, is_long: bool, total_learns: bool
) -> Kernel | None:
    """`total_learns` says whether the softmax's denominator has a gradient."""
    for name in CANDIDATES[setting].get(platform, ()):
        if (name == "triton" or not total_learns) and _TAKES[name](a, is_long):
            dtype = str(a.q.dtype).removeprefix("torch.")
            kernel = Kernel(name, platform, chip, dtype, pinned(a.q.shape[3]))
            if kernel not in refused:
                return kernel
    return None


class InKernel:
    def __init__(self, a: Attention, kernel: Kernel, heads_inside: bool) -> None:
        """With `heads_inside`, the tensors around the call are (batch, position, head, feature)."""
        self.a, self.b, self.kernel, self.heads_inside = a, a.q.builder, kernel, heads_inside
        self.operands = {"q": a.q, "k": a.k, "v": a.v} | self._masks() | self._dropout()
        self.scale = Number.of(a.scale).specialize()
        if not self.scale.is_constant:  # a kernel has its scale built in
            self.operands["q"] = self._scaled(a.q)

    def forward(self) -> Saved:
        q, rows = self.a.q, TensorType(self.a.q.shape[:3], torch.float32)
        out = TensorType((*rows.shape, self.a.v.shape[3]), q.dtype)
        return Saved(*self._call(self.operands, [out, rows, rows]))

    def backward(
        self, grad: Value, saved: Saved, total_grad: Value | None, mask_learns: bool
    ) -> list[Value]:
        a = self.a
        operands = self.operands | saved._asdict() | {"grad": grad}
        operands |= {} if total_grad is None else {"total_grad": total_grad}
        q_grad, *others = self._call(operands, [x.type for x in (a.q, a.k, a.v)])
        return [q_grad if self.scale.is_constant else self._scaled(q_grad), *others]

    def _scaled(self, x: Value) -> Value:
        return (x.to(self.a.dtype) * self.scale).to(x.dtype)

    def _masks(self) -> dict[str, Value]:
        """A mask of keys becomes segments, so that the kernel skips the blocks that it hides."""
        a, found = self.a, {}
        (batch, _, queries, _), keys = a.q.shape, a.k.shape[2]
        segments: tuple[Value | int, Value | int] | None = a.segments
        if a.mask is not None and _hides_only_keys(a.mask):
            q_segments, k_segments = segments or (0, self.b.constant(0, torch.int32))
            is_seen = hlo.reshape(a.mask, (a.mask.shape[0], a.mask.shape[3]))
            segments = q_segments, hlo.where(is_seen, k_segments, -1)
        elif a.mask is not None:
            found["mask"] = a.mask
        if segments is not None:
            found["q_segments"] = self.b.full((batch, queries), segments[0], torch.int32)
            found["k_segments"] = self.b.full((batch, keys), segments[1], torch.int32)
        if a.diagonal is not None:
            found["diagonal"] = self.b.full((batch, queries), a.diagonal, torch.int32)
        return found

    def _dropout(self) -> dict[str, Value]:
        a, b = self.a, self.b
        if a.dropout is None:
            return {}
        starts = a.stream_positions(Span(b.iota((a.q.shape[2],), 0)))
        rates = [b.value(x, torch.float32) for x in (1 - a.dropout.rate, a.dropout.gain)]
        return {
            "seed": hlo.bitcast(a.dropout.seed, torch.uint32),
            "rates": hlo.stack(rates, 0),
            "low": starts.to(torch.uint32),
            "high": (starts >> 32).to(torch.uint32),
        }

    def _call(self, operands: dict[str, Value], results: list[TensorType]) -> list[Value]:
        return self.b.add(
            ATTENTION,
            list(operands.values()),
            results,
            names=tuple(operands),
            kernel=self.kernel,
            window=self.a.window,
            scale=self.scale.peek() if self.scale.is_constant else 1.0,
            precision=self.a.precision,
            heads_inside=self.heads_inside,
        )
