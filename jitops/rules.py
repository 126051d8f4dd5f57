"""The scalar mathematics behind the ops, callable inside your own ``@njit`` or ``@cuda.jit`` code.

Rules check nothing. They are plain Python functions too.
"""

from jitops import boxes, losses, schedules
from jitops._core.jit.compile import announce_rules as _announce
from jitops._pickling import publish as _publish
from jitops.boxes.rules import *  # noqa: F403
from jitops.losses.rules import *  # noqa: F403
from jitops.schedules.rules import *  # noqa: F403

__all__ = []
__all__ += boxes.rules.__all__
__all__ += losses.rules.__all__
__all__ += schedules.rules.__all__
_publish(__name__)
_announce(*map(globals().get, __all__))  # not every compiler of Numba's says when it starts
