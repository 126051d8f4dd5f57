"""Flat arrays of half precision or integers that a kernel takes for floats, converting each one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types

from jitops._core.jit.fingerprint import fingerprint
from jitops._core.jit.numba_internals import current_target

T = TypeVar("T")
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
HALVES = "float16", "bfloat16"
_INLINED = {"target": "generic", "strict": False, "jit_options": {"forceinline": True}}


class CodedArray(types.Type):
    """Their Numba type. One that is only "written" cannot be read, which would round too early."""

    def __init__(self, label: str) -> None:
        self.stored, self.use, wide, _ = label.split("_")
        self.dtype = getattr(types, wide)
        self.bits = types.Array(numba.from_dtype(bits_dtype(self.stored)), 1, "C")
        super().__init__(label)


class Coded:
    """An argument that a kernel gets as a `CodedArray`, once it is flat and dense."""

    bits: Any
    label: np.dtype[Any]  # of `dtype_for`


def bits_dtype(stored: str) -> np.dtype[Any]:
    return np.dtype("uint16" if stored in HALVES else "uint8" if stored == "bool" else stored)


def _allowing(**uses: str) -> Callable[[T], T]:
    def mark(kernel: T) -> T:
        vars(kernel)["takes_coded"] = uses
        return kernel

    return mark


# They tell plans which of a kernel's flat float32 arrays may be coded, and for what use.
reads_coded = _allowing(argument="read")
takes_coded = _allowing(argument="read", result="written")
changes_coded = _allowing(argument="read", result="changed")  # it reads back only what is exact
patches_coded = _allowing(result="written", again="written")  # over some of an earlier kernel's


@functools.cache
def dtype_for(stored: str, use: str = "read", wide: str = "float32") -> np.dtype[Any]:
    """The dtype that makes an argument coded. Its name ties cached builds to this code."""
    code = fingerprint(loaded, narrow, load_vector, store_vector, _same)
    return np.dtype([(f"{stored}_{use}_{wide}_{code}", bits_dtype(stored))])


def type_of(value: Any, typeof: Any = numba.typeof) -> Any:
    """The Numba type of an argument."""
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([type_of(x, typeof) for x in value])
    if isinstance(value, np.ndarray) and value.dtype.names:
        return CodedArray(*value.dtype.names)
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


def is_coded(kind: Any) -> bool:
    return hasattr(kind, "stored")  # a kernel's fingerprint cannot reach the class


def is_array(kind: Any) -> bool:
    return isinstance(kind, types.Array) or is_coded(kind)


def bytes_in(kind: Any) -> int:
    return getattr(kind, "bits", kind).dtype.bitwidth // 8


@extending.intrinsic
def itemsize(context: Any, x: Any) -> Any:
    """That of an array, coded or not, as a constant, over which a loop can be unrolled."""
    return types.int64(x), lambda c, *_: c.get_constant(types.int64, bytes_in(x))


def first_element(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """Within an intrinsic, the pointer to the memory of an array, coded or not."""
    return context.data_model_manager[kind].get(builder, array, "data")


def loaded(context: Any, builder: Any, kind: Any, element: Any) -> Any:
    """Within an intrinsic, the value of an element as it lies in an array, coded or not."""
    if not is_coded(kind):
        return context.data_model_manager[kind.dtype].from_data(builder, element)
    if kind.use == "written":
        raise TypeError("a result of half precision cannot be read")
    if kind.stored in HALVES:
        return widen(builder, kind.stored, current_target() == "cuda", element)
    real, lanes = context.get_value_type(kind.dtype), getattr(element.type, "count", 0)
    if kind.stored == "bool":
        element = builder.icmp_unsigned("!=", element, element.type(None))
    if isinstance(kind.dtype, types.Integer):
        convert = builder.sext if kind.bits.dtype.signed else builder.zext
    else:
        convert = builder.sitofp if kind.bits.dtype.signed else builder.uitofp
    return convert(element, ir.VectorType(real, lanes) if lanes else real)


def stored(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """The inverse of `loaded`."""
    if not is_coded(kind):
        return context.data_model_manager[kind.dtype].as_data(builder, value)
    if kind.use == "read":
        raise TypeError("a coded argument cannot be changed")
    return narrow(builder, kind.stored, current_target() == "cuda", value)


def vector_at(context: Any, builder: Any, kind: Any, memory: Any, at: Any, lanes: int) -> Any:
    """Within an intrinsic, a pointer to so many elements, as they are stored, as one vector."""
    first = first_element(context, builder, kind, memory) if is_array(kind) else memory
    element = context.get_data_type(getattr(kind, "bits", kind).dtype)
    return builder.bitcast(builder.gep(first, [at]), ir.VectorType(element, lanes).as_pointer())


def load_vector(context: Any, builder: Any, kind: Any, memory: Any, at: Any, lanes: int) -> Any:
    """Within an intrinsic for the CPU, numbers from an array, coded or not, or a pointer."""
    values = builder.load(vector_at(context, builder, kind, memory, at, lanes), align=1)
    return loaded(context, builder, kind, values) if is_coded(kind) else values


def store_vector(context: Any, builder: Any, kind: Any, memory: Any, at: Any, values: Any) -> None:
    place = vector_at(context, builder, kind, memory, at, values.type.count)
    builder.store(stored(context, builder, kind, values), place, align=1)


@extending.register_model(CodedArray)
class _Model(extending.models.ArrayModel):
    def __init__(self, manager: Any, kind: CodedArray) -> None:
        super().__init__(manager, kind.bits)
        self._fe_type = kind


@extending.typeof_impl.register(Coded)
def _typeof(value: Coded, context: Any) -> CodedArray:
    return CodedArray(*value.label.names or ())


@extending.unbox(CodedArray)
def _unbox(kind: CodedArray, value: Any, c: Any) -> Any:
    bits = c.pyapi.object_getattr_string(value, "bits")
    native = c.unbox(kind.bits, bits)
    c.pyapi.decref(bits)
    return native


def _same(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    if context.enable_nrt:  # paired with the release, so that both are optimized away
        context.nrt.incref(builder, signature.return_type, args[-1])
    return args[-1]


@extending.intrinsic
def _bits(context: Any, x: Any) -> Any:
    return x.bits(x), _same


@extending.intrinsic
def _like(context: Any, x: Any, bits: Any) -> Any:
    return (x(x, bits), _same) if bits == x.bits else None


@extending.intrinsic
def _load(context: Any, x: Any, bits: Any) -> Any:
    return x.dtype(x, x.bits.dtype), lambda c, builder, _, args: loaded(c, builder, x, args[1])


@extending.intrinsic
def _store(context: Any, x: Any, value: Any) -> Any:
    return types.uint16(x, x.dtype), lambda c, builder, _, args: stored(c, builder, x, args[1])


@extending.overload(operator.getitem, **_INLINED)
def _getitem(x: Any, at: Any) -> Any:
    if not isinstance(x, CodedArray):
        return None
    if isinstance(at, types.Integer):
        return lambda x, at: _load(x, _bits(x)[at])
    return lambda x, at: _like(x, _bits(x)[at])


@extending.overload(operator.setitem, **_INLINED)
def _setitem(x: Any, at: Any, value: Any) -> Any:
    def assign(x: Any, at: Any, value: Any) -> None:
        _bits(x)[at] = _store(x, np.float32(value))

    return assign if isinstance(x, CodedArray) else None


@extending.overload(len, **_INLINED)
def _len(x: Any) -> Any:
    return (lambda x: len(_bits(x))) if isinstance(x, CodedArray) else None


@extending.overload_attribute(CodedArray, "dtype", **_INLINED)
def _dtype(x: Any) -> Any:
    dtype = np.dtype(x.dtype.name)
    return lambda x: dtype


extending.overload_attribute(CodedArray, "size", **_INLINED)(lambda x: lambda x: len(_bits(x)))
extending.overload_attribute(CodedArray, "itemsize", **_INLINED)(lambda x: lambda x: itemsize(x))
