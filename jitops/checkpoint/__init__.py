"""Checkpoints: one ``.npz`` file that is written atomically and never holds a pickle."""

from jitops._pickling import publish as _publish
from jitops.checkpoint.restore import load
from jitops.checkpoint.write import save

__all__ = ["load", "save"]
_publish(__name__, "jitops")
