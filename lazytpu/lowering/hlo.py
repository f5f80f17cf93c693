"""Another name for `lazytpu.hlo`, by which rules written outside this package import it."""

from lazytpu.hlo import *  # noqa: F403
