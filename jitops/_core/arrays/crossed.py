"""What plans need to know of arrays that have crossed a `Boundary`, whatever kind they came in."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import (
    BFLOAT16,
    CUPY,
    TORCH,
    Array,
    Replayed,
    is_cupy,
    is_native,
    kind_of,
)
from jitops._core.arrays.layout import dense_in_order, is_permuted_dense, unexpanded
from jitops._core.arrays.unwidened import Unwidened, memory_of, unwidened

_DTYPES = {"float16": np.dtype(np.float16), "bfloat16": BFLOAT16}


class _Crossed(Replayed):
    def locate(self, x: Array) -> tuple[int, Any] | None:
        address, (dtype, shape, strides) = self.address(memory_of(x)), self.layout_of(x)
        return None if address % dtype.itemsize else (address, (strides, dtype, shape))

    def layout_of(self, x: Array) -> Any:
        dtype = _DTYPES[x.stored] if isinstance(x, Unwidened) else x.dtype
        return dtype, x.shape, memory_of(x).strides


class _OnHost(_Crossed):
    on_host, from_numpy = True, None

    def address(self, x: Array) -> int:
        return x.ctypes.data

    def from_any(self, x: np.ndarray) -> Array:
        return unwidened(x.view(np.uint16), "bfloat16") if x.dtype == BFLOAT16 else x


class _OnGpu(_Crossed, type(CUPY)):  # type: ignore[misc]
    def allocate(self, layout: Any) -> tuple[Array, int]:
        strides, shape, dtype, size = layout
        if dtype != BFLOAT16:
            return CUPY.allocate(layout)
        bits, address = CUPY.allocate((strides, shape, np.dtype(np.uint16), size))
        return unwidened(bits, "bfloat16"), address


_HOST, _GPU = _OnHost(), _OnGpu()


def compact(x: Any) -> Any:
    """`x`, or a copy in its own dtype if it is an array with gaps, which no plan takes."""
    if kind_of(x) is TORCH:
        with contextlib.suppress(TypeError):  # the ordinary call says what is wrong with it
            memory = TORCH.bits(x) if x.itemsize == 2 else TORCH.unwrap(x)
            return x.contiguous() if _has_gaps(memory) else x
    if not (is_native(x) and _has_gaps(memory_of(x))):
        return x
    return x.on(dense_in_order(x.bits)) if isinstance(x, Unwidened) else dense_in_order(x)


def _has_gaps(x: Array) -> bool:
    """Only half precision has to be expanded where it is broadcast."""
    return not is_permuted_dense(x if x.itemsize == 2 else unexpanded(x))


def crossed_kinds(values: tuple[Any, ...]) -> dict[type, Replayed]:
    """What takes the place of `PLANNED_KINDS` for a call on these."""
    return {type(x): _GPU if is_cupy(x) else _HOST for x in values if is_native(x)}
