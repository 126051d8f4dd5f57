"""Devices, and CuPy, which owns GPU memory and streams. A device is a GPU's index, or `CPU`."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

CPU = -1
INSTALL_HINT = 'install jitops with its "cuda12" or "cuda13" extra, whichever matches the driver'

_cupy: Any = None


def cupy() -> Any:
    """The ``cupy`` module, imported on first use."""
    global _cupy
    if _cupy is None:
        try:
            import cupy as module
        except ImportError as error:
            raise ImportError(f"CUDA arrays need CuPy: {INSTALL_HINT}") from error
        _cupy = module
    return _cupy


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


def gpu_count() -> int:
    """The number of GPUs; raises `RuntimeError` with the reason if there is none to use."""
    runtime = cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise RuntimeError(f"no CUDA device can be used: {error}") from None


def parse_device(device: Any) -> int:
    """The device that "cpu", "cuda" (CuPy's current one) or "cuda:N" names."""
    if not isinstance(device, str):
        raise TypeError(f"device must be a string such as 'cpu' or 'cuda:0', got {device!r}")
    if device == "cpu":
        return CPU
    match = re.fullmatch(r"cuda(?::(\d+))?", device)
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    count = gpu_count()
    index = int(match[1] or current_device())
    if index >= count:
        raise ValueError(f"device must be one of the {count} GPUs present, got {device!r}")
    return index


@functools.cache
def total_memory(device: int) -> int:
    """Bytes of memory on `device`."""
    if device != CPU:
        return int(cupy().cuda.Device(device).mem_info[1])
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 2**46  # Windows does not overcommit, so the allocation itself fails at once


def current_device() -> int:
    return cupy().cuda.runtime.getDevice()


@functools.cache
def _attributes(device: int) -> dict[str, int]:
    return cupy().cuda.Device(device).attributes


def multiprocessors() -> int:
    """The number of streaming multiprocessors on the current GPU."""
    return _attributes(current_device())["MultiProcessorCount"]


def architecture() -> int:
    """The compute capability of the current GPU, such as 90."""
    return int(cupy().cuda.Device().compute_capability)


def name_failure(error: Exception, name: str) -> None:
    """Put `name` before the message of an error that CUDA, CuPy or torch's allocator reports."""
    kind = type(error)
    if (kind.__module__.startswith("cupy") or kind.__name__ == "OutOfMemoryError") and error.args:
        error.args = (f"{name}: {error.args[0]}", *error.args[1:])
