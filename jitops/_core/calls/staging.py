"""A traced call, as text and flat lists: the form that graphs hold and exported programs store.

The text is JSON, with each argument by name. ``{"array": k}`` and ``{"size": k}`` stand for the
call's k-th array and k-th symbolic integer, ``{"tuple": [...]}`` for a tuple and
``{"dict": {...}}`` for a dict.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitops._core import tree
from jitops._core.arrays.adoption import to_numpy
from jitops._core.arrays.kinds import NUMPY, TRACED, Array, kind_of
from jitops._core.calls.boundary import Role, narrowed
from jitops._core.calls.declarations import Declaration, Values
from jitops._core.calls.results import BFLOAT16, Count, Spec
from jitops._core.checks import as_axes

_SEVERAL: dict[type, int] = {tuple: Role.TUPLE | Role.SEQUENCE, list: Role.SEQUENCE}


class Framework:
    """How a bridge's own values enter a staged call."""

    transform: str  # for errors

    def is_array(self, x: Any) -> bool:
        raise NotImplementedError

    def adopt(self, x: Any) -> Array:
        """One of its arrays in place of another library's, or of a list."""
        raise NotImplementedError

    def is_size(self, x: Any) -> bool:
        return False

    def literal(self, x: Any) -> Any:
        return x


def stage(
    op: Declaration, values: Values, framework: Framework
) -> tuple[str, list[Any], list[Any]]:
    """The text, the arrays and the sizes of a call."""
    if op.results is None:
        raise op.refusal(framework.transform, "it works only on concrete arrays")
    arrays: list[Any] = []
    sizes: list[Any] = []

    def encode(name: str, x: Any, role: int | None) -> Any:
        if framework.is_size(x):
            sizes.append(x)
            return {"size": len(sizes) - 1}
        if not framework.is_array(x):
            if type(x := framework.literal(x)) in (type(None), bool, int, float, str):
                return x
            if (kind := kind_of(x)) is TRACED:
                raise op.refusal(framework.transform, f"{name} is a Variable")
            if isinstance(x, tuple | list | range):
                several = role and role & _SEVERAL.get(_form_of(x), 0)
                if several or role is None or _is_literal(x, framework):
                    items = [encode(name, item, role if several else None) for item in x]
                    return {"tuple": items} if isinstance(x, tuple) else items
            if role is None and (kind is NUMPY or isinstance(x, np.generic)):
                return x.tolist()
            if role is None and isinstance(x, dict):
                return {"dict": {key: encode(name, item, None) for key, item in x.items()}}
            if role is None and isinstance(x, np.dtype | type):
                return np.dtype(x).name
            if role is None and kind is None:
                got = f"{name} must be a number, a string or a tuple, got {type(x).__name__}"
                raise op.refusal(framework.transform, got)
            x = framework.adopt(x)
        arrays.append(x)
        return {"array": len(arrays) - 1}

    named = {name: encode(name, x, op.roles.get(name)) for name, x in values.items()}
    return json.dumps(named), arrays, sizes


def _form_of(x: Any) -> type:
    return tuple if isinstance(x, tuple) else list  # torch.compile has subclasses


def _is_literal(x: Any, framework: Framework) -> bool:
    """A list of Python's numbers stays one, as only the op can give them a dtype."""
    return all(
        type(item) in (bool, int, float, range) or framework.is_size(item)
        for item in tree.leaves(x)
    )


def _decode(x: Any, arrays: Sequence[Any], sizes: Sequence[Any]) -> Any:
    if type(x) is list:
        return [_decode(item, arrays, sizes) for item in x]
    if type(x) is not dict:
        return x
    ((form, held),) = x.items()
    if form == "dict":
        return {key: _decode(item, arrays, sizes) for key, item in held.items()}
    if form == "tuple":
        return tuple(_decode(held, arrays, sizes))
    return (arrays if form == "array" else sizes)[held]


def _places(x: Any, form: str) -> list[int]:
    return [item for path, item in tree.named_leaves(x, "") if path.endswith(f"[{form!r}]")]


def with_named(function: Callable[..., Any], values: Values, leading: Sequence[Any]) -> Any:
    """Call `function` with those of `values` that it names, after as many `leading` as it needs."""
    args: list[Any] = []
    named = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            named = values
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            args += leading[len(args) : len(args) + 1]
        elif name in values:
            named[name] = values[name]
    return function(*args, **named)


