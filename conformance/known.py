"""The list of known failures, and how a run differs from it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance.results import Key, Result


def groups() -> list[dict[str, Any]]:
    """Each has a `reason`, and `entries`: a table from an entry's name to its failing modes."""
    text = Path(__file__).with_name("known_failures.toml").read_text()
    return tomllib.loads(text).get("failure", [])


def failures() -> set[Key]:
    """Padding changes nothing, so what fails without it fails with it."""
    padded = {"float32": "padded", "int64": "padded_int64", "gradients": "padded_gradients"}
    return {
        (name, each)
        for group in groups()
        for name, modes in group["entries"].items()
        for mode in modes
        for each in (mode, padded.get(mode, mode))
    }


def surprises(found: Mapping[Key, Result], known: set[Key]) -> tuple[list[Key], list[Key]]:
    """The new failures, and the known failures that passed."""
    new = [key for key, result in found.items() if result.failure and key not in known]
    return new, [key for key, result in found.items() if not result.failure and key in known]
