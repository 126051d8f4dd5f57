"""CUDA kernels: the one module that imports the CUDA compiler, and the one place that launches.

Kernels take `cuda` from here. It stands for ``numba.cuda``, which is imported when the first of
them is compiled.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from jitops._core import devices
from jitops._core.cache import DiskCache
from jitops._core.compile import bind, built_once
from jitops._core.fingerprint import Deferred

WARP = 32
FULL_MASK = 0xFFFFFFFF
BLOCK = 256  # threads in a block, where a kernel has no reason to differ
_BLOCKS_PER_MULTIPROCESSOR = 8  # of BLOCK threads: as many as are resident at once

_configuring = threading.RLock()


@functools.cache
def compiler() -> Any:
    """The ``numba.cuda`` module of the numba-cuda package."""
    try:
        importlib.import_module("numba_cuda")
    except ImportError:
        raise ImportError(f"CUDA arrays need numba-cuda: {devices.INSTALL_HINT}") from None
    with _configuring:
        # numba-cuda 0.30 refers to np.row_stack, which NumPy 2.5 removed, as it loads its tables.
        missing = not hasattr(np, "row_stack")
        if missing:
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            from numba import cuda as module
            from numba.cuda.descriptor import cuda_target

            cuda_target.target_context.refresh()
        finally:
            if missing:
                del vars(np)["row_stack"]
    return module


class _Compiler(Deferred):
    def resolve(self) -> ModuleType:
        return compiler()


cuda: Any = _Compiler()


def _unpack(_: Any, packed: dict[str, Any]) -> Any:
    return compiler().dispatcher._Kernel._rebuild(**packed)


def _ints(size: Any) -> tuple[int, ...]:
    return tuple(map(int, size if isinstance(size, tuple) else (size,)))


@functools.lru_cache(maxsize=1024)
def _configured(dispatcher: Any, grid: Any, block: Any, device: int, stream: int) -> Any:
    """``dispatcher[grid, block, stream]``, without the warning that small grids get."""
    module = compiler()
    queue = module.external_stream(stream) if stream else 0
    with _configuring:
        warn, module.config.CUDA_LOW_OCCUPANCY_WARNINGS = (
            module.config.CUDA_LOW_OCCUPANCY_WARNINGS,
            0,
        )
        try:
            return dispatcher[_ints(grid), _ints(block), queue]
        finally:
            module.config.CUDA_LOW_OCCUPANCY_WARNINGS = warn


class CudaKernel:
    """A CUDA kernel, compiled on first use for each argument type. It may call rules."""

    def __init__(self, function: Callable[..., None], max_threads: int | None) -> None:
        self.function, self.max_threads = function, max_threads

    @built_once
    def dispatcher(self) -> Any:
        module = compiler()
        function, key = bind(self.function, self.max_threads, sys.modules["numba_cuda"].__version__)
        dispatcher = module.jit(function, launch_bounds=self.max_threads)
        if key is not None:
            dispatcher._cache = DiskCache(key, lambda build: build._reduce_states(), _unpack)
        return dispatcher

    def launch(self, grid: int | tuple[int, ...], block: int | tuple[int, ...], *args: Any) -> None:
        """Queue the kernel on CuPy's current device and stream. An empty grid does nothing.

        Arguments are C-contiguous CuPy arrays, numbers, and tuples of numbers.
        """
        device_array = devices.cupy().ndarray
        for position, arg in enumerate(args):
            # Numba would silently copy a host array to the device and back.
            if isinstance(arg, np.ndarray) or (
                isinstance(arg, device_array) and not arg.flags.c_contiguous
            ):
                raise TypeError(
                    f"argument {position} of kernel {self.function.__name__} must be a "
                    "C-contiguous CuPy array"
                )
        if all(grid) if isinstance(grid, tuple) else grid:
            self._run(grid, block, args)

    def _run(self, grid: Any, block: Any, args: tuple[Any, ...]) -> None:
        runtime = devices.cupy().cuda
        stream = runtime.get_current_stream().ptr
        _configured(self.dispatcher, grid, block, runtime.runtime.getDevice(), stream)(*args)


def cuda_kernel(function: Any = None, /, *, max_threads: int | None = None) -> Any:
    """Declare a CUDA kernel.

    One launched with more than `BLOCK` threads a block must give `max_threads`, so that the
    compiler leaves enough registers for them all.
    """
    if function is None:
        return functools.partial(cuda_kernel, max_threads=max_threads)
    return CudaKernel(function, max_threads)


def blocks_for(n: int, per_block: int = BLOCK) -> int:
    """Blocks for a grid-stride loop over `n` items: enough to cover them or to fill the GPU."""
    return min(-(-n // per_block), devices.multiprocessors() * _BLOCKS_PER_MULTIPROCESSOR)
