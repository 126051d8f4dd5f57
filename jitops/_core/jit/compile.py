"""Compiling: rules, which any kernel may call, and CPU kernels, which Python calls.

Nothing is compiled, hashed or read from disk before a kernel's first call. A *template* is a
``functools.cache`` function that defines a kernel closing over a rule or a constant.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import uuid
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, overload

import numba
from numba import extending

from jitops._core.jit.fingerprint import Deferred, OpaqueError, fingerprint, globals_read
from jitops._core.jit.numba_internals import (
    before_compiling,
    cache_on_disk,
    compiler_lock,
    current_target,
    lean_options,
)
from jitops._core.untraced import eagerly

F = TypeVar("F", bound=Callable[..., Any])

# The only `fastmath` settings in use. Both keep NaN and infinity, which `fastmath=True` does not.
FUSE = frozenset({"contract"})
REORDER = frozenset({"contract", "reassoc", "nsz"})  # lets a sum run in vector registers

# A child forked while another thread compiles would inherit the lock held for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=compiler_lock.release,
    )


@contextlib.contextmanager
def jit_enabled() -> Iterator[None]:
    """Compile in spite of ``NUMBA_DISABLE_JIT``: kernels mean something else as Python."""
    with compiler_lock:
        before, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = before


class built_once:
    """Like ``functools.cached_property``, under the compiler's lock.

    In Python 3.11 that has a lock of its own, which a fork could leave held in the child.
    """

    def __init__(self, build: Callable[[Any], Any]) -> None:
        self.build = build

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        with compiler_lock:
            if (name := self.build.__name__) not in vars(instance):
                vars(instance)[name] = eagerly(self.build, instance)
            return vars(instance)[name]


class Bound(NamedTuple):
    """A function ready for Numba, and its `key_of`."""

    function: FunctionType
    key: str | None


def key_of(function: Any, *options: object) -> str | None:
    """What identifies the code of `function` in the cache; None if it cannot be cached safely."""
    try:
        return fingerprint(function, *options)
    except OpaqueError:
        return None


def bind(function: Any, *options: object) -> Bound:
    """Copy `function` with its deferred modules resolved and a name unique to its code.

    Numba links by name, so two closures of one factory, cached by different processes, would
    otherwise be taken for each other.
    """
    key = key_of(function, *options)
    namespace = {
        name: value.resolve() if isinstance(value, Deferred) else value
        for name, value in globals_read(function).items()
    }
    # A cached build imports the module it names, so name one that every process has.
    namespace["__name__"] = __name__
    copy = FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__qualname__ = f"{function.__name__}_{key or uuid.uuid4().hex}"
    return Bound(copy, key)


def _math_options(fastmath: frozenset[str]) -> dict[str, Any]:
    # Spelled out even when off: a callee with no setting inherits its first caller's.
    return {"error_model": "numpy", "fastmath": set(fastmath) or False}


@overload
def rule(function: F, /) -> F: ...
@overload
def rule(
    *, fastmath: frozenset[str] = ..., inline: bool = ..., boundscheck: bool = ...
) -> Callable[[F], F]: ...
def rule(
    function: Any = None,
    /,
    *,
    fastmath: frozenset[str] = frozenset(),
    inline: bool = True,
    boundscheck: bool = False,
) -> Any:
    """Make a plain function callable from CPU kernels, CUDA kernels and users' own kernels.

    It stays an ordinary Python function too. `fastmath` and `boundscheck` apply to the CPU alone.
    """
    if function is None:
        return functools.partial(rule, fastmath=fastmath, inline=inline, boundscheck=boundscheck)
    variants: dict[str, Callable[..., Any]] = {}
    function.jitops_rule = (fastmath, inline, variants, boundscheck)

    def implement(*types: Any, **named: Any) -> Any:
        return eagerly(bound, types, named)

    def bound(types: Any, named: Any) -> Any:
        choose = variants.get(current_target())
        chosen = choose(*types, **named) if choose else None
        announce_rules()
        return bind(chosen or function, fastmath, inline, boundscheck).function

    def register(target: str, flags: frozenset[str], **extra: bool) -> None:
        options = {**_math_options(flags), "forceinline": inline, **extra}
        extending.overload(function, jit_options=options, strict=False, target=target)(implement)

    def announce() -> None:
        register("generic", frozenset())
        if fastmath or boundscheck:  # on CUDA any `fastmath` would switch on approximate division
            register("cpu", fastmath, **({"boundscheck": True} if boundscheck else {}))

    _unannounced[function] = announce
    return function


def announce_rules(*rules: Any) -> None:
    """Tell Numba of some rules, or of all. A process that compiles nothing is spared that."""
    with compiler_lock:
        for each in rules or list(_unannounced):
            if announce := _unannounced.pop(each, None):
                announce()


_unannounced: dict[Any, Callable[[], None]] = {}
before_compiling(announce_rules)


def variant(of: Any, target: str) -> Callable[[F], F]:
    """Give the rule `of` another body on `target` ("cpu" or "cuda").

    The decorated function receives the arguments' Numba types and returns the function to
    compile, or None for the rule's own body.
    """

    def register(choose: F) -> F:
        of.jitops_rule[2][target] = choose
        return choose

    return register


class Kernel:
    """A CPU function, compiled on first use for each argument type. It runs without the GIL."""

    def __init__(self, function: Any, fastmath: frozenset[str], allocates: bool) -> None:
        self.function, self._fastmath, self._allocates = function, fastmath, allocates

    @built_once
    def dispatcher(self) -> Any:
        options = _math_options(self._fastmath) | lean_options(self._allocates)
        function, key = bind(self.function, options)
        with jit_enabled():
            dispatcher = numba.jit(function, nopython=True, nogil=True, **options)
        if numba.config.DISABLE_JIT:
            dispatcher.compile = jit_enabled()(dispatcher.compile)
        if key is not None:
            cache_on_disk(dispatcher, key)
        return dispatcher

    # A property that yields the dispatcher: a call then goes straight to it, with no Python frame.
    __call__: Any = property(operator.attrgetter("dispatcher"))


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(
    *, fastmath: frozenset[str] = ..., allocates: bool = ...
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Any = None, /, *, fastmath: frozenset[str] = frozenset(), allocates: bool = False
) -> Any:
    """Declare a CPU kernel. It may call rules, but not other kernels.

    Only one that `allocates` arrays pays for reference counting, in its rules too.
    """
    if function is None:
        return functools.partial(kernel, fastmath=fastmath, allocates=allocates)
    return Kernel(function, fastmath, allocates)
