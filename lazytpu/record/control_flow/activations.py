"""Drops what a layer saves for backward, and records its ops again when backward needs it.

Unlike `torch.utils.checkpoint`, it does not run the layer's Python again, so nothing that the layer
does happens twice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lazytpu.ir import Function, Layout, source
from lazytpu.ir.collectives import COLLECTIVE
from lazytpu.ir.primitives import INPUT
from lazytpu.record.regions.bundles import Bundle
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
        self.tensor, self._version = tensor, _version(tensor)

    def detach(self) -> None:
        """Breaks the reference cycle of an autograd node that has saved its own result."""
        if not self.tensor.is_leaf:
            self.tensor = self.tensor.detach()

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
        self._recipe: Recipe | None = None
        #: The tensors that it stands for. A value takes the place of each storage that is dropped.
        self._refs: list[Any] = []
        self._contents: Any = None
        if type(tensor) is LazyTPUTensor:
            storage = tensor._ref[0]
            self._refs = [tensor._ref]
            if isinstance(storage, Bundle):
                self._refs, self._contents = storage.bases, (storage.contents, storage.layout)
        self._saved_as = [(ref[0].epoch, ref[0].value) for ref in self._refs]

    def values(self, tape: Tape) -> list[int | None]:
        """The tape's value for each ref, if it is pending and has not been written since."""
        if self.kept is None or self.kept.is_modified:
            return []
        now = [(ref[0].epoch, ref[0].value) for ref in self._refs]
        pairs = zip(now, self._saved_as, strict=True)
        return [x[1] if x == then and x[0] is tape.epoch else None for x, then in pairs]

    def drop(self, values: list[int | None], recipe: "Recipe") -> None:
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


class Recipe:
    """The nodes behind the values that a layer has saved, and what they read."""

    def __init__(self, tape: Tape, start: int, saved: set[Any], layer: Any) -> None:
        #: Whether the layer's first run is inside a loop, and so cannot be merged with this one.
        self.is_in_a_loop = False
        self._epoch = tape.epoch
        nodes = [node for node in tape.nodes(start) if node.op.target not in (INPUT, COLLECTIVE)]
        for node in nodes:
            node.source = node.source and (*node.source[:5], source.BACKWARD)
        self.wanted = saved.intersection([x for node in nodes for x in node.results])
        self._function = Function.of(nodes, self.wanted)
        read = self._function.inputs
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
            self._latest = occasion, self._record(tape) if self.is_in_a_loop else self._fenced(tape)
        return self._latest[1]

    def _fenced(self, tape: Tape) -> dict[int, int]:
        with fenced():  # it moves the values of storages
            values = self._record(tape)
            types = {x: Layout.contiguous(*tape.type_of(values[x])) for x in sorted(self.wanted)}
            storages = {x: tape.new_storage(layout, values[x]) for x, layout in types.items()}
        return {x: storage.value for x, storage in storages.items()}

    def _record(self, tape: Tape) -> dict[int, int]:
        values = {x: tape.contents(storage) for x, storage in self._others.items()}
        for value, weight in self._weights.items():
            held: Any = None if tape.epoch is self._epoch else weight.get()
            values[value] = value if held is None else tape.contents(held._ref[0])
        return tape.inline(self._function, values)


def _pending_tensors(layer: Any, tape: Tape) -> dict[int, LazyTPUTensor]:
    tensors = [*layer.parameters(), *layer.buffers()] if isinstance(layer, nn.Module) else []
    ours = (x for x in tensors if isinstance(x, LazyTPUTensor))
    return {x._ref[0].value: x for x in ours if x._ref[0].epoch is tape.epoch}


def call_dropping(layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Recipe]:
    """Calls the layer. What it saves before a barrier of its own is kept."""
    first, start = state.tape, len(state.tape.entries)
    saved: dict[Any, _Saved] = {}

    def pack(tensor: Any) -> _Saved:
        # A region saves its bundle once for each tensor in it.
        is_bundle = type(tensor) is LazyTPUTensor and type(tensor._ref[0]) is Bundle
        key = tensor._ref[0] if is_bundle else len(saved)
        return saved.get(key) or saved.setdefault(key, _Saved(tensor))

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack):
            result = layer(*args, **kwargs)
        with state.lock:
            tape = state.tape
            values = [each.values(tape) for each in saved.values()]
            recipe = Recipe(tape, start if tape is first else 0, set().union(*values), layer)
            for each, found in zip(saved.values(), values, strict=True):
                each.drop(found, recipe)
        return result, recipe
    finally:
        for each in saved.values():
            if each.kept is not None:
                each.kept.detach()
        saved.clear()  # autograd holds `pack` for as long as any of them
