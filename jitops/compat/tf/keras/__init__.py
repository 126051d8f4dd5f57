"""``tf.keras``."""

from jitops.compat.tf.keras import optimizers

__all__ = ["optimizers"]
