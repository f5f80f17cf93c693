"""The oldest release of each framework that is tested. An older one is refused at import."""

import re
import sys
from importlib import metadata

#: By the name that pip knows. The extras in pyproject.toml have the same bounds.
OLDEST = {
    "accelerate": (1, 3),
    "keras": (3, 14),
    "lightning": (2, 4),
    "pytorch-lightning": (2, 4),
    "transformers": (4, 57),
}
_SHIPPED_IN = {"lightning_fabric": "pytorch-lightning", "pytorch_lightning": "pytorch-lightning"}


def require(package: str) -> None:
    """It does not import the package, since an old one may fail there with no word of why."""
    name = _SHIPPED_IN.get(package, package)
    try:
        found = getattr(sys.modules.get(package), "__version__", None) or metadata.version(name)
    except metadata.PackageNotFoundError:
        return  # its import will say so
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST[name]:
        oldest = ".".join(map(str, OLDEST[name]))
        raise ImportError(
            f"lazytpu supports {name} {oldest} and later, and {found} is installed. "
            f"Upgrade it: pip install '{name}>={oldest}'"
        )
