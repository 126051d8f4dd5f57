"""The generator that an `rng` argument stands for, and the key that an op draws from it."""

from __future__ import annotations

import numbers
import sys
from typing import Any

import numpy as np

from jitops._core.arrays.gpu_interop import refuse_capture
from jitops._core.arrays.kinds import Array, device_of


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


def new_key(rng: Any, like: Array = None) -> np.uint64:
    """The next 64 bits of `rng`, anything that `generator` takes, for an op on `like`."""
    # A seed gives the same draw at every call anyway.
    if type(like) is not np.ndarray and not isinstance(rng, numbers.Integral):
        refuse_capture("this random draw", device_of(like))
    rng = generator(rng)
    if type(bits := rng.bit_generator) is np.random.PCG64:  # others' raw words may be shorter
        return np.uint64(bits.random_raw())
    return np.uint64(rng.integers(2**64, dtype=np.uint64))
