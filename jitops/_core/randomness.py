"""Random numbers made on the device where they are needed.

Each draw takes one 64-bit key from the caller's generator and hashes it with every element's
position (SplitMix64: Steele, Lea and Flood, 2014). So the generator's state stays on the host,
where it can be saved, and the thread count changes nothing.
"""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core import scalar
from jitops._core.compile import rule
from jitops._core.kinds import Array, array_module
from jitops._core.layout import require_memory
from jitops._core.loops import map_rule

u64 = np.uint64
_GAMMA, _MIX1, _MIX2 = u64(0x9E3779B97F4A7C15), u64(0xBF58476D1CE4E5B9), u64(0x94D049BB133111EB)
_ROW = 1024  # positions come from two short arrays, not one as long as the result


def generator(rng: Any) -> np.random.Generator:
    """A NumPy generator for `rng`: None, a seed, or a NumPy, CuPy or torch generator."""
    if isinstance(rng, np.random.Generator):
        return rng
    library = type(rng).__module__.partition(".")[0]
    if library == "torch" and type(rng).__name__ == "Generator":
        rng = int(sys.modules["torch"].randint(2**62, (), generator=rng, device=rng.device))
    elif library in ("numpy", "cupy") and hasattr(rng, "standard_normal"):
        draw = rng.integers if hasattr(rng, "integers") else rng.randint
        rng = draw(0, 2**31 - 1, 4).tolist()
    elif isinstance(rng, numbers.Integral) and not isinstance(rng, bool):
        if rng < 0:
            raise ValueError(f"rng must not be a negative seed, got {rng}")
    elif not (rng is None or isinstance(rng, np.random.SeedSequence | np.random.BitGenerator)):
        raise TypeError(f"rng must be None, an integer seed or a generator, got {rng!r}")
    return np.random.default_rng(rng)


@rule
def _bits(key: Any, position: Any) -> Any:
    z = key + u64(position) * _GAMMA
    z = (z ^ (z >> u64(30))) * _MIX1
    z = (z ^ (z >> u64(27))) * _MIX2
    return z ^ (z >> u64(31))


@rule
def _uniform(key: Any, row: Any, column: Any, step: Any) -> Any:
    """The middle of a random one of the intervals of width `step`: never 0 or 1."""
    real = type(step)
    drop = u64(41) if step > 1e-9 else u64(12)
    return (real(np.int64(_bits(key, row + column) >> drop)) + real(0.5)) * step


@rule
def _normal(key: Any, row: Any, column: Any, step: Any) -> Any:
    radius = scalar.sqrt(-2 * scalar.log(_uniform(key, 2 * row, 2 * column, np.float64(2.0**-52))))
    turn = _uniform(key, 2 * row, 2 * column + 1, step)
    return radius * scalar.cos(type(step)(2 * math.pi) * turn)


def _draw(
    sample: Callable[..., Any], rng: Any, shape: tuple[int, ...], dtype: Any, like: Array
) -> Array:
    require_memory("the sample", shape, dtype, like)
    key = generator(rng).integers(2**64, dtype=u64)
    xp, size = array_module(like), math.prod(shape)
    step = np.float32(2.0**-23) if np.dtype(dtype) == np.float32 else np.float64(2.0**-52)
    rows, columns = xp.arange(0, size, _ROW)[:, None], xp.arange(min(size, _ROW))
    grid = map_rule(sample, (rows.size, columns.size), step.dtype, key, rows, columns, step, cost=8)
    return grid.ravel()[:size].reshape(shape).astype(dtype, copy=False)


def uniform(rng: Any, shape: tuple[int, ...], dtype: Any, like: Array) -> Array:
    """Uniform on the open interval (0, 1), on the device of `like`."""
    return _draw(_uniform, rng, shape, dtype, like)


def normal(rng: Any, shape: tuple[int, ...], dtype: Any, like: Array) -> Array:
    """Standard normal, on the device of `like`."""
    return _draw(_normal, rng, shape, dtype, like)
