"""Applies a table of rules to a module, and leaves all other instructions as they are."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from lazytpu.ir import TensorType
from lazytpu.ir.instructions import Block, Id, Instruction, Module


class Rewriter:
    """What a rule can see and add."""

    def __init__(self, module: Module, rules: Mapping[str, "Rule"]) -> None:
        self.types = list(module.types)
        #: The instruction that defines each value so far. Arguments have none.
        self.producers: dict[Id, Instruction] = {}
        self._rules = rules
        self._added: list[Instruction] = []

    def emit(
        self, name: str, operands: list[Id], type_: TensorType, user: Instruction, **attributes: Any
    ) -> Id:
        """Adds an op just before `user`, the instruction being rewritten."""
        self.types.append(type_)
        result = len(self.types) - 1
        self.producers[result] = x = Instruction(name, tuple(operands), (result,), attributes)
        self._added.append(x._replace(location=user.location))
        return result

    def block(self, block: Block) -> Block:
        rules, producers = self._rules, self.producers
        done: list[Instruction] = []
        for x in block.instructions:
            if x.regions:
                x = x._replace(regions=tuple(map(self.block, x.regions)))
            if x.name in rules:
                self._added = done
                x = rules[x.name](self, x)
            done.append(x)
            for result in x.results:
                producers[result] = x
        return block._replace(instructions=done)


Rule = Callable[[Rewriter, Instruction], Instruction]
"""Gives the instruction that defines the same results in the new module."""


def rewrite(module: Module, rules: Mapping[str, Rule]) -> Module:
    rewriter = Rewriter(module, rules)
    main = rewriter.block(module.main)
    return dataclasses.replace(module, main=main, types=rewriter.types)
