"""Lowers a traced body inside a loop or a branch, where errors and random bits need care."""

from collections.abc import Mapping, Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import Function, Node
from lazytpu.ir.numbers import Number
from lazytpu.lowering.context import Context
from lazytpu.lowering.nodes import lower_function, lower_op, numbers_in_body


class Runner:
    """Lowers one op's bodies. Regions carry `failure` as state, and `finish` reports it outside."""

    def __init__(self, b: Context, numbers: Sequence[Number], seed: Value | None = None) -> None:
        """Given an earlier op's `seed`, the bodies repeat that op's random draws."""
        self.b, self._numbers, self._first_check = b, numbers, len(b.checks)
        self._location = b.location
        if seed is None:
            words = b.random_bits(()) if b.op.random else [b.constant(0, torch.uint32)] * 2
            seed = hlo.bitcast(hlo.stack(words, 0), torch.int32)
        self.seed = seed
        #: One more than the index of the first check that has failed, or 0; and its bad value.
        self.no_failure = [b.constant(0, torch.int32), b.constant(0, torch.int64)]

    def run(
        self,
        body: Function,
        inputs: Sequence[Value],
        turn: Operand,
        failure: Sequence[Value],
        keys: Mapping[int, int] | None = None,
    ) -> tuple[list[Value], list[Value]]:
        """The outputs, and the failure so far.

        `keys` maps each random node to the input that holds its key. By default, keys come from
        the seed and `turn`, the number of the iteration.
        """
        b = self.b
        outer = b.op, b.written, b.random_key, b.draws, b.location
        first, reported = len(b.checks), len(b.status)
        key = self._key(turn) if body.draws and not keys else ()
        values = dict(zip(body.inputs, inputs, strict=True))

        def lower(node: Node, operands: list[Value]) -> list[Value]:
            b.location = f"{self._location}/{node.value}"
            if node.op.random and keys:
                b.random_key, b.draws = _words(values[keys[node.value]]), 0
            elif node.op.random:
                b.random_key, b.draws = (key[0] ^ node.numbers[-2], key[1] ^ node.numbers[-1]), 0
            return lower_op(b, node.op, operands, numbers_in_body(node, self._numbers, True))

        outputs = lower_function(body, values, lower)
        b.op, b.written, b.random_key, b.draws, b.location = outer
        status, (which, culprit) = b.status[reported:], failure
        del b.status[reported:]
        for index, (failed, bad) in enumerate(zip(status[::2], status[1::2], strict=True), first):
            is_first = (which == 0) & (failed != 0)
            number = index - self._first_check + 1
            which, culprit = hlo.where(is_first, number, which), hlo.where(is_first, bad, culprit)
        return outputs, [which, culprit]

    def finish(self, failure: Sequence[Value]) -> None:
        which, culprit = failure
        for index in range(len(self.b.checks) - self._first_check):
            self.b.status += [(which == index + 1).to(torch.int64), culprit]

    def _key(self, turn: Operand) -> Sequence[Value]:
        count = self.b.value(turn, torch.uint32)
        return hlo.threefry(_words(self.seed), count, self.b.constant(0, torch.uint32))


def _words(key: Value) -> tuple[Value, Value]:
    first, second = (hlo.select(hlo.bitcast(key, torch.uint32), 0, i) for i in range(2))
    return first, second


def parts(values: Sequence[Value], *counts: int) -> list[list[Value]]:
    """Splits the values into lists of these lengths, and a last one with the rest."""
    rest, found = list(values), []
    for count in counts:
        found.append(rest[:count])
        rest = rest[count:]
    return [*found, rest]
