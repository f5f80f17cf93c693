"""A replay builds no autograd graph. This checks that nothing outside the call could miss one."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lazytpu.replay.guards.builder import GuardBuilder
from lazytpu.replay.observing.python_state import PythonState
from lazytpu.replay.plans.code import Statement, as_tuple, call
from lazytpu.replay.refusal import NotReplayableError


class Graphs:
    def __init__(self, guards: GuardBuilder, state: PythonState) -> None:
        self._guards, self._state = guards, state
        self._first = torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined]
        #: The nodes whose saved tensors a backward pass has freed.
        self.spent: set[int] = set()
        #: The registers of the given storages that the run's own ops write.
        self.written: set[int] = set()

    def before_backward(self, roots: Sequence[Any], keeps_graph: bool) -> None:
        nodes = list(_nodes(getattr(x, "node", None) or x.grad_fn for x in roots))
        numbers = {node._sequence_nr() for node in nodes if not hasattr(node, "variable")}
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        for leaf in leaves + [x for x in roots if getattr(x, "is_leaf", False)]:
            self._state.note_gradient(leaf)
        if min(numbers, default=self._first) < self._first:
            raise NotReplayableError(
                "its backward pass goes on into a graph that was made before the call",
                "Detach its arguments, or move that part of the forward pass into it.",
            )
        self.spent |= set() if keeps_graph else numbers

    def bumps(self) -> list[Statement]:
        """What tells graphs made before the call that their saved tensors were overwritten."""
        storages = self._guards.storages
        tensors = [
            node.register
            for node, window, version, _ in self._guards.tensors
            if storages[id(weakref.ref(window[0]))].index in self.written
            and version not in (None, node.value._version)
        ]
        return [Statement(call(torch._C._increment_version, as_tuple(tensors)))] * bool(tensors)


def check_spent(tensors: Iterable[weakref.ref[torch.Tensor]], spent: set[int]) -> None:
    for tensor in (reference() for reference in tensors):
        if tensor is not None and spent.isdisjoint(
            x._sequence_nr() for x in _nodes([tensor.grad_fn])
        ):
            raise NotReplayableError(
                "it returns or keeps a tensor through which a backward pass could still run",
                "Detach that tensor, use torch.no_grad(), or call backward() in the function.",
            )


def _nodes(roots: Iterable[Any]) -> Iterator[Any]:
    waiting = [node for node in roots if node is not None]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        found = [each for each, _ in node.next_functions if each is not None and each not in seen]
        seen.update(found)
        waiting += dict.fromkeys(found)
