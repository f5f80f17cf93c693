"""Drops what a layer saves for backward, and records its ops again when backward needs it.

Unlike `torch.utils.checkpoint`, it does not run the layer's Python again, so nothing that the layer
does happens twice.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lazytpu.ir import Layout, Node, source
from lazytpu.ir.collectives import COLLECTIVE
from lazytpu.record.bundles import Bundle
from lazytpu.record.tensor import LazyTPUTensor, whole, wrap
from lazytpu.tape.recomputing import fenced
from lazytpu.tape.storage import Ref, Storage
from lazytpu.tape.tape import Tape, state

_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)


class _Kept:
    """Autograd does not notice writes to a tensor that a hook has packed, so this does."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor if tensor.is_leaf else tensor.detach()  # or its node would hold itself
        self._version = _version(tensor)

    @property
    def is_modified(self) -> bool:
        return _version(self.tensor) != self._version

    def get(self) -> torch.Tensor:
        if self.is_modified:
            raise RuntimeError(f"{_MODIFIED}: {Layout.of(self.tensor).type}")
        return self.tensor


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Saved:
    """One tensor that autograd has saved, or the bundle of a compiled region."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.kept: _Kept | None = _Kept(tensor)
        self._recipe: _Recipe | None = None
        #: The tensors that it stands for. A value takes the place of each storage that is dropped.
        self._refs: list[Any] = []
        self._contents: Any = None
        if type(tensor) is LazyTPUTensor:
            storage = tensor._ref[0]
            self._refs = [tensor._ref]
            if isinstance(storage, Bundle):
                self._refs, self._contents = storage.bases, (storage.contents, storage.layout)
        self._then = [(ref[0].epoch, ref[0].value) for ref in self._refs]

    def values(self, tape: Tape) -> list[int | None]:
        """Those that are pending, and have not been written since."""
        if self.kept is None or self.kept.is_modified:
            return []
        now = [(ref[0].epoch, ref[0].value) for ref in self._refs]
        pairs = zip(now, self._then, strict=True)
        return [x[1] if x == then and x[0] is tape.epoch else None for x, then in pairs]

    def drop(self, tape: Tape, recipe: "_Recipe") -> None:
        values = self.values(tape)
        if not recipe.wanted.isdisjoint(values):
            self._refs = [
                ((value, ref[0].layout), *ref[1:]) if value in recipe.wanted else ref
                for value, ref in zip(values, self._refs, strict=True)
            ]
            self.kept, self._recipe = None, recipe

    def unpack(self) -> torch.Tensor:
        if self.kept is not None:
            return self.kept.get()
        with state.lock:
            refs = list(map(self._recomputed, self._refs))
        if self._contents is None:
            return wrap(refs[0])
        bundle = Bundle(self._contents[1])
        bundle.contents, bundle.bases = self._contents[0], refs
        return whole(bundle)

    def _recomputed(self, ref: Any) -> Ref:
        if isinstance(ref[0], Storage):
            return ref
        assert self._recipe is not None
        (value, layout), view, offset = ref
        return state.tape.new_storage(layout, self._recipe.values()[value]), view, offset


class _Recipe:
    """The nodes behind the values that a layer has saved, and what they read."""

    def __init__(self, tape: Tape, start: int, saved: set[Any], layer: Any) -> None:
        self._epoch, self._nodes = tape.epoch, list[Node]()
        needed, made = set(saved), set[int]()
        for value in reversed(range(start, len(tape.entries))):
            if (entry := tape.entries[value]) is None or value in tape.inputs:
                continue
            op, results = entry[0], range(value, value + len(entry[0].results))
            if op.target is not COLLECTIVE and not needed.isdisjoint(results):
                place = tape.sources.get(value)
                place = place and (*place[:5], source.BACKWARD)
                self._nodes.append(Node(value, op, entry[1:], tape.numbers.get(value, ()), place))
                needed.update(entry[1:])
                made.update(results)
        self._nodes.reverse()
        self.wanted = saved & made
        read = dict.fromkeys(x for node in self._nodes for x in node.operands if x not in made)
        # A barrier would copy a weight for a second storage, so weights are held by their tensors.
        weights = _pending_tensors(layer, tape)
        self._weights = {x: _Kept(weights[x]) for x in read if x in weights}
        self._others = {
            x: tape.new_storage(Layout.contiguous(*tape.type_of(x)), x)
            for x in read
            if x not in weights
        }
        #: The tape and the backward pass for which it last ran, and what it gave.
        self._latest: tuple[Any, dict[int, int]] = None, {}

    def values(self) -> dict[int, int]:
        tape = state.tape
        occasion = tape.epoch, torch._C._current_graph_task_id()
        if self._latest[0] != occasion:
            with fenced():
                storages = self._record(tape)
            self._latest = occasion, {x: storage.value for x, storage in storages.items()}
        return self._latest[1]

    def _record(self, tape: Tape) -> dict[int, Storage]:
        values = {x: tape.contents(storage) for x, storage in self._others.items()}
        for value, weight in self._weights.items():
            held: Any = None if tape.epoch is self._epoch else weight.get()
            values[value] = value if held is None else tape.contents(held._ref[0])
        for node in self._nodes:
            state.source = node.source
            first = tape.append(node.op, [values[x] for x in node.operands], node.numbers)
            values.update(zip(node.results, itertools.count(first)))
        types = {x: Layout.contiguous(*tape.type_of(values[x])) for x in sorted(self.wanted)}
        return {x: tape.new_storage(layout, values[x]) for x, layout in types.items()}


def _pending_tensors(layer: Any, tape: Tape) -> dict[int, LazyTPUTensor]:
    tensors = [*layer.parameters(), *layer.buffers()] if isinstance(layer, nn.Module) else []
    ours = (x for x in tensors if isinstance(x, LazyTPUTensor))
    return {x._ref[0].value: x for x in ours if x._ref[0].epoch is tape.epoch}


@contextlib.contextmanager
def dropped(layer: Any) -> Iterator[None]:
    """Around one call of the layer. What it saved before a barrier of its own is kept."""
    first, start = state.tape, len(state.tape.entries)
    saved: dict[Any, _Saved] = {}

    def pack(tensor: torch.Tensor) -> _Saved:
        # A region saves its bundle once for each tensor in it.
        is_bundle = type(tensor) is LazyTPUTensor and isinstance(tensor._ref[0], Bundle)
        key = tensor._ref[0] if is_bundle else len(saved)  # type: ignore[attr-defined]
        return saved.get(key) or saved.setdefault(key, _Saved(tensor))

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack):
            yield
        with state.lock:
            tape = state.tape
            values = {value for each in saved.values() for value in each.values(tape)}
            recipe = _Recipe(tape, start if tape is first else 0, values, layer)
            for each in saved.values():
                each.drop(tape, recipe)
    finally:
        saved.clear()  # autograd holds `pack` for as long as any of them
