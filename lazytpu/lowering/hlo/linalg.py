"""The matrix and Fourier ops that every XLA back end expands by itself, with no LAPACK."""

from lazytpu.ir import TensorType
from lazytpu.lowering.builder import int_array
from lazytpu.lowering.value import Value


def cholesky(a: Value) -> Value:
    """The lower factor. What lies above its diagonal is not defined, and failure gives NaN."""
    return a.builder.generic("stablehlo.cholesky", [a], [a.type], lower="true")[0]


def triangular_solve(a: Value, rhs: Value, lower: bool, unit: bool) -> Value:
    """Solves `a @ x = rhs`. Their batch dimensions are equal."""
    return a.builder.generic(
        "stablehlo.triangular_solve",
        [a, rhs],
        [rhs.type],
        left_side="true",
        lower=str(lower).lower(),
        unit_diagonal=str(unit).lower(),
        transpose_a="#stablehlo<transpose NO_TRANSPOSE>",
    )[0]


def fft(x: Value, kind: str, length: int) -> Value:
    """`FFT`, `IFFT`, `RFFT` or `IRFFT` of the last dimension. The inverses divide by `length`."""
    size = length // 2 + 1 if kind == "RFFT" else length
    dtype = x.dtype.to_real() if kind == "IRFFT" else x.dtype.to_complex()
    return x.builder.generic(
        "stablehlo.fft",
        [x],
        [TensorType((*x.shape[:-1], size), dtype)],
        fft_type=f"#stablehlo<fft_type {kind}>",
        fft_length=int_array([length]),
    )[0]
