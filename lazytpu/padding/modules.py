"""Turns a module with symbolic sizes into what the padding rules take: one with variables."""

from collections.abc import Callable, Mapping
from typing import Any

from lazytpu.ir import dtypes, sizes
from lazytpu.ir.instructions import CONSTANT, Block, Instruction, Module
from lazytpu.ir.op import substitute
from lazytpu.ir.types import TensorType
from lazytpu.padding.dims import Variable

#: The attributes that may hold variables. All others are pinned.
_MAY_VARY = {
    CONSTANT: ("elements",),
    "stablehlo.pad": ("low", "between"),
    "stablehlo.slice": ("starts", "steps"),
}
#: Attributes that follow from the result's shape, and so are left out.
_IMPLIED = {"chlo.top_k": "k", "stablehlo.pad": "high", "stablehlo.slice": "limits"}
#: Windows that are as long as their operand: a running reduction's, and one that fits once.
RUNNING, WHOLE = 0, -1


def with_variables(module: Module, variable: Callable[[Any], Any]) -> Module:
    """`variable` gives a size's `Variable`, or its value if it is fixed. Dead code is dropped."""
    used: set[int] = set()

    def convert(block: Block) -> Block:
        used.update(block.arguments, block.results)
        kept = []
        for x in reversed(block.instructions):
            if x.has_effect or not used.isdisjoint(x.results):
                used.update(x.operands, x.results)
                regions, given = tuple(map(convert, x.regions)), _attributes(module, x, variable)
                kept.append(x._replace(attributes=given, regions=regions))
        return block._replace(instructions=kept[::-1])

    def dimension(size: Any) -> Any:
        """An empty one stays empty, so that the rules can take a variable to be positive."""
        return variable(size) if size else 0

    main = convert(module.main)
    types = [
        TensorType(tuple(map(dimension, shape)) if id_ in used else (), dtype)
        for id_, (shape, dtype) in enumerate(module.types)
    ]
    return Module(main, types)


def _attributes(module: Module, x: Instruction, variable: Callable[[Any], Any]) -> dict[str, Any]:
    given = {key: value for key, value in x.attributes.items() if key != _IMPLIED.get(x.name)}
    if x.name == "stablehlo.convolution":
        given["padding"] = tuple(low for low, _ in given["padding"])
    elif x.name == "stablehlo.reduce_window":
        given |= _windows(module.types[x.operands[0]].shape, given)
    for key, value in given.items():
        given[key] = substitute(
            value, variable if key in _MAY_VARY.get(x.name, ()) else sizes.pinned
        )
        if isinstance(value, str) and sizes.PLACEHOLDER.search(value):
            raise TypeError(f"a size is formatted into the {key} of {x.name}")
    if x.name == CONSTANT and not isinstance(number := given["elements"], bytes | Variable):
        dtype = module.types[x.results[0]].dtype
        given["elements"] = dtypes.scalar_bytes(repr(number), number, dtype)
    return given


def _windows(shape: tuple[int, ...], given: Mapping[str, Any]) -> dict[str, Any]:
    """With only the low padding, since the high one follows from the result's shape."""

    def normal(
        size: int, window: int, padding: tuple[int, int], stride: int, dilation: int
    ) -> tuple[int, int, int]:
        if sizes.same(size, window) and size and not sizes.is_one(size) and dilation == 1:
            if sizes.same(padding, (0, 0)):
                return WHOLE, 0, 1
            if sizes.same(padding, (size - 1, 0)) and stride == 1:
                return RUNNING, 0, 1
        return window, padding[0], stride

    names = ("window", "padding", "strides")
    rows = map(normal, shape, *(given[name] for name in names), given["dilations"])
    return dict(zip(names, zip(*rows, strict=True), strict=False))
