"""Which values a CPU kernel may be given in place of the user's.

Many kernels use an integer operand as an address and do not check it. So an integer operand has a
stand-in only if its role is known here. A call with any other is not tried.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lazytpu.ir import Layout
from lazytpu.ir.op import substitute
from lazytpu.record.arguments import by_name
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs

#: The value to try first, and the one to try if the kernel refuses that.
Fills = tuple[float, float]
#: For each operand that lies in another's memory: which that is, and at what offset.
Shared = Mapping[int, tuple[int, int]]

#: A half is a good divisor, probability and sample from [0, 1). As a bool it is True.
_ANY_FRACTION: Fills = (0.5, 0)
_DIVISOR: Fills = (1, 0)
#: If any index or pivot is in range, then the first is.
_FIRST_INDEX: Fills = (0, 0)
_FIRST_PIVOT: Fills = (1, 1)

_DATA = """
    self input tensor tensors src source value values mask weight bias mat mat1 mat2 batch1 batch2
    vec vec1 vec2 elements test_elements boundaries sorted_sequence start end a b inp x x1 x2 rows
    A B LU LU_data LD input2 input3 tau grid theta real imag abs angle mean std p count prob
    running_mean running_var pos_weight noise random_samples grad grad_out grad_output output
"""
#: By name in the schema. Offsets, lengths and workspaces are absent: no constant is valid there.
_INTEGERS: dict[str, Fills] = {
    **dict.fromkeys([*_DATA.split(), "index", "indices", "target", "sorter"], _FIRST_INDEX),
    **dict.fromkeys(["pivots", "LU_pivots"], _FIRST_PIVOT),
    "other": _DIVISOR,
}
#: An extension's kernel may take anything for an address, as `roi_align` does with a float.
_KNOWN_NAMESPACES = ("aten", "prims", "lazytpu")


def exist_for(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> bool:
    """Whether the kernel is safe on stand-ins, and has no reason to refuse their values."""
    if entry.func.namespace not in _KNOWN_NAMESPACES or "_assert" in entry.name:
        return False
    operands = _operands(entry, args, kwargs)
    return all(_fills(entry, name, operand.dtype) for name, operand in operands)


def make(
    entry: DispatchEntry, args: Args, kwargs: Kwargs, shared: Shared, attempt: int
) -> list[torch.Tensor]:
    """A CPU tensor for each `Layout`."""
    operands = list(_operands(entry, args, kwargs))
    places = [shared.get(index, (index, 0)) for index in range(len(operands))]
    sizes: dict[int, int] = {}
    fills: dict[int, float] = {}
    for (name, layout), (owner, offset) in zip(operands, places, strict=True):
        fill = _fills(entry, name, layout.dtype)
        assert fill is not None, f"{entry.name} has no stand-in for {name}"
        fills[owner] = min(fills.get(owner, 1), fill[attempt])
        # Some kernels take an expanded tensor for a dense one.
        sizes[owner] = max(sizes.get(owner, 0), offset + max(layout.extent, layout.type.numel))
    memories = {
        owner: _memory(size, fills[owner], operands[owner][1].dtype)
        for owner, size in sizes.items()
    }
    return [
        memories[owner].as_strided(layout.shape, layout.strides, offset)
        for (_, layout), (owner, offset) in zip(operands, places, strict=True)
    ]


def _memory(size: int, fill: float, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.float4_e2m1fn_x2:  # PyTorch cannot fill it
        return torch.zeros(size, dtype=torch.uint8, device="cpu").view(dtype)
    return torch.full((size,), fill, dtype=dtype, device="cpu")


def _operands(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Iterator[tuple[str, Any]]:
    for name, value in by_name(entry, args, kwargs).items():
        leaves: list[Any] = []
        substitute(value, leaves.append)
        yield from ((name, leaf) for leaf in leaves if isinstance(leaf, Layout | torch.Tensor))


def _fills(entry: DispatchEntry, name: str, dtype: torch.dtype) -> Fills | None:
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return _ANY_FRACTION
    if name in entry.outs or torch.Tag.pointwise in getattr(entry, "functional", entry).func.tags:
        return _DIVISOR
    return _INTEGERS.get(name)
