"""Autograd's objects: its graph, its hooks, and the gradients of leaves."""

import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lazytpu.record.tensor import LazyTPUTensor, instance_dict, wrap
from lazytpu.tape.storage import Ref

#: A leaf whose gradient nothing else holds.
_PROBE = torch.zeros((), device="cpu")
_PROBE.grad = _PROBE.clone()
#: How many hooks were registered by runs that `jit` understood whole, as FSDP2's are in each step.
_seen_hooks = 0


def unseen_hooks() -> int:
    """It grows with each hook that no guard may see: C++ keeps those of the graph's nodes."""
    return RemovableHandle.next_id - _seen_hooks


def see_hooks(unseen_before: int) -> None:
    global _seen_hooks
    _seen_hooks += unseen_hooks() - unseen_before


def graph_of(roots: Iterable[Any]) -> Iterator[Any]:
    """These nodes, and all that they lead to."""
    waiting = [node for node in roots if node is not None]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        found = [each for each, _ in node.next_functions if each is not None and each not in seen]
        seen.update(found)
        waiting += dict.fromkeys(found)


def _holders(leaf: Any) -> Any:
    """How many hold its gradient, in Python and in C++."""
    if (x := leaf.grad) is not None:
        return sys.getrefcount(x), x._use_count(), weakref.getweakrefcount(x)


def set_gradients(leaves: Sequence[Any], windows: Sequence[Ref]) -> Iterator[Any]:
    """New objects would take a tenth of a replay, so one that only its leaf holds is reused."""
    with torch._C.DisableTorchFunctionSubclass():  # or each getter would look for it
        unshared = _holders(_PROBE)
        for leaf, ref in zip(leaves, windows, strict=True):
            is_free = _holders(leaf) == unshared and type(gradient := leaf.grad) is LazyTPUTensor
            is_plain = is_free and [*instance_dict(gradient)] == ["_ref"]
            if is_plain and not gradient.requires_grad and gradient._ref[1:] == ref[1:]:
                gradient._ref = ref
            else:
                leaf.grad = gradient = wrap(ref)
            yield gradient
