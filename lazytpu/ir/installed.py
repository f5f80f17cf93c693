"""Tells the files that an installer put in place from those that the user can edit."""

import functools
import importlib.metadata
import linecache
import os
import sys
import sysconfig
from pathlib import Path

#: The last holds the code that transformers fetches with a model.
_PACKAGE_FOLDERS = ("site-packages", "dist-packages", "transformers_modules")
_LONGEST_LAUNCHER = 12


@functools.lru_cache(maxsize=4096)
def library_path(filename: str) -> str | None:
    """Such as `transformers/trainer.py`. None for the user's files, editable installs included."""
    path = Path(os.path.abspath(filename))
    searched = {os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)}
    for folder in path.parents:
        inside = path.relative_to(folder)
        if (
            folder.name in _PACKAGE_FOLDERS
            or str(folder) == sysconfig.get_path("stdlib")
            or (str(folder) in searched and inside.parts[0] in _installed_in(str(folder)))
        ):
            return inside.as_posix()
    return None


def package_of(filename: str) -> str | None:
    path = library_path(filename)
    return path and path.partition("/")[0].removesuffix(".py")


def is_launcher(filename: str) -> bool:
    """Whether it is the stub that an installer writes for a package's command."""
    path = Path(filename)
    if path.suffix or path.parent.name != "bin":
        return False
    lines = linecache.getlines(filename)
    return 0 < len(lines) <= _LONGEST_LAUNCHER and lines[-1].strip().startswith("sys.exit(")


@functools.cache
def _installed_in(folder: str) -> set[str]:
    """By the installer's records, since `pip install --target` may share a folder with scripts."""
    found = importlib.metadata.distributions(path=[folder])
    rows = (row for each in found for row in (each.read_text("RECORD") or "").splitlines())
    return {row.partition(",")[0].partition("/")[0] for row in rows}
