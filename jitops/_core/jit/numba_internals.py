"""Every private part of Numba that is used, and what happens when a release lacks it."""

from __future__ import annotations

import functools
import pkgutil
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir

from jitops._core.jit import cache

TESTED = "0.63 to 0.68"


def _lacks(name: object) -> str:
    return f"jitops is tested with Numba {TESTED}, and Numba {numba.__version__} lacks {name}"


def _private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"numba.core.{name}")
    except (ImportError, AttributeError):
        raise ImportError(_lacks(f"numba.core.{name}")) from None


@functools.cache
def _warn(problem: str, consequence: str) -> None:
    warnings.warn(f"{problem}, so {consequence}", RuntimeWarning, stacklevel=2)


try:
    compiler_lock = _private("compiler_lock:global_compiler_lock")
except ImportError as error:
    _warn(str(error), "a fork while another thread compiles may hang the child")
    compiler_lock = threading.RLock()

current_target = _private("target_extension:current_target")
"""Gives "cpu" or "cuda" during a compile. Nothing public tells an overload that."""


def can_type(function: Any) -> bool:
    """Whether kernels can call a plain function, because someone has overloaded it."""
    target = _private("registry:cpu_target")
    target.target_context.refresh()
    try:
        target.typing_context.resolve_value_type(function)
    except ValueError:
        return False
    return True


def lean_options(allocates: bool) -> dict[str, bool]:
    """Options for a kernel with no C wrapper and, unless it `allocates`, no reference counting."""
    options = {"no_cfunc_wrapper": True, "_nrt": allocates}
    try:
        for name in options:
            _private(f"cpu:CPUTargetOptions.{name}")
    except ImportError as error:
        _warn(str(error), "kernels are slower")
        return {}
    return options


def before_compiling(prepare: Callable[[], None]) -> None:
    """Call `prepare` whenever a CPU dispatcher, ours or not, finds no build in its cache."""

    class Listener(_private("event:Listener")):  # type: ignore[misc]
        def on_start(self, _: Any) -> None:
            prepare()

        def on_end(self, _: Any) -> None:
            pass

    _private("event:register")("numba:compile", Listener())


def native_function(dispatcher: Any, types: tuple[Any, ...]) -> tuple[int, list[str]] | None:
    """The address of a build, and the LLVM types of its parameters after the first two.

    Those take the result, here an integer or nothing, and an error. It returns above 0 for one.
    """
    dispatcher.compile(types)
    try:
        build = dispatcher.overloads[types]
        described, context = build.fndesc, build.target_context
        if not isinstance(described.restype, _WORD_RESULTS):
            return None
        llvm_type = context.call_conv.get_function_type(described.restype, described.argtypes)
        names = ["ptr" if isinstance(x, ir.PointerType) else str(x) for x in llvm_type.args]
        address = build.library.get_pointer_to_function(described.llvm_func_name)
        if not address or names[:4] != ["ptr", "ptr", "i64", "i64"]:
            raise TypeError(f"its parameters are {names}")
        return address, names[2:]
    except (AttributeError, KeyError, TypeError) as error:
        _warn(_lacks(f"a way to call a build directly ({error})"), "small calls are slower")
        return None


_WORD_RESULTS = numba.types.NoneType, numba.types.Boolean, numba.types.Integer
_NO_CACHE = "CPU kernels are compiled anew in every process"


class _DiskCache:
    """Takes the place of a CPU dispatcher's own cache. `key` identifies the source and options."""

    def __init__(self, key: str, original: Any) -> None:
        self._key, self._original = key, original
        self._processor: object = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            rebuild = _private("compiler:CompileResult._rebuild")
            self._processor = target_context.codegen().magic_tuple()
            if (packed := cache.load((self._key, str(sig), self._processor))) is None:
                return None
            # A build needs only the runtime. Numba's own cache loads all that a compile does.
            _private("runtime:rtsys").initialize(target_context)
            return rebuild(target_context, *packed)
        except (ImportError, AttributeError, TypeError) as error:
            _warn(_lacks(f"a way to load a build ({error})"), _NO_CACHE)
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            # Large closed-over arrays are compiled in by address, which no other process shares.
            if self._processor and cache.cache_dir() and not data.library.has_dynamic_globals:
                payload = _private("serialize:dumps")(data._reduce())
                cache.store((self._key, str(sig), self._processor), payload)
        except (ImportError, AttributeError, TypeError) as error:
            _warn(_lacks(f"a way to store a build ({error})"), _NO_CACHE)


def cache_on_disk(dispatcher: Any, key: str) -> None:
    if hasattr(original := getattr(dispatcher, "_cache", None), "load_overload"):
        dispatcher._cache = _DiskCache(key, original)
    else:
        _warn(_lacks("Dispatcher._cache"), _NO_CACHE)
