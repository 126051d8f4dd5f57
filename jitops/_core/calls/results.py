"""What an op's declaration of its results is made of. Tracers ask for it before any data exists.

A size may be one of a framework's symbols. Do arithmetic on it, but do not compare it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import float_dtype
from jitops._core.arrays.kinds import BFLOAT16 as BFLOAT16
from jitops._core.checks import as_axes

# Where torch's autocast makes an op's result float32, as it does for torch's op of the same kind.
ON_CUDA, EVERYWHERE = ("cuda",), ("cpu", "cuda")


class Spec:
    """An array's shape and dtype. A `constant` result has no gradient though it holds floats."""

    def __init__(self, shape: Sequence[Any], dtype: Any, constant: bool = False) -> None:
        self.shape, self.ndim = tuple(shape), len(shape)
        self.dtype, self.constant = np.dtype(dtype), constant
        self.holds_floats = self.dtype.kind == "f" or self.dtype == BFLOAT16
        self.half: Any = None  # an argument's own dtype, if the op sees it widened

    def in_dtype(self, dtype: Any, half: Any = None) -> Spec:
        other = Spec(self.shape, dtype, self.constant)
        other.half = half
        return other

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype})"


class Count:
    """A size that depends on the data. Results that share one have the same size.

    `remedy` ends the error of a framework that needs fixed sizes.
    """

    def __init__(self, remedy: str = "call it outside the transform") -> None:
        self.remedy = remedy


def floats(x: Spec, shape: Sequence[Any] | None = None) -> Spec:
    """A result in the `float_dtype` of `x`. Without a `shape`, it has its shape and order too."""
    return Spec(x.shape if shape is None else shape, float_dtype(x.dtype))


def FLOATS(first: Spec, /) -> Spec:
    """The commonest declaration: `floats` of the op's first array."""
    return floats(first)


def length(name: str, value: Any) -> Any:
    """The size that the option `name` gives, unless it is missing or is itself an array."""
    return Count(f"give {name} as an int") if value is None or isinstance(value, Spec) else value


def broadcast(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    """The shape that `shapes` broadcast to. Whether they do is for the op to check."""
    ndim = max(map(len, shapes), default=0)
    columns = zip(*[(1,) * (ndim - len(shape)) + tuple(shape) for shape in shapes], strict=True)
    # A fixed size is surer than a symbol, which may turn out to be 1.
    return tuple(
        min(sizes, key=lambda n: 2 * (n == 1) if type(n) is int else 1) for sizes in columns
    )


def reduced(shape: Sequence[Any], axis: Any, keepdims: bool = False) -> tuple[Any, ...]:
    axes = as_axes(axis, len(shape))
    return tuple(1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes)
