"""What plans need to know of arrays that have crossed a `Boundary`, whatever kind they came in."""

from __future__ import annotations

from collections.abc import Iterator
from operator import is_not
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
from jitops._core.arrays.layout import dense, dense_in_order, is_permuted_dense, unexpanded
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


def _laid_out(x: Any, in_c_order: bool) -> Any:
    """`x`, or a copy in its own dtype. Only half precision has to be expanded where it repeats."""
    if not (is_native(x) or kind_of(x) is TORCH):
        return x
    try:
        memory = (
            memory_of(x) if is_native(x) else TORCH.bits(x) if x.itemsize == 2 else TORCH.unwrap(x)
        )
    except TypeError:  # the ordinary call says what is wrong with it
        return x
    distinct = memory if memory.itemsize == 2 else unexpanded(memory)
    if distinct.flags.c_contiguous or (not in_c_order and is_permuted_dense(distinct)):
        return x
    if not is_native(x):
        return x.contiguous()
    copy = dense(memory) if in_c_order else dense_in_order(memory)
    return x.on(copy) if isinstance(x, Unwidened) else copy


def layouts_of(values: tuple[Any, ...], as_given: bool) -> Iterator[tuple[Any, ...]]:
    """The arguments to offer a plan: with no gaps in their arrays, and then in C order.

    Unless `as_given`, only copies are offered.
    """
    for in_c_order in (False, True):
        earlier, values = values, tuple(_laid_out(x, in_c_order) for x in values)
        if (as_given and not in_c_order) or any(map(is_not, values, earlier)):
            yield values


def crossed_kinds(values: tuple[Any, ...]) -> dict[type, Replayed]:
    """What takes the place of `PLANNED_KINDS` for a call on these."""
    return {type(x): _GPU if is_cupy(x) else _HOST for x in values if is_native(x)}
