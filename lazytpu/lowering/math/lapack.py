"""Calls of the LAPACK routines that jaxlib gives XLA's CPU back end, and no other platform has.

The matrices here have one batch dimension and at least one element.
"""

import math

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import TensorType
from lazytpu.ir.sizes import Size, lift

_PREFIXES = {torch.float32: "s", torch.float64: "d", torch.complex64: "c", torch.complex128: "z"}


def serves(platform: str, a: Value, padded_up_to: float = math.inf) -> bool:
    """A call cannot be padded. So a matrix whose sizes change goes to an algorithm in plain ops,
    if its shorter side is within `padded_up_to`. Beyond that, a compile for each size is cheaper.
    """
    if platform != "cpu":
        return False
    return Size not in map(type, a.shape) or lift(min, *a.shape[1:]) > padded_up_to


def _call(
    routine: str, operands: list[Value], results: list[TensorType], **flags: str
) -> list[Value]:
    target = f"lapack_{_PREFIXES[operands[0].dtype]}{routine}_ffi"
    b, letters = operands[0].builder, tuple(flags.items())
    return b.add("stablehlo.custom_call", operands, results, target=target, lapack_flags=letters)


def _info(a: Value) -> TensorType:
    return TensorType(a.shape[:1], torch.int32)


def eigh(a: Value, with_vectors: bool) -> tuple[Value, Value, Value]:
    """The eigenvalues, the eigenvectors and `info`, from the lower triangle."""
    results = [a.type, TensorType(a.shape[:2], a.dtype.to_real()), _info(a)]
    routine, mode = "heevd" if a.dtype.is_complex else "syevd", "V" if with_vectors else "N"
    vectors, values, info = _call(routine, [a], results, mode=mode, uplo="L")
    return values, vectors, info


def svd(a: Value, full: bool, with_vectors: bool) -> tuple[Value, Value, Value, Value]:
    """U, the singular values, the adjoint of V, and `info`."""
    batch, height, width = a.shape
    count, full = min(height, width), full and with_vectors
    results = [
        a.type,
        TensorType((batch, count), a.dtype.to_real()),
        TensorType((batch, height, height if full else count), a.dtype),
        TensorType((batch, width if full else count, width), a.dtype),
        _info(a),
    ]
    mode = "A" if full else "S" if with_vectors else "N"
    _, values, u, vh, info = _call("gesdd", [a], results, mode=mode)
    return u, values, vh, info


def householder(a: Value) -> tuple[Value, Value]:
    """R with the reflectors beneath it, and their scales."""
    scales = TensorType((a.shape[0], min(a.shape[1:])), a.dtype)
    packed, scaled = _call("geqrf", [a], [a.type, scales])
    return packed, scaled


def reflectors_product(packed: Value, scales: Value, columns: int) -> Value:
    """The first columns of Q."""
    packed = hlo.pad_dim(packed, 2, 0, columns - packed.shape[2])
    routine = "ungqr" if packed.dtype.is_complex else "orgqr"
    return _call(routine, [packed, scales], [packed.type])[0]
