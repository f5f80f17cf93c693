"""XLA's ragged product, whose left operand's rows fall into consecutive groups."""

from lazytpu.hlo.contractions import _precision
from lazytpu.hlo.value import Value
from lazytpu.ir import TensorType


def ragged_dot(rows: Value, other: Value, sizes: Value, dim: int, precision: str) -> Value:
    """Sums over `dim` of `other`. The result is unspecified in rows that no group has.

    If `other` has a matrix for each group, a row is multiplied by its group's. If it is one matrix,
    its rows are grouped alike, and each group gives the product `rows.T @ other`.
    """
    if other.rank == 3:
        shape: tuple[int, ...] = rows.shape[0], other.shape[3 - dim]
    else:
        shape = sizes.numel, rows.shape[1], other.shape[1]
    return rows.builder.emit(
        "chlo.ragged_dot",
        [rows, other, sizes],
        TensorType(shape, rows.dtype),
        contract=((other.rank - 2,), (dim,)),
        precision=_precision(rows.dtype, precision),
    )
