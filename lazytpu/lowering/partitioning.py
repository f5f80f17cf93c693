"""Decides a program's mesh, and how its inputs and outputs lie on it. XLA does the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from lazytpu.ir import Function, Node, Op, primitives
from lazytpu.ir.sharding import Axes, Placement, Sharding, describe_mesh, device_count

#: Their result belongs where an operand of the same shape is, though they have no pointwise tag.
_ELEMENTWISE = {"cast", "write", "fill", "zero", "uniform", "normal_functional", "bernoulli"}


@dataclass(frozen=True)
class Partitioning:
    mesh: Axes
    inputs: Mapping[int, Sharding]
    outputs: tuple[Sharding | None, ...]
    """`None` leaves the choice to the compiler."""
    is_split: bool
    """If not, each device does all of the work, and no host needs another."""
    program_mesh: Axes
    """What the program runs on: `mesh`, or this host's share of it if nothing is split."""

    @property
    def device_count(self) -> int:
        return device_count(self.mesh)


class MeshConflictError(Exception):
    def __init__(self, node: Node, first: Axes, second: Axes) -> None:
        super().__init__(
            f"it joins tensors from two meshes, {describe_mesh(first)} and "
            f"{describe_mesh(second)}. Move one of them with lazytpu.shard()."
        )
        self.node = node


class SeveralMeshesError(Exception):
    """The graph has separate work for several meshes. This names the part for one of them."""

    def __init__(self, positions: Sequence[int], values: set[int]) -> None:
        super().__init__("the pending work is on several meshes, and so is several programs")
        self.positions, self.values = positions, values


def donations_of(function: Function, donors: Sequence[int | None]) -> dict[int, int]:
    """For an input, the position of the output that takes its memory."""
    types = function.types
    return {
        donor: position
        for position, (donor, output) in enumerate(zip(donors, function.outputs, strict=False))
        if donor is not None and types.get(donor) == types[output]
    }


def partition(
    graph: Function, placement: Placement | None, donations: Mapping[int, int], hosts: int = 1
) -> Partitioning | None:
    """`None` for a graph that has nothing to do with a mesh."""
    constraints = [node.op.args[1] for node in graph.nodes if node.op.target == primitives.SHARD]
    if placement is None and not constraints:
        return None
    sharded, marks = placement or Placement((), (None,) * len(graph.outputs))
    given = dict(sharded)
    known = [given[value] for value in graph.inputs if value in given]
    known += [*constraints, *filter(None, marks)]
    if not known:
        return None
    bound = {sharding.mesh for sharding in known if sharding.spec}
    if len(bound) > 1:
        raise _separate(graph, given, marks)
    mesh = bound.pop() if bound else known[0].mesh

    unmarked = Sharding(mesh)
    inputs = {value: given.get(value, unmarked) for value in graph.inputs}
    inputs = {value: sharding if sharding.spec else unmarked for value, sharding in inputs.items()}
    pins = _pins(graph, inputs, unmarked)
    replaced = {position: inputs[donor] for donor, position in donations.items()}
    outputs = tuple(
        mark or replaced.get(position) or pins.get(value)
        for position, (value, mark) in enumerate(zip(graph.outputs, marks, strict=True))
    )
    is_split = any(sharding.is_split for sharding in known)
    own = mesh if is_split or hosts == 1 else (("local", device_count(mesh) // hosts),)
    return Partitioning(mesh, inputs, outputs, is_split, own)


def shardings_of_values(function: Function, partitioning: Partitioning) -> dict[int, Sharding]:
    """For a function that is to be cut, where the compiler will not see what reads a value.

    A gradient must lie as the weight that it updates does, or each device would hold all of it.
    """
    found = _pins(function, partitioning.inputs, Sharding(partitioning.mesh))
    found.update(
        (x, how) for x, how in zip(function.outputs, partitioning.outputs, strict=True) if how
    )
    for node in reversed(function.nodes):
        op, pin = node.op, found.get(node.value)
        if pin and pin.is_split and op.body is None:
            shape = op.results[0].shape
            if _followed(op, shape, [pin] * len(op.operands)):
                for value, type_ in zip(node.operands, op.operands, strict=True):
                    if type_.shape == shape:
                        found.setdefault(value, pin)
    return found


def _pins(
    graph: Function, inputs: Mapping[int, Sharding], unmarked: Sharding
) -> dict[int, Sharding]:
    """The values whose sharding is plain from their operands', as optimizer state's is."""
    pins = dict(inputs)
    for node in graph.nodes:
        op = node.op
        if op.target == primitives.SHARD:
            pins[node.value] = op.args[1] if op.args[1].spec else unmarked
        if op.target in (primitives.INPUT, primitives.SHARD):
            continue
        given = [pins.get(operand) for operand in node.operands]
        all_whole = all(pin is not None and not pin.is_split for pin in given)
        first_write = len(op.results) - len(op.writes)
        for index, layout in enumerate(op.results):
            if index >= first_write:
                pin = given[op.writes[index - first_write]]
            else:
                pin = _followed(op, layout.shape, given)
            if pin or all_whole or not layout.shape:
                pins[node.value + index] = pin or unmarked
    return pins


def _followed(op: Op, shape: tuple[int, ...], given: list[Sharding | None]) -> Sharding | None:
    name = op.name.removeprefix("aten.").partition(".")[0]
    tagged = torch.Tag.pointwise in getattr(op.target, "tags", ())
    if name == "overwrite":
        return given[0]
    if not (tagged or name in _ELEMENTWISE or name.endswith("_like") or name.startswith("new_")):
        return None
    alike = [pin for pin, type_ in zip(given, op.operands, strict=True) if type_.shape == shape]
    return next((pin for pin in alike if pin and pin.is_split), alike[0] if alike else None)


def _separate(
    graph: Function, given: Mapping[int, Sharding], marks: Sequence[Sharding | None]
) -> Exception:
    """Why a graph with several meshes cannot be one program."""
    meshes: dict[int, Axes] = {}
    makers = {value: node for node in graph.nodes for value in node.results}
    for node in graph.nodes:
        own = node.op.args[1] if node.op.target == primitives.SHARD else given.get(node.value)
        found = [meshes[operand] for operand in node.operands if operand in meshes]
        found = list(dict.fromkeys([*found, own.mesh] if own and own.spec else found))
        if len(found) > 1:
            return MeshConflictError(node, *found[:2])
        if found:
            meshes.update(dict.fromkeys((node.value, *node.results), found[0]))
    homes = []
    for value, mark in zip(graph.outputs, marks, strict=True):
        if mark and meshes.get(value, mark.mesh) != mark.mesh:
            return MeshConflictError(makers[value], meshes[value], mark.mesh)
        homes.append(mark.mesh if mark else meshes.get(value))
    first = next(filter(None, [*homes, *meshes.values()]))
    positions = [position for position, home in enumerate(homes) if home == first]
    return SeveralMeshesError(positions, {value for value in meshes if meshes[value] == first})
