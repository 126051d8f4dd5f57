"""`grad`, `value_and_grad`, `vjp`, `jvp` and `stop_gradient`.

Each call gives its arguments fresh nodes and stops at them, so nested calls never confuse their
levels. The backward pass is recorded only if something else being differentiated feeds the result.
"""

from __future__ import annotations

import functools
import gc
import inspect
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from jitops._core import tree
from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, constant, detach, holds_floats, is_native, kind_of
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.checks import as_bool, as_int
from jitops._core.untraced import eagerly
from jitops.autodiff.primitive import primitive
from jitops.autodiff.stale import owner
from jitops.autodiff.tangents import push_forward
from jitops.autodiff.tape import Leaf, Probe, backpropagate, is_float, reachable, unshared
from jitops.autodiff.variable import recording, seed_for, setting, source_of, traced, transforming

_INERT = (str, int, float, type, ModuleType, functools.partial)


@primitive
def _identity(x: Array) -> Array:
    return x


_identity.defvjp(lambda g, out, x: g)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or hasattr(leaf, "shape")


def _hides_floats(x: Any, depth: int = 3) -> bool:
    """Whether an object that is no container of ours holds what looks like parameters."""
    if kind_of(x) is not None:
        return holds_floats(x)
    if not depth or isinstance(x, _INERT) or inspect.isroutine(x):
        return False
    # These are its attributes or items, whether it keeps them in slots, a dict or C.
    held = tree.leaves(gc.get_referents(x))
    if isinstance(x, Collection) and float in map(type, held):
        return True
    return any(_hides_floats(item, depth - 1) for item in held)


def _zeros_like(x: Array) -> Array:
    return np.zeros_like(detach(x))


class _Trace:
    """One recorded call of `function`, whose arguments are NumPy or CuPy arrays or Variables."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.args = tree.map_leaves(self._watch, args)
        self.inputs = tree.leaves(self.args)
        self.targets = {source[0] for x in self.inputs if (source := source_of(x))}
        try:
            with setting(recording, True), setting(transforming, True):
                self.result = function(*self.args)
        finally:
            for node in self.targets:
                if isinstance(node, Leaf):
                    node.live = False
        self.outputs = tree.leaves(self.result)
        roots = [source[0] for y in self.outputs if (source := source_of(y))]
        self.calls, outside = reachable(roots, self.targets)
        self.nested = outside and recording.get()

    @staticmethod
    def _watch(x: Any) -> Any:
        if not is_float(x):
            return x
        if source_of(x) and recording.get():
            return _identity(x)
        return traced(detach(x), (Probe(), 0))

    def value(self) -> Any:
        return self.result if self.nested else tree.map_leaves(detach, self.result)

    def changeable_value(self) -> Any:
        """`value`, with a copy of each array that a gradient rule may read."""
        read = {
            id(owner(x))
            for node in self.calls
            if node.args is not None
            for x in tree.leaves(node.primitive._reads(node.args, node.out))
        }

        def own(y: Any) -> Any:
            return y.astype(y.dtype) if is_native(detach(y)) and id(owner(detach(y))) in read else y

        return tree.map_leaves(own, self.value())

    def pull(self, seeds: Sequence[Array], *, release: bool) -> tuple[Any, ...]:
        """The arguments' gradients, given a seed (or None) for each of `outputs`."""
        sourced = [(source_of(y), g) for y, g in zip(self.outputs, seeds, strict=True)]
        record = self.nested and recording.get()
        found = backpropagate(
            [(source, g) for source, g in sourced if source and g is not None],
            self.calls,
            self.targets,
            trace=traced if record else None,
            release=release and not record,
        )
        gradients = []
        for x in self.inputs:
            source = source_of(x)
            gradients.append(
                source and (found[source[0]] if source[0] in found else _zeros_like(x))
            )
        return tree.unflatten(self.args, unshared(gradients, seeds))

    def push(self, tangents: Sequence[Array]) -> Any:
        """The result's tangent, given one (or None) for each of `inputs`."""
        sourced = zip(map(source_of, self.inputs), tangents, strict=True)
        given = {source[0]: t for source, t in sourced if source and t is not None}
        outputs = [y for y in self.outputs if source_of(y)]
        pushed = iter(push_forward(outputs, self.calls, given, self.nested))

        def tangent(y: Any) -> Any:
            if source_of(y):
                return next(pushed)
            return _zeros_like(y) if is_float(y) or isinstance(y, float) else None

        return tree.map_leaves(tangent, self.result)


