"""A bucket is a symbolic step with bounds. It has one program, for all the steps that fit it."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import Any

from lazytpu import counters
from lazytpu.ir import Function
from lazytpu.ir.primitives import INPUT
from lazytpu.ir.sharding import Sharding, device_count
from lazytpu.ir.types import Shape
from lazytpu.lowering.program import Interface
from lazytpu.lowering.target import Target
from lazytpu.padding import growth, resizing
from lazytpu.padding.bounds import Bounds, Chooser
from lazytpu.padding.dims import Dims, Variable, variables_in
from lazytpu.padding.lowering import MATCH, PaddedLowering
from lazytpu.padding.memory import Memory
from lazytpu.padding.notes import PaddedValue, PaddingNote
from lazytpu.padding.symbolic import Match, SymbolicStep
from lazytpu.padding.work import SPEEDS, Work
from lazytpu.passes import pipeline
from lazytpu.runtime.code import Code
from lazytpu.tape.step import Step


class Form:
    """A symbolic step, with what it takes to choose bounds for it."""

    def __init__(self, symbolic: SymbolicStep, step: Step, target: Target) -> None:
        self.symbolic, self.target = symbolic, target
        #: The dimensions of each input whose size varies.
        self.inputs: dict[int, Dims] = {}
        function = step.function()
        for position, node in enumerate(function.nodes):
            if node.op.target == INPUT and variables_in(dims := symbolic.result_dims(position)[0]):
                self.inputs[node.value] = dims
        self.work = Work(symbolic.counted_modules(), symbolic.factoring, SPEEDS[target.platform])
        self.memory = Memory(function, symbolic)
        self.chooser = Chooser(symbolic, self.work, _devices(step))

    def sizes(self, match: Match) -> dict[Variable, int]:
        return {variable: match.values[variable.index] for variable in self.symbolic.dimensions}

    def given_shapes(self, step: Step, own: Container[Any]) -> dict[int, Shape]:
        """The padded shapes that inputs come with, leaving out a loop's `own` earlier outputs."""
        shapes = {value: resizing.padded_to(step.inputs[value]) for value in self.inputs}
        return {x: shape for x, shape in shapes.items() if shape and step.inputs[x] not in own}

    def seconds_to_pad(self, step: Step) -> float:
        """The cost of padding the inputs that are on the device without any."""
        return sum(
            resizing.seconds(step.recording.type_of(value).nbytes)
            for value in self.inputs
            if not (resizing.padded_to(held := step.inputs[value]) or resizing.is_staged(held))
        )

    def given_bounds(self, shapes: Mapping[int, Shape]) -> Bounds:
        pairs: list[Any] = [x for i in shapes for x in zip(self.inputs[i], shapes[i], strict=True)]
        return {dim: bound for dim, bound in pairs if dim in self.symbolic.dimensions}

    def extents(self, dims: Dims, bounds: Bounds) -> Shape:
        return tuple(self.symbolic.factoring.extent([dim], bounds) for dim in dims)

    def input_shapes(self, bounds: Bounds, given: Mapping[int, Shape]) -> dict[int, Shape]:
        """An input with more padding than is needed keeps it, and the program cuts it off."""
        shapes = {value: self.extents(dims, bounds) for value, dims in self.inputs.items()}
        return shapes | {x: tuple(map(max, shape, shapes[x])) for x, shape in given.items()}


def _devices(step: Step) -> int:
    placement = step.out_spec.placement
    known = [*(x for _, x in placement.inputs), *placement.outputs] if placement else []
    return max((device_count(x.mesh) for x in known if x), default=1)


class Bucket:
    def __init__(
        self,
        form: Form,
        bounds: Bounds,
        inputs: Mapping[int, Shape],
        step: Step,
        match: Match,
        poisons: bool = False,
    ) -> None:
        """It raises a `LoweringError` if an op cannot be padded."""
        self.form, self.bounds, self.seconds = form, bounds, form.work.seconds(bounds)
        #: The shape of each input whose size varies.
        self.inputs, function = inputs, step.function()
        with counters.timed("lowering"):
            lowering = PaddedLowering(
                function, form.target, form.symbolic, bounds, inputs, match, poisons
            )
            module, self._interface = lowering.run(step.out_spec.donors, step.out_spec.placement)
            module, self._grown = growth.grown_in_place(step, function, module, self._interface)
            self.code: Code = pipeline.to_code(module)
        dims = lowering.dims
        self._all_inputs = [
            inputs.get(x, step.recording.type_of(x).shape) for x in self._interface.inputs
        ]
        self._outputs = [
            (i, dims[x]) for i, x in enumerate(function.outputs) if variables_in(dims[x])
        ]
        self._splits = self._find_splits(function, dims)
        firsts = {x: value for value in reversed(dims) for x in variables_in(dims[value])}
        shown = sorted({firsts[x] for x in bounds if x in firsts})
        self._shown = [(value, dims[value], form.extents(dims[value], bounds)) for value in shown]

    def _find_splits(
        self, function: Function, dims: Mapping[int, Dims]
    ) -> set[tuple[Variable, int]]:
        """A tensor that leaves split must divide evenly without its padding too."""
        partitioning = self._interface.partitioning
        pairs = zip(function.outputs, partitioning.outputs, strict=True) if partitioning else ()
        return {
            (dim, Sharding(sharding.mesh, (axes,)).ways)
            for value, sharding in pairs
            if sharding is not None
            for dim, axes in zip(dims[value], sharding.spec, strict=False)
            if isinstance(dim, Variable)
        }

    def seconds_to_refit(self, step: Step) -> float:
        """The cost of repadding the inputs that are padded to other bounds."""
        return sum(
            resizing.seconds(step.recording.type_of(value).nbytes)
            for value, extents in self.inputs.items()
            if resizing.padded_to(step.inputs[value]) not in (None, extents)
        )

    def holds(self, match: Match) -> bool:
        within = all(match.values[x.index] <= bound for x, bound in self.bounds.items())
        return within and not any(match.values[x.index] % ways for x, ways in self._splits)

    def program(self, match: Match, choice: Any) -> "Padding":
        interface = dataclasses.replace(
            self._interface,
            checks=self.form.symbolic.checks(match),
            assumptions=match.assumptions,
        )
        shapes = [(position, match.shape(dims)) for position, dims in self._outputs]
        outputs = [(i, shape) for i, shape in shapes if shape != interface.results[i].shape]
        shown = [
            PaddedValue(value, match.shape(dims), extents) for value, dims, extents in self._shown
        ]
        useful = self.form.work.seconds(self.form.sizes(match))
        note = PaddingNote(shown, 1 - useful / self.seconds if self.seconds else 0.0)
        inputs = self._all_inputs
        return Padding(interface, {MATCH: match}, inputs, self._grown, outputs, note, choice)


@dataclasses.dataclass
class Padding:
    """How one step runs in a bucket."""

    interface: Interface
    numbers: dict[int, Any]
    """What the program needs besides the step's own numbers."""
    inputs: Sequence[Shape]
    """The shape that each input must be padded to."""
    grown: Sequence[int]
    """The positions of the inputs that it extends in place, and so consumes."""
    outputs: Sequence[tuple[int, Shape]]
    """The position and true shape of each output that has padding."""
    note: PaddingNote
    choice: Any
