"""Loaded kernels, launches and small copies: the calls that reach the CUDA driver through CuPy."""

from __future__ import annotations

import ctypes
import functools
import importlib
import struct
import threading
from collections.abc import Sequence
from typing import Any

from jitops._core import devices
from jitops._core.jit.cubins import Cubin
from jitops._core.jit.signatures import SLOT

Dimensions = tuple[int, int, int, int, int, int]
"""Those of a grid, then those of a block."""

_MOST_PARAMETERS = 4096 // 4  # in the bytes that every GPU allows a kernel
_TO_HOST = 2  # cudaMemcpyDeviceToHost


class _Thread(threading.local):
    """A thread's buffer for parameters. The driver reads it without the GIL, so each has one."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(_MOST_PARAMETERS * SLOT)
        self.start = start = ctypes.addressof(self.buffer)
        self.slots = (ctypes.c_void_p * _MOST_PARAMETERS)(
            *range(start, start + len(self.buffer), SLOT)
        )
        self.table = ctypes.addressof(self.slots)
        self.has_context = False


_thread = _Thread()


@functools.cache
def _null_stream() -> int:
    return importlib.import_module("cupy_backends.cuda.stream").get_default_stream_ptr()


def current_stream() -> int:
    """The stream on which CuPy would launch. Its null stream may stand for a per-thread one."""
    return devices.cupy().cuda.get_current_stream().ptr or _null_stream()


def _own_thread() -> _Thread:
    if not _thread.has_context:  # the runtime makes one current in a new thread; the driver won't
        runtime = devices.cupy().cuda.runtime
        runtime.setDevice(runtime.getDevice())
        _thread.has_context = True
    return _thread


class Program:
    """A kernel for one signature, loaded on the current device."""

    def __init__(self, cubin: Cubin, packer: struct.Struct) -> None:
        cuda = devices.cupy().cuda
        module = cuda.Module()
        module.load(cubin.code)
        self._function = module.get_function(cubin.entry)
        self._pack, self._launch = packer.pack_into, cuda.driver.launchKernel
        self._resident: dict[int, int] = {}

    def resident_blocks(self, threads: int) -> int:
        """How many of its blocks the GPU runs at once."""
        if threads not in self._resident:
            driver = importlib.import_module("cuda.bindings.driver")
            ask = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
            _, blocks = ask(self._function.ptr, threads, 0)
            self._resident[threads] = (blocks or 1) * devices.multiprocessors()
        return self._resident[threads]

    def __call__(self, dimensions: Dimensions, stream: int, flat: Sequence[Any]) -> None:
        thread = _own_thread()
        self._pack(thread.buffer, 0, *flat)
        self._launch(self._function.ptr, *dimensions, 0, stream, thread.table, 0)


def read_words(address: int, count: int, stream: int) -> tuple[int, ...]:
    """Wait for a few int64 values."""
    runtime, thread = devices.cupy().cuda.runtime, _own_thread()
    runtime.memcpyAsync(thread.start, address, count * SLOT, _TO_HOST, stream)
    runtime.streamSynchronize(stream)
    return struct.unpack_from(f"{count}q", thread.buffer)


def read(words: Any) -> tuple[int, ...]:
    """Wait for a small, dense array of int64, in a third of the time of its ``get``."""
    return read_words(words.data.ptr, words.size, current_stream())
