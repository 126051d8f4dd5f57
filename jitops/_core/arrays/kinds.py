"""The kinds of array that ops accept, and how each becomes a NumPy or CuPy array and back.

No library is imported here: an array of its kind proves that it is already loaded.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy import ndarray  # a global is found in half the time of NumPy's attribute

from jitops._core import devices, tracers
from jitops._core.arrays import gpu_interop
from jitops._core.devices import CPU
from jitops._core.jit import driver
from jitops._core.jit.coded import Coded

T = TypeVar("T")
Array: TypeAlias = Any
"""A NumPy, CuPy, torch or JAX array, or a Variable. They share no static type."""

NOT_ARRAYS = frozenset({type(None), bool, int, float, str, *np.sctypeDict.values()})
ON_HOST: set[type] = {ndarray}
"""NumPy's array, and what stands in for it while a plan is recorded."""
READY_ON_HOST = {*NOT_ARRAYS, ndarray}
"""The types that a CPU variant takes as they are."""
PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))
"""The dtypes that kernels are compiled for."""
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
"""Stands for the dtype that NumPy lacks."""
_MASKED = "must not be a masked array, or hold one: fill it, or select the valid elements"
_UNSUBCLASSED = ("cupy", "torch", "torch.nn.parameter")
_JAX_ALIGNMENT = 256  # XLA's kernels count on 16 bytes, and the libraries that it calls on this


class Traced:
    """An array whose operations are being recorded; the base of ``Variable``."""

    __slots__ = ("array",)
    array: Array

    def __init_subclass__(cls) -> None:
        PLANNED_KINDS[cls] = TRACED

    def _is_watched(self) -> bool:
        """Whether an op on it would now be recorded."""
        raise NotImplementedError


def require_unmasked(x: ndarray) -> None:
    """Refuse a subclass, such as astropy's ``Masked``, whose mask hides any element."""
    if isinstance(mask := getattr(x, "mask", None), ndarray | np.bool_) and mask.any():
        raise TypeError(_MASKED)


class Kind:
    """NumPy's arrays; the other kinds override what differs."""

    foreign = False  # whether results need converting
    mutable = True

    def device(self, x: Array) -> int:
        return CPU

    def dtype_name(self, x: Array) -> str:
        return str(x.dtype.name)

    def astype(self, x: Array, name: str, like: Array = None) -> Array:
        """Convert to the dtype called `name`; `like` has it, in case NumPy does not know it."""
        return x.astype(name if like is None else like.dtype.newbyteorder("="))

    def unwrap(self, x: Array) -> Array:
        """A NumPy or CuPy view of `x`."""
        require_unmasked(x)
        return np.asarray(x)

    def bits(self, x: Array) -> Array:
        """`unwrap` for half precision, as uint16."""
        return self.unwrap(x).view(np.uint16)

    def from_bits(self, bits: Array, name: str, like: Array) -> Array:
        """The inverse of `bits`. `like` is as for `wrap`, or has the dtype if that takes none."""
        return bits.view(like.dtype if name == "bfloat16" else name)

    def wrap(self, raw: Array, like: Array) -> Array:
        """The inverse of `unwrap`; `like` is an array of this kind on the same device."""
        return raw

    def needs_grad(self, x: Array) -> bool:
        """Whether it is being differentiated."""
        return False

    def assign(self, x: Array, values: Array) -> None:
        x[...] = values

    def mark_written(self, x: Array) -> None:
        """Tell the array's library that its memory has been changed."""

    def to_device(self, x: Array, device: int) -> Array:
        if self.device(x) == device:
            return x
        if device == CPU:
            return x.get()
        with devices.cupy().cuda.Device(device):
            return devices.cupy().array(x, dtype=x.dtype.newbyteorder("="))


