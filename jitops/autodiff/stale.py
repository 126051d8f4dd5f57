"""Refusing a gradient that would be computed from values which have since been overwritten."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jitops._core import tree
from jitops._core.arrays.kinds import Array
from jitops._core.arrays.writes import clock

if TYPE_CHECKING:
    from jitops.autodiff.tape import Node


def stale_error(node: Node) -> RuntimeError:
    return RuntimeError(
        f"the gradient of {node.primitive.__name__} needs an array that has been changed in place "
        "since the forward pass, as by an optimizer's step, a load or inplace=True: run the "
        f"backward pass before that, or the forward pass again{node.where()}"
    )


class Stale(NDArrayOperatorsMixin):
    """Takes the place of an overwritten array. A rule that needs only its shape still works."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._blank = blank = np.broadcast_to(np.zeros((), dtype), shape)
        self.shape, self.dtype, self.ndim, self.size = shape, blank.dtype, blank.ndim, blank.size

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("its values are gone")

    __array__ = __array_ufunc__ = __array_function__ = __bool__ = _refuse

    def __len__(self) -> int:
        return len(self._blank)

    def __getitem__(self, key: Any) -> Stale:
        return Stale(self._blank[key].shape, self.dtype)

    def reshape(self, *shape: Any) -> Stale:
        return Stale(self._blank.reshape(*shape).shape, self.dtype)

    def astype(self, dtype: Any) -> Stale:
        return Stale(self.shape, dtype)


def hide_stale(node: Node, values: Any, plain: Any) -> Any:
    """`values`, which stand for the node's `plain` arrays, with a `Stale` for each changed one."""
    if isinstance(plain, list | tuple):
        return type(plain)(hide_stale(node, *pair) for pair in zip(values, plain, strict=True))
    return Stale(plain.shape, plain.dtype) if node.log.changed(plain, node.number) else values


def require_fresh_options(node: Node) -> None:
    """An option may be an array, or list those that it refers to as its ``arrays``."""
    for option in tree.leaves(node.options):
        if any(node.log.changed(x, node.number) for x in getattr(option, "arrays", [option])):
            raise stale_error(node)


def owner(x: Array) -> Any:
    """The array that `x` is a view of, or `x` itself."""
    while hasattr(base := getattr(x, "base", None), "base"):
        x = base
    return x


class _Successions:
    """Memory that recorded ops change in place, so that one Variable succeeds another on it."""

    def __init__(self) -> None:
        self.ops: set[Any] = set()  # the primitives that stand for them; no rule reads the memory
        # By the owner's id: a weak reference, the times of its last and last recorded write, and
        # how to tell the user who wrote.
        self.latest: dict[int, list[Any]] = {}

    def note(self, x: Array, writer: str, *, recorded: bool) -> None:
        """Call this after writing to `x`, and before recording the write.

        `writer` ends the sentence "The gradient may need values that ...".
        """
        key = id(memory := owner(x))
        if key not in self.latest:
            reference = weakref.ref(memory, lambda _: self.latest.pop(key, None))
            self.latest[key] = [reference, -1, -1, writer]
        entry = self.latest[key]
        entry[1] = next(clock)
        if recorded:
            entry[2] = entry[1]

    def require_intact(self, node: Node) -> None:
        if node.primitive in self.ops:
            return
        outs = node.out if type(node.out) is tuple else (node.out,)
        makers = [(x, node) for x in (*node.args, *outs)]
        makers += [(x, by[0]) for x, by in zip(node.args, node.parents, strict=True) if by]
        for x, maker in makers:
            entry = self.latest.get(id(owner(x)))
            # A leaf's values may change between steps. Only a recorded write gives it a successor.
            if entry and entry[1 + (maker.primitive is None)] > maker.number:
                raise RuntimeError(
                    f"the gradient of {node.primitive.__name__} may need values that {entry[3]}"
                    f"{node.where()}"
                )


successions = _Successions()
