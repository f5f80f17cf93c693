"""The table of patches, and the functions that apply its rows."""

import contextlib
import enum
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lazytpu import settings
from lazytpu.patching import import_hook
from lazytpu.patching.changes import Change


class When(enum.Enum):
    IMPORT = enum.auto()
    FIRST_USE = enum.auto()
    FIRST_OP = enum.auto()
    PREFLIGHT = enum.auto()
    DISTRIBUTED = enum.auto()
    DDP_UNUSED = enum.auto()
    RUN = enum.auto()
    # At the import of the integration of that name.
    LIGHTNING = enum.auto()
    KERAS = enum.auto()
    ACCELERATE = enum.auto()
    TRANSFORMERS = enum.auto()


@dataclass(eq=False)
class Patch:
    when: When
    what: str
    changes: list[Change]
    why: str
    test: str
    only_if: Callable[[], bool] | None
    waits_for_import: bool
    module: str

    def apply(self, *context: Any) -> None:
        """Makes the changes that are not made yet."""
        if self.what == settings.patch_left_out() or (self.only_if and not self.only_if()):
            return
        for change in self.changes:
            if self.waits_for_import:
                import_hook.watch(change)
            elif not change.is_made:
                change.apply(*context)

    def undo(self) -> None:
        for change in reversed(self.changes):
            import_hook.forget(change)
            change.undo()

    @contextlib.contextmanager
    def applied(self, *context: Any) -> Iterator[None]:
        """For a block. Its wrappers and hooks get `context` as their first arguments."""
        try:
            self.apply(*context)
            yield
        finally:
            self.undo()


#: By `what`, in the order of their declaration, which is the order in which they are applied.
rows: dict[str, Patch] = {}


def patch(
    when: When,
    what: str | Change,
    *changes: Change,
    why: str,
    test: str,
    only_if: Callable[[], bool] | None = None,
    waits_for_import: bool = False,
    dispensable: bool = False,
) -> Patch:
    """Declares a row. `what` and `why` are Markdown. Without `what`, the row lists its targets.

    `test`, a path below `tests/` and a function, must fail without the patch. With
    `waits_for_import`, each change is made only once someone else has imported its module.
    Without a `dispensable` patch, results are still right: something is slower, or is refused.
    """
    if isinstance(what, Change):
        changes = (what, *changes)
        what = ", ".join(f"`{change.target.replace(':', '.')}`" for change in changes)
    module = sys._getframe(1).f_globals["__name__"]
    if (earlier := rows.get(what)) is not None:
        if earlier.module != module:
            raise ValueError(f"{earlier.module} has already declared the patch {what!r}")
        earlier.undo()  # the module is being imported again, as after an import that failed
    for change in changes:
        change.is_dispensable = dispensable
    row = rows[what] = Patch(when, what, [*changes], why, test, only_if, waits_for_import, module)
    return row


def apply(when: When) -> None:
    """Applies what is still missing, so it can be called again after an error."""
    for row in tuple(rows.values()):
        if row.when is when:
            row.apply()
