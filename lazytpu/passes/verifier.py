"""Checks that a module is well formed. Tests run it on all that they lower."""

from collections.abc import Callable, Sequence

import torch

from lazytpu.ir import collectives
from lazytpu.ir.attention import ATTENTION
from lazytpu.ir.instructions import (
    CONSTANT,
    CONTROL_FLOW,
    FENCE,
    FOREIGN,
    PER_DEVICE,
    Block,
    Id,
    Instruction,
    Module,
)
from lazytpu.ir.types import TensorType

Types = Sequence[TensorType]


class MalformedError(Exception):
    """A fault of lazytpu's own, in a rule or a pass."""


def verify(module: Module) -> Module:
    _check_block(module, module.main, set(), set())
    for argument, position in module.donations.items():
        if module.types[argument] != module.types[module.main.results[position]]:
            raise MalformedError(f"%{argument} is donated to a result of another type")
    if len(set(module.donations.values())) < len(module.donations):
        raise MalformedError("two arguments are donated to one result")
    return module


def _check_block(module: Module, block: Block, outside: set[Id], defined: set[Id]) -> None:
    visible = set(outside)

    def define(ids: Sequence[Id]) -> None:
        for id_ in ids:
            if id_ in defined:
                raise MalformedError(f"%{id_} is defined twice")
            defined.add(id_)
        visible.update(ids)

    def use(ids: Sequence[Id], user: str) -> None:
        if missing := [id_ for id_ in ids if id_ not in visible]:
            raise MalformedError(f"{user} uses %{missing[0]}, which is not in scope")

    define(block.arguments)
    for x in block.instructions:
        use(x.operands, x.name)
        for region in x.regions:
            _check_block(module, region, visible if x.name in CONTROL_FLOW else set(), defined)
        operands, results = _types(module, x.operands), _types(module, x.results)
        if not _TYPINGS.get(x.name, _elementwise)(module, x, operands, results):
            shown = (", ".join(map(str, types)) for types in (operands, results))
            raise MalformedError("{} cannot take ({}) and give ({})".format(x.name, *shown))
        if not x.has_effect and any(y.has_effect for body in x.regions for y in body.walk()):
            raise MalformedError(f"{x.name} hides an effect")
        define(x.results)
    use(block.results, "a return")


def _types(module: Module, ids: Sequence[Id]) -> list[TensorType]:
    return [module.types[id_] for id_ in ids]


def _signature(module: Module, block: Block) -> tuple[Types, Types]:
    return _types(module, block.arguments), _types(module, block.results)


def _scalars(types: Types) -> list[TensorType]:
    return [TensorType((), type_.dtype) for type_ in types]


def _elementwise(module: Module, x: Instruction, operands: Types, results: Types) -> bool:
    return len(set(operands)) == len(results) == 1 and operands[0].shape == results[0].shape


def _select(module: Module, x: Instruction, operands: Types, results: Types) -> bool:
    return list(operands) == [TensorType(results[0].shape, torch.bool), results[0], results[0]]


def _broadcast(module: Module, x: Instruction, operands: Types, results: Types) -> bool:
    pairs = zip(operands[0].shape, x.attributes["dims"], strict=True)
    fits = all(size in (1, results[0].shape[dim]) for size, dim in pairs)
    return fits and operands[0].dtype == results[0].dtype


def _slice(module: Module, x: Instruction, operands: Types, results: Types) -> bool:
    bounds = zip(x.attributes["starts"], x.attributes["limits"], operands[0].shape, strict=True)
    return all(0 <= start <= limit <= size for start, limit, size in bounds)


def _concatenate(module: Module, x: Instruction, operands: Types, results: Types) -> bool:
    dim = x.attributes["dim"]
    others = {(t.shape[:dim], t.shape[dim + 1 :], t.dtype) for t in (*operands, *results)}
    return len(others) == 1 and sum(t.shape[dim] for t in operands) == results[0].shape[dim]


