"""Foresees which axes of the mesh Shardy will split each dimension along.

XLA cannot partition a kernel, so a kernel must be told. A wrong guess only moves data needlessly.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from lazytpu.ir import attention
from lazytpu.ir.instructions import FENCE, Id, Instruction, Module

Dim = tuple[Id, int]


class Splits:
    """Dimensions that an op lines up are one class, which has the axes of all that are marked."""

    def __init__(self, module: Module) -> None:
        self._types, self._parents = module.types, dict[Dim, Dim]()
        marks = list(module.argument_shardings.items())
        uniform = set[Id]()  # unrelated tensors of one shape share these
        for x in module.walk():
            if not any(self._types[operand].shape for operand in x.operands) and not x.regions:
                uniform.update(x.results)
            for first, second in self._lined_up(x):
                if first[0] not in uniform and self._types[first[0]].shape[first[1]] > 1:
                    self._parents[self._root(first)] = self._root(second)
            if x.name == "sdy.sharding_constraint":
                marks.append((x.results[0], x.attributes["sharding"]))
        self._axes: dict[Dim, dict[str, None]] = defaultdict(dict)
        for value, sharding in sorted(marks, key=lambda mark: mark[1].yields):
            for dim, axes in enumerate(sharding.spec):
                self._axes[self._root((value, dim))] |= dict.fromkeys(axes)

    def axes_of(self, value: Id, dim: int) -> list[str]:
        return list(self._axes[self._root((value, dim))])

    def _root(self, dim: Dim) -> Dim:
        while (parent := self._parents.get(dim, dim)) != dim:
            self._parents[dim] = self._parents.get(parent, parent)
            dim = parent
        return dim

    def _lined_up(self, x: Instruction) -> Iterator[tuple[Dim, Dim]]:
        given, name = x.attributes, x.name.removeprefix("stablehlo.")
        if x.name == FENCE or name in ("while", "case"):
            ends = [x.operands] * (name != "case") + [region.arguments for region in x.regions]
            ends += [region.results for region in x.regions[name == "while" :]]
            for values in ends:
                for value, result in zip(values, x.results, strict=False):
                    yield from self._alike(value, result)
        elif x.name == attention.ATTENTION:
            for result in x.results:
                yield from _paired(x.operands[0], (0, 1), result, (0, 1))
            for operand in x.operands[1:3]:
                yield from _paired(x.operands[0], (0, 1), operand, (0, 1))
        elif name == "broadcast_in_dim":
            yield from _paired(x.operands[0], itertools.count(), x.results[0], given["dims"])
        elif name == "transpose":
            yield from _paired(x.operands[0], given["dims"], x.results[0], itertools.count())
        elif name == "reshape":
            before, after = map(self._outermost, (x.operands[0], x.results[0]))
            yield from ((before[step], after[step]) for step in sorted(before.keys() & after))
        elif name == "reduce":
            kept = self._others(x.operands[0], given["dims"])
            yield from _paired(x.operands[0], kept, x.results[0], itertools.count())
        elif name == "dot_general":
            batch, contract = given["batch"], given["contract"]
            places = itertools.count(len(batch[0]))
            for side, value in enumerate(x.operands):
                yield from _paired(value, batch[side], x.results[0], itertools.count())
                free = self._others(value, (*batch[side], *contract[side]))
                yield from _paired(value, free, x.results[0], places)
        elif name == "gather":
            kept = self._others(x.results[0], given.get("window_dims", ()))
            yield from _paired(x.results[0], kept, x.operands[1], itertools.count())
        elif name == "convolution":
            yield (x.operands[0], 0), (x.results[0], 0)
        else:
            for operand, result in itertools.product(x.operands, x.results):
                yield from self._alike(operand, result)

    def _alike(self, first: Id, second: Id) -> Iterator[tuple[Dim, Dim]]:
        ranks = {len(self._types[value].shape) for value in (first, second)}
        if len(ranks) == 1:
            dims = range(ranks.pop())
            yield from _paired(first, dims, second, dims)

    def _others(self, value: Id, dims: Sequence[int]) -> list[int]:
        return [dim for dim in range(len(self._types[value].shape)) if dim not in dims]

    def _outermost(self, value: Id) -> dict[int, Dim]:
        """Each dimension, by how many elements those before it have."""
        steps = itertools.accumulate(shape := self._types[value].shape, operator.mul, initial=1)
        pairs = enumerate(zip(shape, steps, strict=False))
        return {step: (value, dim) for dim, (size, step) in pairs if size > 1}


def _paired(
    first: Id, dims: Iterable[int], second: Id, places: Iterable[int]
) -> list[tuple[Dim, Dim]]:
    return [((first, dim), (second, place)) for dim, place in zip(dims, places, strict=False)]
