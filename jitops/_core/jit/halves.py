"""Flat arrays of half precision that a kernel takes for float32: each load and store converts."""

from __future__ import annotations

import functools
import operator
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types

from jitops._core.jit.fingerprint import fingerprint
from jitops._core.jit.numba_internals import current_target

T = TypeVar("T")
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
_BITS = types.Array(types.uint16, 1, "C")
_FLOAT32 = np.dtype(np.float32)
_INLINED = {"target": "generic", "strict": False, "jit_options": {"forceinline": True}}


class Halves(types.Type):
    """Their Numba type. One that is `written` cannot be read, which would round too early."""

    dtype = types.float32

    def __init__(self, label: str) -> None:
        self.stored, use, _ = label.split("_")
        self.written = use == "written"
        super().__init__(label)


class Coded:
    """An argument that a kernel gets as `Halves` to read, once it is flat and dense."""

    bits: Any  # uint16
    stored: str


def takes_halves(kernel: T) -> T:
    """Tell plans that a kernel's flat float32 arrays may be `Halves`."""
    vars(kernel)["takes_halves"] = "read", "written"
    return kernel


def reads_halves(kernel: T) -> T:
    """The same, for only those that it does not write."""
    vars(kernel)["takes_halves"] = ("read",)
    return kernel


@functools.cache
def dtype_for(stored: str, written: bool) -> np.dtype[Any]:
    """The dtype that makes an argument `Halves`. Its name ties cached builds to this code."""
    code = fingerprint(widen, narrow, load_vector, store_vector, _same)
    return np.dtype([(f"{stored}_{'written' if written else 'read'}_{code}", np.uint16)])


def type_of(value: Any, typeof: Any = numba.typeof) -> Any:
    """The Numba type of an argument."""
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([type_of(x, typeof) for x in value])
    if isinstance(value, np.ndarray) and value.dtype.names:
        return Halves(*value.dtype.names)
    return typeof(value)


@functools.cache
def cpu_converts() -> bool:
    """Whether the processor has instructions for float16. Numba links no stand-in for them."""
    if numba.config.CPU_NAME or numba.config.CPU_FEATURES is not None:
        return False
    is_arm = binding.get_process_triple().startswith(("aarch64", "arm64"))
    return is_arm or bool(numba.config.ENABLE_AVX and binding.get_host_cpu_features().get("f16c"))


def _types_like(value: Any) -> list[Any]:
    """The 16- and 32-bit integers and floats, in as many lanes as `value` has."""
    lanes, kinds = getattr(value.type, "count", 0), (_I16, _I32, ir.HalfType(), _F32)
    return [ir.VectorType(kind, lanes) if lanes else kind for kind in kinds]


def widen(builder: Any, stored: str, on_gpu: bool, bits: Any) -> Any:
    _, i32, f16, f32 = _types_like(bits)
    if stored == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(bits, i32), i32(16)), f32)
    if on_gpu:
        kind = ir.FunctionType(_F32, [_I16])
        return builder.asm(kind, "cvt.f32.f16 $0, $1;", "=f,h", [bits], False)
    return builder.fpext(builder.bitcast(bits, f16), f32)


def narrow(builder: Any, stored: str, on_gpu: bool, value: Any) -> Any:
    """To the nearest, and to an even one of two."""
    i16, i32, f16, _ = _types_like(value)
    if stored == "bfloat16":
        bits = builder.bitcast(value, i32)
        odd = builder.and_(builder.lshr(bits, i32(16)), i32(1))
        rounded = builder.lshr(builder.add(builder.add(bits, i32(0x7FFF)), odd), i32(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, i32(0x7FC0), rounded), i16)
    if on_gpu:
        kind = ir.FunctionType(_I16, [_F32])
        return builder.asm(kind, "cvt.rn.f16.f32 $0, $1;", "=h,f", [value], False)
    return builder.bitcast(builder.fptrunc(value, f16), i16)


def is_halves(kind: Any) -> bool:
    return hasattr(kind, "stored")  # a kernel's fingerprint cannot reach the class


def is_array(kind: Any) -> bool:
    return isinstance(kind, types.Array) or is_halves(kind)


def bytes_in(kind: Any) -> int:
    return 2 if is_halves(kind) else kind.dtype.bitwidth // 8


@extending.intrinsic
def itemsize(context: Any, x: Any) -> Any:
    """That of an array or of `Halves` as a constant, over which a loop can be unrolled."""
    return types.int64(x), lambda c, *_: c.get_constant(types.int64, bytes_in(x))


