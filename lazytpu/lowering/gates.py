"""Makes a program's in-place updates depend on the checks before them.

Eager PyTorch raises at a bad index, and so makes no later update. Here each update keeps the old
value if an earlier check has failed. The choice is made where the new value is, so that XLA fuses
it into the same kernel and the buffer is still updated in place.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.builder import ids
from lazytpu.hlo.value import Value
from lazytpu.ir import Node, TensorType, collectives
from lazytpu.ir.function import Updates
from lazytpu.ir.instructions import Id, Instruction
from lazytpu.lowering.context import Context

_RESHAPE, _TRANSPOSE = "stablehlo.reshape", "stablehlo.transpose"
_SCATTER, _UPDATE_SLICE = "stablehlo.scatter", "stablehlo.dynamic_update_slice"
_COLLECTIVES = {f"stablehlo.{kind}" for kind in collectives.KINDS}


class Gates:
    """Call `note` with each node's results as they are lowered, and `insert` at the end."""

    def __init__(self, b: Context, updates: Updates) -> None:
        shares = Counter(new for _, new in updates)  # a copy made before any check may share one
        self.b, self._olds = b, {new: old for old, new in updates if shares[new] == 1}
        #: An argument: whether a step that this one depends on has failed.
        self.inherited = b.fresh(TensorType((), torch.bool), "failed")
        #: For each update's value: the old value, and the index of its node's first instruction.
        self._updates: dict[Id, tuple[Value, int]] = {}

    def note(
        self, node: Node, results: list[Value], values: Mapping[int, Value], start: int
    ) -> list[Value]:
        """The node's results, where each update is made by an instruction of its own.

        The node's instructions begin at `start`.
        """
        if self._olds.keys().isdisjoint(node.results):
            return results
        b, checks, own = self.b, set(ids(self.b.status[::2])), set[Id]()
        for instruction in b.instructions[start:]:
            own.update(instruction.results)
            if not checks.isdisjoint(instruction.results):
                own.clear()  # a value made before the node's check is gated after it
        for index, (value, new) in enumerate(zip(node.results, results, strict=True)):
            old = values.get(self._olds.get(value, -1))
            if old is not None and old.type == new.type:
                if new.id not in own or new.id in self._updates:
                    (new,) = b.add(_RESHAPE, [new], [new.type])
                self._updates[new.id] = old, start
                results[index] = self._value(new.id)  # so that no later reshape folds it away
        return results

    def insert(self) -> Value:
        """Rewrites the instructions so far, and gives whether anything has failed by their end."""
        b, checks = self.b, set(ids(self.b.status[::2]))
        instructions = b.restart()
        writes = self._partial_writes(instructions, checks)
        failed = self.inherited
        # Other ranks learn of a failure that may have spoiled what a collective gave them.
        sent, exchanged, ranks = None, None, 0

        def current() -> Value:
            nonlocal failed, sent, exchanged
            if sent is not None:
                failed = exchanged = failed | _in_any_rank(sent, ranks)
                sent = None
            return failed

        for x in instructions:
            b.location = x.location
            gated = [result for result in x.results if result in self._updates]
            if x.results and x.results[0] in writes:
                x = self._without_effect(x, current())
            hidden = {result: b.fresh(b.types[result]) for result in gated}
            made = tuple([hidden[y].id if y in hidden else y for y in x.results])
            b.instructions.append(x._replace(results=made) if hidden else x)
            if x.name in _COLLECTIVES and failed is not exchanged:
                sent, ranks = failed, 1 + max(map(max, x.attributes["groups"]))
            for result, new in hidden.items():
                choice = b.broadcast(current(), new.shape), self._updates[result][0], new
                select = Instruction("stablehlo.select", ids(choice), (result,), {}, (), x.location)
                b.instructions.append(select)
            for result in checks.intersection(x.results):
                failed = failed | (self._value(result) != 0)
        b.location = ""
        return current()

    def _partial_writes(self, instructions: Sequence[Instruction], checks: set[Id]) -> set[Id]:
        """Finds the updates that write a part of the old value, and gates those writes instead.

        A choice between two whole caches would cost a pass over them, and a copy.
        """
        makers: dict[Id, tuple[Instruction, int]] = {}
        found: set[Id] = set()
        last_check = -1
        for position, x in enumerate(instructions):
            for result in x.results:
                makers[result] = x, position
                last_check = position if result in checks else last_check
                if result in self._updates:
                    old, start = self._updates[result]
                    writes = _writes_between(old.id, result, makers, self.b.types)
                    if writes and makers[writes[-1]][1] >= min(start, last_check):
                        found.update(writes)
                        del self._updates[result]
        return found

    def _without_effect(self, write: Instruction, failed: Value) -> Instruction:
        base, second, *rest = map(self._value, write.operands)
        if write.name == _SCATTER:
            second = hlo.where(failed, -1, second)  # XLA drops an index that is out of range
        else:
            if base.rank == 1 and self.b.last_exchanged is not None:  # as a bucket of DDP is
                # XLA's CPU back end rewrites all of the base if this slice has a constant start.
                rest = [hlo.where(failed, 0, rest[0])]
            second = hlo.where(failed, hlo.slice_at(base, rest, second.shape), second)
        return write._replace(operands=ids([base, second, *rest]))

    def _value(self, id_: Id) -> Value:
        return Value(self.b, id_, self.b.types[id_])


def _writes_between(
    old: Id, new: Id, makers: Mapping[Id, tuple[Instruction, int]], types: Sequence[TensorType]
) -> list[Id]:
    """The scatters and slice updates that make `new` of `old`, if nothing else changes it."""
    writes: list[Id] = []
    unmatched: list[tuple[TensorType, tuple[int, ...]]] = []
    while new != old:
        x, _ = makers.get(new, (None, 0))
        if x is None or x.name not in (_SCATTER, _UPDATE_SLICE, _RESHAPE, _TRANSPOSE):
            return []
        if x.name == _TRANSPOSE:
            dims = x.attributes["dims"]
            if unmatched[-1:] == [(types[new], tuple(hlo.inverse_permutation(dims)))]:
                unmatched.pop()
            else:
                unmatched.append((types[x.operands[0]], dims))
        elif x.name != _RESHAPE:
            writes.append(new)
        new = x.operands[0]
    return [] if unmatched else writes


def _in_any_rank(flag: Value, ranks: int) -> Value:
    b, count = flag.builder, hlo.reshape(flag.to(torch.int32), (1,))
    scalars, groups = [TensorType((), torch.int32)] * 2, (tuple(range(ranks)),)
    add = b.region(scalars, lambda x, y: x + y)
    (total,) = b.add("stablehlo.all_reduce", [count], [count.type], [add], True, groups=groups)
    return hlo.reshape(total, ()) != 0
