"""A replay builds no autograd graph. This checks that nothing outside the call could miss one."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lazytpu.replay.refusal import NotReplayableError

#: The number that autograd's next node will get.
next_node = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]


class Graphs:
    def __init__(self) -> None:
        self._first = next_node()
        #: The nodes whose saved tensors a backward pass has freed.
        self._spent: set[int] = set()

    def before_backward(self, roots: Sequence[Any], keeps_graph: bool) -> list[torch.Tensor]:
        """Gives the leaves that the pass reaches."""
        nodes = list(_nodes(getattr(x, "node", None) or x.grad_fn for x in roots))
        numbers = {node._sequence_nr() for node in nodes if not hasattr(node, "variable")}
        if min(numbers, default=self._first) < self._first:
            raise NotReplayableError(
                "its backward pass goes on into a graph that was made before the call",
                "Detach its arguments, or move that part of the forward pass into it.",
            )
        self._spent |= set() if keeps_graph else numbers
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        return leaves + [x for x in roots if getattr(x, "is_leaf", False)]

    def check_spent(self, tensors: Iterable[weakref.ref[torch.Tensor]]) -> None:
        for tensor in (x for reference in tensors if (x := reference()) is not None):
            if self._spent.isdisjoint(x._sequence_nr() for x in _nodes([tensor.grad_fn])):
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
