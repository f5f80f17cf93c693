"""Gives the programs that ran to the real TPU compiler."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from conformance import results
from lazytpu.runtime import cross_compiler
from lazytpu.runtime.code import Code
from lazytpu.runtime.executables import RefusedError

TOPOLOGY = "v5e:2x2"
#: At full effort, the search for a tiling of `conv3d`'s samples takes over a quarter of an hour.
_CONVOLVES_VOLUMES = "#stablehlo.conv<[b, 0, 1, 2, f]"


def _acceptance(digest: str) -> Path:
    """A file that exists once this version of the compiler has accepted this very text."""
    version = importlib.metadata.version("libtpu")
    return results.program_path(digest).with_suffix(f".accepted-by-{version}")


def refusal(programs: Sequence[str]) -> str | None:
    """The compiler's message for the first of the programs that it refuses."""
    for digest in programs:
        if not _acceptance(digest).exists():
            text = results.program_path(digest).read_text()
            try:
                cross_compiler.compile_code(Code(text), TOPOLOGY, quick=_CONVOLVES_VOLUMES in text)
            except RefusedError as error:
                return " ".join(str(error).split())[:300]
            _acceptance(digest).touch()
    return None
