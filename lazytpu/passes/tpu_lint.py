"""Flags what the TPU compiler is known to refuse or emulate. It is a lint, and compiles nothing."""

from collections.abc import Callable, Sequence

import torch

from lazytpu.ir.instructions import Instruction, Module
from lazytpu.ir.types import TensorType

Types = Sequence[TensorType]
_DOUBLES = {torch.float64, torch.complex128}
#: Despite their names, these two have results of a fixed shape.
_MOVING_WINDOWS = ("stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice")

#: Each gets an instruction, and the types of its operands and results.
_RULES: dict[str, Callable[[Instruction, Types], bool]] = {
    "a custom call, which a TPU may not have": lambda x, _: x.name == "stablehlo.custom_call",
    "a dynamic shape": lambda x, _: (
        x.name.endswith("_dimension_size")
        or ("dynamic" in x.name and x.name not in _MOVING_WINDOWS)
    ),
    "a product of 64-bit integers, which is refused": lambda x, types: (
        x.name in ("stablehlo.dot_general", "stablehlo.convolution")
        and types[0].dtype in (torch.int64, torch.uint64)
    ),
    "a conversion to complex128, which aborts the compiler": lambda x, types: (
        x.name == "stablehlo.convert" and types[-1].dtype == torch.complex128
    ),
}
_EMULATED_DOUBLES = "float64, which is emulated, in a model that has none"
_WIDE_EXTREME = "an all-reduce that finds the maximum or minimum of int64, which is refused"
_REDUCING = ("stablehlo.all_reduce", "stablehlo.reduce_scatter")
#: The partitioner adds an all-reduce to these, if their operands are split.
_REDUCING_ON_A_MESH = (*_REDUCING, "stablehlo.reduce", "stablehlo.scatter")


def _finds_wide_extreme(module: Module, x: Instruction, types: Types) -> bool:
    if x.name not in (_REDUCING_ON_A_MESH if module.mesh else _REDUCING):
        return False
    combination = [y.name for region in x.regions for y in region.walk()]
    combination = combination or [x.attributes.get("applies", "")]
    is_extreme = combination in (["stablehlo.maximum"], ["stablehlo.minimum"])
    return is_extreme and types[0].dtype == torch.int64


def findings(module: Module, model_has_doubles: bool = False) -> list[str]:
    """Each kind once for each op of the user's that has it."""
    found: dict[str, None] = {}
    for outer in module.main.instructions:
        for x in (outer, *(inner for region in outer.regions for inner in region.walk())):
            types = [module.types[id_] for id_ in (*x.operands, *x.results)]
            faults = [fault for fault, applies in _RULES.items() if applies(x, types)]
            if _finds_wide_extreme(module, x, types):
                faults.append(_WIDE_EXTREME)
            if not model_has_doubles and any(type_.dtype in _DOUBLES for type_ in types):
                faults.append(_EMULATED_DOUBLES)
            found.update((f"{outer.location or x.name}: {fault}", None) for fault in faults)
    return list(found)
