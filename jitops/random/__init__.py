"""Samplers. They draw on the arrays' device, from a seed or a generator."""

from jitops.random.samplers import add_noise, categorical, plackett_luce

__all__ = ["add_noise", "categorical", "plackett_luce"]
