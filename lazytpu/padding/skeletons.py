"""Splits a module into its sizes, and a skeleton that modules of other sizes share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lazytpu.ir.instructions import CONSTANT, Block, Id, Instruction, Module
from lazytpu.ir.types import TensorType
from lazytpu.lru import LRU

Size = int | bytes
"""A dimension, an attribute that goes with dimensions, or the elements of a constant."""

#: The attributes that count as sizes. All others are part of the skeleton.
_SIZES = {
    CONSTANT: ("elements",),
    "stablehlo.pad": ("low", "between"),
    "stablehlo.slice": ("starts", "steps"),
}
#: In a skeleton, windows that are as long as their operand: a running reduction's, and one that
#: fits once.
RUNNING, WHOLE = 0, -1


@dataclass(frozen=True, eq=False)
class Skeleton:
    """Equal ones are one object. Its values are numbered in order, and it has no dead code."""

    types: tuple[Any, ...]
    """For each value, whether each dimension has elements, and its dtype."""
    main: tuple[Any, ...]

    def filled(self, sizes: Sequence[Any]) -> Module:
        """The module with these in place of its sizes."""
        rest = iter(sizes)
        main = _filled(self.main, rest)
        types = [TensorType(tuple(next(rest) for _ in dims), dtype) for dims, dtype in self.types]
        return Module(main, types)


_interned: LRU[Skeleton] = LRU(capacity=4096)


def split(module: Module) -> tuple[Skeleton, tuple[Size, ...]]:
    numbers: dict[Id, Id] = {}
    sizes: list[Size] = []
    main = _hollowed(module, module.main, numbers, sizes)
    types = [module.types[id_] for id_ in numbers]
    sizes += [size for shape, _ in types for size in shape]
    # A dimension that is empty stays so, which lets a variable be taken for positive.
    key = tuple([(tuple(map(bool, shape)), dtype) for shape, dtype in types]), main
    skeleton = _interned.get(key)
    if skeleton is None:
        _interned.put(key, skeleton := Skeleton(*key))
    return skeleton, tuple(sizes)


def _live(block: Block) -> list[Instruction]:
    needed, kept = set(block.results), []
    for x in reversed(block.instructions):
        if x.has_effect or not needed.isdisjoint(x.results):
            kept.append(x)
            needed.update(x.operands)
            for region in x.regions:
                needed.update(region.results, *(inner.operands for inner in region.walk()))
    return kept[::-1]


def _hollowed(module: Module, block: Block, numbers: dict[Id, Id], sizes: list[Size]) -> Any:
    def define(ids: Sequence[Id]) -> tuple[Id, ...]:
        return tuple([numbers.setdefault(id_, len(numbers)) for id_ in ids])

    arguments, instructions = define(block.arguments), []
    for x in _live(block):
        attributes = dict(
            _NORMAL_FORMS[x.name](module, x) if x.name in _NORMAL_FORMS else x.attributes
        )
        for name in _SIZES.get(x.name, ()):
            held = attributes[name]
            sizes += held if type(held) is tuple else (held,)
            attributes[name] = len(held) if type(held) is tuple else None
        regions = tuple([_hollowed(module, region, numbers, sizes) for region in x.regions])
        fixed = tuple(attributes.items())
        instructions.append(
            (x.name, define(x.operands), define(x.results), fixed, regions, x.has_effect)
        )
    return arguments, tuple(instructions), define(block.results)


def _filled(hollow: Any, sizes: Iterator[Any]) -> Block:
    arguments, hollow_instructions, results = hollow
    instructions = []
    for name, operands, defined, fixed, regions, has_effect in hollow_instructions:
        attributes = dict(fixed)
        for key in _SIZES.get(name, ()):
            count = attributes[key]
            attributes[key] = next(sizes) if count is None else [next(sizes) for _ in range(count)]
        blocks = tuple(_filled(region, sizes) for region in regions)
        instructions.append(
            Instruction(name, operands, defined, attributes, blocks, "", has_effect)
        )
    return Block(arguments, instructions, results)


def _without(name: str) -> Callable[[Module, Instruction], Mapping[str, Any]]:
    return lambda _, x: {key: value for key, value in x.attributes.items() if key != name}


def _broadcast(module: Module, x: Instruction) -> Mapping[str, Any]:
    """A dimension that is stretched from 1 is no size of the operand's."""
    before, after = module.types[x.operands[0]].shape, module.types[x.results[0]].shape
    pairs = zip(before, x.attributes["dims"], strict=True)
    return {**x.attributes, "stretched": tuple([size != after[dim] for size, dim in pairs])}


def _convolution(module: Module, x: Instruction) -> Mapping[str, Any]:
    return {**x.attributes, "padding": tuple(low for low, _ in x.attributes["padding"])}


def _reduce_window(module: Module, x: Instruction) -> Mapping[str, Any]:
    def normal(
        size: int, window: int, padding: tuple[int, int], stride: int, dilation: int
    ) -> tuple[int, int, int]:
        if 1 < size == window and dilation == 1:
            if padding == (0, 0):
                return WHOLE, 0, 1
            if padding == (size - 1, 0) and stride == 1:
                return RUNNING, 0, 1
        return window, padding[0], stride

    given, names = x.attributes, ("window", "padding", "strides")
    shape = module.types[x.operands[0]].shape
    rows = map(normal, shape, *(given[name] for name in names), given["dilations"])
    return {**given, **dict(zip(names, zip(*rows, strict=True), strict=False))}


#: These leave out what follows from the result's shape. It often goes with a size's parity.
_NORMAL_FORMS = {
    "chlo.top_k": _without("k"),
    "stablehlo.broadcast_in_dim": _broadcast,
    "stablehlo.convolution": _convolution,
    "stablehlo.pad": _without("high"),
    "stablehlo.reduce_window": _reduce_window,
    "stablehlo.slice": _without("limits"),
}
