"""Keeps scalars from making XLA's compile time grow faster than the program.

XLA fuses the work on a scalar into each kernel that uses it. So a long sum of scalars, such as a
norm of all gradients, is compiled again for each parameter. And kernels that differ only in a
number's position in its pack, as those of like layers do, are compiled apart. Fences hide both.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from lazytpu.ir import TensorType, dtypes
from lazytpu.ir.instructions import CONSTANT, FENCE, Id, Instruction, Module

#: A smaller pack gives few kernels, and its program is left as it is.
_MANY_NUMBERS = 32
#: The most ops that a scalar's users may compile for it, in all.
_MOST_REPEATED = 128
_INDEX = TensorType((), torch.int32)


def keep_out_of_kernels(module: Module) -> Module:
    types = list(module.types)
    instructions = list(_with_chains_cut(module.main.instructions, types))
    packs = {
        x
        for x in module.main.arguments
        if module.labels.get(x) == "numbers" and types[x].numel >= _MANY_NUMBERS
    }
    if packs:
        instructions = list(_with_positions_hidden(instructions, packs, types))
    main = module.main._replace(instructions=instructions)
    return dataclasses.replace(module, main=main, types=types)


def _fresh(types: list[TensorType], type_: TensorType) -> Id:
    types.append(type_)
    return len(types) - 1


def _with_chains_cut(
    instructions: Sequence[Instruction], types: list[TensorType]
) -> Iterator[Instruction]:
    uses: Counter[Id] = Counter()
    for x in reversed(instructions):  # many kernels may share one broadcast
        count = uses[x.results[0]] if x.name == "stablehlo.broadcast_in_dim" else 1
        for operand in set(x.operands):
            uses[operand] += count
    lengths: Counter[Id] = Counter()
    for x in instructions:
        is_scalar = all(types[value].numel == 1 for value in (*x.results, *x.operands))
        if len(x.results) == 1 and is_scalar and not x.regions and x.name != FENCE:
            (result,), length = x.results, 1 + sum(lengths[value] for value in set(x.operands))
            if min(length, uses[result]) > 1 and length * uses[result] > _MOST_REPEATED:
                inner = _fresh(types, types[result])
                yield x._replace(results=(inner,))
                x = Instruction(FENCE, (inner,), (result,), {}, location=x.location)
            else:
                lengths[result] = length
        yield x


def _with_positions_hidden(
    instructions: Sequence[Instruction], packs: set[Id], types: list[TensorType]
) -> Iterator[Instruction]:
    count = max(types[pack].numel for pack in packs)
    known, hidden = (tuple(_fresh(types, _INDEX) for _ in range(count)) for _ in range(2))
    for position, result in enumerate(known):
        elements = dtypes.scalar_bytes(repr(position), position, _INDEX.dtype)
        yield Instruction(CONSTANT, (), (result,), {"elements": elements})
    yield Instruction(FENCE, known, hidden, {})
    for x in instructions:
        if x.name == "stablehlo.slice" and x.operands[0] in packs:
            operands = x.operands[0], hidden[x.attributes["starts"][0]]
            x = Instruction("stablehlo.dynamic_slice", operands, x.results, {})
        yield x
