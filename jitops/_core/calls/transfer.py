"""Copies of arrays, on their own device or another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops._core import devices
from jitops._core.arrays.kinds import CUPY, NUMPY, TORCH, Array, kind_of
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.calls.sketch import Sketch
from jitops._core.devices import CPU
from jitops._core.jit import driver
from jitops._core.tree import map_named


def moved(x: Array, device: int) -> Array:
    """A NumPy or CuPy array on `device`; `x` itself if it is there."""
    return (kind_of(x) or NUMPY).to_device(x, device)


def to_host(name: str, value: Any) -> Array:
    """`value`, of any kind, as a NumPy array, read on the stream of its own library."""
    with Boundary([(name, value)]) as boundary:
        return moved(boundary.take(name, value, Role.CONSTANT | Role.KEEP_HALF), CPU)


def is_set(flag: Array) -> bool:
    """Whether an int64, which kernels leave at 0 unless the input is bad, is not. It waits."""
    if isinstance(flag, Sketch):
        flag.expect_zero()
        return False
    return any(driver.read(flag)) if kind_of(flag) is CUPY else bool(flag.item())


def after_reading(words: Array, finish: Callable[..., Any], *arrays: Array) -> Any:
    """``finish(*arrays, words)``, with a few int64 as Python's numbers. It waits.

    As an op's last step this can be replayed. `finish` may then be given tensors.
    """
    if type(words) is np.ndarray:
        return finish(*arrays, words.tolist())
    if isinstance(words, Sketch):
        return words.read_for(finish, arrays)
    return finish(*arrays, driver.read(words))


def as_follower(value: Any) -> Any:
    """A NumPy array as a list, which an op moves to its other arguments' device."""
    return value.tolist() if kind_of(value) is NUMPY else value


def duplicate(x: Array, dtype: Any = None) -> Array:
    """A C-contiguous copy of a NumPy or CuPy array, on its own device and not the current one."""
    dtype = x.dtype if dtype is None else dtype
    if kind_of(x) is not CUPY:
        return x.astype(dtype, order="C")
    with x.device:
        return x.astype(dtype, order="C")


def replacement(name: str, target: Array, values: Array) -> Array:
    """The NumPy or CuPy `values` as an array like `target`; None if that can change in place."""
    with Boundary([(name, target)]) as boundary:
        if boundary.kind.mutable:
            return None
        return boundary.kind.wrap(moved(values, boundary.device), target).astype(target.dtype)


def unshared_copy(value: Any) -> Any:
    """A copy, of the same kind, of an array that can change in place; anything else as it is."""
    kind = kind_of(value)
    if kind is TORCH:
        return value.detach().clone()
    return duplicate(value) if kind in (NUMPY, CUPY) else value


def get_array_module(*arrays: Array) -> Any:
    """Return ``cupy`` if the arrays are on a GPU, else ``numpy``.

    Parameters
    ----------
    *arrays : array
        Arrays of any supported kind, on one device. Lists and numbers are ignored.

    Examples
    --------
    >>> jo.get_array_module(np.zeros(3), 2.0) is np
    True
    """
    device = Boundary((f"arrays[{i}]", x) for i, x in enumerate(arrays)).device
    return np if device == CPU else devices.cupy()


def to_device(tree: Any, device: str) -> Any:
    """Move an array, or nested lists, tuples and dicts of arrays, to a device.

    NumPy and CuPy arrays turn into each other; torch and JAX arrays keep their kind. An array that
    is already there is returned as it is, and so is anything that is not an array.

    Parameters
    ----------
    tree : array, list, tuple or dict
    device : str
        ``"cpu"``, ``"cuda"`` (CuPy's current device) or ``"cuda:N"``.

    Examples
    --------
    >>> jo.to_device({"w": np.ones(2), "step": 3}, "cpu")
    {'w': array([1., 1.]), 'step': 3}
    """
    target = devices.parse_device(device)

    def move(name: str, leaf: Any) -> Any:
        Boundary([(name, leaf)])
        kind = kind_of(leaf)
        return leaf if kind is None else kind.to_device(leaf, target)

    return map_named(move, tree, "tree")
