"""The demo's text, as a tensor of character codes."""

import re
from pathlib import Path

import torch

from lazytpu.errors import LazyTPUError


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        # Without the rules and indentation of the help pages, which would be most of the sample.
        return re.sub(r"[\s*=+|-]{2,}|\n", " ", " ".join(topics.values()))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LazyTPUError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise LazyTPUError(f"{path} is not UTF-8 text; save it as UTF-8")
    if not text.strip():
        raise LazyTPUError(f"{path} is empty")
    return text


class Corpus:
    def __init__(self, text: str, context: int) -> None:
        if len(text) <= context:
            raise LazyTPUError(f"the text has {len(text)} characters; it needs over {context}")
        self.alphabet = sorted(set(text))
        code_of = {character: code for code, character in enumerate(self.alphabet)}
        self.windows = torch.tensor([code_of[c] for c in text]).unfold(0, context + 1, 1)

    def batch(self, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Random stretches of the text, and the same stretches one character on."""
        chosen = self.windows[torch.randint(len(self.windows), (size,))]
        return chosen[:, :-1], chosen[:, 1:]

    def decode(self, codes: list[int]) -> str:
        return "".join(self.alphabet[code] for code in codes)
