"""Makes a change when its module is imported, so that lazytpu need not import it."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from lazytpu.patching import versions
from lazytpu.patching.changes import Change

#: Each change is listed under its module, and under that module's top package.
_watched: dict[str, dict[Change, None]] = {}


def watch(change: Change) -> None:
    """Makes the change now if its module is loaded, and after each later import or reload."""
    for name in (change.package, change.module):
        _watched.setdefault(name, {})[change] = None
    _apply_if_loaded(change)


def forget(change: Change) -> None:
    for name in (change.package, change.module):
        _watched.get(name, {}).pop(change, None)


def _apply_if_loaded(change: Change) -> None:
    """A module that has moved is never imported, so it is looked for once its package is loaded."""
    if sys.modules.get(change.module) is not None:
        change.apply()
    elif versions.imported(change.package) and not _is_on_disk(change.module):
        change.report_missing()


def _is_on_disk(module: str) -> bool:
    """`importlib.util.find_spec` would import the packages above the module."""
    package, *names = module.split(".")
    folders = getattr(sys.modules[package], "__path__", None)
    for name in names:
        if (spec := PathFinder.find_spec(name, list(folders or ()))) is None:
            return False
        folders = spec.submodule_search_locations
    return True


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for change in tuple(_watched.get(module.__name__, ())):
            if change.module == module.__name__:
                change.undo()  # it may have been made to an earlier copy of the module
            _apply_if_loaded(change)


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
