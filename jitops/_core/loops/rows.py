"""The template that runs an algorithm on each row, while that is in the cache.

On CUDA a *team* of 1 to `LARGEST` neighbouring threads shares the row, and is described to each by
``(lane, lanes)``. On the CPU the loops run in vector registers, and the team is ``(0, ahead)``:
unless `ahead` is 0, results are streamed while the input that many elements on is prefetched.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitops._core.arrays.kinds import ON_HOST, Array, array_module
from jitops._core.arrays.layout import dense
from jitops._core.arrays.variants import Variants
from jitops._core.devices import multiprocessors
from jitops._core.jit import threads
from jitops._core.jit.coded import takes_coded
from jitops._core.jit.compile import Kernel, built_once, kernel, rule
from jitops._core.jit.cuda import BLOCK, WARP, CudaKernel
from jitops._core.jit.threads import run_ranges
from jitops._core.loops.axes import reduction
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.row_steps import BATCH
from jitops._core.rules.streaming import drain, lookahead
from jitops._core.rules.warp import join_team, power_of_two

ITEMS = 32  # elements for each thread, before a team grows past a warp
LONG = 1 << 15  # a row above this length is worth dividing when there are few
LARGEST = 1024  # team. Few long rows are then in progress at once, and they stay in the caches.


def lanes_for(n: int) -> int:
    """The size of the team for a row of `n` elements."""
    within_warp = min(WARP, power_of_two(n // BATCH + 1) // 2 or 1)
    return min(LARGEST, max(within_warp, power_of_two(-(-n // ITEMS))))


@Variants
def _rows_to_fill_device(x: Array) -> int:
    return min(16, x.size // threads.GRAIN)  # results must not depend on the thread count


_rows_to_fill_device.defcuda(lambda x: 2 * multiprocessors())


def rows_suffice(x: Array, rows: int) -> bool:
    """Whether one team for each of the `rows` of `x` makes good use of its device."""
    return bool(x.size <= LONG * rows or rows >= _rows_to_fill_device(x))


def launch_teams(kernel: CudaKernel, teams: int, lanes: int, *args: Any) -> None:
    """Run ``kernel(teams, lanes, *args)``, which begins with `join_team`."""
    lanes = min(lanes, kernel.bounds[0])
    total = teams * lanes
    block = min(max(BLOCK, lanes), -(-total // WARP) * WARP)
    kernel.launch(-(-total // block), block, teams, lanes, *args)


class Rows:
    """The loops over ``body(row, team, x, *args)``, which reads its row with `row_steps`."""

    def __init__(self, body: Callable[..., None], bounds: tuple[int, int] = (LARGEST, 1)) -> None:
        self.body, self.bounds = rule(body), bounds

    @built_once
    def cpu(self) -> Kernel:
        body = self.body

        @takes_coded
        @kernel
        def rows(lo: int, hi: int, ahead: int, *args: Any) -> None:
            for row in range(lo, hi):
                body(row, (0, ahead), *args)
            drain()

        return rows

    @built_once
    def cuda(self) -> CudaKernel:
        body = self.body

        def teams(rows: int, lanes: int, args: Any) -> None:
            row, team = join_team(rows, lanes)
            body(row, team, *args)

        return takes_coded(CudaKernel(teams, self.bounds))

    def run(self, rows: int, n: int, run: int, cost: int, x: Array, *args: Any) -> None:
        """Visit the `rows` of a flat `x`, on its device.

        A row has stretches of `n` neighbours, which the body takes a `run` at a time. `cost` is the
        work for one element, in simple operations.
        """
        if type(x) in ON_HOST:
            run_ranges(self.cpu, rows, cost * x.size, lookahead(x.nbytes, n), x, *args)
        else:
            widest = max(lanes_for(run), min(WARP, power_of_two(run)))
            launch_teams(self.cuda, rows, min(lanes_for(x.size // rows), widest), (x, *args))

    def over(self, axes: Shape, shape: Shape, x: Array, extra: Any = None) -> Array:
        """The `out`, of a `shape`, of ``body(row, team, x, n, extra, out)``; it has flat arrays.

        It is None unless the groups over `axes` of the dense `x` are rows that fill the device.
        `extra` is an array, None for an empty one, or a tuple that the body gets as it is.
        """
        _, _, n, trailing = reduction(x.shape, axes)
        if not (x.size and trailing and rows_suffice(x, x.size // n)):
            return None
        out, flat = array_module(x).empty(shape, x.dtype), x.ravel()
        if type(extra) is not tuple:
            extra = flat[:0] if extra is None else dense(extra).ravel()
        self.run(x.size // n, n, n, 3, flat, n, extra, out.ravel())
        return out
