"""Types an op that recurs with other sizes once, on symbols, and checks guards from then on.

Calls have one *pattern* if they differ only in large sizes and integers, and those are in the same
order. They then have the same miniature too, so the CPU kernel's verdict on it holds for them all.
A call that passes no spec's guards takes the exact way, through `inference.py`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lazytpu.ir import Layout, Op, TensorType, sizes, structure
from lazytpu.ir.op import PyNumber, substitute
from lazytpu.ir.types import strides_in_order
from lazytpu.lowering.nodes import lower_on_trial
from lazytpu.record import arguments
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.signatures import sym_ints, trials
from lazytpu.record.signatures.miniatures import LARGEST_KEPT
from lazytpu.tape.storage import Ref
from lazytpu.tape.tape import state

#: An op whose rule pins its sizes would otherwise get a spec for each.
_MOST_ATTEMPTS = 4
#: Within one step, a pattern must come with this many sizes before a spec is worth its making.
_CALLS_IN_ONE_STEP = 4
_SMALL = frozenset(range(-LARGEST_KEPT, LARGEST_KEPT + 1))


@dataclass
class OpSpec:
    """One op over symbolic sizes."""

    example: Op
    env: sizes.SizeEnv
    evaluate: Callable[[Sequence[int]], Any]
    """From a call's large sizes to the op's parts, or to `None` if a guard fails."""
    needs_trial: bool
    """Whether the CPU kernel may refuse or warn of sizes that the meta kernel accepts."""

    def at(self, inputs: Sequence[int], operands: tuple[TensorType, ...]) -> Op | None:
        if (parts := self.evaluate(inputs)) is None:
            return None
        like, (results, args, kwargs, flat) = self.example, parts
        op = Op(
            like.name,
            like.target,
            operands,
            tuple(itertools.starmap(Layout.get, results)),
            args,
            kwargs,
            like.returns,
            like.writes,
            precision=like.precision,
            default_dtype=like.default_dtype,
            random=like.random,
            can_fail=like.can_fail,
        )
        for validate in like.validators:
            op.validators += (functools.partial(self.env.call_with, inputs, validate),)
        op.split = like.split[0], flat
        return op


@dataclass
class Pattern:
    epoch: object
    """That of the tape on which it was first seen."""
    specs: list[OpSpec] = field(default_factory=list)
    calls: int = 0
    attempts: int = 0

    def op_at(
        self,
        entry: DispatchEntry,
        args: Args,
        kwargs: Kwargs,
        refs: Sequence[Ref],
        inputs: Sequence[int],
    ) -> Op | None:
        for spec in self.specs:
            if (op := spec.at(inputs, tuple([ref[1].type for ref in refs]))) is not None:
                if spec.needs_trial:
                    elements = sum(layout.type.numel for layout in op.results)
                    trials.check(entry, args, kwargs, elements, warns=not state.tape.tracing)
                return op
        return None

    def is_due(self) -> bool:
        """Counts a call that took the exact way, and says whether to make a spec from it."""
        self.calls += 1
        is_later_step = self.epoch is not state.tape.epoch and not state.tape.tracing
        if not (is_later_step or self.calls >= _CALLS_IN_ONE_STEP):
            return False
        self.attempts += 1
        return self.attempts <= _MOST_ATTEMPTS


def pattern_of(entry: DispatchEntry, key: Args, rest: Hashable) -> tuple[Pattern, list[int]]:
    """For a call's key from `arguments.split`: its pattern, and its large sizes in order."""
    flat: list[Any] = []
    kept: list[Any] = [Pattern, rest]
    for item in key:
        if type(item) is Layout:
            flat += item.shape
            kept.append((len(item.shape), item.dtype, item.row_major or _arrangement(item)))
        elif type(item) is tuple:
            flat += item
            kept.append(len(item))
        else:
            flat.append(item)
            kept.append(None)
    large = sorted({abs(x) for x in set(flat).difference(_SMALL) if type(x) is int})
    ranks = dict(zip(large, itertools.count(LARGEST_KEPT + 1)))
    for size in large:
        ranks[-size] = -ranks[size]
    kept += map(ranks.get, flat, flat)
    found = entry.find(pattern := tuple(kept))
    return found or entry.remember(pattern, Pattern(state.tape.epoch)), large


def _arrangement(layout: Layout) -> Hashable:
    """The order of the dimensions, and which are expanded, overlap or leave gaps."""
    found, packed = [], 1
    for dim in reversed(layout.order):
        stride = layout.strides[dim]
        found.append((dim, stride == 0, stride < packed, stride > packed))
        packed = stride * layout.shape[dim] or packed
    return tuple(found)


def generalize(
    entry: DispatchEntry,
    args: Args,
    kwargs: Kwargs,
    numbers: Sequence[PyNumber],
    inputs: Sequence[int],
    exact: Op,
) -> OpSpec | None:
    """The spec of a call whose exact signature is known, if both kernel and rule take symbols."""
    env = sizes.SizeEnv()
    symbols = {size: env.symbol((size,)) for size in inputs}

    def symbolic(size: Any) -> Any:
        if type(size) is not int or abs(size) not in symbols:
            return size
        return symbols[size] if size > 0 else -symbols[-size]

    def typed(x: torch.Tensor) -> TensorType:
        return TensorType(tuple(map(symbolic, x.shape)), x.dtype)

    named = {
        name: value if entry.numeric_by_name[name] else substitute(value, symbolic)
        for name, value in arguments.by_name(entry, args, kwargs).items()
    }
    call = tuple(named.values())[: len(args)], {name: named[name] for name in kwargs}
    operands = tuple(map(typed, arguments.tensors_in(args, *kwargs.values())))
    try:
        shapes = sym_ints.result_shapes(entry, *arguments.map_tensors(typed, *call))
        shapes += [operands[index].shape for index in exact.writes]
        # What the CPU leaves out, such as batch norm's statistics in evaluation, is empty.
        results = tuple(
            x.resized(x.shape if x.shape == (0,) else shape)
            for x, shape in zip(exact.results, shapes, strict=True)
        )
        op = dataclasses.replace(exact, operands=operands, results=results)
        op.args, op.kwargs = arguments.template(entry, *call)
        lower_on_trial(op, numbers, any_size=True)
        elements = sum(x.numel for x in (*operands, *(layout.type for layout in results)))
        needs_trial = trials.depend_on_sizes(entry, args, kwargs, elements)
        layouts = [
            (x.shape, strides_in_order(x.shape, _order(like)), x.dtype)
            for x, like in zip(results, exact.results, strict=True)
        ]
        evaluate = env.compile((layouts, op.args, op.kwargs, structure.split(op)[1]))
    except Exception:
        return None
    spec = OpSpec(op, env, evaluate, needs_trial)
    again = spec.at(inputs, exact.operands)
    has_stale_messages = op.validators and env.has_placeholders
    return spec if again and is_same(again, exact) and not has_stale_messages else None


def _order(layout: Layout) -> list[int]:
    """Of two dimensions with one stride, that of size 1 lies inside the other."""
    return sorted(layout.order, key=lambda dim: (-layout.strides[dim], layout.shape[dim] == 1))


def is_same(op: Op, other: Op) -> bool:
    return (structure.split(op), op.results) == (structure.split(other), other.results)