class _Arguments:
    """Converts trees of arguments, and gives each gradient back in its argument's kind."""

    def __init__(self, args: Sequence[Any], positions: Sequence[int], name: str = "args") -> None:
        self.named = [x for i in positions for x in tree.named_leaves(args[i], f"{name}[{i}]")]
        self.structure = tuple(args[i] for i in positions)
        for path, x in self.named:
            if not _is_numeric(x) and (hasattr(x, "named_parameters") or _hides_floats(x)):
                raise TypeError(
                    f"{path} must be an array, or a dict, list or dataclass of arrays, got a "
                    f"{type(x).__name__}, whose contents would get no gradient: pass those, or "
                    "close over it if it needs none (a module's gradients come from backward)"
                )

    def boundary(self, *others: tuple[str, Any]) -> Boundary:
        return Boundary([*self.named, *others])

    def take(self, boundary: Boundary) -> tuple[Any, ...]:
        taken = [
            boundary.take(name, x, Role.KEEP_HALF) if _is_numeric(x) else x
            for name, x in self.named
        ]
        return tree.unflatten(self.structure, taken)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.named)


def pulled(
    f: Callable[..., Any], point: tuple[Any, ...], seeds: Sequence[Array]
) -> tuple[Any, ...]:
    """The gradients of `vjp`, for arrays that have crossed already."""
    trace = _Trace(f, point)
    pairs = zip(seeds, trace.outputs, strict=True)
    return trace.pull([cast(g, y.dtype) for g, y in pairs], release=True)


