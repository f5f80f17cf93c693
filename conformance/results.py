"""What a check found, kept on disk so that a sweep can resume."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "build" / "conformance"

Key = tuple[str, str]
"""An entry's name and a mode."""


@dataclass
class Result:
    samples: int = 0
    failure: str | None = None
    fallbacks: list[str] = field(default_factory=list)
    by_float64: int = 0
    """How many samples were outside the tolerance, but about as near to float64 as eager CPU."""
    padded: int = 0
    """How many of its launches had padding."""
    obstacles: list[str] = field(default_factory=list)
    """What kept a size from being padded."""
    programs: list[str] = field(default_factory=list)
    seconds: float = 0

    @property
    def counts(self) -> bool:
        return bool(self.samples or self.failure)


def load() -> dict[Key, Result]:
    """The latest result for each entry and mode."""
    path = FOLDER / "results.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {(name, mode): Result(**fields) for name, mode, fields in rows}


def save(key: Key, result: Result) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "results.jsonl").open("a") as file:
        file.write(json.dumps([*key, dataclasses.asdict(result)]) + "\n")


def program_path(digest: str) -> Path:
    return FOLDER / "programs" / f"{digest}.mlir"


def save_program(text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()[:20]
    program_path(digest).parent.mkdir(parents=True, exist_ok=True)
    program_path(digest).write_text(text)
    return digest
