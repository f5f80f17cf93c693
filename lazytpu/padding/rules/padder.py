"""Emits a module's instructions again, on padded values."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lazytpu.hlo.value import Value
from lazytpu.ir.instructions import CONTROL_FLOW, Block, Id, Instruction, Module
from lazytpu.ir.types import TensorType
from lazytpu.padding.dims import Dims, NeedsExactError, variables_in
from lazytpu.padding.rules.axes import Axes

Rule = Callable[..., Value | Sequence[Value]]
"""It gets the padder, the instruction, its padded operands, and its attributes as keywords."""

rules: dict[str, Rule] = {}


def pads(*names: str) -> Callable[[Rule], Rule]:
    """Registers how these ops are padded.

    A rule must be right for every size that makes the instruction valid, given only which of its
    dimensions are fixed and which are the same variable.
    """

    def register(rule: Rule) -> Rule:
        rules.update(dict.fromkeys(names, rule))
        return rule

    return register


class Padder:
    def __init__(self, axes: Axes, module: Module, table: Callable[..., Value]) -> None:
        """`table(elements, type_)` gives a constant of several elements that is an input."""
        self.axes, self.b, self.module, self.table = axes, axes.b, module, table
        self._values: dict[Id, Value] = {}

    def dims(self, id_: Id) -> Dims:
        return self.module.types[id_].shape

    def type_of(self, id_: Id) -> TensorType:
        shape, dtype = self.module.types[id_]
        return TensorType(self.axes.extents(shape), dtype)

    def require_fixed(self, x: Instruction, *groups: Iterable[Any]) -> None:
        if variables := variables_in(*groups):
            raise NeedsExactError(x.name, variables)

    def run(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        values = self._values
        values.update(zip(block.arguments, arguments, strict=True))
        for x in block.instructions:
            operands = [values[id_] for id_ in x.operands]
            made = rules.get(x.name, unchanged)(self, x, *operands, **x.attributes)
            values.update(zip(x.results, [made] if isinstance(made, Value) else made, strict=True))
        return [values[id_] for id_ in block.results]

    def region(self, x: Instruction, block: Block, captures: bool = False) -> Block:
        if not captures:
            self.require_closed(x, block)
        types = [self.type_of(id_) for id_ in block.arguments]
        return self.b.region(types, lambda *values: self.run(block, values), captures)

    def require_closed(self, x: Instruction, block: Block) -> None:
        """A region that cannot use values from outside cannot have a constant that changes."""
        self.require_fixed(x, *(inner.attributes.values() for inner in block.walk()))


def unchanged(p: Padder, x: Instruction, *operands: Value, **attributes: Any) -> Sequence[Value]:
    """The op as it is. That is all that an elementwise op needs."""
    types = [p.type_of(id_) for id_ in x.results]
    if len(types) == 1 and not (x.regions or x.has_effect):
        return [p.b.emit(x.name, operands, types[0], **attributes)]
    regions = [p.region(x, region, x.name in CONTROL_FLOW) for region in x.regions]
    return p.b.add(x.name, operands, types, regions, x.has_effect, **attributes)
