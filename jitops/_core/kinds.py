"""The kinds of array that ops accept, and how each becomes a NumPy or CuPy array and back.

No library is imported here: an array of its kind proves that it is already loaded.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray  # a global is found in half the time of NumPy's attribute

from jitops._core import devices
from jitops._core.devices import CPU

Array: TypeAlias = Any
"""A NumPy, CuPy, torch or JAX array, or a Variable. They share no static type."""

NOT_ARRAYS = frozenset({type(None), bool, int, float, str, *np.sctypeDict.values()})
READY_ON_HOST = NOT_ARRAYS | {ndarray}
"""The types that a CPU variant takes as they are."""


class Traced:
    """An array whose operations are being recorded; the base of ``Variable``."""

    __slots__ = ("array",)
    array: Array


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
        return np.asarray(x)

    def wrap(self, raw: Array, like: Array) -> Array:
        """The inverse of `unwrap`; `like` is an array of this kind on the same device."""
        return raw

    def stream(self, device: int) -> Any:
        """A context in which CuPy's current stream is this library's."""
        return contextlib.nullcontext()

    def needs_grad(self, x: Array) -> bool:
        """Whether the array's own library is differentiating it."""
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


class _CuPy(Kind):
    def device(self, x: Array) -> int:
        return int(x.device.id)

    def unwrap(self, x: Array) -> Array:
        return x


class _Traced(Kind):
    def device(self, x: Array) -> int:
        return device_of(x.array)

    def unwrap(self, x: Array) -> Array:
        return x

    def to_device(self, x: Array, device: int) -> Array:
        return x.to_device(devices.device_name(device))


class _StreamHandle:
    """A raw stream in the form that ``cupy.cuda.Stream.from_external`` takes."""

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


@functools.cache
def _torch_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class _Torch(Kind):
    foreign = True

    def device(self, x: Array) -> int:
        if x.is_cpu:
            return CPU
        if x.is_cuda:
            return int(x.device.index)
        raise TypeError(f"must be on the CPU or a CUDA device, got a tensor on {x.device}")

    def dtype_name(self, x: Array) -> str:
        return _torch_name(x.dtype)

    def astype(self, x: Array, name: str, like: Array = None) -> Array:
        return x.to(getattr(sys.modules["torch"], name))

    def unwrap(self, x: Array) -> Array:
        try:
            if x.is_cpu:
                return x.numpy(force=True) if x.requires_grad or x.is_neg() else x.numpy()
            return devices.cupy().from_dlpack(x.detach().resolve_neg())
        except (TypeError, RuntimeError, BufferError) as error:
            raise TypeError(
                "must be a dense tensor with memory of its own (not sparse, quantized or inside "
                f"torch.func), got one for which torch says: {error}"
            ) from None

    def wrap(self, raw: Array, like: Array) -> Array:
        torch = sys.modules["torch"]
        on_host = isinstance(raw, ndarray)
        if min(raw.strides or (0,)) < 0 or (on_host and not raw.flags.writeable):
            raw = raw.copy()  # torch has neither
        return torch.from_numpy(raw) if on_host else torch.from_dlpack(raw)

    def stream(self, device: int) -> Any:
        pointer = sys.modules["torch"].cuda.current_stream(device).cuda_stream
        streams = devices.cupy().cuda.Stream
        return streams.from_external(_StreamHandle(pointer)) if pointer else streams.null

    def needs_grad(self, x: Array) -> bool:
        return bool(x.requires_grad and sys.modules["torch"].is_grad_enabled())

    def assign(self, x: Array, values: Array) -> None:
        x.copy_(self.wrap(values, x))

    def mark_written(self, x: Array) -> None:
        if not x.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(x)

    def to_device(self, x: Array, device: int) -> Array:
        return x.to(devices.device_name(device))


