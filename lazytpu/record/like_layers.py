"""Finds the tensors that layers hold, and says how two layers differ."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from lazytpu.errors import LazyTPUError
from lazytpu.ir import Layout, Node, source
from lazytpu.record.loops import Turn
from lazytpu.record.tensor import LazyTPUTensor

_MOST_ATTRIBUTES_SHOWN = 4


class Slot(NamedTuple):
    """A parameter, a buffer or another attribute that is a tensor."""

    holder: dict[str, Any]
    key: str
    tensor: LazyTPUTensor
    is_registered: bool


def listed(layers: Iterable[nn.Module]) -> list[nn.Module]:
    found = list(layers)
    for index, layer in enumerate(found):
        if not isinstance(layer, nn.Module):
            raise TypeError(
                f"scan_layers() takes modules, but layer {index} is {type(layer).__name__}"
            )
    return found


def _slots(layer: nn.Module) -> dict[str, Slot]:
    found = {}
    for path, module in layer.named_modules():
        for holder in (module._parameters, module._buffers, vars(module)):
            for key, x in holder.items():
                # What a traced layer has left on itself has no value.
                if isinstance(x, LazyTPUTensor) and not (
                    holder is vars(module) and isinstance(x._ref[0].buffer, Exception)
                ):
                    found[_joined(path, key)] = Slot(holder, key, x, holder is not vars(module))
    return found


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def columns(layers: Sequence[nn.Module]) -> list[list[Slot]]:
    """For each name, that tensor of every layer."""
    rows = list(map(_slots, layers))
    for index, row in enumerate(rows[1:], 1):
        for name in rows[0] | row:
            first, other = (
                Layout.of(each[name].tensor).type if name in each else "not on the device"
                for each in (rows[0], row)
            )
            if first != other:
                raise differ(layers, index, f"its tensor {name} is {other}, and not {first}")
    return [[row[name] for row in rows] for name in rows[0]]


@contextlib.contextmanager
def holding(slots: Sequence[Slot], stand_ins: Sequence[Any]) -> Iterator[None]:
    pairs = list(zip(slots, stand_ins, strict=True))
    try:
        for slot, stand_in in pairs:
            slot.holder[slot.key] = stand_in
        yield
        for slot, stand_in in pairs:
            if slot.is_registered and slot.holder.get(slot.key) is not stand_in:
                raise LazyTPUError(
                    f"a layer of scan_layers() assigns to its {slot.key}. Update it in place."
                )
    finally:
        for slot, stand_in in pairs:
            if slot.is_registered or slot.holder.get(slot.key) is stand_in:
                slot.holder[slot.key] = slot.tensor


def compare_traces(layers: Sequence[nn.Module], index: int, first: Turn, other: Turn) -> None:
    numbers = (repr(turn.tape.numbers) for turn in (first, other))
    if first.structure == other.structure and len(set(numbers)) == 1:
        return
    for ours, theirs in itertools.zip_longest(first.tape.nodes(), other.tape.nodes()):
        if _facts(ours) != _facts(theirs):
            place = source.describe((theirs or ours).source)
            what = f"it runs {_shown(theirs)} where layer 0 runs {_shown(ours)}, at {place}"
            raise differ(layers, index, what)
    raise differ(layers, index, "it returns or writes other results of the same ops")


def _facts(node: Node | None) -> Any:
    return node and (node.op, node.operands, repr(node.numbers))


def _shown(node: Node | None) -> str:
    if node is None:
        return "nothing more"
    numbers = list(node.numbers[: -2 if node.op.random else None])
    return f"{node.op!r}" + f" with {numbers}" * bool(numbers)


def differ(layers: Sequence[nn.Module], index: int, what: str) -> ValueError:
    ours, theirs = _attributes(layers[0]), _attributes(layers[index])
    notes = [
        f"{name} is {theirs.get(name, 'missing')}, and not {ours.get(name, 'missing')}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    hint = f". Its {'; '.join(notes[:_MOST_ATTRIBUTES_SHOWN])}" if notes else ""
    return ValueError(f"scan_layers() needs like layers, but layer {index} differs: {what}{hint}")


def _attributes(layer: nn.Module) -> dict[str, str]:
    found = {}
    for path, module in layer.named_modules():
        found[path or "class"] = type(module).__name__
        for key, value in vars(module).items():
            if value is None or isinstance(value, bool | int | float | str):
                found[_joined(path, key)] = repr(value)
    return found
