"""Makes a change when its module is imported, so that lazytpu need not import it."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lazytpu.patching.changes import Change

_watched: dict[str, list[Change]] = {}


def watch(change: Change) -> None:
    """Makes it now if its module is loaded, and after each later import or reload."""
    changes = _watched.setdefault(change.module, [])
    if change not in changes:
        changes.append(change)
    if sys.modules.get(change.module) is not None:
        change.apply()


def forget(change: Change) -> None:
    if change in (changes := _watched.get(change.module, [])):
        changes.remove(change)


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for change in tuple(_watched.get(module.__name__, ())):
            change.undo()  # it may have been made to an earlier copy of the module
            change.apply()


class Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _watched.get(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None
