"""What makes a Variable behave like an array: operators, methods and NumPy's two protocols.

All of them look their function up in one table, which the rule modules fill.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from jitops._core.arrays.kinds import Traced, detach
from jitops._core.tree import map_leaves

F = TypeVar("F", bound=Callable[..., Any])

_TABLE: dict[Any, Callable[..., Any]] = {}

# Their results are piecewise constant or ignore the values, so they take the bare arrays.
_CONSTANT = frozenset(
    getattr(np, name)
    for name in """equal not_equal less less_equal greater greater_equal logical_and logical_or
    logical_not isnan isinf isfinite signbit sign floor ceil trunc rint round floor_divide argmax
    argmin argsort nonzero count_nonzero all any allclose isclose array_equal shape ndim size
    result_type zeros_like ones_like empty_like""".split()
)


def implements(*keys: Any) -> Callable[[F], F]:
    """Register the function that stands for the NumPy functions `keys` on Variables."""

    def register(function: F) -> F:
        _TABLE.update(dict.fromkeys(keys, function))
        return function

    return register


def _no_rule(name: str) -> TypeError:
    return TypeError(
        f"{name} has no gradient rule for a Variable: write one with jitops.primitive, or pass "
        "jitops.stop_gradient(x) if no gradient should flow"
    )


def _call(function: Any, args: Any, options: dict[str, Any]) -> Any:
    """Call what stands for a NumPy function, refusing any option that it would ignore."""
    if function in _CONSTANT:
        return function(*map_leaves(detach, args), **map_leaves(detach, options))
    if function not in _TABLE:
        raise _no_rule(f"{function.__module__}.{function.__name__}")
    if options:
        code = _TABLE[function].__code__
        known = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for option, value in options.items():
            if option not in known and value is not None:
                raise _no_rule(f"{function.__module__}.{function.__name__} with {option}=")
        options = {option: value for option, value in options.items() if option in known}
    return _TABLE[function](*args, **options)


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Any:
    if ufunc in _CONSTANT:
        return lambda a, b: ufunc(*((detach(b), a.array) if reflected else (a.array, detach(b))))
    if reflected:
        return lambda self, other: _TABLE[ufunc](other, self)
    return lambda self, *other: _TABLE[ufunc](self, *other)


def _method(function: Any) -> Any:
    return lambda *args, **options: _call(function, args, options)


class ArrayMethods(Traced):
    __slots__ = ()
    __pandas_priority__ = 5000  # above a DataFrame's, so that pandas leaves an operator to us

    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, True)
    __neg__, __pos__, __abs__ = _operator(np.negative), _operator(np.positive), _operator(np.abs)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __hash__ = object.__hash__

    sum, mean, var, std = _method(np.sum), _method(np.mean), _method(np.var), _method(np.std)
    max, min, cumsum = _method(np.max), _method(np.min), _method(np.cumsum)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    clip, dot, repeat, take = (
        _method(np.clip),
        _method(np.dot),
        _method(np.repeat),
        _method(np.take),
    )
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    copy, flatten = _method(np.copy), _method(np.ravel)

    shape = property(lambda self: self.array.shape)
    ndim = property(lambda self: self.array.ndim)
    size = property(lambda self: self.array.size)
    dtype = property(lambda self: self.array.dtype)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    def reshape(self, *shape: Any) -> Any:
        return _TABLE[np.reshape](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return _TABLE[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return _TABLE[np.astype](self, dtype, copy=copy)

    def to_device(self, device: str) -> Any:
        """This value on another device; its gradient comes back to this one."""
        return _TABLE["to_device"](self, device)

    def item(self) -> Any:
        """The only element as a Python number, which carries no gradient."""
        return self.array.item()

    def __getitem__(self, key: Any) -> Any:
        return _TABLE["getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a Variable cannot be assigned to: use jitops.scatter_update or np.where")

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return iter(_TABLE["unstack"](self))

    def __bool__(self) -> bool:
        return bool(self.array)

    def __format__(self, spec: str) -> str:
        return format(self.array.item(), spec) if spec else str(self)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(
            "np.asarray and np.array would drop the gradient of a Variable: use np.stack to join "
            "Variables, or jitops.stop_gradient for the plain array"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if ufunc in _CONSTANT:
            return getattr(ufunc, method)(*map(detach, args), **map_leaves(detach, options))
        if method != "__call__":
            raise _no_rule(f"numpy.{ufunc.__name__}.{method}")
        if ufunc not in _TABLE:
            raise _no_rule(f"numpy.{ufunc.__name__}")
        if options:
            raise _no_rule(f"numpy.{ufunc.__name__} with {'=, '.join(options)}=")
        return _TABLE[ufunc](*args)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _call(function, args, options)
