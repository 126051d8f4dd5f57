"""Derivatives and batches of a staged call. Each is one more, so they nest to any depth.

A line is added to the call's text for each: its name and its arguments, as a JSON list.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module, as_array
from jitops._core.calls.declarations import Declaration
from jitops._core.calls.op import op
from jitops._core.calls.results import Count, Spec
from jitops._core.calls.staging import staged_op
from jitops._core.jit.generate import generate
from jitops.autodiff.transforms import jvp, pulled

_AS_OP = "def call({0}, sizes): return tuple(compute([{0}], sizes))"

Staged = Any
"""A `StagedOp`, or one of the classes below."""


class _Derived:
    written: Sequence[int] = ()
    narrow: Any = None  # as for `op`

    def __init__(self, inner: Staged, *arguments: list[int]) -> None:
        self.inner, self.op, self.options = inner, inner.op, inner.options
        self.text = f"{inner.text}\n{json.dumps([type(self).__name__, *arguments])}"
        self.count: int = inner.count

    def compute(self, arrays: Sequence[Array], sizes: Sequence[int]) -> Sequence[Array]:
        raise NotImplementedError

    @functools.cached_property
    def _as_op(self) -> Any:
        """As an op of its own, it takes every kind of array, and its calls are replayed."""
        names = [f"x{k}" for k in range(self.count)]
        function = generate(_AS_OP.format(", ".join(names)), {"compute": self.compute})
        function.__name__ = self.op.name
        return op(*names, narrow=self.narrow)(function)

    def run(self, arrays: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
        """Half precision may come back as float32."""
        return list(self._as_op(*arrays, tuple(sizes)))

    def has_gradient(self, position: int) -> bool:
        return position >= self.inner.count or self.inner.has_gradient(position)

    def stacked(self, specs: Sequence[Spec], needed: set[int]) -> tuple[Staged, set[int]] | None:
        return None


class _Derivative(_Derived):
    """Of the inner `outputs` by the inputs `wrt`. It takes its vectors after the inner inputs."""

    def __init__(self, inner: Staged, wrt: list[int], outputs: list[int]) -> None:
        super().__init__(inner, wrt, outputs)
        for name in filter(None, map(self.options.get, wrt)):
            raise TypeError(f"{self.op.name} has no gradient for its option {name}")
        self.wrt, self.outputs = wrt, outputs
        self.count += len(outputs if type(self) is Vjp else wrt)

    def _parts(self, arrays: Sequence[Array], sizes: Sequence[int]) -> tuple[Any, Any, Any]:
        """The function, the point and the vectors."""

        def function(*varied: Array) -> tuple[Array, ...]:
            given = dict(enumerate(arrays[: self.inner.count])) | dict(
                zip(self.wrt, varied, strict=True)
            )
            results = self.inner.compute([*given.values()], sizes)
            return tuple(results[k] for k in self.outputs)

        return function, tuple(arrays[k] for k in self.wrt), tuple(arrays[self.inner.count :])

    def stacked(self, specs: Sequence[Spec], needed: set[int]) -> tuple[Staged, set[int]] | None:
        vectors = set(range(self.inner.count, self.count))
        found = self.inner.stacked(specs[: self.inner.count], needed - vectors | set(self.wrt))
        return found and (derive(found[0], type(self), self.wrt, self.outputs), found[1] | vectors)


class Vjp(_Derivative):
    narrow = property(lambda self: tuple(f"x{k}" for k in self.wrt))

    def results(self, specs: Sequence[Spec], sizes: Sequence[Any]) -> list[Spec]:
        return [Spec(specs[k].shape, specs[k].dtype) for k in self.wrt]

    def compute(self, arrays: Sequence[Array], sizes: Sequence[int]) -> Sequence[Array]:
        return pulled(*self._parts(arrays, sizes))


class Jvp(_Derivative):
    def results(self, specs: Sequence[Spec], sizes: Sequence[Any]) -> list[Spec]:
        results = self.inner.results(specs[: self.inner.count], sizes)
        return [results[k] for k in self.outputs]

    def compute(self, arrays: Sequence[Array], sizes: Sequence[int]) -> Sequence[Array]:
        return jvp(*self._parts(arrays, sizes))[1]


class Map(_Derived):
    """A loop over the first axis of the `mapped` inputs."""

    def __init__(self, inner: Staged, mapped: list[int]) -> None:
        super().__init__(inner, mapped)
        self.mapped = mapped

    def results(self, specs: Sequence[Spec], sizes: Sequence[Any]) -> list[Spec]:
        batch, each = specs[self.mapped[0]].shape[0], _of_one(specs, self.mapped)
        return [
            Spec((batch, *y.shape), y.dtype, y.constant) for y in self.inner.results(each, sizes)
        ]

    def compute(self, arrays: Sequence[Array], sizes: Sequence[int]) -> Sequence[Array]:
        xp, compute = array_module(arrays[0]), self.inner.compute
        rows = [
            compute(
                [as_array(x[i]) if k in self.mapped else x for k, x in enumerate(arrays)], sizes
            )
            for i in range(len(arrays[self.mapped[0]]))
        ]
        if not rows:
            specs = self.results([Spec(x.shape, x.dtype) for x in arrays], sizes)
            return [xp.zeros(y.shape, y.dtype) for y in specs]
        return [
            xp.array(column, np.int64) if type(column[0]) is int else np.stack(column)
            for column in zip(*rows, strict=True)
        ]


def _of_one(specs: Sequence[Spec], mapped: Sequence[int]) -> list[Spec]:
    return [Spec(x.shape[k in mapped :], x.dtype) for k, x in enumerate(specs)]


@functools.lru_cache(maxsize=1024)
def parse(declaration: Declaration, text: str) -> Staged:
    inner, derived, last = text.rpartition("\n")
    if not derived:
        return staged_op(declaration, text)
    name, *arguments = json.loads(last)
    return {"Vjp": Vjp, "Jvp": Jvp, "Map": Map}[name](parse(declaration, inner), *arguments)


def derive(call: Staged, how: type[_Derived], *arguments: Sequence[int]) -> Staged:
    return parse(call.op, how(call, *map(list, arguments)).text)


def smooth(
    call: Staged, moving: Sequence[bool], results: Sequence[Spec]
) -> tuple[list[int], list[int]]:
    """Those of the `moving` inputs that have a gradient, and the results that carry one."""
    outputs = [k for k, y in enumerate(results) if y.holds_floats and not y.constant]
    wrt = [k for k, moves in enumerate(moving) if moves and outputs and call.has_gradient(k)]
    return wrt, outputs if wrt else []


def require_fixed_sizes(call: Staged, results: Sequence[Spec], transform: str) -> None:
    for size in (size for y in results for size in y.shape):
        if type(size) is Count:
            reason = f"the size of its result depends on the data; {size.remedy}"
            raise call.op.refusal(transform, reason)


def batched(
    call: Staged, specs: Sequence[Spec], sizes: Sequence[Any], mapped: list[int], transform: str
) -> tuple[Staged, set[int]]:
    """`call` over the first axis of the `mapped` inputs, and those to repeat along it."""
    each, batch = _of_one(specs, mapped), specs[mapped[0]].shape[0]
    results = call.results(each, sizes)
    require_fixed_sizes(call, results, transform)
    if found := call.stacked(each, set(mapped)):
        whole = [Spec((batch,) * (k in found[1]) + x.shape, x.dtype) for k, x in enumerate(each)]
        # An array with too few axes for the op would have the batch taken for one of them.
        if [y.ndim - 1 for y in found[0].results(whole, sizes)] == [y.ndim for y in results]:
            return found[0], found[1] - set(mapped)
    return derive(call, Map, mapped), set()
