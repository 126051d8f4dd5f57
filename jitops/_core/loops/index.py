"""The template that runs a rule once for each index of flat arrays, on both devices.

Where `map_rule` computes one new array from values, these rules know their position and may read
and write any number of arrays.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitops._core.arrays.kinds import Array
from jitops._core.jit.compile import Kernel, built_once, kernel, rule
from jitops._core.jit.cuda import CudaKernel, cuda_kernel
from jitops._core.jit.threads import run_ranges
from jitops._core.rules.warp import thread_count, thread_index


class Each:
    """The loops over ``function(i, *args)``. No two unsigned indices `i` may write one element."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = rule(function)

    @built_once
    def cpu(self) -> Kernel:
        function = self.function

        @kernel
        def each(lo: int, hi: int, *args: Any) -> None:
            for i in range(lo, hi):
                function(np.uint64(i), *args)

        return each

    @built_once
    def cuda(self) -> CudaKernel:
        function = self.function

        @cuda_kernel
        def each(n: int, args: Any) -> None:
            for i in range(thread_index(), n, thread_count()):
                function(np.uint64(i), *args)

        return each

    def run(self, n: int, cost: int, first: Array, *rest: Any) -> None:
        """Visit ``range(n)`` on the device of `first`, which is the current one.

        Arrays are C-contiguous. `cost` is the work for one index, in simple operations.
        """
        if type(first) is ndarray:
            run_ranges(self.cpu, n, n * cost, first, *rest)
        else:
            self.cuda.cover(n, n, (first, *rest))
