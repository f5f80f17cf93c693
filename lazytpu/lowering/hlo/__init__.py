"""StableHLO's ops as functions on typed values. Dimensions are non-negative here."""

from lazytpu.lowering.hlo.contractions import *  # noqa: F403
from lazytpu.lowering.hlo.control import *  # noqa: F403
from lazytpu.lowering.hlo.elementwise import *  # noqa: F403
from lazytpu.lowering.hlo.indexing import *  # noqa: F403
from lazytpu.lowering.hlo.reductions import *  # noqa: F403
from lazytpu.lowering.hlo.shapes import *  # noqa: F403
from lazytpu.lowering.hlo.threefry import *  # noqa: F403
