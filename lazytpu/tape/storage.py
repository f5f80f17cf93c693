"""The memory that tensors share. Values belong to storages: a tensor is only a window on one."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from lazytpu.ir import Layout
from lazytpu.ir.sharding import Sharding
from lazytpu.tape import listener

History: TypeAlias = "tuple[int | None, Layout, History] | None"


class Storage:
    """Its contents are one array of `layout.shape`, which lies in memory as `layout` says.

    While `epoch` is the tape's, `value` is the contents. Otherwise `buffer` is, and no other
    storage holds that buffer, which is what makes it safe to donate.
    """

    __slots__ = (
        "__weakref__",
        "buffer",
        "epoch",
        "history",
        "input",
        "is_checked",
        "layout",
        "mark",
        "value",
    )

    #: How it is sharded, through any write, and the layout whose dimensions that speaks of.
    #: It is left unset on other storages, so that they do not pay for it.
    mark: tuple[Layout, Sharding] | None

    def __init__(self, layout: Layout, buffer: Any = None) -> None:
        self.layout = layout
        #: A device buffer, or the exception that kept it from being computed.
        self.buffer = buffer
        self.epoch: object = None
        self.value = -1
        #: The value under which `buffer` entered the tape, if it did.
        self.input: int | None = None
        #: What it held before each write of this epoch, newest first. `None` stands for `buffer`.
        self.history: History = None
        #: Whether the step that made `buffer` had checks, or read such a storage.
        self.is_checked: bool | None = None

    @property
    def nbytes(self) -> int:
        return self.layout.type.nbytes

    def past_values(self) -> Iterator[int]:
        """Its values on the tape, newest first."""
        yield self.value
        history = self.history
        while history is not None:
            value, _, history = history
            if value is not None:
                yield value

    def buffer_layout(self) -> Layout:
        """The layout that it had before any write on the tape."""
        layout, history = self.layout, self.history
        while history is not None:
            _, layout, history = history
        return layout

    def assign(self, buffer: Any) -> None:
        """Takes the storage off the tape, with these contents."""
        listener.tell(listener.Event.UNREPEATABLE, "it replaces a tensor's memory")
        self.buffer, self.epoch, self.input, self.history = buffer, None, None, None


Ref = tuple[Storage, Layout, int]
"""A tensor's storage, layout and offset."""