class Replayed(Kind):
    """A kind of array whose GPU memory a plan (see `replay`) can use and allocate directly."""

    on_host = False  # if so, a plan's results are made by NumPy, and go through `from_numpy`

    def locate(self, x: Array) -> tuple[int, Any] | None:
        """The address of `x`, and a key for the rest that starts with its strides; or None."""
        raise NotImplementedError

    def layout_of(self, x: Array) -> tuple[np.dtype[Any], tuple[int, ...], tuple[int, ...]]:
        """The dtype, the shape, and the strides in bytes."""
        raise NotImplementedError

    def layout_for(self, x: Array) -> Any:
        """What `allocate` takes for an array like `x`, dense in some order: the strides first."""
        raise NotImplementedError

    def allocate(self, layout: Any) -> tuple[Array, int]:
        """A new array and its address."""
        raise NotImplementedError

    def address(self, x: Array) -> int:
        raise NotImplementedError

    def laid_out(self, x: Array, layout: Any) -> Array:
        """`x`, or a copy of it, with the `layout` of `layout_for`."""
        found = self.locate(x)
        if found is None or found[1][0] != layout[0]:
            (copy := self.allocate(layout)[0])[...] = x
            return copy
        return x

    def reserve(self, size: int, device: int) -> tuple[object, int]:
        """The owner and the address of so many bytes."""
        raise NotImplementedError

    def current_stream(self, device: int) -> int:
        raise NotImplementedError


def _require_aligned(x: Array) -> Array:
    if x.data.ptr % x.itemsize:  # a load from it would end the context
        raise TypeError(
            f"must start at a multiple of {x.itemsize} bytes on a GPU, got a view that does not: "
            "copy the bytes before viewing them as this dtype"
        )
    return x


class _CuPy(Replayed):
    def device(self, x: Array) -> int:
        return x.data.device_id

    def unwrap(self, x: Array) -> Array:
        return x if isinstance(x, Coded) else _require_aligned(x)

    def locate(self, x: Array) -> tuple[int, Any] | None:
        data = x.data
        return data.ptr, (x.strides, x.dtype, x.shape, data.device_id, data.ptr % x.itemsize)

    def layout_of(self, x: Array) -> Any:
        return _require_aligned(x).dtype, x.shape, x.strides

    def layout_for(self, x: Array) -> Any:
        return x.strides, x.shape, x.dtype, 0 if x._c_contiguous else x.nbytes

    def allocate(self, layout: Any) -> tuple[Array, int]:
        cupy, (strides, shape, dtype, size) = devices.cupy(), layout
        array = cupy.ndarray(shape, dtype, *(cupy.cuda.alloc(size), strides) if size else ())
        return array, array.data.ptr

    def address(self, x: Array) -> int:
        return x.data.ptr

    def reserve(self, size: int, device: int) -> tuple[object, int]:
        memory = devices.cupy().cuda.alloc(size)
        return memory, memory.ptr

    def current_stream(self, device: int) -> int:
        return driver.current_stream()


class _Traced(_CuPy):
    def needs_grad(self, x: Array) -> bool:
        return x._is_watched()

    def locate(self, x: Array) -> tuple[int, Any] | None:
        found = PLANNED_KINDS.get(type(x.array)) is CUPY and CUPY.locate(x.array)
        return (found[0], (found[1], x._is_watched())) if found else None

    def device(self, x: Array) -> int:
        return device_of(x.array)

    def unwrap(self, x: Array) -> Array:
        return x

    def to_device(self, x: Array, device: int) -> Array:
        return x.to_device(devices.device_name(device))


@functools.cache
def _torch_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return sys.modules["torch"].empty(0, dtype=dtype, device="cpu").numpy().dtype


def _is_watched(x: Array) -> bool:
    return bool(x.requires_grad and sys.modules["torch"].is_grad_enabled())


