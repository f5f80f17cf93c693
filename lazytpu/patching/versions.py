"""The releases of PyTorch and the frameworks that the patches have been checked against."""

import re
import sys
from importlib import metadata

#: The oldest and the newest, by the name that pip knows. pyproject.toml has the same lower bounds.
TESTED = {
    "torch": ("2.11", "2.14"),
    "accelerate": ("1.3", "1.16"),
    "keras": ("3.14", "3.16"),
    "lightning": ("2.4", "2.6"),
    "pytorch-lightning": ("2.4", "2.6"),
    "transformers": ("4.57", "5.27"),
}
_SHIPPED_IN = {"lightning_fabric": "pytorch-lightning", "pytorch_lightning": "pytorch-lightning"}


def parsed(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def imported(package: str) -> str:
    """The version of a package that is loaded, or else an empty string."""
    return str(getattr(sys.modules.get(package), "__version__", ""))


def is_tested(package: str) -> bool:
    bounds = TESTED.get(_SHIPPED_IN.get(package, package))
    return bool(bounds and parsed(bounds[0]) <= parsed(imported(package))[:2] <= parsed(bounds[1]))


def require(package: str) -> None:
    """Refuses an old release before it is imported, since that may fail with no word of why."""
    name = _SHIPPED_IN.get(package, package)
    try:
        found = imported(package) or metadata.version(name)
    except metadata.PackageNotFoundError:
        return  # its import will say so
    if parsed(found) < parsed(oldest := TESTED[name][0]):
        raise ImportError(
            f"lazytpu supports {name} {oldest} and later, and {found} is installed. "
            f"Upgrade it: pip install '{name}>={oldest}'"
        )
