"""What a rule can ask for besides StableHLO ops: its result types, error checks, random bits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lazytpu import hlo
from lazytpu.hlo.builder import Builder
from lazytpu.hlo.value import Operand, Scalar, Value
from lazytpu.ir import Op, TensorType, dtypes
from lazytpu.ir.numbers import Number, StepNumbers
from lazytpu.lowering.target import ANY_PLATFORM, Target


@dataclass(frozen=True)
class Check:
    """An error that the device may report. `{}` in the message stands for the bad value."""

    node: int
    op_name: str
    error: type[Exception]
    message: str


class Context(Builder):
    """The `b` that every rule gets."""

    def __init__(self, target: Target = ANY_PLATFORM, any_size: bool = False) -> None:
        super().__init__(any_size)
        self.target, self.platform = target, target.platform
        self.op: Op
        """The signature being lowered."""
        self.node: tuple[int, str] = (0, "")
        """The value and name of the user's op, which may be a decomposition around `op`."""
        self.checks: list[Check] = []
        self.status: list[Value] = []
        """For each check, whether it failed and on what value."""
        self.validators: list[Callable[[StepNumbers], None]] = []
        self.written: list[tuple[Value, Value]] = []
        self.random_key: tuple[Operand, Operand] = (Number.of(0), Number.of(0))
        self.draws = 0
        self.last_exchanged: Value | None = None
        """The result of the latest collective."""

    @property
    def results(self) -> list[TensorType]:
        """What eager PyTorch returns for this call. The rule's results are cast to these dtypes."""
        return [layout.type for layout in self.op.results]

    @property
    def result(self) -> TensorType:
        return self.op.results[0].type

    def check(
        self, bad: Value, error: type[Exception], message: str, values: Value | None = None
    ) -> None:
        """Raises `error` at the next host read if any of `bad` is set. Not for use inside a loop.

        One of the integer `values` where it is set takes the place of `{}` in the message.
        """
        if bad.numel == 0:
            return
        dims = range(bad.rank)
        culprit = self.constant(0, torch.int64)
        if values is not None:
            culprit = hlo.amax(hlo.where(bad, values, dtypes.lowest(values.dtype)), dims)
        self.checks.append(Check(*self.node, error, message))
        self.status += [hlo.any(bad, dims).to(torch.int64), culprit.to(torch.int64)]

    def require(self, good: Scalar, error: type[Exception], message: str, *shown: Scalar) -> None:
        """Raises `error` at the user's call unless `good`, a condition on numbers, holds."""
        holds = Number.of(good).evaluate
        parts = [Number.of(number).evaluate for number in shown]

        def validate(numbers: StepNumbers) -> None:
            if not holds(numbers):
                raise error(message.format(*(part(numbers) for part in parts)))

        if not Number.of(good).equals_constant(True):
            self.validators.append(validate)

    def write(self, operand: Value, value: Value) -> None:
        """Overwrites one of the call's tensor arguments."""
        self.written.append((operand, self.full(operand.shape, value, operand.dtype)))

    def random_bits(self, shape: tuple[int, ...]) -> tuple[Value, Value]:
        """Two independent uint32 values of this shape, new at each call and on each step."""
        self.draws += 1
        first, second = self.random_key
        key = (self.value(first, torch.uint32), self.value(second, torch.uint32))
        return hlo.random_bits(key, self.draws, shape)
