"""StableHLO's ops as functions on typed values. Dimensions are non-negative here."""

from lazytpu.hlo.contractions import *  # noqa: F403
from lazytpu.hlo.control import *  # noqa: F403
from lazytpu.hlo.elementwise import *  # noqa: F403
from lazytpu.hlo.indexing import *  # noqa: F403
from lazytpu.hlo.ragged import *  # noqa: F403
from lazytpu.hlo.reductions import *  # noqa: F403
from lazytpu.hlo.shapes import *  # noqa: F403
from lazytpu.hlo.threefry import *  # noqa: F403
