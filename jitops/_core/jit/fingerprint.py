"""A hash of everything that Numba would compile into a function.

Numba freezes globals, closure cells and callees into the machine code, so all of them belong in
a cache key. The walk follows them across files and ignores whatever the function cannot reach.
"""

from __future__ import annotations

import dis
import enum
import hashlib
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

# Packages whose behaviour is fixed by the versions in the cache key.
_VERSIONED = frozenset(
    {"builtins", "math", "cmath", "operator", "_operator", "numpy", "numba", "llvmlite"}
)
_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)
_INTRINSIC: Any = type(intrinsic(lambda context: None))


class OpaqueError(TypeError):
    """The function reaches an object whose effect on the compiled code is unknown."""


class Deferred:
    """A global that stands for a module which is imported only when a kernel is compiled."""

    def resolve(self) -> ModuleType:
        raise NotImplementedError


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def globals_read(function: Any) -> dict[str, Any]:
    """The module globals that `function`, or a function nested in it, reads."""
    names = {
        instruction.argval
        for code in _code_objects(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL"
    }
    return {
        name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())
    }


def attributes_read(function: Any) -> tuple[str, ...]:
    """Every name that `function`, or a function nested in it, may take as an attribute."""
    codes = _code_objects(function.__code__)
    return tuple(sorted({name for code in codes for name in code.co_names}))


def is_versioned(module: ModuleType) -> bool:
    return _package(module.__name__) in _VERSIONED


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


class _Walk:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.seen: dict[Any, int] = {}

    def put(self, *parts: object) -> None:
        self.digest.update(repr(parts).encode())

    def first_visit(self, key: object) -> bool:
        if key in self.seen:
            self.put("again", self.seen[key])
            return False
        self.seen[key] = len(self.seen)
        return True

    def function(self, function: Any) -> None:
        if not self.first_visit(function):
            return
        for code in _code_objects(function.__code__):
            self.put(code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames)
            self.put(code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_freevars)
            self.value(tuple(c for c in code.co_consts if not isinstance(c, CodeType)), ())
        names = attributes_read(function)
        self.value((function.__defaults__, function.__kwdefaults__, globals_read(function)), names)
        self.value(tuple(cell.cell_contents for cell in function.__closure__ or ()), names)
        self.value(getattr(function, "jitops_rule", None), names)

    def module(self, module: ModuleType, attributes: tuple[str, ...]) -> None:
        self.put("module", module.__name__)
        if not is_versioned(module) and self.first_visit((module, attributes)):
            used = {name: getattr(module, name) for name in attributes if hasattr(module, name)}
            self.value(used, attributes)

    def value(self, value: Any, attributes: tuple[str, ...]) -> None:
        """Add `value`, of which the reading function may take any of the named `attributes`."""
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self.put(type(value), value.dtype, value.shape, value.strides)
            self.digest.update(value.tobytes())
        elif isinstance(value, enum.Enum):
            self.put(type(value), value.name)
            self.value(value.value, attributes)
        elif isinstance(value, _LITERALS):
            self.put(value)
        elif isinstance(value, tuple | list):
            self.put(type(value), getattr(value, "_fields", None), len(value))
            for item in value:
                self.value(item, attributes)
        elif isinstance(value, dict):
            self.value(tuple(value.items()), attributes)
        elif isinstance(value, set | frozenset):
            self.value(sorted(value, key=repr), attributes)
        elif isinstance(value, ModuleType):
            self.module(value, attributes)
        elif isinstance(value, Deferred):
            self.put(type(value))
        elif isinstance(value, _INTRINSIC) and hasattr(value, "__wrapped__"):
            self.function(value.__wrapped__)
        elif isinstance(value, np.dtype | numba.types.Type):
            self.put(type(value), str(value))
        elif isinstance(value, np.ufunc) and getattr(np, value.__name__, None) is value:
            self.put(value)
        elif isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
            self.put(value, value._fields, getattr(value, "_field_defaults", None))
        elif _package(type(value).__module__) == "llvmlite":
            self.put(type(value), str(value))
        elif isinstance(value, FunctionType) and (
            hasattr(value, "jitops_rule") or _package(value.__module__) == "jitops"
        ):
            # Any other plain function may be an @overload stub, whose body says nothing.
            self.function(value)
        elif (
            isinstance(value, type | FunctionType | BuiltinFunctionType | type(np.sum))
            and _package(value.__module__) in _VERSIONED
        ):
            self.put(value.__module__, value.__qualname__)
        else:
            # An @njit function too: it keeps the values that its globals had when it was compiled.
            raise OpaqueError(f"cannot fingerprint {value!r}")


def fingerprint(function: Any, *extra: object) -> str:
    """Hash `function`, all that it reaches, and `extra`; raise `OpaqueError` if that is unsafe."""
    walk = _Walk()
    walk.function(function)
    walk.value(extra, ())
    return walk.digest.hexdigest()[:24]
