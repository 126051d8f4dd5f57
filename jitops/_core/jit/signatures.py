"""A kernel's arguments as Numba passes them: an array field by field, a tuple spread out."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitops._core.jit.coded import Coded

Signature = tuple[Any, ...]
"""For each argument: a number's type, ``(dtype, ndim)`` for an array, or ``(its signature,)``."""

SLOT = 8  # bytes from one packed parameter to the next
_SCALARS = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
_NULL, _ADDRESS = "8x", "1q"


def spread(
    args: tuple[Any, ...], flat: list[Any], locate: Callable[[Any], int] | None = None
) -> Signature:
    """Append to `flat` the numbers that stand for `args`.

    For the CPU, `locate` gives what takes the place of a NumPy array's address.
    """
    signature: list[Any] = []
    for x in args:
        if (kind := type(x)) in _SCALARS:
            flat.append(x)
            signature.append(kind)
        elif locate and kind is np.ndarray and x.flags.c_contiguous and x.flags.aligned:
            flat += (x.size, x.itemsize, locate(x), *x.shape, *x.strides)
            signature.append((x.dtype, x.ndim))
        elif getattr(x, "_c_contiguous", False):  # only CuPy's arrays and sketches have this
            shape = x.shape
            flat += (x.size, x.itemsize, x.data.ptr, *shape, *x.strides)
            signature.append((x.dtype, len(shape)))
        elif kind is tuple or (not locate and isinstance(x, tuple)):
            signature.append((spread(x, flat, locate),))
        elif x is None:
            signature.append(None)
        elif isinstance(x, Coded):
            ((_, ndim),) = spread((x.bits,), flat, locate)
            signature.append((x.label, ndim))
        else:
            raise TypeError(
                f"argument {len(signature)} must be a C-contiguous CuPy array, a number or a "
                f"tuple, got {kind.__name__}"
            )
    return tuple(signature)


def example(signature: Signature) -> tuple[Any, ...]:
    """Values on the host to which Numba gives the types of `signature`."""

    def value(entry: Any) -> Any:
        if not isinstance(entry, tuple):
            return entry and entry(0)
        return example(*entry) if len(entry) == 1 else np.empty((2,) * entry[1], entry[0])

    return tuple(map(value, signature))


def _codes(values: tuple[Any, ...]) -> Iterator[str]:
    for x in values:
        if isinstance(x, tuple):
            yield from _codes(x)
        elif isinstance(x, np.ndarray):  # it begins with two pointers that only the host uses
            yield from (_NULL, _NULL, "q", "q", _ADDRESS, *"q" * (2 * x.ndim))
        else:
            yield _NULL if x is None else np.dtype(type(x)).char


def addresses_in(signature: Signature) -> list[tuple[int, int]]:
    """Where each array's address is: among the numbers of `spread`, and among the slots."""
    slots = [(k, code) for k, code in enumerate(_codes(example(signature))) if code != _NULL]
    return [(number, slot) for number, (slot, code) in enumerate(slots) if code == _ADDRESS]


def packer(name: str, signature: Signature, parameters: tuple[int, ...]) -> struct.Struct:
    """What puts each of the numbers of `spread` in a slot of its own.

    `parameters` has the sizes that the compiled kernel expects. The driver compares nothing.
    """
    codes = list(_codes(example(signature)))
    if (sizes := tuple(map(struct.calcsize, codes))) != parameters:
        raise RuntimeError(
            f"kernel {name} was compiled for parameters of {parameters} bytes, got {sizes}: "
            "this version of Numba or numba-cuda passes arguments in an unknown way"
        )
    return struct.Struct("".join(f"{c}{SLOT - n}x" for c, n in zip(codes, sizes, strict=True)))
