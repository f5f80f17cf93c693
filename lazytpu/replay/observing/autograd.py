"""A replay builds no autograd graph. This checks that nothing outside the call could miss one."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.replay.guards.survey import Survey
from lazytpu.replay.plans.events import Call, Expected
from lazytpu.replay.plans.templates import Frozen, Register
from lazytpu.replay.refusal import NotReplayableError


class Graphs:
    def __init__(self, survey: Survey) -> None:
        self._first = torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined]
        #: The nodes whose saved tensors a backward pass has freed.
        self._spent: set[int] = set()
        #: The registers of the given storages that the run's own ops write.
        self.written: set[int] = set()
        self._versions = [
            (node, node.value._version, survey.objects[id(ref_of(node.value)[0])].index)
            for node in survey.objects.values()
            if isinstance(node.value, LazyTPUTensor) and not node.value.is_inference()
        ]

    def before_backward(self, roots: Sequence[Any], keeps_graph: bool) -> None:
        numbers = set(_sequence_numbers(getattr(x, "node", None) or x.grad_fn for x in roots))
        if min(numbers, default=self._first) < self._first:
            raise NotReplayableError(
                "its backward pass goes on into a graph that was made before the call",
                "Detach its arguments, or move that part of the forward pass into it.",
            )
        self._spent |= set() if keeps_graph else numbers

    def check_spent(self, tensors: Iterable[weakref.ref[torch.Tensor]]) -> None:
        for reference in tensors:
            tensor = reference()
            if tensor is not None and self._spent.isdisjoint(_sequence_numbers([tensor.grad_fn])):
                raise NotReplayableError(
                    "it returns or keeps a tensor through which a backward pass could still run",
                    "Detach that tensor, use torch.no_grad(), or call backward() in the function.",
                )

    def bumped(self) -> Call | None:
        """What tells graphs made before the call that their saved tensors were overwritten."""
        tensors = tuple(
            Register(node.index)
            for node, version, storage in self._versions
            if storage in self.written and node.value._version != version
        )
        bump = Call(
            torch._C._increment_version, (Frozen(tuple, tensors),), outcome=(Expected(None),)
        )
        return bump if tensors else None

    def let_go(self) -> None:
        self._versions.clear()


def _sequence_numbers(roots: Iterable[Any]) -> Iterator[int]:
    waiting = [node for node in roots if node is not None]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if not hasattr(node, "variable"):
            yield node._sequence_nr()
        found = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= found
        waiting += found
