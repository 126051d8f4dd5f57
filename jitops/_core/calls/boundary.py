"""The border of a public op, where callers' arrays become NumPy or CuPy arrays and back."""

from __future__ import annotations

import contextlib
import enum
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray

from jitops._core import devices, tree
from jitops._core.arrays import gpu_interop
from jitops._core.arrays.adoption import WrittenOut, to_numpy
from jitops._core.arrays.kinds import (
    JAX,
    NUMPY,
    PLAIN_DTYPES,
    TORCH,
    TRACED,
    Array,
    Kind,
    Traced,
    as_array,
    detach,
    kind_of,
)
from jitops._core.arrays.layout import unexpanded
from jitops._core.arrays.unloaded import dask_refusal, is_dask
from jitops._core.arrays.unwidened import Unwidened, is_large, memory_of, unwidened
from jitops._core.arrays.writes import open_log
from jitops._core.devices import CPU, device_name
from jitops._core.jit.coded import HALVES, cpu_converts
from jitops._core.tracers import in_dual_level


class Role(enum.IntFlag):
    """How an op treats one array argument. Roles combine with ``|``."""

    ARRAY = 0
    CONSTANT = 1  # never differentiated: a Variable or a tensor is detached
    NUMBER = 2  # a Python number arrives as it is, so that the op can pick its dtype
    KEEP_HALF = 4  # float16 arrives as it is (bfloat16 never does)
    TEXT = 8  # strings and objects are allowed
    TUPLE = 16  # a tuple holds several arrays; a list is still one array
    SEQUENCE = 32  # a list or a tuple holds several arrays
    STORED = 64  # it goes into another dtype, so a list of integers arrives as `WrittenOut`
    KEEP_ORDER = 128  # either byte order arrives as it is, for an op that reads only a part
    DIRECT = 256  # half precision arrives `Unwidened` if there is much, and no Variable or tangent
    # The two that write come last, so that one comparison finds both.
    OUT = 512  # the op writes into it
    INPLACE = 1024  # the op writes into it when called with inplace=True


# Plain ints: testing an enum member costs several times as much.
_CONSTANT, _NUMBER, _KEEP_HALF, _TEXT, _STORED, _DIRECT, _OUT = map(
    int, (Role.CONSTANT, Role.NUMBER, Role.KEEP_HALF, Role.TEXT, Role.STORED, Role.DIRECT, Role.OUT)
)


class Widened:
    """In a recording, an argument or a result whose caller has half precision (see `widening`)."""

    def __init__(self, array: Array, name: str, given: Array) -> None:
        self.array = array  # in float32
        self.name, self.given = name, given  # of the dtype, and an argument that has it


def is_plain(x: Any) -> bool:
    """Whether `x` is an array that needs no crossing."""
    return type(x) is ndarray and x.dtype in PLAIN_DTYPES


def _named(name: str, error: Exception) -> Exception:
    return type(error)(f"{name} {error}")


