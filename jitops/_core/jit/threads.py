"""Sharing work among threads: a kernel's among the `crew`, and Python's on a small pool.

Numba's ``prange`` is not used: with GNU OpenMP it kills forked children, and with its own work
queue it aborts under concurrent Python threads. Here the calling thread always works too, so a
call finishes even if every worker is busy with another thread's job.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from jitops._core.checks import as_int
from jitops._core.jit import crew
from jitops._core.jit.compile import Kernel
from jitops._core.jit.cores import usable_cores
from jitops._core.jit.entries import entry_of
from jitops._core.jit.signatures import spread

# Below this many simple element operations, waking a thread costs more than it saves.
GRAIN = 1 << 17
# The same where compiled code hands the work over, to a thread that may still be awake.
PLANNED_GRAIN = 1 << 14
diverted: ContextVar[Callable[..., None] | None] = ContextVar("diverted", default=None)
"""While set, it gets what `run_ranges` is given: the kernel, `n`, the work and the arguments."""


class _Pool:
    def __init__(self) -> None:
        self.tickets: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self.size = 0
        self.growing = threading.Lock()

    def grow(self, size: int) -> None:
        with self.growing:
            while self.size < size:
                try:
                    threading.Thread(target=self.serve, name="jitops", daemon=True).start()
                except RuntimeError:  # at interpreter exit, or out of threads: the caller copes
                    return
                self.size += 1

    def serve(self) -> None:
        while True:
            ticket = self.tickets.get()
            claim = ticket[0]
            if claim.acquire(blocking=False):
                try:
                    ticket.pop()()
                finally:
                    claim.release()


_pool = _Pool()
_chosen: int | None = None
_default: int | None = None
_alone: ContextVar[bool] = ContextVar("alone", default=False)


def _after_fork() -> None:
    global _pool, _default
    _pool, _default = _Pool(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _is_loading_data() -> bool:
    """Whether this is a worker of torch's DataLoader, whose siblings fill the other cores."""
    ask = getattr(sys.modules["torch.utils.data"], "get_worker_info", None)
    return ask is not None and ask() is not None


def get_num_threads() -> int:
    """Return the most threads that one CPU op uses.

    Until `set_num_threads` is called, this is the number of cores that the process may run on,
    or its control group's CPU quota or ``OMP_NUM_THREADS`` if lower, and 1 in a worker of torch's
    ``DataLoader``. ``threadpoolctl.threadpool_limits`` applies too.

    Examples
    --------
    >>> jo.get_num_threads() >= 1
    True
    """
    global _default
    if _alone.get():
        return 1
    if _chosen is not None:
        return _chosen
    if _default is None:
        _default = usable_cores()
    return 1 if "torch.utils.data" in sys.modules and _is_loading_data() else _default


def set_num_threads(n: int) -> None:
    """Set the most threads that one CPU op uses, for the whole process.

    Parameters
    ----------
    n : int
        At least 1. With 1, every op runs in the calling thread.

    Examples
    --------
    >>> before = jo.get_num_threads()
    >>> jo.set_num_threads(1)
    >>> jo.get_num_threads()
    1
    >>> jo.set_num_threads(before)
    """
    global _chosen
    _chosen = as_int("n", n, minimum=1)


def _join_threadpoolctl() -> None:
    threadpoolctl = importlib.import_module("threadpoolctl")

    class Controller(threadpoolctl.LibController):  # type: ignore[name-defined]
        user_api = internal_api = "jitops"
        filename_prefixes = ("libllvmlite", "llvmlite")  # it looks for a loaded library

        def get_num_threads(self) -> int:
            return get_num_threads()

        def set_num_threads(self, n: int) -> None:
            global _chosen
            _chosen = None  # so that putting the default back does not freeze it
            if n != get_num_threads():
                set_num_threads(n)

        def get_version(self) -> str:
            return sys.modules["jitops"].__version__

    threadpoolctl.register(Controller)


if importlib.util.find_spec("threadpoolctl"):
    with contextlib.suppress(AttributeError):  # before 3.2 it took no other libraries
        _join_threadpoolctl()


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Keep this thread's ops off the pool, for tasks whose scheduler already fills the cores."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def threads_for(work: int) -> int:
    """How many threads are worth using for `work` simple element operations."""
    return 1 if work < 2 * GRAIN else min(get_num_threads(), work // GRAIN)


def is_planning() -> bool:
    """Whether `run_ranges` only writes its calls down, so that no kernel's result can be read."""
    return diverted.get() is not None


def run_parts(task: Callable[[int], Any], parts: int) -> list[Any]:
    """Return ``[task(0), ..., task(parts - 1)]``, computed on the pool.

    No part is still running when this returns or raises, on Ctrl-C included.
    """
    if divert := diverted.get():
        divert(task, parts, 0, ())  # which refuses what is no kernel
    helpers = min(parts, get_num_threads()) - 1
    if helpers <= 0:
        return [task(part) for part in range(parts)]
    results: list[Any] = [None] * parts
    errors: list[Exception] = []
    todo = iter(range(parts))

    def work() -> None:
        for part in todo:
            try:
                results[part] = task(part)
            except Exception as error:
                errors.append(error)

    pool = _pool
    if pool.size < helpers:
        pool.grow(helpers)
    tickets: list[list[Any]] = [[threading.Lock(), work] for _ in range(helpers)]
    try:
        for ticket in tickets:
            pool.tickets.put(ticket)
        work()
    finally:
        for ticket in tickets:
            ticket[0].acquire()  # waits for a worker that has begun, and cancels one that has not
            del ticket[1:]  # a cancelled ticket must not keep the arrays alive
    if errors:
        raise errors[0]
    return results


def map_ranges(function: Callable[..., Any], n: int, work: int, *args: Any) -> list[Any]:
    """Call ``function(lo, hi, *args)`` on ranges that cover ``range(n)``; list the results.

    `work` estimates the whole job in simple element operations. The ranges depend on the thread
    count; use `run_parts` where the result must not.
    """
    if work < 2 * GRAIN or n < 2 or (threads := threads_for(work)) == 1:
        return [function(0, n, *args)]
    parts = min(n, threads * crew.PARTS_PER_THREAD, work // GRAIN)
    return run_parts(lambda p: function(n * p // parts, n * (p + 1) // parts, *args), parts)


def run_ranges(kernel: Callable[..., Any], n: int, work: int, *args: Any) -> bool:
    """Like `map_ranges`, but say whether any result is true, which a plan takes to be rare.

    A `Kernel` is shared out from compiled code, in a tenth of the time.
    """
    if divert := diverted.get():
        return bool(divert(kernel, n, work, args))
    if work < 2 * GRAIN or n < 2 or (threads := get_num_threads()) == 1:
        return bool(kernel(0, n, *args))
    numbers: list[Any] = []
    try:
        signature = spread(args, numbers, id)
    except TypeError:
        signature = None
    native = crew.AVAILABLE and type(kernel) is Kernel and signature is not None
    if not (native and (entry := entry_of(kernel, signature))):  # type: ignore[arg-type]
        return any(map_ranges(kernel, n, work, *args))
    words, parts = entry.packer.pack(*numbers), max(crew.LARGE, work // PLANNED_GRAIN)
    step = crew.step_of(entry, n, parts, words, [(k, k, True, 0) for _, k in entry.places])
    outcome = crew.run_steps(step + crew.END, words, threads)
    if outcome & crew.RAISED:
        kernel(0, n, *args)  # only Numba can make the exception
        raise MemoryError("a kernel has failed on one of its threads")
    return bool(outcome)
