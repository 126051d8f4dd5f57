"""Primitives: functions that the tape records as one step."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from itertools import starmap
from types import CodeType, FrameType
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import (
    NOT_ARRAYS,
    READY_ON_HOST,
    Traced,
    is_native,
    is_ready,
    ready_on_gpu,
)
from jitops._core.arrays.variants import Variants
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.calls.declarations import Declaration
from jitops._core.calls.results import Spec
from jitops._core.jit.compile import built_once
from jitops._core.tracers import is_compiling
from jitops.autodiff.tape import Node, is_float
from jitops.autodiff.variable import Variable, recording, traced

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _user_site() -> tuple[CodeType, int] | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return None if frame is None else (frame.f_code, frame.f_lineno)


def _like_first(*args: Any, **options: Any) -> tuple[Any, Any]:
    return next((x.shape, x.dtype) for x in args if isinstance(x, Spec))


def declare_positional(
    function: Any, eager: Callable[..., Any], results: Any, role: int = 0, **more: Any
) -> Declaration:
    """For a user's op, ``eager(args, **options)``. A traced call names the first ``_args``."""
    own = (getattr(function, "__module__", None) or "").startswith("jitops.")
    roles = {"_args": int(role | Role.TUPLE | Role.NUMBER)}

    def run(values: dict[str, Any]) -> Any:
        return eager(values.pop("_args"), **values)

    return Declaration(function, run, roles, results=None if own else results, **more)