class Boundary:
    """One call's crossing. Enter it to work on the arrays' device and their library's stream.

    Raises `TypeError` if the ``(name, value)`` pairs are on different devices. With the name of
    the `op`, an array that is not in memory is pointed to the lazy version.
    """

    # Set by `autodiff`: makes the object that connects one call to torch's autograd.
    new_bridge: ClassVar[Callable[[], Any]]

    device = CPU
    kind: Kind = NUMPY  # of the results
    like: Array = None
    differentiated: str | None = None  # the name of one such argument
    _traced: str | None = None
    _bridge: Any = None
    under_torch = False  # whether torch differentiates an argument
    has_large = False  # whether an argument `is_large`, and none is a Variable
    _contexts: contextlib.ExitStack | None = None

    def __init__(self, arguments: Iterable[tuple[str, Any]], op: str = "") -> None:
        self._op = op
        self.halves: dict[str, tuple[str, Array]] = {}
        self._direct: dict[str, Array] = {}  # an argument of each dtype that has gone unwidened
        self._tensors: list[Array] = []
        self._written: list[tuple[Array, Array, bool]] = []
        self._kinds: set[Kind] = set()
        self._borrowed: list[Array] = []  # views of JAX's memory
        first = None
        for name, value in arguments:
            if type(value) is ndarray and self.device == CPU and value.itemsize != 2:
                first = first or name
                continue
            try:
                kind = kind_of(value := value.array if type(value) is Widened else value)
                if kind is None:
                    continue
                device = kind.device(value)
            except TypeError as error:
                reason = dask_refusal(op) if is_dask(value) else error
                raise _named(name, reason) from None
            if first is None:
                first, self.device = name, device
            elif device != self.device:
                raise TypeError(
                    f"{first} and {name} must be on the same device, got "
                    f"{device_name(self.device)} and {device_name(device)}; see jitops.to_device"
                )
            self._kinds.add(kind)
            if kind is not TRACED and value.itemsize == 2 and is_large(value):
                self.has_large = True
            if kind.foreign and not self.under_torch:
                self.under_torch = kind.needs_grad(value)
                if self.under_torch or not self.kind.foreign:
                    self.kind, self.like = kind, value
        if self.has_large and TRACED in self._kinds:
            self.has_large = False

    def __enter__(self) -> Boundary:
        if self.device != CPU and (self.kind.foreign or self.device != devices.current_device()):
            with contextlib.ExitStack() as contexts:
                if self.device != devices.current_device():
                    contexts.enter_context(devices.cupy().cuda.Device(self.device))
                if TORCH in self._kinds:
                    contexts.enter_context(gpu_interop.as_torch(self.device, len(self._kinds) > 1))
                if JAX in self._kinds:
                    contexts.callback(gpu_interop.keep_until_done, self._borrowed)
                self._contexts = contexts.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self._contexts is not None:
            self._contexts.close()
            self._contexts = None

    def count_pairs(self, a: Any, b: Any) -> None:
        """Let half precision count as large if the rows of `a` and `b` make so many pairs."""
        if kind_of(a) and kind_of(b) and TRACED not in self._kinds and a.itemsize == 2:
            self.has_large |= is_large(a, math.prod((*a.shape[:-1], *b.shape[-2:-1])))

    def resume(self, earlier: Boundary) -> None:
        """Let results depend on the arguments that an `earlier` crossing took."""
        self.halves, self._tensors = dict(earlier.halves), list(earlier._tensors)
        self._borrowed += earlier._borrowed
        self._traced, self._bridge = earlier._traced, earlier._bridge and earlier._bridge.copy()

    def take(self, name: str, value: Any, role: int = 0) -> Array:
        """`value` as a NumPy or CuPy array (or a Variable of one) that kernels can read."""
        if type(value) is ndarray and value.dtype in PLAIN_DTYPES and not self.under_torch:
            return value
        role = int(role)
        if value is None or (role & _NUMBER and type(value) in (bool, int, float)):
            return value
        kind = kind_of(value)
        if kind is None:
            return (self._widened if type(value) is Widened else self._adopt)(name, value, role)
        if kind is TRACED and role & _CONSTANT:
            return self.take(name, value.array, role)
        dtype = "" if not kind.foreign and value.dtype in PLAIN_DTYPES else kind.dtype_name(value)
        is_direct = role & _DIRECT and dtype in HALVES and self._reads_directly(value, dtype)
        if is_direct:
            self._direct[dtype] = value
        if is_direct or dtype == "bfloat16" or (dtype == "float16" and not role & _KEEP_HALF):
            self.halves[name] = (dtype, value)
            if not is_direct:
                value = kind.astype(value, "float32")
        try:
            raw = kind.bits(value) if is_direct else kind.unwrap(value)
        except TypeError as error:
            raise _named(name, error) from None
        if kind is JAX:
            self._borrowed.append(raw)
        if is_direct:
            raw = unwidened(raw, dtype, use="changed" if role >= _OUT else "read")
        elif raw.dtype not in PLAIN_DTYPES:
            raw = _supported(name, raw, role)
        if kind is TRACED:
            self._traced = self.differentiated = name
        elif kind.foreign and kind is self.kind:
            if not role & _CONSTANT and kind.needs_grad(value):
                self._bridge = self._bridge or Boundary.new_bridge()
                self.differentiated = name
                raw = self._bridge.watch(value, raw)
            else:
                self._tensors.append(value)
        elif self.under_torch and kind.mutable and role < _OUT:
            raw = _snapshot(raw)  # torch cannot tell if it changes before the backward pass
        if self._traced and self._bridge:
            raise TypeError(
                f"{self._traced} is a Variable, so no other argument may be a torch tensor that "
                "requires grad: differentiate with one of the two libraries"
            )
        return raw

    def _reads_directly(self, value: Array, dtype: str) -> bool:
        return (
            self.has_large
            and not (self.under_torch and in_dual_level())
            and (not isinstance(value, ndarray) or (value.dtype.isnative and value.flags.aligned))
            and (dtype == "bfloat16" or self.device != CPU or cpu_converts())
        )

    def _widened(self, name: str, value: Widened, role: int) -> Array:
        if value.name == "bfloat16" or not role & _KEEP_HALF:
            self.halves[name] = value.name, value
            return self.take(name, value.array, role)
        if isinstance(value.array, Traced) and not role & _CONSTANT:
            raise TypeError(f"{name} is differentiated in float32 by this recording")
        return value.given

    def _adopt(self, name: str, value: Any, role: int) -> Array:
        """Make an array on this call's device from a list, a number or a pandas object."""
        if type(value) is WrittenOut:
            return value
        try:
            host = to_numpy(value, name, self._op)
        except (TypeError, ValueError) as error:
            raise _named(name, error) from None
        host = self.take(name, host, role & ~_DIRECT)
        if self.device != CPU and host.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold numbers on a CUDA device, got dtype {host.dtype}")
        array = host if self.device == CPU else NUMPY.to_device(host, self.device)
        listed = role & _STORED and isinstance(value, list | tuple | range | int)
        return (
            WrittenOut(host, array) if listed and host.dtype.kind in "iu" and host.size else array
        )

    def take_written(self, name: str, value: Any, role: int = 0) -> Array:
        """Like `take` for an array that the op changes. `give` completes the write."""
        if value is None:
            return None
        if type(value) is ndarray and value.dtype in PLAIN_DTYPES and value.flags.carray:
            self._written.append((value, value, False))
            return value
        kind = kind_of(value)
        if kind is None or not kind.mutable:
            raise TypeError(
                f"{name} is written to, so it must be a NumPy, CuPy or torch array, "
                f"got {type(value).__name__}"
            )
        raw = self.take(name, value, role | _OUT)
        memory = memory_of(detach(value if kind is NUMPY else raw))
        if not getattr(memory.flags, "writeable", True):
            raise ValueError(f"{name} is written to, so it must be writable, got a read-only array")
        if memory.size and any(
            n > 1 and not s for n, s in zip(raw.shape, memory.strides, strict=True)
        ):
            raise ValueError(f"{name} is written to, so its elements must not share memory")
        if kind is NUMPY and not raw.flags.aligned:
            raw = raw.copy()
        is_converted = self.halves.pop(name, None) or (kind is NUMPY and raw.dtype != value.dtype)
        copied = bool(is_converted) and not isinstance(raw, Unwidened)
        copied = copied or (kind is NUMPY and not value.flags.aligned)
        self._written.append((raw, value, copied))
        return raw

    def give(self, result: Any, narrow: Any = None) -> Any:
        """Return `result`, an array or a tree of them, in the caller's kind.

        `narrow` names the argument whose half precision the float results take: one name for all
        of them, or a tuple or dict shaped like the result. None leaves float32.
        """
        for raw, value, copied in self._written:
            kind = kind_of(value) or NUMPY
            if copied:
                kind.assign(value, raw)
            kind.mark_written(value)
            if log := open_log():
                log.note(_memory_of(kind, value))
        if self._bridge:
            result = self._bridge.attach(result, self._tensors)
        if self._written or self._direct or (self.kind.foreign and not self._traced):
            result = tree.map_leaves(self._export, result)
        return narrowed(result, narrow, self.halves, self._narrow) if self.halves else result

    def _export(self, leaf: Any) -> Any:
        for raw, value, _ in self._written:
            if leaf is raw:
                return value
        if isinstance(leaf, Unwidened) and self._direct:
            like = self.like if self.kind.foreign else self._direct[leaf.stored]
            return self.kind.from_bits(leaf.bits, leaf.stored, like)
        leaf = as_array(leaf)
        kind = kind_of(leaf)
        if kind is None or kind.foreign or isinstance(leaf, Traced):
            return leaf
        return self.kind.wrap(leaf, self.like)

    def _narrow(self, leaf: Any, half: tuple[str, Array]) -> Any:
        (dtype, source), kind = half, NUMPY if isinstance(leaf, np.generic) else kind_of(leaf)
        if type(source) is Widened:  # the recording refuses whatever else this may be
            is_final = kind is not None and leaf.dtype != np.float32
            return leaf if is_final or leaf is None else Widened(leaf, dtype, source.given)
        if kind is None or kind.dtype_name(leaf) != "float32":
            return leaf
        if any(leaf is value for _, value, _ in self._written):
            return leaf
        if isinstance(source.dtype, np.dtype) or kind.foreign:
            with np.errstate(over="ignore"):
                return kind.astype(leaf, dtype, source)
        return leaf.astype(dtype) if dtype == "float16" else leaf


