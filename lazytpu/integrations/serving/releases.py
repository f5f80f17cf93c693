"""The releases of transformers that these patches serve."""

import functools
from importlib import metadata

from lazytpu.patching import versions


@functools.cache
def is_supported() -> bool:
    """Earlier releases have other classes, and other names for a cache."""
    try:
        return versions.parsed(metadata.version("transformers")) >= (5, 27)
    except metadata.PackageNotFoundError:
        return False
