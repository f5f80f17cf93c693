"""Gathers a program's changing numbers into one input per dtype."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.ir.instructions import Instruction
from lazytpu.ir.numbers import Evaluator, Number, StepNumbers, apply
from lazytpu.ir.types import TensorType

if TYPE_CHECKING:
    from lazytpu.hlo.builder import Builder


@dataclass
class Pack:
    """One vector that is computed on the host and uploaded at each launch."""

    dtype: torch.dtype
    evaluators: list[Evaluator] = field(default_factory=list)

    @property
    def type(self) -> TensorType:
        return TensorType((len(self.evaluators),), self.dtype)

    def evaluate(self, numbers: StepNumbers) -> np.ndarray:
        values = [evaluate(numbers) for evaluate in self.evaluators]
        with np.errstate(over="ignore"):
            return np.array(values, dtype=str(self.dtype).removeprefix("torch."))


class Packer:
    def __init__(self) -> None:
        self.packs: dict[torch.dtype, Pack] = {}
        #: The scalar that stands for each element of each pack.
        self._scalars: dict[torch.dtype, list[Value]] = {}
        self._known: dict[Hashable, Value] = {}

    def upload(self, builder: Builder, number: Number, dtype: torch.dtype) -> Value:
        """The number on the device, in `dtype` or, for a narrow one, in its 32-bit relative."""
        key = (number.key, dtype)
        if key not in self._known:
            wide = dtypes.widened(dtype) if dtypes.is_inexact(dtype) else dtype
            wide = torch.int32 if wide.itemsize < 4 else wide
            if not (dtype.is_floating_point and number.kind is float):
                number = apply(lambda value: dtypes.converted(value, dtype), number)
            self.packs.setdefault(wide, Pack(wide)).evaluators.append(number.evaluate)
            self._known[key] = builder.fresh(TensorType((), wide), "number")
            self._scalars.setdefault(wide, []).append(self._known[key])
        return self._known[key]

    def scalars(self) -> list[tuple[Value, Evaluator]]:
        """Each number's value and evaluator, for a caller that defines them without `unpack`."""
        columns = ((self._scalars[dtype], pack.evaluators) for dtype, pack in self.packs.items())
        return [pair for column in columns for pair in zip(*column, strict=True)]

    def unpack(self, builder: Builder) -> list[Value]:
        """Makes a vector for each pack, and defines the scalars as its elements."""
        vectors = []
        for dtype, pack in self.packs.items():
            vectors.append(vector := builder.fresh(pack.type, "numbers"))
            for index, scalar in enumerate(self._scalars[dtype]):
                bounds = {"starts": (index,), "limits": (index + 1,), "steps": (1,)}
                one = builder.emit("stablehlo.slice", [vector], TensorType((1,), dtype), **bounds)
                reshape = Instruction("stablehlo.reshape", (one.id,), (scalar.id,), {})
                builder.instructions.append(reshape)
        return vectors
