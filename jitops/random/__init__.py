"""Samplers. They draw on the arrays' device, from a seed or a generator."""

from jitops._pickling import publish as _publish
from jitops.random.samplers import add_noise, categorical, plackett_luce

__all__ = ["add_noise", "categorical", "plackett_luce"]
_publish(__name__)
