"""Finds the line at which a test planted something."""

import inspect
import sys


def line(marker="here"):
    """The number of the calling test's line that ends in `# marker`."""
    lines, first = inspect.getsourcelines(sys._getframe(1).f_code)
    (number,) = (n for n, text in enumerate(lines, first) if text.rstrip().endswith(f"# {marker}"))
    return number