class Primitive(Variants):
    """A function of arrays with its CUDA variant and its gradient rules. See `primitive`."""

    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__dict__.setdefault("__name__", repr(function))
        super().__init__(function)
        self._rules: Sequence[Callable[..., Any] | None] | None = None
        self._joint_rule: Callable[..., Any] | None = None
        # Which of a call's arguments and results the rules may read the values of.
        self._reads: Callable[[Any, Any], Any] = lambda args, out: (args, out)
        self._shapes: Callable[..., Any] = _like_first
        self._declaration = declare_positional(
            self, self._cross, self._results, Role.KEEP_HALF, narrow="_args", is_guess=True
        )

    def defshape(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Give the shapes and dtypes of the results, which torch's and JAX's transforms need.

        ``rule(*args, **options)`` returns ``(shape, dtype)``, or a list of them for a tuple of
        results. In place of each array it gets an object with ``shape``, ``ndim`` and ``dtype``.
        Without a rule, the result must be like the first array.
        """
        self._shapes, self._declaration.is_guess = rule, False
        return rule

    def _results(self, _args: tuple[Any, ...], **options: Any) -> Any:
        shapes = self._shapes(*_args, **options)
        return tuple(starmap(Spec, shapes)) if isinstance(shapes, list) else Spec(*shapes)

    def defvjp(self, *rules: Callable[..., Any] | None) -> None:
        """Give one gradient rule for each positional argument, or None for one that gets none.

        ``rule(g, out, *args, **options)`` returns the gradient of its argument, with that
        argument's shape, dtype and device. `g` is the gradient of `out`; both are tuples if the
        function returns one. Rules written with jitops ops and NumPy functions can themselves be
        differentiated.
        """
        for position, rule in enumerate(rules):
            if rule is not None and not callable(rule):
                raise TypeError(f"rules[{position}] must be a function or None, got {rule!r}")
        self._rules, self._joint_rule = rules, None

    def defvjp_joint(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Give one rule for all arguments, where their gradients share work.

        ``rule(needed, g, out, *args, **options)`` returns a sequence with an entry for each
        argument. `needed` holds a bool for each; where it is False the entry is ignored.
        """
        self._rules, self._joint_rule = None, rule
        return rule

    def __call__(self, *args: Any, **options: Any) -> Any:
        for arg in args:
            if type(arg) not in READY_ON_HOST:
                return self._record(args, options)
        return self.cpu(*args, **options)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]

    def _record(self, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if is_compiling():
            return self._declaration.enter({"_args": args, **options})
        arrays: list[Any] = []
        parents: list[Any] = []
        on_host, wanted = True, False
        for arg in args:
            if isinstance(arg, Variable):
                array, parent = arg.array, arg._source
                wanted = wanted or parent is not None
            else:
                array, parent = arg, None
            on_host = on_host and type(array) in READY_ON_HOST
            arrays.append(array)
            parents.append(parent)
        if not (on_host or ready_on_gpu(arrays)):
            return self._declaration.enter({"_args": args, **options})
        for name, value in options.items():
            if isinstance(value, Traced):
                raise TypeError(f"{self.__name__} must get a Variable by position, got {name}=")
        out = self.cpu(*arrays, **options) if on_host else super().__call__(*arrays, **options)
        if not wanted or not recording.get():
            return out
        node = Node(self, arrays, options, out, parents, _user_site())
        if isinstance(out, np.floating):
            out = node.out = np.asarray(out)
        if is_native(out) and out.dtype.kind == "f":
            return traced(out, (node, 0))
        several = isinstance(out, tuple)
        results = tuple(map(self._result, out if several else (out,)))
        node.out = results if several else results[0]
        outputs = tuple(traced(x, (node, i)) if is_float(x) else x for i, x in enumerate(results))
        return outputs if several else outputs[0]

    def _result(self, x: Any) -> Any:
        if (x.dtype.kind == "c") if is_native(x) else np.iscomplexobj(x):
            raise TypeError(
                f"{self.__name__} must give real results on Variables, got complex ones"
            )
        if isinstance(x, float | np.generic):
            return np.asarray(x)
        if x is None or isinstance(x, int) or is_native(x):
            return x
        raise TypeError(
            f"{self.__name__} must return a NumPy or CuPy array or a tuple of them, "
            f"got {type(x).__name__}"
        )

    def _cross(self, args: Sequence[Any], /, **options: Any) -> Any:
        """Convert lists and other libraries' arrays, call, and convert back."""
        named = [(self.argument(position), arg) for position, arg in enumerate(args)]
        with Boundary(named) as boundary:
            arrays = []
            for name, arg in named:
                if isinstance(arg, Variable) and not is_ready(arg.array):
                    raise TypeError(
                        f"{name} must hold a NumPy or CuPy array, got {type(arg.array).__name__}"
                    )
                passive = type(arg) in NOT_ARRAYS
                arrays.append(arg if passive else boundary.take(name, arg, Role.KEEP_HALF))
            return boundary.give(self(*arrays, **options), named[0][0])

    @built_once
    def _parameters(self) -> list[str]:
        try:
            parameters = inspect.signature(self.cpu).parameters.values()
        except ValueError:
            return []
        return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def argument(self, position: int) -> str:
        """How error messages call a positional argument."""
        known = position < len(self._parameters)
        return f"argument {position}" + (f" ({self._parameters[position]})" if known else "")

    def pull_back(
        self, node: Node, needed: list[bool], g: Any, out: Any, args: Sequence[Any]
    ) -> list[tuple[int, Any]]:
        """``(position, gradient)`` for each needed argument that has one."""
        if self._joint_rule is not None:
            gradients = self._joint_rule(tuple(needed), g, out, *args, **node.options)
            return [(i, gradients[i]) for i, need in enumerate(needed) if need]
        found = []
        for position, need in enumerate(needed):
            if not need:
                continue
            if self._rules is None or position >= len(self._rules):
                raise TypeError(
                    f"{self.__name__} has no gradient rule for {self.argument(position)}: give it "
                    f"one with .defvjp, or use jitops.stop_gradient{node.where()}"
                )
            if (rule := self._rules[position]) is not None:
                found.append((position, rule(g, out, *args, **node.options)))
        return found


def primitive(function: Callable[..., Any]) -> Primitive:
    """Make a function of arrays an op that can be given a gradient and a CUDA variant.

    The function takes its arrays by position and its options by keyword, changes none of them, and
    returns an array or a tuple of arrays. It only ever sees NumPy or CuPy arrays; callers may pass
    any supported kind, and torch tensors get a ``grad_fn`` made from the rules.

    Parameters
    ----------
    function : callable
        Used on both devices, unless ``defcuda`` gives another for CUDA.

    Returns
    -------
    Primitive
        Callable like `function`, with the methods ``defvjp``, ``defvjp_joint``, ``defcuda`` and
        ``defshape``.

    Examples
    --------
    >>> @jo.primitive
    ... def cube(x):
    ...     return x**3
    >>> cube.defvjp(lambda g, out, x: 3 * g * x**2)
    >>> jo.grad(jo.grad(cube))(2.0)
    array(12.)
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")
    return Primitive(function)
