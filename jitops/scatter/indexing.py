"""The gradient of ``x[key]`` on a Variable, where `key` holds arrays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops.autodiff.shapes import select
from jitops.scatter.primitives import gradient_of_table, total
from jitops.scatter.slots import resolve


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part == slice(None)


def _is_integers(part: Any) -> bool:
    return hasattr(part, "dtype") and part.dtype.kind in "iu" and not isinstance(part, np.generic)


def _select_rule(g: Array, out: Array, x: Array, *, key: tuple[Any, ...]) -> Array:
    axis = len(list(itertools.takewhile(_is_whole, key)))
    arrays = tuple(itertools.takewhile(_is_integers, key[axis:]))
    if arrays and all(part is ... or _is_whole(part) for part in key[axis + len(arrays) :]):
        # Neighbouring integer arrays select whole rows, so one id serves a row.
        indices = arrays if len(arrays) > 1 else arrays[0]
        return gradient_of_table(g, resolve("the index", indices, x.shape, axis, "wrap", x))
    # For any other key, the array library itself says where each element came from.
    sources = array_module(x).arange(x.size).reshape(x.shape)[key]
    slots = resolve("the index", array_module(x).asarray(sources), (x.size,), 0, "drop", x)
    return total(g, slots).reshape(x.shape)


select.defvjp(_select_rule)
