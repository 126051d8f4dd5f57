"""CUDA kernels: Numba functions whose cubins are cached, and loaded and launched through CuPy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from jitops._core import devices
from jitops._core.jit.cubins import Bounds, cubin_of
from jitops._core.jit.cubins import cuda as cuda
from jitops._core.jit.driver import Dimensions, Program, current_stream
from jitops._core.jit.signatures import Signature, packer, spread

WARP = 32
FULL_MASK = 0xFFFFFFFF
BLOCK = 256  # threads in a block, where a kernel has no reason to differ

Size = int | tuple[int, ...]
diverted: ContextVar[Callable[..., None] | None] = ContextVar("diverted", default=None)
"""While set, it gets each launch in place of the GPU: the kernel, its size and its arguments."""


def _three(size: Size) -> tuple[int, ...]:
    return (*size, 1, 1)[:3] if isinstance(size, tuple) else (size, 1, 1)


class CudaKernel:
    """A CUDA kernel, compiled on first use for each argument type. It may call rules.

    Arguments are C-contiguous CuPy arrays, numbers, None, and tuples of those. Launches go to
    CuPy's current device and stream.
    """

    def __init__(self, function: Callable[..., None], bounds: Bounds) -> None:
        self.function, self.bounds = function, bounds
        self._programs: dict[tuple[int, Signature], Program] = {}

    def _load(self, signature: Signature) -> Program:
        cubin = cubin_of(self.function, signature, self.bounds, devices.architecture())
        return Program(cubin, packer(self.function.__name__, signature, cubin.parameters))

    def prepared(self, size: Any, args: Any) -> tuple[Program, Dimensions, list[Any]]:
        """What to launch, given the dimensions or the threads of `cover`."""
        flat: list[Any] = []
        key = devices.current_device(), spread(args, flat)
        if (program := self._programs.get(key)) is None:
            program = self._programs.setdefault(key, self._load(key[1]))
        if type(size) is not tuple:
            size = min(-(-size // BLOCK), program.resident_blocks(BLOCK)), 1, 1, BLOCK, 1, 1
        return program, size, flat

    def _queue(self, size: Any, args: Any) -> None:
        if (divert := diverted.get()) is None:
            program, dimensions, flat = self.prepared(size, args)
            program(dimensions, current_stream(), flat)
        else:
            divert(self, size, args)

    def launch(self, grid: Size, block: Size, *args: Any) -> None:
        """Queue the kernel. An empty grid does nothing."""
        if all(dimensions := _three(grid) + _three(block)):
            self._queue(dimensions, args)

    def cover(self, threads: int, *args: Any) -> None:
        """Queue a grid-stride loop, on so many `threads` or on as many as the GPU runs at once."""
        if threads:
            self._queue(threads, args)


def cuda_kernel(function: Any = None, /, *, max_threads: int = BLOCK, min_blocks: int = 2) -> Any:
    """Declare a CUDA kernel.

    The assembler may use all the registers that leave room for `min_blocks` blocks of `max_threads`
    on a multiprocessor. Not told so, it saves registers by issuing loads one after another.
    """
    if function is None:
        return functools.partial(cuda_kernel, max_threads=max_threads, min_blocks=min_blocks)
    return CudaKernel(function, (max_threads, min_blocks))


def busy_threads() -> int:
    """About how many threads keep the GPU busy, for dividing work before a kernel is chosen."""
    return devices.multiprocessors() * 4 * BLOCK
