"""`elementwise`: a user's scalar function as a broadcasting, differentiable op."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numba
import numpy as np

from jitops._core.arrays.dtypes import cast, float_dtype
from jitops._core.arrays.kinds import Array, Traced, kind_of
from jitops._core.calls.boundary import Boundary, Role, is_plain
from jitops._core.calls.dimensions import by_name
from jitops._core.calls.results import Spec, broadcast
from jitops._core.calls.transfer import to_device
from jitops._core.checks import common_shape
from jitops._core.jit.compile import built_once, kernel, rule
from jitops._core.jit.fingerprint import attributes_read, globals_read, is_versioned
from jitops._core.jit.numba_internals import can_type
from jitops._core.loops.elementwise import map_rule
from jitops.autodiff.primitive import declare_positional, primitive
from jitops.autodiff.shapes import unbroadcast
from jitops.autodiff.transforms import vjp
from jitops.autodiff.variable import plain

_COST = 8  # a guess at a user's function, in simple operations; it only decides about threads
_Plan = tuple[np.dtype[Any], list[tuple[int, np.dtype[Any]]]]
_NUMBERS = {bool: "bool", float: "float"}  # any other is an int, or a symbol for one
_COMPILE_ERRORS = (numba.NumbaError, numba.UnsupportedBytecodeError)


def _rebuilt(function: Any, replace: Callable[[Any], Any], **extra: Any) -> FunctionType:
    """A copy of `function` with ``replace(value)`` for each global and closed-over value."""
    namespace = {name: replace(value) for name, value in globals_read(function).items()}
    cells = tuple(CellType(replace(cell.cell_contents)) for cell in function.__closure__ or ())
    namespace = {"__name__": function.__module__, **extra, **namespace}
    return FunctionType(function.__code__, namespace, None, function.__defaults__, cells)


def _frozen(function: Any, callers: tuple[Any, ...] = ()) -> Any:
    """`function` as a rule, with its constants copied and the functions it calls as rules."""

    modules: dict[ModuleType, ModuleType] = {}

    def freeze(value: Any) -> Any:
        if isinstance(value, ModuleType) and not is_versioned(value):
            if value not in modules:
                modules[value] = ModuleType(value.__name__)
                used = (name for name in attributes_read(function) if hasattr(value, name))
                vars(modules[value]).update({name: freeze(getattr(value, name)) for name in used})
            return modules[value]
        if isinstance(value, Elementwise):
            value = value.function
        if isinstance(value, FunctionType):
            known = value in (function, *callers) or can_type(value)
            return value if known else _frozen(value, (function, *callers))
        if kind_of(value) is None:
            return value
        if isinstance(value, Traced):
            raise TypeError(
                f"{function.__name__} must take a Variable as an argument, not close over it"
            )
        return np.array(to_device(plain("a closed-over array", value), "cpu"), order="C")

    return (
        function
        if hasattr(function, "jitops_rule")
        else rule(boundscheck=True)(_rebuilt(function, freeze))
    )


def _on_arrays(function: Any) -> Any:
    """`function` with NumPy in place of ``math``, so that it can be run on Variables."""
    renamed = {"atan": "arctan", "atan2": "arctan2", "pow": "power"}
    twins = {
        name: getattr(np, renamed.get(name, name), value) for name, value in vars(math).items()
    }

    def replace(value: Any) -> Any:
        if value is math:
            return SimpleNamespace(**twins)
        if getattr(value, "__module__", None) == "math":
            return twins[value.__name__]
        return _on_arrays(value) if type(value) is FunctionType and value is not function else value

    return _rebuilt(function, replace, max=np.maximum, min=np.minimum)


def _reason(error: Exception) -> str:
    """The one line of a Numba error that says what is wrong."""
    innermost = str(error).rpartition("(step: ")[2].splitlines()
    lines = [line.strip() for line in innermost[len(innermost) > 1 :] if line.strip()]
    call = [line.removeprefix(">>> ") for line in lines if line.startswith(">>> ")]
    return " ".join(lines[:1] + call[:1])


class Elementwise:
    """A broadcasting op made from a scalar function. See `elementwise`."""

    __name__: str

    def __init__(self, function: Any, derivative: Any = None) -> None:
        self.function = function = getattr(function, "py_func", function)
        if not isinstance(function, FunctionType):
            raise TypeError(f"function must be a Python function, got {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._signature = inspect.signature(function)
        self._names = list(self._signature.parameters)
        if not self._names or function.__code__.co_argcount != len(self._names):
            raise TypeError(
                "function must take one or more plain positional parameters, "
                f"got {function.__name__}{self._signature}"
            )
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._declaration = declare_positional(
            self, self._cross, self._results, narrow=None, stacks=("_args",)
        )
        self._primitive = primitive(
            functools.wraps(function, ("__name__",))(lambda *args: self._compute(*args))
        )
        if derivative is not None:
            self._primitive.defvjp(
                *map(self._chain_rule, range(len(self._names)), self._partials(derivative))
            )

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]

    def _partials(self, derivative: Any) -> list[Any]:
        count = len(self._names)
        if not isinstance(derivative, list | tuple):
            if count > 1 and isinstance(derivative, FunctionType):
                return [_Slope(derivative, self._names, component=k) for k in range(count)]
            derivative = [derivative]
        if len(derivative) != count:
            raise ValueError(
                f"derivative must hold a function or None for each of the {count} parameters of "
                f"{self.__name__}, got {len(derivative)}"
            )
        return [
            d if d is None or isinstance(d, Elementwise) else _Slope(d, self._names)
            for d in derivative
        ]

    @staticmethod
    def _chain_rule(position: int, slope: Any) -> Any:
        return slope and (lambda g, out, *args: unbroadcast(g * slope(*args), args[position]))

    @built_once
    def _rule(self) -> Any:
        return _frozen(self.function)

    def _returned_type(self, dtypes: Sequence[np.dtype[Any]]) -> Any:
        function = self._rule
        probe = kernel(lambda arguments: function(*arguments)).dispatcher
        signature = (numba.types.Tuple([numba.from_dtype(dtype) for dtype in dtypes]),)
        probe.compile(signature)
        return probe.overloads[signature].signature.return_type

    def _infer(
        self, dtypes: tuple[np.dtype[Any], ...], real: np.dtype[Any]
    ) -> tuple[np.dtype[Any], bool]:
        """The result's dtype, and whether integers should become floats first, not to overflow."""
        described = f"{self.__name__}({', '.join(map(str, dtypes))})"
        try:
            returned = self._returned_type(dtypes)
        except _COMPILE_ERRORS as error:
            raise TypeError(f"Numba cannot compile {described}: {_reason(error)}") from None
        if isinstance(returned, numba.types.Boolean | numba.types.Integer):
            return np.dtype(str(numba.types.unliteral(returned))), False
        if not isinstance(returned, numba.types.Float):
            raise TypeError(f"{described} must return one real number, got {returned}")
        try:
            self._returned_type([real if dtype.kind in "iu" else dtype for dtype in dtypes])
        except _COMPILE_ERRORS:  # the integers are indices or bits
            return real, False
        return real, True

    def _compute(self, *args: Any) -> Array:
        kinds = tuple([x.dtype if hasattr(x, "dtype") else type(x).__name__ for x in args])
        dtype, conversions = self._plans.get(kinds) or self._plan(kinds)
        shapes = [getattr(x, "shape", ()) for x in args]
        shape = shapes[0]
        if shapes.count(shape) != len(shapes):
            shape = common_shape(**dict(zip(self._names, shapes, strict=True)))
        operands = list(args)
        for position, to in conversions:
            x = args[position]
            operands[position] = cast(x, to) if hasattr(x, "shape") else to.type(x)
        return map_rule(self._rule, shape, dtype, *operands, cost=_COST)

    def _plan(self, kinds: tuple[Any, ...]) -> _Plan:
        """The result's dtype and the arguments to convert, given dtypes and Python type names."""
        real = float_dtype(*[kind for kind in kinds if isinstance(kind, np.dtype)])
        weak = [isinstance(kind, str) and kind == "float" for kind in kinds]
        dtypes = tuple([real if w else np.dtype(kind) for kind, w in zip(kinds, weak, strict=True)])
        dtype, as_floats = self._infer(dtypes, real)
        convert = [w or (as_floats and d.kind in "iu") for d, w in zip(dtypes, weak, strict=True)]
        self._plans[kinds] = dtype, [(i, real) for i, needed in enumerate(convert) if needed]
        return self._plans[kinds]

    def _results(self, _args: tuple[Any, ...]) -> Spec:
        kinds = [x.dtype if isinstance(x, Spec) else _NUMBERS.get(type(x), "int") for x in _args]
        dtype = (self._plans.get(tuple(kinds)) or self._plan(tuple(kinds)))[0]
        halves = [x.half for x in _args if isinstance(x, Spec) and x.holds_floats]
        if dtype == np.float32 and halves and all(half is not None for half in halves):
            dtype = halves[0]
        return Spec(broadcast(*[x.shape for x in _args if isinstance(x, Spec)]), dtype)

    def _cross(self, args: tuple[Any, ...]) -> Array:
        given = dict(zip(self._names, args, strict=True))
        named = list(by_name(given, self._names, broadcast=True).items())
        with Boundary(named) as boundary:
            for name, x in named:
                if x is None:
                    raise TypeError(f"{name} must be an array or a number, got None")
            operands = [boundary.take(name, x, Role.NUMBER) for name, x in named]
            floats = [
                n
                for n, x in zip(self._names, operands, strict=True)
                if hasattr(x, "dtype") and x.dtype.kind == "f"
            ]
            all_half = floats and all(name in boundary.halves for name in floats)
            return boundary.give(self._primitive(*operands), floats[0] if all_half else None)

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        if kwargs or len(args) != len(self._names):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        for x in args:
            if not (is_plain(x) or type(x) in (int, float)):
                return self._declaration.enter({"_args": args})
        return self._compute(*args)


