"""The template of the update kernels, and the flat arrays that they work on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jitops._core.boundary import Boundary, Role
from jitops._core.compile import Kernel, kernel
from jitops._core.cuda import BLOCK, CudaKernel, blocks_for, cuda_kernel
from jitops._core.dispatch import Variants
from jitops._core.kinds import Array, kind_of
from jitops._core.layout import dense
from jitops._core.threads import run_ranges
from jitops._core.warp import thread_count, thread_index
from jitops.autodiff import stop_gradient

Update = Callable[..., None]
"""A rule ``update(i, x, y, a, b, c, numbers)`` that changes element `i` of up to five arrays."""

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_COST = 2  # memory, not arithmetic, bounds an update


@functools.cache
def _cpu_loop(update: Update) -> Kernel:
    @kernel
    def update_range(
        lo: int, hi: int, x: Array, y: Array, a: Array, b: Array, c: Array, numbers: Any
    ) -> None:
        for i in range(lo, hi):
            update(np.uint64(i), x, y, a, b, c, numbers)

    return update_range


@functools.cache
def _cuda_loop(update: Update) -> CudaKernel:
    @cuda_kernel
    def update_all(x: Array, y: Array, a: Array, b: Array, c: Array, numbers: Any) -> None:
        for i in range(thread_index(), x.size, thread_count()):
            update(np.uint64(i), x, y, a, b, c, numbers)

    return update_all


@Variants
def _launch(x: Array, *rest: Any, update: Update) -> None:
    run_ranges(_cpu_loop(update), x.size, x.size * _COST, x, *rest)


@_launch.defcuda
def _launch_cuda(x: Array, *rest: Any, update: Update) -> None:
    _cuda_loop(update).launch(blocks_for(x.size), BLOCK, x, *rest)


class Pair:
    """An array to change and its partner, checked and flat. Nothing changes before `apply`.

    Enter it to work on the arrays' device and their library's stream.
    """

    __slots__ = ("_boundary", "_copied", "shape", "x", "y")

    def __init__(self, x_name: str, x: Any, y_name: str, y: Any, *, both: bool = False) -> None:
        self._boundary: Boundary | None = None
        self._copied: list[tuple[Array, Array]] = []
        if not (
            type(x) is type(y) is np.ndarray
            and x.dtype == y.dtype
            and x.dtype in _FLOATS
            and x.shape == y.shape
            and x.flags.carray
            and y.flags.carray
        ):
            x, y = self._convert(x_name, stop_gradient(x), y_name, stop_gradient(y), both)
        self.shape: tuple[int, ...] = x.shape
        self.x, self.y = x.ravel(), y.ravel()

    def _convert(self, x_name: str, x: Any, y_name: str, y: Any, both: bool) -> tuple[Array, Array]:
        with Boundary([(x_name, x), (y_name, y)]) as self._boundary:
            x = self._boundary.take_written(x_name, x)
            take = self._boundary.take_written if both else self._boundary.take
            y = take(y_name, y, Role.CONSTANT)
            for name, array in [(x_name, x), (y_name, y)][: 1 + both]:
                if array.dtype.kind != "f":
                    raise TypeError(f"{name} must hold floats, got dtype {array.dtype}")
            if y.shape != x.shape:
                raise ValueError(f"{y_name} must have shape {x.shape}, got shape {y.shape}")
            if both and y.dtype != x.dtype:
                raise TypeError(f"{y_name} must have dtype {x.dtype}, got dtype {y.dtype}")
            copies = dense(x), dense(y, x.dtype)
        pairs = list(zip((x, y), copies, strict=True))[: 1 + both]
        self._copied = [(array, copy) for array, copy in pairs if copy is not array]
        return copies

    def __enter__(self) -> Pair:
        if self._boundary:
            self._boundary.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self._boundary:
            self._boundary.__exit__()

    def apply(self, update: Update, slots: list[Array], numbers: tuple[float, ...]) -> None:
        """Run `update` on the pair and up to three C-contiguous arrays like them."""
        flat = [slot.ravel() for slot in slots] + [self.x] * (3 - len(slots))
        _launch(self.x, self.y, *flat, numbers, update=update)
        for array, copy in self._copied:
            array[...] = copy.reshape(array.shape)
        if self._boundary:
            self._boundary.give(None)


def _collect(name: str, node: Any, path: str, found: dict[str, Any]) -> None:
    if isinstance(node, (list, tuple)):
        items: Any = enumerate(node)
    elif node is None or kind_of(node) is not None or isinstance(node, np.generic):
        if path in found:
            raise ValueError(f"{name} must not have two arrays at the path {path!r}")
        found[path] = node
        return
    elif hasattr(node, "named_parameters"):
        items = node.named_parameters()
    elif isinstance(node, Mapping):
        items = node.items()
    else:
        raise TypeError(
            f"{name} must be a module, an array, or a dict or list of them, got "
            f"{type(node).__name__}{f' at {path!r}' if path else ''}"
        )
    for key, item in items:
        _collect(name, item, f"{path}.{key}" if path else str(key), found)


def by_path(name: str, tree: Any) -> dict[str, Any]:
    """The arrays in a module, or in nested dicts and lists of modules and arrays, by dotted path.

    None is a leaf too.
    """
    found: dict[str, Any] = {}
    _collect(name, tree, "", found)
    return found


def distinct(name: str, tree: Any) -> dict[str, Any]:
    """`by_path` without None, and with each shared array once, under its first path."""
    first: dict[int, tuple[str, Any]] = {}
    for path, leaf in by_path(name, tree).items():
        if leaf is not None:
            first.setdefault(id(leaf), (path, leaf))
    return dict(first.values())
