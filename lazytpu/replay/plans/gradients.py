"""Gives a leaf its new gradient. Making and freeing those objects would be a tenth of a replay."""

import sys
import weakref
from typing import Any

import torch

from lazytpu.record.tensor import REF_ATTRIBUTE, LazyTPUTensor, instance_dict, wrap
from lazytpu.tape.storage import Ref


def _holders(leaf: torch.Tensor) -> tuple[int, int, int]:
    """Of its gradient, in Python and in C++."""
    gradient: Any = leaf.grad
    return sys.getrefcount(gradient), gradient._use_count(), weakref.getweakrefcount(gradient)


def _holders_if_unshared() -> tuple[int, int, int]:
    leaf = torch.zeros((), device="cpu")
    leaf.grad = leaf.clone()
    return _holders(leaf)


_UNSHARED = _holders_if_unshared()


def set_gradient(ref: Ref, leaf: torch.Tensor) -> Any:
    """The old object takes the new storage, if only the leaf holds it: nobody can tell."""
    if type(leaf.grad) is LazyTPUTensor and _holders(leaf) == _UNSHARED:
        old = leaf.grad
        attributes = instance_dict(old)
        window = attributes.get(REF_ATTRIBUTE)
        if window and len(attributes) == 1 and window[1:] == ref[1:] and not old.requires_grad:
            attributes[REF_ATTRIBUTE] = ref
            return old
    leaf.grad = made = wrap(ref)
    return made
