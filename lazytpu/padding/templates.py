"""What several steps with the same skeletons have in common, and which of their sizes vary.

Sizes that were equal in every sample are one variable, and those that never changed are fixed. A
later step matches only if the same holds for it, so nothing is taken on trust.
"""

import functools
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

from lazytpu.ir.instructions import Module
from lazytpu.padding.dims import Dims, Factoring, Variable, variables_in
from lazytpu.padding.fragments import Fragment
from lazytpu.padding.skeletons import Size

Sample = list[Fragment]
"""Those of one step's nodes, in order."""


class Template:
    def __init__(self, samples: Sequence[Sample], all_but: Container[int] | None = None) -> None:
        """With `all_but`, each other size above 1 is a variable, though it has not changed."""
        variables: dict[tuple[Size, ...], Variable] = {}
        #: For each variable, a group and a position at which it can be read.
        self._sources: list[tuple[int, int]] = []
        #: Nodes that shared a fragment in every sample are a group, and are looked at once.
        self._groups: list[int] = []
        self._leaders: list[int] = []
        self._symbols: list[tuple[Any, ...]] = []
        self._skeletons = []

        def symbol(column: tuple[Size, ...], position: int) -> Any:
            size = column[0]
            is_forced = (
                all_but is not None and type(size) is int and size > 1 and size not in all_but
            )
            if len(set(column)) == 1 and not is_forced:
                return size
            if column not in variables:
                variables[column] = Variable(len(variables))
                self._sources.append((len(self._symbols), position))
            return variables[column]

        known: dict[tuple[int, ...], int] = {}
        for node, fragments in enumerate(zip(*samples, strict=True)):
            self._groups.append(known.setdefault(tuple(map(id, fragments)), len(known)))
            if len(known) > len(self._leaders):
                self._leaders.append(node)
                self._skeletons.append(fragments[0].skeleton)
                columns = zip(*(fragment.sizes for fragment in fragments), strict=True)
                self._symbols.append(tuple([symbol(column, i) for i, column in enumerate(columns)]))
        self._varies = [bool(variables_in(symbols)) for symbols in self._symbols]
        #: Each variable's value in each sample.
        self.history = {variable: column for column, variable in variables.items()}

    def match(self, sample: Sample) -> tuple[Size, ...] | None:
        """The variables' values in a step with the same skeletons, if it has this form."""
        leaders = [sample[node] for node in self._leaders]
        values = [leaders[group].sizes[position] for group, position in self._sources]
        for leader, symbols, varies in zip(leaders, self._symbols, self._varies, strict=True):
            if varies:
                symbols = tuple([values[x.index] if type(x) is Variable else x for x in symbols])
            if leader.sizes != symbols:
                return None
        return tuple(values) if [leaders[group] for group in self._groups] == sample else None

    @functools.cached_property
    def _modules(self) -> list[Module]:
        return [
            *map(lambda skeleton, symbols: skeleton.filled(symbols), self._skeletons, self._symbols)
        ]

    def module(self, node: int) -> Module:
        """That of the node at this position, with variables for its sizes."""
        return self._modules[self._groups[node]]

    def result_dims(self, node: int) -> list[Dims]:
        module = self.module(node)
        return [module.types[id_].shape for id_ in module.main.results]

    def counted_modules(self) -> list[tuple[Module, int]]:
        return [(self._modules[group], count) for group, count in Counter(self._groups).items()]

    @functools.cached_property
    def factoring(self) -> Factoring:
        return Factoring(self._modules)

    @functools.cached_property
    def dimensions(self) -> list[Variable]:
        """The variables that need a bound. A product of others has theirs."""
        found = variables_in(*(type_.shape for module in self._modules for type_ in module.types))
        return [x for x in dict.fromkeys(found) if not self.factoring.is_product(x)]