class _Slope(Elementwise):
    """A derivative given as a plain function. Its own derivative comes from tracing its Python."""

    def __init__(self, function: Any, names: list[str], component: int | None = None) -> None:
        super().__init__(function)
        if len(self._names) != len(names):
            raise TypeError(
                f"derivative must take the parameters ({', '.join(names)}), got {self._signature}"
            )
        self._component = component
        self._primitive.defvjp_joint(self._traced_rule)

    @built_once
    def _rule(self) -> Any:
        whole, component = _frozen(self.function), self._component
        return whole if component is None else rule(lambda *args: whole(*args)[component])

    def _traced_rule(self, needed: Any, g: Array, out: Array, *args: Any) -> list[Array]:
        def slope(*arrays: Any) -> Array:
            value = _on_arrays(self.function)(*arrays)
            return (value if self._component is None else value[self._component]) + np.zeros_like(
                out
            )

        try:
            return list(vjp(slope, *args)[1](g))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"the derivative {self.__name__} cannot be differentiated again ({error}): make it "
                "a jitops.elementwise op with a derivative of its own"
            ) from None


def elementwise(function: Callable[..., Any] | None = None, /, *, derivative: Any = None) -> Any:
    """Turn a scalar Python function into a broadcasting op for both devices.

    It is compiled by Numba for each dtype. Arrays that it closes over are constants, copied at its
    first call. It may call ``math``, `jitops.rules`, ``@njit`` functions, other elementwise ops
    and plain functions. A float result has the widest float dtype among the arrays given.

    Parameters
    ----------
    function : callable
        Takes numbers by position and returns one.
    derivative : callable or sequence of callable, optional
        Makes the op differentiable. With several parameters: one function (or None) for each, or
        one that returns a tuple. Each takes the parameters of `function`. For higher orders it
        must be free of branches, or be an elementwise op with a derivative itself.

    Examples
    --------
    >>> import math
    >>> @jo.elementwise(derivative=lambda x: 1 / (1 + math.exp(-x)))
    ... def softplus(x):
    ...     return max(x, 0) + math.log1p(math.exp(-abs(x)))
    >>> softplus(np.array([0, 100], np.float32)).round(3)
    array([  0.693, 100.   ], dtype=float32)
    >>> jo.grad(softplus)(0.0)
    array(0.5)
    """
    if function is None:
        return functools.partial(elementwise, derivative=derivative)
    return Elementwise(function, derivative)