class _Jax(Kind):
    foreign = True
    mutable = False

    def device(self, x: Array) -> int:
        if isinstance(x, sys.modules["jax"].core.Tracer):
            raise TypeError(
                "must be a concrete array, got a JAX tracer: call jitops outside jax.jit, "
                "jax.grad and jax.vmap, or through jax.pure_callback"
            )
        place, *others = x.devices()
        if others or place.platform not in ("cpu", "gpu"):
            raise TypeError(f"must be on one CPU or CUDA device, got an array on {x.devices()}")
        return CPU if place.platform == "cpu" else int(place.local_hardware_id)

    def unwrap(self, x: Array) -> Array:
        return np.asarray(x) if self.device(x) == CPU else devices.cupy().from_dlpack(x)

    def wrap(self, raw: Array, like: Array) -> Array:
        jax = sys.modules["jax"]
        raw = raw.astype(jax.dtypes.canonicalize_dtype(raw.dtype), order="C", copy=False)
        if isinstance(raw, np.ndarray):
            return jax.device_put(raw, like.device)
        return jax.numpy.from_dlpack(raw)

    def to_device(self, x: Array, device: int) -> Array:
        jax = sys.modules["jax"]
        place = jax.devices("cpu")[0] if device == CPU else jax.devices("gpu")[device]
        return jax.device_put(x, place)


NUMPY, CUPY, TRACED, TORCH, JAX = Kind(), _CuPy(), _Traced(), _Torch(), _Jax()

_BY_TYPE: dict[type, Kind | None] = {np.ndarray: NUMPY}


def _is(x: object, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def _classify(x: object) -> Kind | None:
    if _is(x, "numpy.ma", "MaskedArray"):
        raise TypeError("must not be a masked array: fill it, or select the valid elements")
    if _is(x, "dask.array", "Array"):
        raise TypeError(
            "must be in memory, got a Dask array: use the function of the same name in "
            "jitops.dask, or call .compute() first"
        )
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
        kind = _BY_TYPE[type(x)] = _classify(x)
        return kind


def device_of(x: object) -> int:
    """The device that `x` is on; `CPU` for anything that is not an array."""
    kind = kind_of(x)
    return CPU if kind is None else kind.device(x)


def array_module(x: object) -> Any:
    """``numpy`` or ``cupy``, whichever makes arrays on the device of `x`."""
    return np if type(x) is ndarray or device_of(x) == CPU else devices.cupy()


def detach(x: Array) -> Array:
    """The array inside a Variable; anything else as it is."""
    return x.array if isinstance(x, Traced) else x


def is_cupy(x: object) -> bool:
    return _BY_TYPE.get(type(x)) is CUPY or (_is(x, "cupy", "ndarray") and kind_of(x) is CUPY)


def is_native(x: object) -> bool:
    """Whether `x` is a NumPy or CuPy array."""
    return isinstance(x, ndarray) or is_cupy(x)


def is_ready(x: object) -> bool:
    """Whether a variant takes the array `x` as it is. NumPy's subclasses are converted first."""
    return type(x) is ndarray or is_cupy(x)


def ready_on_gpu(values: Iterable[Any]) -> bool:
    """Whether a CUDA variant takes `values` as they are: numbers, and CuPy arrays on one GPU."""
    arrays = [x for x in values if type(x) not in NOT_ARRAYS]
    return all(is_cupy(x) and x.device == arrays[0].device for x in arrays)


def constant(x: Any) -> Any:
    """`x` cut off from whichever library is differentiating it."""
    return x.detach() if kind_of(x) is TORCH else detach(x)


def as_array(x: Any) -> Array:
    """`x`, or a 0-d array in place of the scalar that NumPy's arithmetic makes of one."""
    return np.asarray(x) if isinstance(x, np.generic) else x


def is_recorded(*arrays: Array) -> bool:
    """Whether a gradient rule is itself being differentiated.

    It then has to be composed of ops with rules of their own, in place of its fused kernel.
    """
    return any(isinstance(x, Traced) for x in arrays)
