"""The template that runs a rule once for each index of flat arrays, on both devices.

Where `map_rule` computes one new array from values, these rules know their position and may read
and write any number of arrays.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitops._core.arrays.kinds import ON_HOST, Array
from jitops._core.jit.compile import Kernel, built_once, kernel, rule
from jitops._core.jit.cuda import CudaKernel, cuda_kernel
from jitops._core.jit.generate import generate
from jitops._core.jit.threads import run_ranges
from jitops._core.rules.warp import thread_count, thread_index

# Spelled out, the arguments cost less to pass than as ``*args``.
_LOOP = """
def each({bounds}, {names}):
    for i in range({indices}):
        function(uint64(i), {names})
"""


class Each:
    """The loops over ``function(i, *args)``. No two unsigned indices `i` may write one element."""

    takes_coded: Any = ()  # set by the decorators of `coded`

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = rule(function)

    def _loop(self, bounds: str, indices: str) -> Any:
        names = ", ".join(f"x{k}" for k in range(1, self.function.__code__.co_argcount))
        known = {"function": self.function, "first": thread_index, "stride": thread_count}
        return generate(_LOOP.format(bounds=bounds, indices=indices, names=names), known)

    def _marked(self, loop: Any) -> Any:
        loop.takes_coded = self.takes_coded
        return loop

    @built_once
    def cpu(self) -> Kernel:
        return self._marked(kernel(self._loop("lo, hi", "lo, hi")))

    @built_once
    def cuda(self) -> CudaKernel:
        return self._marked(cuda_kernel(self._loop("n", "first(), n, stride()")))

    def run(self, n: int, cost: int, first: Array, *rest: Any) -> None:
        """Visit ``range(n)`` on the device of `first`, which is the current one.

        Arrays are C-contiguous. `cost` is the work for one index, in simple operations.
        """
        if type(first) in ON_HOST:
            run_ranges(self.cpu, n, n * cost, first, *rest)
        else:
            self.cuda.cover(n, n, first, *rest)
