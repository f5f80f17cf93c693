"""`scan_layers`: like layers as one loop, so that the compiler sees one of them.

The layers run as in the plain loop, forward and backward, with all that their Python does. Only
the ops that they record are then rolled into a loop.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lazytpu.diagnostics import journal
from lazytpu.ir import source
from lazytpu.record.control_flow import activations, like_layers
from lazytpu.record.control_flow.rolling import Roller
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

_next_sequence_nr = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]
#: The calls whose backward pass has yet to be rolled.
awaiting_backward: "weakref.WeakSet[_Backward]" = weakref.WeakSet()


@untraced
def scan_layers(
    layers: Iterable[Callable[..., Any]],
    x: Any,
    /,
    *extras: Any,
    recompute: bool = False,
    **keywords: Any,
) -> Any:
    """`for layer in layers: x = layer(x, *extras, **keywords)`, with the layer compiled once.

    Consecutive layers that run the same ops become one loop. The others run as they are, and
    `explain()` says why. With `recompute`, the backward pass keeps only each layer's input, and
    computes the rest again.
    """
    can_drop = torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active()
    forward = _Forward()
    try:
        for layer in layers:
            if not callable(layer):
                raise TypeError(
                    f"scan_layers() takes modules, but layer {forward.count} is "
                    f"{type(layer).__name__}"
                )
            if recompute and can_drop:
                x, recipe = activations.call_dropping(layer, x, *extras, **keywords)
                forward.recipes.append(recipe)
            else:
                x = layer(x, *extras, **keywords)
            forward.end_layer(x)
    except Exception:  # a checkpoint around the call ends its recomputation with one
        forward.cuts.roll()
        raise
    forward.finish()
    return x


class _Cuts:
    """The positions on the tape between the layers of one pass. A barrier clears them."""

    def __init__(self, site: source.RawSource | None) -> None:
        self.site = site
        self._epoch: object = None
        self._positions: list[int] = []

    def add(self) -> bool:
        """Adds the tape's end, and says whether a barrier has come since the last position."""
        with state.lock:
            tape = state.tape
            is_launched = self._epoch is not None and tape.epoch is not self._epoch
            if is_launched:
                self._positions = []
            self._epoch = tape.epoch
            self._positions.append(len(tape.entries))
        return is_launched

    def roll(self) -> tuple[Roller | None, list[range]]:
        with state.lock:
            tape, positions, self._positions = state.tape, self._positions, []
            if len(positions) < 3 or tape.epoch is not self._epoch or tape.tracing:
                return None, []
            roller = Roller(tape, positions)
            return roller, roller.roll(self.site)


class _Forward:
    def __init__(self) -> None:
        self.cuts, self.count = _Cuts(source.here()), 0
        self.cuts.add()
        #: For each layer, the autograd nodes of what it has returned.
        self._nodes: list[list[Any]] = []
        self._first_nr = self._nr = _next_sequence_nr()
        self.recipes: list[activations.Recipe] = []
        self._launch = ""
        self._is_on_device = False

    def end_layer(self, x: Any) -> None:
        if self.cuts.add():
            site = journal.last_launch[-1].site if journal.last_launch else None
            self._launch = f"layer {self.count} launches the pending work, at "
            self._launch += source.describe(site)
        tensors = [leaf for leaf in pytree.tree_leaves(x) if isinstance(leaf, torch.Tensor)]
        self._is_on_device |= any(leaf.device.type == DEVICE_TYPE for leaf in tensors)
        nodes = dict.fromkeys(leaf.grad_fn for leaf in tensors)
        self._nodes.append([node for node in nodes if _is_since(node, self._nr)])
        self._nr, self.count = _next_sequence_nr(), self.count + 1

    def finish(self) -> None:
        roller, loops = self.cuts.roll()
        if loops:
            _Backward(self.cuts.site).watch([x for x in self._nodes if x], self._first_nr)
        for index in itertools.chain(*loops) if self.recipes and not self._launch else ():
            self.recipes[index].is_in_a_loop = True
        left = self.count - sum(map(len, loops))
        if self._is_on_device and self.count > 1 and (left or len(loops) > 1):
            what = f"ran {left} of {self.count} layers as the plain loop"
            what = what if left else f"made {len(loops)} loops of {self.count} layers"
            reason = f"scan_layers() {what}, because {self._reason(roller, loops)}"
            journal.unscanned(self.cuts.site, reason, is_costly=left + len(loops) > 2 or not loops)

    def _reason(self, roller: Roller | None, loops: list[range]) -> str:
        if self._launch or roller is None:
            return self._launch or "it is called inside a trace"
        if roller.collective is not None:
            place = source.describe(roller.tape.sources.get(roller.collective))
            return f"a layer has a collective, at {place}"
        index = loops[0].stop if loops and loops[0].start == 0 else 1
        return like_layers.difference(roller.layers[index - 1], roller.layers[index], index)


def _is_since(node: Any, sequence_nr: int) -> bool:
    """A leaf's node has the highest number, and belongs to no layer."""
    return node is not None and sequence_nr <= node._sequence_nr() < _next_sequence_nr()


class _Backward:
    """Autograd runs the latest nodes first, so a layer's backward pass begins at its outputs.

    Wherever the cuts fall, the results are the same.
    """

    def __init__(self, site: source.RawSource | None) -> None:
        self._site = site and (*site[:5], source.BACKWARD)
        self._task, self._cuts, self._begun = -1, _Cuts(self._site), set[int]()

    def watch(self, layers: list[list[Any]], first_nr: int) -> None:
        if len(layers) < 2:
            return
        awaiting_backward.add(self)
        for index, nodes in enumerate(layers):
            for node in nodes:
                is_last = index == len(layers) - 1
                node.register_prehook(functools.partial(self._begin_layer, index, is_last))
        _earliest(layers[0], first_nr).register_hook(self._end)

    def _begin_layer(self, index: int, is_last: bool, grads: Any) -> Any:
        if is_last:  # a sum's gradient is expanded, so this layer's ops would differ
            grads = tuple(x if x is None or all(x.stride()) else x.contiguous() for x in grads)
        if self._task != (task := torch._C._current_graph_task_id()):
            self._task, self._cuts, self._begun = task, _Cuts(self._site), set()
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._end)  # for a pass that does not reach the first layer
        if index not in self._begun:
            self._begun.add(index)
            self._cuts.add()
        return grads if is_last else None

    def _end(self, *_: Any) -> None:
        awaiting_backward.discard(self)
        self._cuts.add()
        self._cuts.roll()


def _earliest(nodes: list[Any], first_nr: int) -> Any:
    """The first node that a layer has made, of those behind its outputs."""
    seen, waiting = set(nodes), list(nodes)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node not in seen and _is_since(node, first_nr):
                seen.add(node)
                waiting.append(node)
    return min(seen, key=lambda node: node._sequence_nr())