def narrowed(result: Any, narrow: Any, halves: dict[str, Any], convert: Callable[..., Any]) -> Any:
    """`result`, with ``convert(leaf, halves[name])`` for each leaf that `narrow` gives a name."""
    if isinstance(narrow, dict):
        return {key: narrowed(x, narrow.get(key), halves, convert) for key, x in result.items()}
    if isinstance(narrow, tuple):
        names = iter(narrow)
        return tree.map_leaves(lambda x: narrowed(x, next(names, None), halves, convert), result)
    if narrow not in halves:
        return result
    return tree.map_leaves(lambda leaf: convert(leaf, halves[narrow]), result)


def _snapshot(x: Array) -> Array:
    if isinstance(x, Unwidened):
        return x.on(_snapshot(x.bits))
    repeated = unexpanded(x)
    return x.copy("K") if repeated is x else np.broadcast_to(repeated.copy("K"), x.shape)


def _memory_of(kind: Kind, x: Array) -> Array:
    if kind is TORCH and kind.dtype_name(x) == "bfloat16":
        return kind.bits(x)
    return detach(kind.unwrap(x))


def _supported(name: str, raw: Array, role: int) -> Array:
    """`raw` in native byte order, or a `TypeError` if no op takes its dtype."""
    native = raw.dtype.newbyteorder("=") if raw.dtype.kind != "T" else raw.dtype
    if native in PLAIN_DTYPES or native == np.float16:
        return raw if raw.dtype.isnative or role & Role.KEEP_ORDER else raw.astype(native)
    if role & _TEXT and raw.dtype.kind in "USOT":
        return raw
    raise TypeError(
        f"{name} must hold booleans, integers or floats of up to 64 bits, got dtype {raw.dtype}"
    )
