"""Carries all that a compiled forward saves for its backward in one tensor object.

AOTAutograd only hands saved tensors on, and making an object for each would be most of a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lazytpu.errors import LazyTPUError
from lazytpu.ir import Layout
from lazytpu.record.tensor import LazyTPUTensor, whole, wrap
from lazytpu.tape.storage import Ref, Storage

_NOTHING = Layout.contiguous((0,), torch.float32)
_NO_VALUE = LazyTPUError("it stands for all the tensors that a compiled region has saved")


@dataclass(frozen=True, slots=True)
class SavedView:
    """A tensor, as a view of one of a list of bases."""

    base: int
    layout: Layout
    offset: int

    def on(self, bases: Sequence[Ref]) -> LazyTPUTensor:
        storage, _, start = bases[self.base]
        return wrap((storage, self.layout, start + self.offset))


@dataclass(frozen=True, eq=False)
class Contents:
    """What a bundle holds. It is worked out once for each signature of the forward."""

    bases: tuple[int, ...]
    """Those of the forward's operands and results that are kept."""
    windows: tuple[SavedView, ...]
    """The saved tensors, as views of the kept bases."""
    watched: tuple[tuple[int, int], ...]
    """A saved tensor's place, and that of the operand or output that shares its memory.

    That object is saved in its stead, so that autograd notices a write to it.
    """
    first_handle: int | None
    """The first place that is not watched. Without one, there is no room for a bundle."""

    @classmethod
    def of(cls, saved: Sequence[SavedView], operands: int, outputs: Sequence[Any]) -> "Contents":
        bases = {base: i for i, base in enumerate(dict.fromkeys(x.base for x in saved))}
        # The last counts, because AOTAutograd puts the base of aliasing outputs after them.
        holders = {x.base: i for i, x in enumerate(outputs, operands) if type(x) is SavedView}
        holders |= {base: base for base in range(operands)}
        windows = tuple(SavedView(bases[x.base], x.layout, x.offset) for x in saved)
        watched = tuple((i, holders[x.base]) for i, x in enumerate(saved) if x.base in holders)
        hidden = (i for i, x in enumerate(saved) if x.base not in holders)
        return cls(tuple(bases), windows, watched, next(hidden, None))

    def pack(self, bases: Sequence[Ref], visible: Sequence[Any]) -> list[Any]:
        """What autograd saves. `visible` has the forward's operands, and then its outputs."""
        kept = [bases[base] for base in self.bases]
        if self.first_handle is None:
            return [_view_of(visible[i], self.windows[place].on(kept)) for place, i in self.watched]
        bundle = Bundle(_NOTHING, _NO_VALUE)
        bundle.contents, bundle.bases = self, kept
        stand_ins = [whole(bundle)] * len(self.windows)
        for place, holder in self.watched:
            stand_ins[place] = visible[holder]
        return stand_ins


def _view_of(holder: LazyTPUTensor, tensor: LazyTPUTensor) -> torch.Tensor:
    """`tensor`, with the version counter of another tensor on its storage."""
    if holder._ref == tensor._ref:
        return holder
    if holder.dtype != tensor.dtype or holder.is_complex():
        return tensor
    return holder.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Bundle(Storage):
    __slots__ = ("bases", "contents")
    bases: list[Ref]
    contents: Contents


def take_out(args: list[Any]) -> tuple[Bundle | None, int, list[Any]]:
    """The bundle among a backward's arguments, where its tensors belong, and the others."""
    for place, arg in enumerate(args):
        if type(arg) is LazyTPUTensor and type(bundle := arg._ref[0]) is Bundle:
            start = place - (bundle.contents.first_handle or 0)
            return bundle, start, args[:start] + args[start + len(bundle.contents.windows) :]
    return None, 0, args
