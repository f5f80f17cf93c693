"""Changes in what the same calls are given: shapes, dtypes, layouts and arguments."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from lazytpu.diagnostics.printing import arguments_of, constant_text, op_name
from lazytpu.diagnostics.recompiles.causes import Change
from lazytpu.diagnostics.recompiles.outlines import Outline, Pairs
from lazytpu.ir import Node, NumberRef, OperandRef, TensorType, locations, primitives
from lazytpu.ir.op import substitute
from lazytpu.ir.source import RawSource
from lazytpu.padding.notes import shape_text


def changed_calls(old: Outline, new: Outline, pairs: Pairs) -> Iterator[tuple[int, Change]]:
    """The changed inputs, and the first call that changed before any did, each with its place."""
    paired = {b.value for _, b in pairs}
    inputs: dict[int, Change] = {}
    first = None
    for a, b in pairs:
        if b.value not in new.live:
            continue
        for x, y in zip(a.operands, b.operands, strict=False):
            before, after = old.chain(x), new.chain(y)
            if after[0].op.target != primitives.INPUT or len(a.operands) != len(b.operands):
                continue
            # On a first step, what is now an input may still have been pending.
            was = old.recording.type_of(before[1].operands[0] if before[1:] else x)
            now = after[0].op.results[0].type
            if was != now:
                change = retyped(f"an input of {op_name(b.op)}", was, now, after[0].source)
                inputs.setdefault(after[0].value, change)
        if first is None and not inputs and a.op is not b.op:
            first = _call(a, b, old, new, paired)
            if first is not None:
                yield b.value, first
    for kinds in (("shape", "growth"), ("dtype",)):
        alike = [item for item in inputs.items() if item[1].kind in kinds]
        if alike:
            value, change = alike[0]
            more = f" ({locations.counted(len(alike) - 1, 'other input')} changed too)"
            yield value, dataclasses.replace(change, text=change.text + more * (len(alike) > 1))


def retyped(what: str, was: TensorType, now: TensorType, source: RawSource | None) -> Change:
    if was.shape == now.shape:
        return Change("dtype", f"{what} was {_dtype(was)} and is now {_dtype(now)}", source)
    steps = [b - a for a, b in zip(was.shape, now.shape, strict=False)]
    grew = len(was.shape) == len(now.shape) and set(steps) <= {0, 1}
    texts = [shape_text(t.shape) + f" {_dtype(t)}" * (was.dtype != now.dtype) for t in (was, now)]
    return Change(
        "growth" if grew else "shape", f"{what} was {texts[0]} and is now {texts[1]}", source
    )


def _dtype(type_: TensorType) -> str:
    return str(type_.dtype).removeprefix("torch.")


def restrided(a: Node, b: Node, user: Node) -> Change | None:
    if a.op.target != primitives.INPUT or b.op.target != primitives.INPUT:
        return None
    was, now = a.op.results[0], b.op.results[0]
    if was.type != now.type or was.strides == now.strides:
        return None
    text = f"an input of {op_name(user.op)} had strides {was.strides} and now has {now.strides}"
    return Change("layout", text, b.source)


def _call(a: Node, b: Node, old: Outline, new: Outline, paired: set[int]) -> Change | None:
    """Why two calls from one place have different signatures."""
    name = op_name(b.op)
    if len(a.operands) != len(b.operands):
        text = f"{name} took {locations.counted(len(a.operands), 'tensor')} and now takes"
        return Change("loop", f"{text} {len(b.operands)}", b.source)
    for index, (was, now) in enumerate(zip(a.op.operands, b.op.operands, strict=True)):
        if was != now:
            chain = new.chain(b.operands[index])
            if chain[0].op.target != primitives.INPUT and chain[0].value not in paired:
                return None  # it comes from an op that is new, and that is the cause
            what = "a view passed to" if chain[-1].op.target == primitives.VIEW else "an operand of"
            return retyped(f"{what} {name}", was, now, chain[-1].source or b.source)
    for (argument, x, _), (_, y, _) in zip(arguments_of(a.op), arguments_of(b.op), strict=False):
        texts = _argument(x, a), _argument(y, b)
        moves = isinstance(x, NumberRef) and isinstance(y, NumberRef)
        if moves and type(a.numbers[x.index]) is type(b.numbers[y.index]):
            if b.op.specializes and texts[0] != texts[1]:  # its decomposition took another branch
                text = f"{name} had {argument}={texts[0]} and now has {argument}={texts[1]}"
                return Change("fixed number", text, b.source)
            continue
        if texts[0] != texts[1] and (moves or _argument(x) != _argument(y)):
            if a.op.results and b.op.results and a.op.results[0].type != b.op.results[0].type:
                was, now = a.op.results[0].type, b.op.results[0].type
                return retyped(f"the result of {name}", was, now, b.source)
            text = f"{name} had {argument}={texts[0]} and now has {argument}={texts[1]}"
            return Change("dtype" if moves else "argument", text, b.source)
    if a.op.precision != b.op.precision:
        text = f"the float32 precision of {name} was {a.op.precision} and is now {b.op.precision}"
        return Change("setting", text, b.source)
    if a.op.default_dtype != b.op.default_dtype:
        text = f"the default dtype was {a.op.default_dtype} and is now {b.op.default_dtype}"
        return Change("setting", text, b.source)
    for x, y in zip(a.operands, b.operands, strict=True):
        if change := restrided(old.chain(x)[0], new.chain(y)[0], b):
            return change
    return None


def _argument(template: Any, node: Node | None = None) -> str:
    """An argument's text. Without the node, the numbers that may change are left out."""

    def fill(leaf: Any) -> str:
        if isinstance(leaf, NumberRef):
            return constant_text(node.numbers[leaf.index]) if node else "number"
        return "a tensor" if isinstance(leaf, OperandRef) else constant_text(leaf)

    return str(substitute(template, fill)).replace("'", "")
