"""The demo's text, as an array of character codes."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from lazytpu.errors import LazyTPUError

#: One string of a whole file could take four bytes a character.
_PIECE_CHARACTERS = 2**20


def read_pieces(path: Path | None) -> Iterator[str]:
    if path is None:
        from pydoc_data.topics import topics

        # Without the rules and indentation of the help pages, which would be most of the sample.
        yield re.sub(r"[\s*=+|-]{2,}|\n", " ", " ".join(topics.values()))
        return
    is_blank, not_text = True, LazyTPUError(f"{path} is not UTF-8 text; save it as UTF-8")
    try:
        with path.open(encoding="utf-8-sig") as file:
            while piece := file.read(_PIECE_CHARACTERS):
                if "\0" in piece:
                    raise not_text
                is_blank = is_blank and piece.isspace()
                yield piece
    except OSError as error:
        raise LazyTPUError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise not_text from None
    if is_blank:
        raise LazyTPUError(f"{path} is empty")


class Corpus:
    """Takes one byte a character, or more if there are over 256 different ones."""

    def __init__(self, pieces: Iterable[str], context: int) -> None:
        self.alphabet: list[str] = []
        code_of, coded = np.full(sys.maxunicode + 1, -1, np.int32), []
        for piece in pieces:
            points = np.frombuffer(piece.encode("utf-32-le"), "<u4")
            for point in np.unique(points[code_of[points] < 0]):
                code_of[point] = len(self.alphabet)
                self.alphabet.append(chr(point))
            coded.append(code_of[points].astype(np.min_scalar_type(len(self.alphabet) - 1)))
        self.length = sum(map(len, coded))
        if self.length <= context:
            raise LazyTPUError(f"the text has {self.length} characters; it needs over {context}")
        self._windows = np.lib.stride_tricks.sliding_window_view(np.concatenate(coded), context + 1)

    def batch(self, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Random stretches of the text, and the same stretches one character on."""
        starts = torch.randint(len(self._windows), (size,)).numpy()
        chosen = torch.from_numpy(self._windows[starts].astype(np.int64))
        return chosen[:, :-1], chosen[:, 1:]

    def decode(self, codes: list[int]) -> str:
        return "".join(self.alphabet[code] for code in codes)