class StagedOp:
    """An op with its options: a function from a list of arrays to a list of arrays."""

    def __init__(self, op: Declaration, text: str) -> None:
        self.op, self.text, self._arguments = op, text, json.loads(text)
        self.owners = {k: name for name, x in self._arguments.items() for k in _places(x, "array")}
        self.count = len(self.owners)
        self.options = {k: name for k, name in self.owners.items() if name not in op.roles}
        self._varying = {
            name: x
            for name, x in self._arguments.items()
            if _places(x, "array") + _places(x, "size")
        }
        self._fixed = op.defaults | {
            name: None if name in self._varying else _decode(x, (), ())
            for name, x in self._arguments.items()
        }
        writes = Role.OUT | (Role.INPLACE if self._fixed.get("inplace") else 0)
        self.written = [k for k, name in self.owners.items() if op.roles.get(name, 0) & writes]

    def values(self, arrays: Sequence[Any], sizes: Sequence[Any]) -> Values:
        return self._fixed | {name: _decode(x, arrays, sizes) for name, x in self._varying.items()}

    def run(self, arrays: Sequence[Array], sizes: Sequence[int]) -> list[Any]:
        """The results in order, of which some may be Python's ints."""
        if self.options:
            arrays = [x.tolist() if k in self.options else x for k, x in enumerate(arrays)]
        result = self.op.eager(self.values(arrays, sizes))
        return [x for x in tree.leaves(result) if x is not None]

    compute = run  # as a derivative or a batch calls it, on arrays that have crossed already

    def has_gradient(self, position: int) -> bool:
        return not self.op.roles.get(self.owners[position], 0) & Role.CONSTANT

    def results(self, specs: Sequence[Spec], sizes: Sequence[Any]) -> list[Spec]:
        return [x for x in tree.leaves(self.declared(specs, sizes)) if x is not None]

    def declared(self, specs: Sequence[Spec], sizes: Sequence[Any]) -> Any:
        """The op's result, with a `Spec` for each array."""
        op, values = self.op, self.values(specs, sizes)
        halves: dict[str, Any] = {}

        def as_seen(name: str, x: Any, role: int) -> Any:
            if role & _SEVERAL.get(type(x), 0):
                seen = tuple(as_seen(f"{name}[{k}]", item, role) for k, item in enumerate(x))
                halves.update({name: halves[f"{name}[0]"]} if f"{name}[0]" in halves else {})
                return seen
            if type(x) is not Spec:
                if x is None or (role & Role.NUMBER and not isinstance(x, list | tuple)):
                    return x
                x = Spec((host := to_numpy(x)).shape, host.dtype)
            if x.dtype == BFLOAT16 or (x.dtype == np.float16 and not role & Role.KEEP_HALF):
                halves[name] = x.dtype
                return x.in_dtype(np.float32, half=x.dtype)
            return x

        def narrow(x: Any, dtype: Any) -> Any:
            return x.in_dtype(dtype) if x is not None and x.dtype == np.float32 else x

        try:
            values |= {name: as_seen(name, values[name], role) for name, role in op.roles.items()}
            arrays = [values[name] for name in op.roles]
            result = with_named(op.results, values, arrays)  # type: ignore[arg-type]
        except Exception as error:
            raise self._own_error(specs, sizes) or error from None
        return narrowed(result, op.narrow, halves, narrow)

    def _own_error(self, specs: Sequence[Spec], sizes: Sequence[Any]) -> Exception | None:
        """What the op says to such arguments. Declarations check nothing."""
        with contextlib.suppress(RuntimeError):  # a size that has no example
            shapes, known = [tuple(map(int, x.shape)) for x in specs], [*map(int, sizes)]
            dtypes = [np.float32 if x.dtype == BFLOAT16 else x.dtype for x in specs]
            try:
                self.run([*map(np.zeros, shapes, dtypes)], known)
            except (TypeError, ValueError, IndexError) as error:
                return error
        return None

    def stacked(self, specs: Sequence[Spec], needed: set[int]) -> tuple[Any, set[int]] | None:
        """The call for a batch along the `needed` arrays, and all those that must then have it."""
        carriers = {k for k, name in self.owners.items() if name in self.op.stacks}
        listed = any(type(self._fixed.get(name)) in (list, tuple) for name in self.op.stacks)
        ranks, moved = {specs[k].ndim for k in carriers}, {}
        if listed or not needed <= carriers or len(ranks) != 1 or "axis" in self._varying:
            return None
        if "axis" in self._fixed:
            axes = [axis + 1 for axis in as_axes(self._fixed["axis"], min(ranks))]
            moved = {"axis": axes[0] if type(self._fixed["axis"]) is int else {"tuple": axes}}
        return staged_op(self.op, json.dumps(self._arguments | moved)), carriers


staged_op = functools.lru_cache(maxsize=1024)(StagedOp)


def require_declared(name: str, results: Sequence[Array], declared: Sequence[Any]) -> None:
    """Refuse `results` that differ from the ``(shape, dtype)`` on which compiled code relies."""

    def agrees(y: Array, shape: Any, dtype: Any) -> bool:
        sizes = zip(y.shape, shape, strict=False)
        same = len(y.shape) == len(shape) and all(n == m or type(m) is Count for n, m in sizes)
        return same and y.dtype == dtype

    if len(results) != len(declared) or not all(
        agrees(y, *wanted) for y, wanted in zip(results, declared, strict=True)
    ):
        raise TypeError(
            f"{name} must give results of the shapes and dtypes {list(declared)}, got "
            f"{[(tuple(y.shape), y.dtype) for y in results]}: a primitive's are those of its "
            "first array unless defshape gives others"
        )
