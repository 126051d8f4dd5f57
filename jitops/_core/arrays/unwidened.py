"""Arrays of half precision or of integers that pass for a wider dtype, and are not copied.

Their views, and what `dense` makes of them, are such arrays again. Only a kernel that `reads_coded`
may get one. NumPy's functions and operators work on a widened copy.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jitops._core import tree
from jitops._core.arrays.allocation import empty
from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import (
    ON_HOST,
    TORCH,
    Array,
    Traced,
    detach,
    holds_floats,
    kind_of,
    like_cupy,
    like_numpy,
)
from jitops._core.arrays.layout import dense
from jitops._core.jit import coded

LARGE = 1 << 18
"""Elements from which an array is read directly in any call. The CPU converts fewer within its
caches, and keeps the kernels that it has for plain floats."""
_FLOAT32 = np.dtype(np.float32)


def is_large(x: Any, size: Any = None) -> bool:
    """Whether an array of any kind has half precision, and its `size` is `LARGE`."""
    if x.itemsize != 2:
        return False
    if size is None:
        size = x.numel() if kind_of(x) is TORCH else x.size
    return type(size) is int and size >= LARGE and holds_floats(x)  # a tracer's is a symbol


class Unwidened(coded.Coded, NDArrayOperatorsMixin):
    def __init__(self, bits: Array, stored: str, dtype: np.dtype[Any], use: str) -> None:
        self.bits, self.stored, self.dtype, self.use = bits, stored, dtype, use
        self.shape, self.ndim, self.size, self.flags = bits.shape, bits.ndim, bits.size, bits.flags
        self.itemsize, self.nbytes = dtype.itemsize, bits.size * dtype.itemsize
        self.strides = tuple(step // bits.itemsize * dtype.itemsize for step in bits.strides)
        self.base, self.recording = bits, getattr(bits, "recording", None)

    @property
    def label(self) -> np.dtype[Any]:  # type: ignore[override]
        return coded.dtype_for(self.stored, self.use, self.dtype.name)

    def on(self, bits: Array, use: str | None = None) -> Unwidened:
        """Such an array in other `bits`."""
        return type(self)(bits, self.stored, self.dtype, use or self.use)

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, key: Any) -> Unwidened:
        bits = self.bits[key]
        return self.on(np.asarray(bits) if isinstance(bits, np.generic) else bits)

    def reshape(self, *sizes: Any) -> Unwidened:
        return self.on(self.bits.reshape(*sizes))

    def ravel(self) -> Unwidened:
        return self.on(self.bits.ravel())

    def transpose(self, *axes: Any) -> Unwidened:
        return self.on(self.bits.transpose(*axes))

    @property
    def T(self) -> Unwidened:
        return self.on(self.bits.T)

    def copy(self, order: str = "C") -> Unwidened:
        return self.on(self.bits.copy(order))

    def astype(self, dtype: Any, order: Any = "K", copy: bool = True) -> Array:
        if dtype == self.dtype and order == "C" and not copy:
            return self.on(dense(self.bits))
        return in_full(self).astype(dtype, order=order, copy=False)

    def item(self) -> float:
        return in_full(self).item()

    def fill(self, value: float) -> None:
        self.bits.fill(bits_of(value, self.stored))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, options)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        if "out" in options:
            return NotImplemented
        if function is np.broadcast_to:
            return self.on(function(self.bits, *args[1:], **options))
        return function(*tree.map_leaves(in_full, args), **options)


@like_numpy
class _OnHost(Unwidened):
    pass


@like_cupy
class _OnGpu(Unwidened):
    data = property(lambda self: self.bits.data)
    device = property(lambda self: self.bits.device)


def unwidened(bits: Array, stored: str, dtype: Any = _FLOAT32, use: str = "read") -> Unwidened:
    """`bits` is a NumPy or CuPy array, and `stored` the name of the dtype in them."""
    return (_OnHost if type(bits) in ON_HOST else _OnGpu)(bits, stored, np.dtype(dtype), use)


def seen_as(x: Array, dtype: Any = None) -> Array:
    """`x` in `dtype`, by default its own float dtype or float64. Many integers are not copied."""
    if x.dtype.kind == "f" and (dtype is None or x.dtype == dtype):
        return x
    dtype = float_dtype() if dtype is None else np.dtype(dtype)
    if x.size < LARGE or x.dtype.kind == "f" or x.dtype == dtype or isinstance(x, Traced):
        return cast(x, dtype)
    return unwidened(x.view(coded.bits_dtype(x.dtype.name)), x.dtype.name, dtype)


def is_half(x: Array) -> bool:
    """Whether `x` is `Unwidened` half precision."""
    return isinstance(x, Unwidened) and x.stored in coded.HALVES


def own_dtype(x: Array) -> np.dtype[Any]:
    """That of `x`, or float16 if that is how it is stored."""
    return np.dtype(np.float16) if is_half(x) and x.stored == "float16" else x.dtype


def result_like(x: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """`empty` for an op's own result, which a kernel rounds at once if `x` `is_half`.

    Its gradient rule must not read it, unless nothing is lost by that.
    """
    if is_half(x) and dtype == x.dtype and math.prod(shape) >= LARGE:
        return x.on(empty(x, shape, np.uint16), "changed")
    return empty(x, shape, dtype)


def memory_of(x: Array) -> Array:
    """A NumPy or CuPy array that lies where `x` does."""
    return x.bits if isinstance(x, Unwidened) else x


def as_stored(x: Array) -> Array:
    """The integers that `x` stands for, if it does; else `x`."""
    return x.bits.view(x.stored) if isinstance(x, Unwidened) and not is_half(x) else x


def in_full(x: Array) -> Array:
    """`x`, or a widened copy if it is `Unwidened`."""
    if not isinstance(x, Unwidened):
        return x
    if x.stored != "bfloat16":
        return x.bits.view(x.stored).astype(x.dtype)
    wide = x.bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def bits_of(number: float, stored: str) -> np.uint16:
    """Those of a number in half precision, as a kernel would store it."""
    with np.errstate(over="ignore"):
        single = np.float32(number)
        if stored == "float16":
            return np.float16(single).view(np.uint16)
    return np.uint16(0x7FC0 if np.isnan(single) else round(int(single.view(np.uint32)) / 2**16))


def alike(arrays: list[Array]) -> list[Array]:
    """Arrays of one dtype, as a kernel can choose among them: all stored in one way."""
    ways = [x.stored if isinstance(x, Unwidened) else None for x in map(detach, arrays)]
    if len({*ways}) == 1:
        return arrays
    return [x.astype(x.dtype) if way else x for x, way in zip(arrays, ways, strict=True)]
