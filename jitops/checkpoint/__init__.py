"""Checkpoints: one ``.npz`` file that is written atomically and never holds a pickle."""

from jitops.checkpoint.restore import load
from jitops.checkpoint.write import save

__all__ = ["load", "save"]