class _Torch(Replayed):
    foreign = True

    def device(self, x: Array) -> int:
        if x.is_cpu:
            return CPU
        if x.is_cuda:
            return x.get_device()
        raise TypeError(f"must be on the CPU or a CUDA device, got a tensor on {x.device}")

    def dtype_name(self, x: Array) -> str:
        return _torch_name(x.dtype)

    def astype(self, x: Array, name: str, like: Array = None) -> Array:
        return x.to(getattr(sys.modules["torch"], name))

    def unwrap(self, x: Array) -> Array:
        if transform := tracers.torch_transform():
            raise TypeError(
                f"must be a concrete tensor here, got one under {transform}: only ops run there"
            )
        try:
            if (device := self.device(x)) == CPU:
                return x.numpy(force=True) if x.requires_grad or x.is_neg() else x.numpy()
            view = gpu_interop.view_of_tensor(x.resolve_neg(), _numpy_dtype(x.dtype), device)
        except (TypeError, RuntimeError, BufferError) as error:
            raise TypeError(
                "must be a dense tensor with memory of its own (not sparse or quantized), "
                f"got one for which torch says: {error}"
            ) from None
        return _require_aligned(view)

    def bits(self, x: Array) -> Array:
        with contextlib.suppress(RuntimeError):  # `unwrap` then says what is wrong with it
            x = x.detach().resolve_neg().view(sys.modules["torch"].int16)
        return super().bits(x)

    def from_bits(self, bits: Array, name: str, like: Array) -> Array:
        dtype = getattr(sys.modules["torch"], name)
        return self.wrap(bits.view(np.int16), like).view(dtype).data  # which is no view

    def wrap(self, raw: Array, like: Array) -> Array:
        torch = sys.modules["torch"]
        on_host = isinstance(raw, ndarray)
        if min(raw.strides or (0,)) < 0 or (on_host and not raw.flags.writeable):
            raw = raw.copy()  # torch has neither
        return torch.from_numpy(raw) if on_host else gpu_interop.tensor_of_view(raw)

    def locate(self, x: Array) -> tuple[int, Any] | None:
        try:
            if x.is_neg():
                return None
            device, address, strides = self.device(x), x.data_ptr(), x.stride()
        except (TypeError, RuntimeError):  # the ordinary call says what is wrong with it
            return None
        watched = x.requires_grad and _is_watched(x)
        key = strides, x.dtype, x.shape, device, address % x.itemsize, watched
        return (address, key) if address else None

    def layout_of(self, x: Array) -> Any:
        if self.dtype_name(x) == "bfloat16":
            bits = self.bits(x)
            return BFLOAT16, bits.shape, bits.strides
        view = self.unwrap(x)
        return view.dtype, view.shape, view.strides

    def layout_for(self, x: Array) -> Any:
        strides = tuple(stride // x.itemsize for stride in x.strides)
        return (
            strides,
            x.shape,
            gpu_interop.torch_dtype(x.dtype),
            gpu_interop.torch_device(x.device.id),
        )

    def allocate(self, layout: Any) -> tuple[Array, int]:
        strides, shape, dtype, device = layout
        tensor = sys.modules["torch"].empty_strided(shape, strides, dtype=dtype, device=device)
        return tensor, tensor.data_ptr()

    def address(self, x: Array) -> int:
        return x.data_ptr()

    def reserve(self, size: int, device: int) -> tuple[object, int]:
        storage = sys.modules["torch"].UntypedStorage(size, device=gpu_interop.torch_device(device))
        return storage, storage.data_ptr()

    def current_stream(self, device: int) -> int:
        return gpu_interop.torch_stream(device)

    def needs_grad(self, x: Array) -> bool:
        return _is_watched(x) or tracers.has_tangent(x)

    def assign(self, x: Array, values: Array) -> None:
        x.copy_(self.wrap(values, x))

    def mark_written(self, x: Array) -> None:
        if not x.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(x)

    def to_device(self, x: Array, device: int) -> Array:
        return x.to(devices.device_name(device))


class _HostTorch(_Torch):
    """What plans need to know of tensors on the CPU."""

    on_host = True

    @property
    def from_numpy(self) -> Any:
        return sys.modules["torch"].from_numpy

    def from_any(self, x: ndarray) -> Array:
        """`from_numpy` that takes `BFLOAT16` too."""
        return self.from_bits(x, "bfloat16", None) if x.dtype == BFLOAT16 else self.from_numpy(x)

    def layout_for(self, x: Array) -> Any:
        return None if x.flags.c_contiguous else memory_order(x)

    def laid_out(self, x: Array, layout: Any) -> Array:
        """Only its address is of use: the axes are left in the order of the memory."""
        return (x if layout is None else x.permute(layout)).resolve_neg().contiguous()


def in_jax_dtype(wide: Array, name: str) -> Array:
    """A NumPy or CuPy array, dense and in the dtype that JAX would give it. No integer wraps."""
    dtype = sys.modules["jax"].dtypes.canonicalize_dtype(wide.dtype.newbyteorder("="))
    raw = wide.astype(dtype, order="C", copy=False)
    if raw.itemsize < wide.itemsize and raw.dtype.kind in "iu" and (lost := raw != wide).any():
        raise ValueError(
            f"{name} must fit JAX's {raw.dtype}, got {int(wide[lost][0])}: set "
            "jax_enable_x64, or pass NumPy or CuPy arrays"
        )
    return raw


class _Jax(Kind):
    foreign = True
    mutable = False

    def device(self, x: Array) -> int:
        if tracers.is_jax_tracer(x):
            raise TypeError(
                "must be a concrete array here, got a JAX tracer: only ops run under JAX's "
                "transforms"
            )
        place, *others = x.devices()
        if others or place.platform not in ("cpu", "gpu"):
            raise TypeError(f"must be on one CPU or CUDA device, got an array on {x.devices()}")
        return CPU if place.platform == "cpu" else int(place.local_hardware_id)

    def unwrap(self, x: Array) -> Array:
        return np.asarray(x) if self.device(x) == CPU else devices.cupy().from_dlpack(x)

    def bits(self, x: Array) -> Array:
        return super().bits(x if self.device(x) == CPU else x.view(np.uint16))  # CuPy's dtypes

    def from_bits(self, bits: Array, name: str, like: Array) -> Array:
        dtype = sys.modules["jax"].numpy.dtype(name)
        if isinstance(bits, ndarray):
            return self.wrap(bits.view(dtype), like)
        return self.wrap(bits, like).view(dtype)

    def wrap(self, raw: Array, like: Array) -> Array:
        jax = sys.modules["jax"]
        raw = in_jax_dtype(raw, "the result")
        if isinstance(raw, np.ndarray):
            return jax.device_put(raw, like.device)
        return jax.numpy.from_dlpack(raw.copy() if raw.data.ptr % _JAX_ALIGNMENT else raw)

    def to_device(self, x: Array, device: int) -> Array:
        jax = sys.modules["jax"]
        place = jax.devices("cpu")[0] if device == CPU else jax.devices("gpu")[device]
        return jax.device_put(x, place)


NUMPY, CUPY, TRACED, TORCH, JAX = Kind(), _CuPy(), _Traced(), _Torch(), _Jax()
HOST_TORCH = _HostTorch()

_BY_TYPE: dict[type, Kind | None] = {np.ndarray: NUMPY}
PLANNED_KINDS: dict[type, Replayed] = {}
"""The types met so far that plans take. A subclass may give its arrays another meaning."""


def like_cupy(cls: type[T]) -> type[T]:
    """Have ops take the instances of a class as they take CuPy's arrays."""
    _BY_TYPE[cls] = CUPY
    return cls


class _LikeNumPy(Kind):
    def unwrap(self, x: Array) -> Array:
        return x


def like_numpy(cls: type[T]) -> type[T]:
    """Have ops take the instances of a class as they take NumPy's arrays."""
    _BY_TYPE[cls] = _LikeNumPy()
    ON_HOST.add(cls)
    READY_ON_HOST.add(cls)
    return cls


def _is(x: object, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def _classify(x: object) -> Kind | None:
    if _is(x, "numpy.ma", "MaskedArray"):
        raise TypeError(_MASKED)
    if _is(x, "dask.array", "Array"):
        raise TypeError("must be in memory, got a Dask array: call .compute() first")
    if isinstance(x, np.ndarray):
        return NUMPY
    if isinstance(x, Traced):
        return TRACED
    if _is(x, "cupy", "ndarray"):
        return CUPY
    if _is(x, "torch", "Tensor"):
        return TORCH
    if _is(x, "jax", "Array") or _is(x, "jax.core", "Tracer"):
        return JAX
    if hasattr(type(x), "__cuda_array_interface__"):  # NumPy might copy it to the host
        raise TypeError(
            f"must be a NumPy, CuPy, torch or JAX array, got {type(x).__name__}: "
            "wrap it with cupy.asarray"
        )
    return None


def kind_of(x: object) -> Kind | None:
    """The kind of `x`, or None for a list, a number or anything else that is not yet an array.

    Like those of `Kind`'s methods, its `TypeError` reads on from the argument's name.
    """
    try:
        return _BY_TYPE[type(x)]
    except KeyError:
        kind = _BY_TYPE[cls := type(x)] = _classify(x)
        if isinstance(kind, Replayed) and cls.__module__ in _UNSUBCLASSED:
            PLANNED_KINDS[cls] = kind
        return kind


def is_new(x: object) -> bool:
    """Whether the type of `x` has not been met before. It then has."""
    if type(x) in _BY_TYPE:
        return False
    with contextlib.suppress(TypeError):
        kind_of(x)
    return True


def device_of(x: object) -> int:
    """The device that `x` is on; `CPU` for anything that is not an array."""
    kind = kind_of(x)
    return CPU if kind is None else kind.device(x)


def array_module(x: object) -> Any:
    """``numpy`` or ``cupy``, whichever makes arrays on the device of `x`."""
    if type(x) is ndarray or type(x := detach(x)) is ndarray:
        return np
    return getattr(x, "recording", None) or (np if device_of(x) == CPU else devices.cupy())


def detach(x: Array) -> Array:
    """The array inside a Variable; anything else as it is."""
    return x.array if isinstance(x, Traced) else x


def holds_floats(x: Array) -> bool:
    """Whether an array of any kind does."""
    return "float" in (kind_of(x) or NUMPY).dtype_name(x)


def is_cupy(x: object) -> bool:
    return _BY_TYPE.get(type(x)) is CUPY or (_is(x, "cupy", "ndarray") and kind_of(x) is CUPY)


def is_native(x: object) -> bool:
    """Whether `x` is a NumPy or CuPy array."""
    return type(x) in ON_HOST or isinstance(x, ndarray) or is_cupy(x)


def is_ready(x: object) -> bool:
    """Whether a variant takes the array `x` as it is. NumPy's subclasses are converted first."""
    return type(x) in ON_HOST or is_cupy(x)


def ready_on_gpu(values: Iterable[Any]) -> bool:
    """Whether a CUDA variant takes `values` as they are: numbers, and CuPy arrays on one GPU."""
    found = {x.data.device_id if is_cupy(x) else CPU for x in values if type(x) not in NOT_ARRAYS}
    return len(found) <= 1 and CPU not in found


def constant(x: Any) -> Any:
    """`x` cut off from whichever library is differentiating it."""
    return x.detach() if kind_of(x) is TORCH else detach(x)


def memory_order(x: Array) -> tuple[int, ...]:
    """The axes of a NumPy or CuPy array, from that of the longest steps."""
    return tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))


def as_array(x: Any) -> Array:
    """`x`, or a 0-d array in place of the scalar that NumPy's arithmetic makes of one."""
    return np.asarray(x) if isinstance(x, np.generic) else x


def is_recorded(*arrays: Array) -> bool:
    """Whether a gradient rule is itself being differentiated.

    It then has to be composed of ops with rules of their own, in place of its fused kernel.
    """
    return not READY_ON_HOST.issuperset(map(type, arrays)) and any(
        isinstance(x, Traced) for x in arrays
    )
