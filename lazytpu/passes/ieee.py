"""Keeps XLA from simplifying arithmetic in ways that hold for real numbers and not for floats.

It would turn NaN times a false mask into 0, and `log(exp(200))` into 200, so that a run which has
diverged looks healthy. Each such rewrite joins an op with the op that made its operand. Rounding
that operand to its own precision changes nothing and fuses freely, and XLA cannot see through it.
"""

import math
from collections.abc import Callable

import torch

from lazytpu.ir.instructions import CONSTANT, Id, Instruction, Module
from lazytpu.passes import float8
from lazytpu.passes.rewriting import Rewriter, Rule, rewrite

_MASK = "a converted mask"
#: XLA moves these out of the way before it looks for a pattern.
_TRANSPARENT = {
    f"stablehlo.{name}"
    for name in ("broadcast_in_dim", "convert", "reshape", "reverse", "slice", "transpose")
}


def _is_mask(r: Rewriter, x: Instruction) -> bool:
    return x.name == "stablehlo.convert" and r.types[x.operands[0]].dtype == torch.bool


def _origin(r: Rewriter, value: Id) -> Instruction | None:
    x = r.producers.get(value)
    while x is not None:
        if x.name == "stablehlo.select" and x.operands[1] == x.operands[2]:
            x = r.producers.get(x.operands[1])
        elif x.name in _TRANSPARENT and not _is_mask(r, x):
            x = r.producers.get(x.operands[0])
        else:
            break
    return x


def _kind(r: Rewriter, value: Id) -> str:
    x = _origin(r, value)
    if x is None:
        return ""
    return _MASK if x.name == "stablehlo.convert" else x.name.removeprefix("stablehlo.")


def _is_square(r: Rewriter, value: Id) -> bool:
    x = _origin(r, value)
    return x is not None and x.name == "stablehlo.multiply" and x.operands[0] == x.operands[1]


def _has_constant(r: Rewriter, x: Instruction | None) -> bool:
    origins = (_origin(r, operand) for operand in (x.operands if x else ()))
    return any(origin and origin.name == CONSTANT for origin in origins)


Test = Callable[[Rewriter, Instruction, Id], bool]
"""Whether XLA would join an instruction with what made this operand of it."""


def _made_by(*kinds: str) -> Test:
    return lambda r, x, operand: _kind(r, operand) in kinds


def _in_sum(r: Rewriter, x: Instruction, operand: Id) -> bool:
    """`(a + 1e10) - 1e10`, where both numbers are built into the program."""
    is_sum = _kind(r, operand) in ("add", "subtract")
    return is_sum and _has_constant(r, x) and _has_constant(r, _origin(r, operand))


def _in_product(r: Rewriter, x: Instruction, operand: Id) -> bool:
    kind = _kind(r, operand)
    if kind in ("exponential", "rsqrt"):
        return all(_kind(r, other) == kind for other in x.operands)
    if kind == "multiply":
        return _has_constant(r, x) and _has_constant(r, _origin(r, operand))
    return kind == _MASK


def _rounded(r: Rewriter, value: Id, user: Instruction) -> Id:
    type_ = r.types[value]
    mantissa = round(-math.log2(torch.finfo(type_.dtype).eps))
    bits = {"exponent_bits": 8 * type_.dtype.itemsize - 1 - mantissa, "mantissa_bits": mantissa}
    return r.emit("stablehlo.reduce_precision", [value], type_, user, **bits)


def _hiding(*tests: Test) -> Rule:
    """The rule for an op, given a test for each of its first operands."""

    def rule(r: Rewriter, x: Instruction) -> Instruction:
        dtype = r.types[x.results[0]].dtype
        for position, test in enumerate(tests if dtype.is_floating_point else ()):
            if test(r, x, x.operands[position]):
                operands = list(x.operands)
                operands[position] = _rounded(r, operands[position], x)
                x = x._replace(operands=tuple(operands))
        return x

    return rule


_RULES = {
    "stablehlo.convert": float8.convert,
    "stablehlo.add": _hiding(_in_sum, _in_sum),
    "stablehlo.subtract": _hiding(_in_sum, _in_sum),
    "stablehlo.multiply": _hiding(_in_product, _in_product),
    "stablehlo.divide": _hiding(
        _made_by("divide"), _made_by("divide", "exponential", "power", "rsqrt", "sqrt")
    ),
    "stablehlo.log": _hiding(_made_by("exponential", "power", "rsqrt", "sqrt")),
    "stablehlo.power": _hiding(_made_by("exponential", "power")),
    "stablehlo.rsqrt": _hiding(_made_by("divide", "power")),
    "stablehlo.sqrt": _hiding(lambda r, x, operand: _is_square(r, operand)),
}


def keep_float_semantics(module: Module) -> Module:
    return rewrite(module, _RULES)
