"""``tf.keras.optimizers``."""

from jitops.compat.tf.keras.optimizers import schedules

__all__ = ["schedules"]
