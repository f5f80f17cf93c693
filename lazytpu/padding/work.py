"""Estimates a program's work as a polynomial in its variable sizes."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lazytpu.ir.instructions import CONSTANT, Instruction, Module
from lazytpu.padding.dims import Dims, Factoring, Variable, variables_in

FUSED_AWAY = {
    CONSTANT,
    "stablehlo.broadcast_in_dim",
    "stablehlo.iota",
    "stablehlo.reshape",
    "stablehlo.slice",
}
_PRODUCTS = ("stablehlo.dot_general", "stablehlo.convolution")


class Speeds(NamedTuple):
    """Rough and fixed. Measured times would make a second run choose other programs."""

    elements_per_second: float
    flops_per_second: float
    compile_seconds_per_instruction: float
    lanes: int = 8
    """What should divide a large bound."""


SPEEDS = {
    "cpu": Speeds(3e9, 8e10, 5e-4),
    "cuda": Speeds(3e11, 3e13, 2e-3),
    "tpu": Speeds(2e11, 5e13, 5e-3, lanes=128),
}
_LEAST_COMPILE_INSTRUCTIONS = 100


class Work:
    def __init__(
        self, modules: Iterable[tuple[Module, int]], factoring: Factoring, speeds: Speeds
    ) -> None:
        """Each module comes with how often it occurs."""
        self._factoring, self._terms = factoring, Counter[tuple[Variable, ...]]()
        self.speeds = speeds
        instructions = _LEAST_COMPILE_INSTRUCTIONS
        for module, count in modules:
            for x in module.walk():
                instructions += count
                is_product = x.name in _PRODUCTS
                if is_product:
                    self._add(_multiplies(module, x), 2 * count / speeds.flops_per_second)
                if x.name not in FUSED_AWAY:
                    for id_ in (*x.results, *(x.operands if is_product else ())):
                        self._add(module.types[id_].shape, count / speeds.elements_per_second)
        self.compile_seconds = instructions * speeds.compile_seconds_per_instruction

    def _add(self, dims: Dims, seconds: float) -> None:
        factors = self._factoring.factors(*dims)
        fixed = math.prod(factor for factor in factors if isinstance(factor, int))
        self._terms[tuple(variables_in(factors))] += seconds * fixed  # type: ignore[assignment]

    def seconds(self, sizes: Mapping[Variable, int]) -> float:
        size = sizes.__getitem__
        return sum(each * math.prod(map(size, term)) for term, each in self._terms.items())


def _multiplies(module: Module, x: Instruction) -> Dims:
    left, right, result = (module.types[id_].shape for id_ in (*x.operands, *x.results))
    if x.name == "stablehlo.convolution":
        return (*result, *right[:-1])
    return (*result, *(left[dim] for dim in x.attributes["contract"][0]))
