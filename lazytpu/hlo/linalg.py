"""The matrix and Fourier ops that every XLA back end expands by itself, with no LAPACK."""

from lazytpu.hlo.value import Value
from lazytpu.ir import TensorType


def cholesky(a: Value) -> Value:
    """The lower factor. What lies above its diagonal is not defined, and failure gives NaN."""
    return a.builder.emit("stablehlo.cholesky", [a], a.type)


def triangular_solve(a: Value, rhs: Value, lower: bool, unit: bool) -> Value:
    """Solves `a @ x = rhs`. Their batch dimensions are equal."""
    return a.builder.emit("stablehlo.triangular_solve", [a, rhs], rhs.type, lower=lower, unit=unit)


def fft(x: Value, kind: str, length: int) -> Value:
    """`FFT`, `IFFT`, `RFFT` or `IRFFT` of the last dimension. The inverses divide by `length`."""
    size = length // 2 + 1 if kind == "RFFT" else length
    dtype = x.dtype.to_real() if kind == "IRFFT" else x.dtype.to_complex()
    result = TensorType((*x.shape[:-1], size), dtype)
    return x.builder.emit("stablehlo.fft", [x], result, kind=kind, length=length)
