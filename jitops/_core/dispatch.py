"""Dispatch: the decorator of public ops, and the choice between CPU and CUDA variants."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

from jitops._core import devices
from jitops._core.boundary import PLAIN_DTYPES, Boundary, Role
from jitops._core.devices import CPU
from jitops._core.kinds import NUMPY, Array, kind_of
from jitops._core.tree import map_named

F = TypeVar("F", bound=Callable[..., Any])

_FIRST: Any = object()
_NUMBER, _TUPLE, _SEQUENCE, _OUT, _INPLACE = map(
    int, (Role.NUMBER, Role.TUPLE, Role.SEQUENCE, Role.OUT, Role.INPLACE)
)


@functools.cache
def _hidden_from_dynamo() -> Any:
    return sys.modules["torch"].compiler.disable(lambda function, *args: function(*args))


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` so that ``torch.compile`` breaks its graph instead of tracing into Numba."""
    if "torch._dynamo" in sys.modules:
        return _hidden_from_dynamo()(function, *args)
    return function(*args)


def _is_several(value: Any, role: int) -> bool:
    return bool(
        (role & _TUPLE and isinstance(value, tuple))
        or (role & _SEQUENCE and isinstance(value, list | tuple))
    )


def _each(name: str, value: Any, role: int) -> Iterator[tuple[str, Any]]:
    if _is_several(value, role):
        yield from ((f"{name}[{i}]", item) for i, item in enumerate(value))
    else:
        yield name, value


def _passes(value: Any, role: int) -> bool:
    """Whether `value` is a number, or a tuple of plain arrays, that its role lets through."""
    if type(value) is tuple and role & (_TUPLE | _SEQUENCE):
        return all(_passes(item, role & _NUMBER) or _is_plain(item) for item in value)
    return bool(role & _NUMBER) and type(value) in (bool, int, float)


def _is_plain(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype in PLAIN_DTYPES


class _Crossing:
    """Calls an op's body through a `Boundary`."""

    def __init__(self, function: Any, roles: dict[str, Role], narrow: Any) -> None:
        code = function.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self.function = function
        # (position, name, role) in the order of the signature; keyword-only ones are out of reach.
        self.slots = sorted(
            (names.index(name) + 1000 * (names.index(name) >= code.co_argcount), name, int(role))
            for name, role in roles.items()
        )
        self.narrow = self.slots[0][1] if narrow is _FIRST else narrow
        defaults = dict(
            zip(names[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        )
        defaults.update(function.__kwdefaults__ or {})
        self.optional = frozenset(name for name, value in defaults.items() if value is None)

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], nullable: frozenset[str]
    ) -> Any:
        values = list(args)
        given: list[tuple[Any, Any, str, int]] = []
        for position, name, role in self.slots:
            holder, key = (values, position) if position < len(values) else (kwargs, name)
            if holder is values or name in kwargs:
                given.append((holder, key, name, role))
        arguments = [
            pair for holder, key, name, role in given for pair in _each(name, holder[key], role)
        ]
        for name, value in arguments:
            if value is None and name not in nullable:
                raise TypeError(f"{name} must be an array, got None")
        with Boundary(arguments) as boundary:
            written = None
            for holder, key, name, role in given:
                value = holder[key]
                if value is not None and (
                    role & _OUT or (role & _INPLACE and kwargs.get("inplace"))
                ):
                    written = name
                    holder[key] = boundary.take_written(name, value, role)
                elif _is_several(value, role):
                    holder[key] = tuple(
                        [boundary.take(*pair, role) for pair in _each(name, value, role)]
                    )
                    if f"{name}[0]" in boundary.halves:
                        boundary.halves[name] = boundary.halves[f"{name}[0]"]
                else:
                    holder[key] = boundary.take(name, value, role)
            if written and boundary.differentiated:
                raise TypeError(
                    f"{written} cannot be changed in place while {boundary.differentiated} is "
                    "being differentiated: drop inplace=True or out=, or use jitops.stop_gradient"
                )
            return boundary.give(self.function(*values, **kwargs), self.narrow)


def op(
    *arrays: str, narrow: Any = _FIRST, nullable: tuple[str, ...] = (), **roles: Role
) -> Callable[[F], F]:
    """Make a function a public op. Name its array arguments, with a `Role` where they have one.

    The body receives NumPy or CuPy arrays, or Variables of them, on one device (the current one),
    in native byte order, with half precision widened to float32. They may have any layout. Its
    results go back in the caller's kind. `narrow` is explained at `Boundary.give`; the default is
    the first array argument. An argument may be None if that is its default or it is `nullable`.
    """

    def decorate(function: F) -> F:
        crossing = _Crossing(function, {**dict.fromkeys(arrays, Role.ARRAY), **roles}, narrow)
        may_be_none = crossing.optional | frozenset(nullable)
        slots, ndarray = crossing.slots, np.ndarray

        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            # Plain NumPy arrays need no conversion either way.
            count = len(args)
            for position, name, role in slots:
                if position < count:
                    value = args[position]
                elif name in kwargs:
                    value = kwargs[name]
                else:
                    continue
                if type(value) is ndarray:
                    if value.dtype not in PLAIN_DTYPES or (role >= _OUT and not value.flags.carray):
                        break
                elif not (name in may_be_none if value is None else _passes(value, role)):
                    break
            else:
                return function(*args, **kwargs)
            return eagerly(crossing, args, kwargs, may_be_none)

        return cast(F, public)

    return decorate


class Variants:
    """A function with a CPU and a CUDA variant; the positional arguments' device picks one."""

    def __init__(self, cpu: Callable[..., Any]) -> None:
        self.cpu = self.cuda = cpu

    def defcuda(self, function: F) -> F:
        """Use `function` when the arrays are on a GPU. It receives and returns CuPy arrays."""
        self.cuda = function
        return function

    def __call__(self, *args: Any, **options: Any) -> Any:
        for arg in args:
            if type(arg) is np.ndarray or (kind := kind_of(arg)) is NUMPY:
                break
            if kind is not None:
                with arg.device:
                    return self.cuda(*args, **options)
        return self.cpu(*args, **options)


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
