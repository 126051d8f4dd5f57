"""Sharing a GPU's memory and streams between CuPy, torch and JAX."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitops._core import devices
from jitops._core.jit.driver import current_stream

_LEGACY = 1  # torch's default stream. Its other handle, 0, may mean a per-thread stream to CuPy.


def torch_stream(device: int) -> int:
    # What torch's own compiled kernels call. The public form builds an object, in 20 times as long.
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(device) or _LEGACY


class _StreamHandle:
    """A raw stream in the form that ``cupy.cuda.Stream.from_external`` takes."""

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


@functools.lru_cache(maxsize=256)
def as_cupy_stream(pointer: int, device: int) -> Any:
    return devices.cupy().cuda.Stream.from_external(_StreamHandle(pointer))


def _lent(storage: Any, device: int, offset: int = 0) -> Any:
    cuda = devices.cupy().cuda
    memory = cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), storage, device)
    return cuda.MemoryPointer(memory, offset)


def _allocate_in_torch(size: int) -> Any:
    device = devices.current_device()
    return _lent(sys.modules["torch"].UntypedStorage(size, device=torch_device(device)), device)


@functools.cache
def torch_device(device: int) -> Any:
    return sys.modules["torch"].device("cuda", device)


@contextlib.contextmanager
def as_torch(device: int, joined: bool) -> Iterator[None]:
    """Give CuPy torch's current stream and allocator. `device` is the current one.

    If `joined`, the work also takes its turn on CuPy's own stream, for the sake of CuPy's arrays.
    """
    cuda, pointer = devices.cupy().cuda, torch_stream(device)
    theirs = as_cupy_stream(pointer, device)
    ours = cuda.get_current_stream() if joined and current_stream() != pointer else None
    if ours:
        theirs.wait_event(ours.record())
    try:
        with theirs, cuda.using_allocator(_allocate_in_torch):
            yield
    finally:
        if ours:
            ours.wait_event(theirs.record())


def view_of_tensor(x: Any, dtype: np.dtype[Any], device: int) -> Any:
    """A CuPy array on the memory of a CUDA tensor. DLPack would take several times as long."""
    size, storage = dtype.itemsize, x.untyped_storage()
    if x.numel() and not x.data_ptr():
        raise RuntimeError("it has no storage")
    pointer = _lent(storage, device, x.storage_offset() * size)
    return devices.cupy().ndarray(x.shape, dtype, pointer, [size * step for step in x.stride()])


def tensor_of_view(x: Any) -> Any:
    """A tensor on the memory of a CuPy array with no negative stride.

    Memory that torch allocated comes back as the storage that it is, which ``record_stream``,
    ``resize_`` and sharing between processes need.
    """
    torch, data, size = sys.modules["torch"], x.data, x.itemsize
    storage = getattr(data.mem, "_owner", None)
    if type(storage) is not torch.UntypedStorage:
        return torch.from_dlpack(x)
    tensor = torch.empty(0, dtype=torch_dtype(x.dtype), device=torch_device(data.device_id))
    offset = (data.ptr - data.mem.ptr) // size if x.size else 0
    return tensor.set_(storage, offset, x.shape, [stride // size for stride in x.strides])


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.names[0] if dtype.names else dtype.name)


def refuse_capture(what: str, device: int) -> None:
    """Raise if a CUDA graph is being captured, which would freeze `what`."""
    if device == devices.CPU:
        return
    torch, runtime = sys.modules.get("torch"), devices.cupy().cuda.runtime
    by_torch = torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if by_torch or runtime.streamIsCapturing(current_stream()):
        raise RuntimeError(
            f"a CUDA graph would replay {what} as it is now, for ever: make this call outside it"
        )


@functools.cache
def _waiter() -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1, "jitops-release")


def keep_until_done(arrays: list[Any]) -> None:
    """Keep `arrays` alive until the work now on CuPy's stream is done, without waiting for it.

    JAX orders the reuse of freed memory on its own stream alone.
    """
    event = devices.cupy().cuda.Event(block=True, disable_timing=True)
    event.record()
    if not event.done:
        _waiter().submit(lambda _: event.synchronize(), arrays)