def first_element(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """Within an intrinsic, the pointer to the memory of an array or of `Halves`."""
    return context.data_model_manager[kind].get(builder, array, "data")


def loaded(context: Any, builder: Any, kind: Any, element: Any) -> Any:
    """Within an intrinsic, the value of an element as it lies in an array or in `Halves`."""
    if not is_halves(kind):
        return context.data_model_manager[kind.dtype].from_data(builder, element)
    if kind.written:
        raise TypeError("a result of half precision cannot be read")
    return widen(builder, kind.stored, current_target() == "cuda", element)


def stored(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """The inverse of `loaded`."""
    if not is_halves(kind):
        return context.data_model_manager[kind.dtype].as_data(builder, value)
    if not kind.written:
        raise TypeError("an argument of half precision cannot be changed")
    return narrow(builder, kind.stored, current_target() == "cuda", value)


def vector_at(context: Any, builder: Any, kind: Any, memory: Any, at: Any, lanes: int) -> Any:
    """Within an intrinsic, a pointer to so many elements, as they are stored, as one vector."""
    first = first_element(context, builder, kind, memory) if is_array(kind) else memory
    element = _I16 if is_halves(kind) else context.get_data_type(kind.dtype)
    return builder.bitcast(builder.gep(first, [at]), ir.VectorType(element, lanes).as_pointer())


def load_vector(context: Any, builder: Any, kind: Any, memory: Any, at: Any, lanes: int) -> Any:
    """Within an intrinsic for the CPU, numbers from an array, `Halves` or a pointer."""
    values = builder.load(vector_at(context, builder, kind, memory, at, lanes), align=1)
    return loaded(context, builder, kind, values) if is_halves(kind) else values


def store_vector(context: Any, builder: Any, kind: Any, memory: Any, at: Any, values: Any) -> None:
    place = vector_at(context, builder, kind, memory, at, values.type.count)
    builder.store(stored(context, builder, kind, values), place, align=1)


@extending.register_model(Halves)
class _Model(extending.models.ArrayModel):
    def __init__(self, manager: Any, kind: Halves) -> None:
        super().__init__(manager, _BITS)
        self._fe_type = kind


@extending.typeof_impl.register(Coded)
def _typeof(value: Coded, context: Any) -> Halves:
    return Halves(*dtype_for(value.stored, False).names or ())


@extending.unbox(Halves)
def _unbox(kind: Halves, value: Any, c: Any) -> Any:
    bits = c.pyapi.object_getattr_string(value, "bits")
    native = c.unbox(_BITS, bits)
    c.pyapi.decref(bits)
    return native


def _same(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    if context.enable_nrt:  # paired with the release, so that both are optimized away
        context.nrt.incref(builder, signature.return_type, args[-1])
    return args[-1]


@extending.intrinsic
def _bits(context: Any, x: Any) -> Any:
    return _BITS(x), _same


@extending.intrinsic
def _like(context: Any, x: Any, bits: Any) -> Any:
    return (x(x, bits), _same) if bits == _BITS else None


@extending.intrinsic
def _load(context: Any, x: Any, bits: Any) -> Any:
    return x.dtype(x, types.uint16), lambda c, builder, _, args: loaded(c, builder, x, args[1])


@extending.intrinsic
def _store(context: Any, x: Any, value: Any) -> Any:
    return types.uint16(x, x.dtype), lambda c, builder, _, args: stored(c, builder, x, args[1])


@extending.overload(operator.getitem, **_INLINED)
def _getitem(x: Any, at: Any) -> Any:
    if not isinstance(x, Halves):
        return None
    if isinstance(at, types.Integer):
        return lambda x, at: _load(x, _bits(x)[at])
    return lambda x, at: _like(x, _bits(x)[at])


@extending.overload(operator.setitem, **_INLINED)
def _setitem(x: Any, at: Any, value: Any) -> Any:
    def assign(x: Any, at: Any, value: Any) -> None:
        _bits(x)[at] = _store(x, np.float32(value))

    return assign if isinstance(x, Halves) and isinstance(at, types.Integer) else None


@extending.overload(len, **_INLINED)
def _len(x: Any) -> Any:
    return (lambda x: len(_bits(x))) if isinstance(x, Halves) else None


extending.overload_attribute(Halves, "dtype", **_INLINED)(lambda x: lambda x: _FLOAT32)
extending.overload_attribute(Halves, "size", **_INLINED)(lambda x: lambda x: len(_bits(x)))
extending.overload_attribute(Halves, "itemsize", **_INLINED)(lambda x: lambda x: 2)
