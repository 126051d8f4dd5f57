"""``tf.compat``."""

from jitops.compat.tf.compat import v1

__all__ = ["v1"]
