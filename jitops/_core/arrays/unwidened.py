"""Arrays of half precision that pass for float32, so that an op's kernels read them where they lie.

They have views and nothing else. `Role.DIRECT` says that an op needs no more than that.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.kinds import TORCH, Array, holds_floats, kind_of, like_cupy, like_numpy
from jitops._core.arrays.layout import dense
from jitops._core.jit import halves

LARGE = 1 << 18
"""Elements from which half precision is read directly even in a first call. The CPU converts fewer
within its caches, and keeps the kernels that it has for float32."""


def is_large(x: Any) -> bool:
    """Whether an array of any kind has half precision, and so many elements."""
    if x.itemsize != 2:
        return False
    return (x.numel() if kind_of(x) is TORCH else x.size) >= LARGE and holds_floats(x)


class Unwidened(halves.Coded):
    dtype = np.dtype(np.float32)

    def __init__(self, bits: Array, stored: str) -> None:
        self.bits, self.stored, self.flags = bits, stored, bits.flags
        self.shape, self.ndim, self.size = bits.shape, bits.ndim, bits.size
        self.strides = tuple(2 * stride for stride in bits.strides)

    def _view(self, bits: Array) -> Unwidened:
        return type(self)(bits, self.stored)

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, key: Any) -> Unwidened:
        return self._view(self.bits[key])

    def reshape(self, *sizes: Any) -> Unwidened:
        return self._view(self.bits.reshape(*sizes))

    def ravel(self) -> Unwidened:
        return self._view(self.bits.ravel())

    def transpose(self, *axes: Any) -> Unwidened:
        return self._view(self.bits.transpose(*axes))

    @property
    def T(self) -> Unwidened:
        return self._view(self.bits.T)

    def astype(self, dtype: Any, order: Any = "K", copy: bool = True) -> Array:
        """What `dense` asks for stays in half precision."""
        if dtype == self.dtype and order == "C" and not copy:
            return self._view(dense(self.bits))
        return in_full(self).astype(dtype, order=order, copy=False)


@like_numpy
class _OnHost(Unwidened):
    pass


@like_cupy
class _OnGpu(Unwidened):
    data = property(lambda self: self.bits.data)
    device = property(lambda self: self.bits.device)
    itemsize = 2  # which its address is a multiple of


def unwidened(bits: Array, stored: str) -> Unwidened:
    """`bits` is a NumPy or CuPy array of uint16, and `stored` the name of the dtype in them."""
    return (_OnHost if isinstance(bits, np.ndarray) else _OnGpu)(bits, stored)


def memory_of(x: Array) -> Array:
    """A NumPy or CuPy array that lies where `x` does."""
    return x.bits if isinstance(x, Unwidened) else x


def in_full(x: Array) -> Array:
    """`x`, or a float32 copy if it is `Unwidened`."""
    if not isinstance(x, Unwidened):
        return x
    if x.stored == "float16":
        return x.bits.view(np.float16).astype(np.float32)
    wide = x.bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def alike(arrays: list[Array]) -> list[Array]:
    """Arrays of one dtype, as a kernel can choose among them: all stored in one way."""
    is_mixed = len({getattr(x, "stored", None) for x in arrays}) > 1
    return [*map(in_full, arrays)] if is_mixed else arrays