def vjp(f: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Call `f`, and return its value with a function that pulls gradients back through it.

    Parameters
    ----------
    f : callable
        Returns an array, or nested lists, tuples, dicts and dataclasses of arrays.
    *args : array, float, or nested lists, tuples, dicts and dataclasses of them

    Returns
    -------
    value
        ``f(*args)``.
    pullback : callable
        Takes the gradient of `value`, nested like it, and returns a tuple with the gradient of
        each argument. Integer arguments get None. It may be called many times, also after
        `value` has been changed, but `args` must stay as they are.

    Examples
    --------
    >>> value, pullback = jo.vjp(lambda a, b: a * b, np.array([1.0, 2.0]), 3.0)
    >>> pullback(np.array([1.0, 10.0]))
    (array([ 3., 30.]), array(21.))
    """
    arguments = _Arguments(args, range(len(args)))
    with arguments.boundary() as first:
        trace = _Trace(f, arguments.take(first))
        value = first.give(trace.changeable_value())

    def pullback(g: Any) -> tuple[Any, ...]:
        if (
            isinstance(trace.result, dict)
            and isinstance(g, dict)
            and g.keys() == trace.result.keys()
        ):
            g = {key: g[key] for key in trace.result}
        single = tree.FORMS[type(trace.result)] is None
        given = [("g", g)] if single else tree.named_leaves(g, "g")
        if len(given) != len(trace.outputs):
            raise ValueError(
                f"g must hold {len(trace.outputs)} arrays, nested like the value, got {len(given)}"
            )
        outputs = [("the value", detach(y)) for y in trace.outputs]
        with arguments.boundary(*outputs, *given) as boundary:
            boundary.resume(first)
            seeds = [
                seed_for(name, seed, y, boundary) if source_of(y) and seed is not None else None
                for (name, seed), y in zip(given, trace.outputs, strict=True)
            ]
            return boundary.give(trace.pull(seeds, release=False), arguments.names)

    return value, pullback


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Call `f`, and return its value with that value's derivative along `tangents`.

    It costs about two backward passes, and needs gradient rules that can be differentiated again,
    as all of jitops' can. Calls nest with `grad`, and with each other.

    Parameters
    ----------
    f : callable
        As for `vjp`.
    primals : tuple
        The arguments of `f`.
    tangents : tuple
        A direction for each, nested and shaped like it. None counts as zero, and is what an
        integer argument takes.

    Returns
    -------
    value
        ``f(*primals)``.
    tangent
        Nested like `value`, with None for integers.

    Examples
    --------
    >>> jo.jvp(jo.softmax, (np.zeros(2),), (np.array([1.0, 0.0]),))
    (array([0.5, 0.5]), array([ 0.25, -0.25]))
    """
    if not callable(f):
        raise TypeError(f"f must be callable, got {f!r}")
    for name, given in (("primals", primals), ("tangents", tangents)):
        if not isinstance(given, tuple | list):
            raise TypeError(f"{name} must be a tuple of arguments, got {type(given).__name__}")
    return eagerly(_jvp, f, primals, tangents)


def _jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    arguments = _Arguments(primals, range(len(primals)), "primals")
    given = tree.matched(arguments.structure, tangents, "tangents")
    with arguments.boundary(*given) as boundary:
        taken, directions = arguments.take(boundary), []
        for (name, t), x in zip(given, tree.leaves(taken), strict=True):
            moves = t is not None and is_float(x)
            directions.append(seed_for(name, t, x, boundary, "its primal's") if moves else None)
            if t is not None and not moves and boundary.take(name, t).any():
                raise TypeError(f"{name} must be None or zero, since its primal holds no floats")
        trace = _Trace(f, taken)
        value, tangent = trace.value(), trace.push(directions)
        return boundary.give((value, tangent), arguments.names[0] if arguments.names else None)


def _positions(argnums: Any) -> tuple[int, ...]:
    several = isinstance(argnums, tuple | list)
    positions = tuple(as_int("argnums", i, minimum=0) for i in (argnums if several else [argnums]))
    if len(set(positions)) != len(positions):
        raise ValueError(f"argnums must not repeat a position, got {argnums}")
    return positions


def _unit_seed(value: Any) -> Array:
    if isinstance(value, float | int):  # a constant: nothing flows back
        return None
    if getattr(value, "size", None) != 1:
        got = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        error = ValueError if hasattr(value, "shape") else TypeError
        raise error(f"f must return one number, got {got}: sum it, or use jitops.vjp")
    return np.ones_like(detach(value))


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Return a function that gives both the value of `f` and its gradient.

    Parameters
    ----------
    f, argnums, has_aux
        As for `grad`. With `has_aux` the result is ``((value, aux), gradient)``.

    Examples
    --------
    >>> jo.value_and_grad(lambda p: np.sum(p["w"] ** 2))({"w": np.array([1.0, 2.0])})
    (array(5.), {'w': array([2., 4.])})
    """
    if not callable(f):
        raise TypeError(f"f must be callable, got {f!r}")
    positions, has_aux = _positions(argnums), as_bool("has_aux", has_aux)

    def evaluate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if positions and max(positions) >= len(args):
            raise ValueError(f"argnums is {argnums}, but f got {len(args)} positional arguments")

        def call(*chosen: Any) -> Any:
            replaced = dict(zip(positions, chosen, strict=True))
            return f(*(replaced.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        arguments = _Arguments(args, positions)
        others = [(f"args[{i}]", x) for i, x in enumerate(args) if i not in positions]
        # A Python float follows the other arguments to their device.
        with arguments.boundary(
            *(() if any(kind_of(x) for _, x in arguments.named) else others)
        ) as boundary:
            trace = _Trace(call, arguments.take(boundary))
            if has_aux and not (isinstance(trace.result, tuple) and len(trace.result) == 2):
                raise TypeError("with has_aux=True, f must return a pair (value, aux)")
            seed = _unit_seed(trace.result[0] if has_aux else trace.result)
            gradients = trace.pull([seed] + [None] * (len(trace.outputs) - 1), release=True)
            gradients, value = boundary.give((gradients, trace.value()), arguments.names)
        return value, gradients if isinstance(argnums, tuple | list) else gradients[0]

    @functools.wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return eagerly(evaluate, args, kwargs)

    return value_and_gradient


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives the gradient of `f`. Calls nest to any order.

    Parameters
    ----------
    f : callable
        Returns one number. It receives Variables in place of the chosen float arrays.
    argnums : int or sequence of int
        The positional arguments to differentiate. Each is an array, a float, or nested lists,
        tuples, dicts and dataclasses of them.
    has_aux : bool
        If True, `f` returns ``(value, aux)`` and the new function ``(gradient, aux)``.

    Returns
    -------
    callable
        Takes the arguments of `f`. Each gradient is nested like its argument, with None for
        integers; a sequence of `argnums` gives a tuple of them. They are Variables only if `f`
        also used a Variable from outside.

    Examples
    --------
    >>> jo.grad(lambda x: np.sum(x**3))(np.array([1.0, 2.0]))
    array([ 3., 12.])
    >>> jo.grad(jo.grad(np.sin))(0.0)
    array(-0.)
    """
    both = value_and_grad(f, argnums, has_aux=has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def stop_gradient(x: Any) -> Any:
    """Return `x` as a constant: a Variable's plain array, or a detached torch tensor.

    Parameters
    ----------
    x : array, or nested lists, tuples, dicts and dataclasses of arrays

    Examples
    --------
    >>> jo.grad(lambda x: x * jo.stop_gradient(x))(3.0)
    array(3.)
    """
    return tree.map_leaves(constant, x)
