"""How an attention kernel is padded: it is told the true lengths, and gets zeros after them."""

from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import attention
from lazytpu.ir.instructions import Instruction
from lazytpu.padding.dims import variables_in
from lazytpu.padding.rules.padder import Padder, pads, unchanged


def _positions(name: str) -> list[int]:
    return [axis for axis, letter in enumerate(attention.AXES[name]) if letter in "qk"]


@pads(attention.ATTENTION)
def kernel(p: Padder, x: Instruction, *operands: Value, names: tuple[str, ...], **rest: Any) -> Any:
    """Rows of the batch do not meet, so the padding among them may hold anything."""
    q, k, v = map(p.dims, x.operands[:3])
    p.require_fixed(x, *((dims[1], dims[3]) for dims in (q, k, v)))
    values = []
    for name, value, dims in zip(names, operands, map(p.dims, x.operands), strict=True):
        axes = _positions(name)
        values.append(p.axes.packed(p.axes.masked(value, dims, axes, 0), dims, axes))
    if variables_in((q[2], k[2])):
        lengths = [p.b.value(p.axes.size(dims[2]), torch.int32) for dims in (q, k)]
        names, values = (*names, "lengths"), [*values, hlo.stack(lengths, 0)]
    results = unchanged(p, x, *values, names=names, **rest)
    described = zip(results, x.results, attention.results_of(names), strict=True)
    return [p.axes.unpacked(y, p.dims(id_), _positions(name)) for y, id_, name in described]
