"""Source lines, written short and safe to show."""

import bisect
import os
import sys
from collections.abc import Hashable
from types import CodeType

from lazytpu.ir import installed
from lazytpu.ir.source import BACKWARD, Line, RawSource, Source, is_users


def key_of(raw: RawSource | None) -> Hashable:
    """Equal for two calls from one place in the program. It is cheap, and keeps nothing alive."""
    if raw is None:
        return None
    code, offset, library, library_offset = raw[:4]
    inner = library and (library.co_filename, library.co_firstlineno, library_offset)
    # A notebook compiles each statement of a cell alone, and only their line tables differ.
    return code.co_filename, code.co_firstlineno, code.co_linetable, offset, inner


def users_key_of(raw: RawSource | None) -> Hashable:
    """Equal for all that one call in the user's code leads to."""
    return key_of((*raw[:2], None, 0, *raw[4:])) if raw and is_users(raw[0]) else None


class Resolver:
    """Resolves many sources. `Source.resolve` would scan a long function once for each."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[CodeType, list[int], list[Line]]] = {}

    def __call__(self, raw: RawSource) -> Source:
        code, offset, library, library_offset, _, phase = raw
        inner = self._line(library, library_offset) if library else None
        return Source(self._line(code, offset), inner, None, phase)

    def _line(self, code: CodeType, offset: int) -> Line:
        if id(code) not in self._tables:
            spans = list(code.co_lines())
            numbers = (number or code.co_firstlineno for _, _, number in spans)
            lines = [Line(code.co_filename, number, code.co_name) for number in numbers]
            self._tables[id(code)] = code, [start for start, _, _ in spans], lines
        _, starts, lines = self._tables[id(code)]
        return lines[bisect.bisect_right(starts, offset) - 1]


def cell_name(file: str) -> str | None:
    """`In[3]`, for the temporary file in which IPython keeps a cell."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    found = name_of(file) if name_of else None
    return found[1] if found else None


def short(line: Line) -> str:
    return printable(f"{cell_name(line.file) or os.path.basename(line.file)}:{line.number}")


def in_library(line: Line) -> str:
    """With the package, because `utils.py` alone could be anyone's."""
    return printable(f"{installed.library_path(line.file) or line.file}:{line.number}")


def innermost(raw: RawSource) -> str:
    source = Source.resolve(raw)
    if source.library_line is None and is_users(raw[0]):
        return short(source.line)
    return in_library(source.library_line or source.line)


def quoted(raw: RawSource | None) -> str:
    """The place and its text, as a phrase for a message."""
    if raw is None:
        return "an unknown line"
    source = Source.resolve(raw)
    text = short(source.line) + (f" (`{printable(source.line.text)}`)" if source.line.text else "")
    if not is_users(raw[0]):
        text = in_library(source.line)
    elif source.library_line:
        text += f", inside {in_library(source.library_line)}"
    return text + (", in backward" if source.phase == BACKWARD else "")


def printable(text: str) -> str:
    """Users' text on one line, with no control character left for a terminal to obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def for_stdout(text: str) -> str:
    """With escapes for the characters that `print` would raise on, as under an ASCII locale."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
