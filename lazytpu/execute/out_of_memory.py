"""Says what takes the memory, in the error for a step or an upload that does not fit."""

import contextlib
from collections import Counter
from collections.abc import Sequence

from lazytpu import settings
from lazytpu.diagnostics.printing import op_name
from lazytpu.errors import OutOfMemoryError
from lazytpu.ir import Function, Node, TensorType, locations, primitives
from lazytpu.ir.source import describe
from lazytpu.lowering.partitioning import MeshConflictError, SeveralMeshesError
from lazytpu.lowering.program import LoweringError, location_of, lower
from lazytpu.lowering.target import Target
from lazytpu.memory.liveness import Liveness
from lazytpu.runtime import memory
from lazytpu.runtime.memory import size_text
from lazytpu.tape.step import OutputSpec

_MOST_LISTED = 8
#: XLA gives these no memory of their own, unless the program returns them.
_WEIGHTLESS = {"stablehlo.broadcast_in_dim", "stablehlo.iota", "stablehlo.reshape"}
#: Lightning takes an error for this one only if it has the word CUDA.
_ADVICE = "As on CUDA, you can catch this error and try again with a smaller batch."
Tensor = tuple[TensorType, Node]
"""With the node that makes it."""


def error(first_line: str, *lines: str) -> OutOfMemoryError:
    """accelerate looks for " out of memory." in its one argument, and scripts for CUDA's words."""
    subject = "CUDA" if settings.gpu_script.is_running else "The device is"
    return OutOfMemoryError("\n".join([f"{subject} out of memory. {first_line}", *lines, _ADVICE]))


def largest_tensors(function: Function, out_spec: OutputSpec, target: Target) -> list[Tensor]:
    """Those that the step makes and holds at its peak. Of equals, the last comes first."""
    makers = {value: node for node in function.nodes for value in node.results}
    liveness = Liveness(function, out_spec.donors)
    used = {*function.outputs, *(x for node in function.nodes for x in node.operands)}
    values = [value for value in liveness.values_at_peak() if value in used]
    # A result that is a copy of another, or of an input, has no node of its own.
    new = Counter(x for x, donor, _ in out_spec.described_outputs() if donor is None)
    values += (new - Counter(liveness.spans.keys())).elements()
    found = [(function.types[value], makers[value]) for value in values]
    if not memory.gauge.shortfall(sum(type_.nbytes for type_, _ in found)):
        largest = max((type_.nbytes for type_, _ in found), default=0)
        found += [x for x in _temporaries(function, out_spec, target) if x[0].nbytes > largest]
    found = found or [(x.type, function.largest()) for x in function.largest().op.results]
    return sorted(found, key=lambda tensor: (-tensor[0].nbytes, -tensor[1].value))


def _temporaries(function: Function, out_spec: OutputSpec, target: Target) -> list[Tensor]:
    """The largest that each op's rule makes on its way."""
    found: dict[str, TensorType] = {}
    with contextlib.suppress(LoweringError, MeshConflictError, SeveralMeshesError):
        module, _ = lower(function, target, out_spec.donors, placement=out_spec.placement)
        made = (x for x in module.main.instructions if x.name not in _WEIGHTLESS)
        types = [(x.location.partition("/")[0], module.types[y]) for x in made for y in x.results]
        found.update(sorted(types, key=lambda pair: pair[1].nbytes))
    named = ((location_of(node, position), node) for position, node in enumerate(function.nodes))
    return [(found[location], node) for location, node in named if location in found]


def listing(function: Function, tensors: Sequence[Tensor], is_sharded: bool) -> list[str]:
    """With the step's inputs. Like tensors from one line, such as each layer's, share a row."""
    inputs = [(x.op.results[0].type, x) for x in function.nodes if x.op.target == primitives.INPUT]
    rows: dict[object, list[Tensor]] = {}
    for type_, node in (*tensors, *inputs):
        place = locations.key_of(node.source), node.source and node.source[-1]
        rows.setdefault((type_, node.op.name, place), []).append((type_, node))
    largest = sorted(rows.values(), key=lambda row: -len(row) * row[0][0].nbytes)[:_MOST_LISTED]
    heading = f"The largest tensors at its estimated peak{', before sharding' * is_sharded}:"
    return [heading, *(_row(len(row), *row[0]) for row in largest)]


def _row(count: int, type_: TensorType, node: Node) -> str:
    is_input = node.op.target == primitives.INPUT
    origin = "an input, first used" if is_input else f"from {op_name(node.op)}"
    what = f"{count} x {type_}" if count > 1 else str(type_)
    return f"{size_text(count * type_.nbytes):>13}  {what}, {origin} at {place_of(node)}"


def place_of(node: Node) -> str:
    """The user's line, and the library's if that made the call."""
    text = locations.printable(describe(node.source))
    is_in_library = node.source and node.source[2] is not None
    return f"{text}, inside {locations.innermost(node.source)}" if is_in_library else text  # type: ignore[arg-type]
