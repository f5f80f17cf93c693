"""Estimates the most memory that a step holds at once, as a function of its variable sizes."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from lazytpu.ir import Function, TensorType
from lazytpu.ir.instructions import Module
from lazytpu.ir.primitives import INPUT
from lazytpu.padding.dims import Factoring, Variable, variables_in
from lazytpu.padding.symbolic import SymbolicStep
from lazytpu.padding.work import FUSED_AWAY

Term = tuple[Variable, ...]
"""A product of sizes."""

#: Inside one op, this many values of each size are taken to be alive together.
_TEMPORARIES = 2
#: How many of attention's squares XLA keeps is not known, so there is an estimate for each weight.
WEIGHTS = np.array([1.0, 4.0])


class Memory:
    """Among values of fixed size only inputs count, lest padding's share be underestimated."""

    def __init__(self, function: Function, symbolic: SymbolicStep) -> None:
        end, factoring = len(function.nodes), symbolic.factoring
        last = {x: position for position, node in enumerate(function.nodes) for x in node.operands}
        last |= dict.fromkeys(function.outputs, end)
        changes: dict[Term, list[int]] = defaultdict(lambda: [0] * (end + 2))

        def hold(term: Term, nbytes: int, first: int, final: int) -> None:
            changes[term][first] += nbytes
            changes[term][final + 1] -= nbytes

        inside: dict[int, Counter[Term]] = {}
        for position, node in enumerate(function.nodes):
            module = symbolic.module(position)
            for value, id_ in zip(node.results, module.main.results, strict=False):
                term, nbytes = _size(module.types[id_], factoring)
                if node.op.target == INPUT:
                    hold(term, nbytes, 0, end)
                elif term:
                    hold(term, nbytes, position, last.get(value, position))
            if id(module) not in inside:
                inside[id(module)] = _temporaries(module, factoring)
            for term, nbytes in inside[id(module)].items():
                hold(term, nbytes, position, position)
        self._terms = list(changes)
        self._weights = WEIGHTS[:, None] ** [len(set(x)) < len(x) or len(x) > 2 for x in changes]
        #: For each term and each node, the bytes that one element of the term brings.
        self._held = np.array([*changes.values()], float).reshape(-1, end + 2).cumsum(1)

    def peaks(self, sizes: Mapping[Variable, int]) -> np.ndarray:
        """In bytes, for each of the weights."""
        elements = [math.prod(map(sizes.__getitem__, term)) for term in self._terms]
        return ((self._weights * np.array(elements, float)) @ self._held).max(1)


def _size(type_: TensorType, factoring: Factoring) -> tuple[Term, int]:
    factors = factoring.factors(*type_.shape)
    fixed = math.prod(factor for factor in factors if isinstance(factor, int))
    term = tuple(sorted(variables_in(factors), key=lambda variable: variable.index))
    return term, fixed * type_.dtype.itemsize


def _temporaries(module: Module, factoring: Factoring) -> Counter[Term]:
    found = defaultdict(list)
    for x in module.walk():
        for id_ in () if x.name in FUSED_AWAY else set(x.results) - set(module.main.results):
            term, nbytes = _size(module.types[id_], factoring)
            found[term].append(nbytes)
    return Counter({term: sum(sorted(x)[-_TEMPORARIES:]) for term, x in found.items() if term})