def _dot(module: Module, x: Instruction, operands: Types, results: Types) -> bool:
    left, right = (
        [
            operands[side].shape[dim]
            for role in ("batch", "contract")
            for dim in x.attributes[role][side]
        ]
        for side in (0, 1)
    )
    return left == right


def _reduction(module: Module, x: Instruction, operands: Types, results: Types) -> bool:
    starts = list(operands[len(results) :])
    combines = all(_signature(module, body) == (starts * 2, starts) for body in x.regions)
    return combines and starts == _scalars(operands[: len(results)]) == _scalars(results)


def _while(module: Module, x: Instruction, operands: Types, results: Types) -> bool:
    expected = [(operands, [TensorType((), torch.bool)]), (operands, operands)]
    return operands == results and [_signature(module, body) for body in x.regions] == expected


def _keeps_dtype(module: Module, x: Instruction, operands: Types, results: Types) -> bool:
    return operands[0].dtype == results[0].dtype


#: An op that is not here is elementwise. XLA checks the attributes that these leave alone.
_TYPINGS: dict[str, Callable[[Module, Instruction, Types, Types], bool]] = {
    CONSTANT: lambda m, x, a, r: len(x.attributes["elements"]) == r[0].nbytes,
    **{f"stablehlo.{kind}": _keeps_dtype for kind in collectives.KINDS},
    FENCE: lambda m, x, a, r: a == r,
    **dict.fromkeys((ATTENTION, FOREIGN, PER_DEVICE), lambda m, x, a, r: True),
    "chlo.ragged_dot": lambda m, x, a, r: a[0].dtype == a[1].dtype == r[0].dtype,
    "chlo.top_k": _keeps_dtype,
    "stablehlo.bitcast_convert": lambda m, x, a, r: a[0].nbytes == r[0].nbytes,
    "stablehlo.broadcast_in_dim": _broadcast,
    "stablehlo.case": lambda m, x, a, r: all(_signature(m, body) == ([], r) for body in x.regions),
    "stablehlo.concatenate": _concatenate,
    "stablehlo.convolution": lambda m, x, a, r: a[0].dtype == a[1].dtype,
    "stablehlo.custom_call": lambda m, x, a, r: True,
    "stablehlo.dot_general": _dot,
    "stablehlo.dynamic_slice": lambda m, x, a, r: len(a) == 1 + len(r[0].shape),
    "stablehlo.dynamic_update_slice": lambda m, x, a, r: a[0] == r[0] and a[1].dtype == r[0].dtype,
    "stablehlo.fft": lambda m, x, a, r: a[0].shape[:-1] == r[0].shape[:-1],
    "stablehlo.gather": _keeps_dtype,
    "stablehlo.iota": lambda m, x, a, r: x.attributes["dim"] < len(r[0].shape),
    "stablehlo.pad": lambda m, x, a, r: [a[1]] == _scalars(a[:1]) == _scalars(r),
    "stablehlo.reduce": _reduction,
    "stablehlo.reduce_window": _reduction,
    "stablehlo.reshape": lambda m, x, a, r: (a[0].numel, a[0].dtype) == (r[0].numel, r[0].dtype),
    "stablehlo.reverse": lambda m, x, a, r: a == r,
    "stablehlo.scatter": lambda m, x, a, r: a[0] == r[0] and a[2].dtype == r[0].dtype,
    "stablehlo.select": _select,
    "stablehlo.slice": _slice,
    "stablehlo.sort": lambda m, x, a, r: a == r and len({t.shape for t in a}) == 1,
    "stablehlo.transpose": lambda m, x, a, r: (
        r[0] == (tuple(a[0].shape[dim] for dim in x.attributes["dims"]), a[0].dtype)
    ),
    "stablehlo.triangular_solve": lambda m, x, a, r: a[1] == r[0],
    "stablehlo.while": _while,
}
