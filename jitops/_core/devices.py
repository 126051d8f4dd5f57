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
    index = int(match[1] or cupy().cuda.runtime.getDevice())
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


@functools.cache
def _multiprocessors(device: int) -> int:
    return int(cupy().cuda.Device(device).attributes["MultiProcessorCount"])


def multiprocessors() -> int:
    """The number of streaming multiprocessors on the current GPU."""
    return _multiprocessors(cupy().cuda.runtime.getDevice())
