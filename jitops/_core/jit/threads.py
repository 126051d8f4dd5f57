"""A small thread pool for kernels that release the GIL.

Numba's ``prange`` is not used: with GNU OpenMP it kills forked children, and with its own work
queue it aborts under concurrent Python threads. Here the calling thread always works too, so a
call finishes even if every worker is busy with another thread's job.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from jitops._core.checks import as_int

# Below this many simple element operations, waking a thread costs more than it saves.
GRAIN = 1 << 17
_PARTS_PER_THREAD = 4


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


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores or 1, int(limit)) if limit.isdecimal() and int(limit) else cores or 1


def get_num_threads() -> int:
    """Return the most threads that one CPU op uses.

    Until `set_num_threads` is called, this is the number of cores that the process may run on,
    or ``OMP_NUM_THREADS`` if that is lower.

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
        _default = _default_threads()
    return _default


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


def run_parts(task: Callable[[int], Any], parts: int) -> list[Any]:
    """Return ``[task(0), ..., task(parts - 1)]``, computed on the pool.

    No part is still running when this returns or raises, on Ctrl-C included.
    """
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


def run_ranges(kernel: Callable[..., Any], n: int, work: int, *args: Any) -> list[Any]:
    """Call ``kernel(lo, hi, *args)`` on ranges that cover ``range(n)``; list the results.

    `work` estimates the whole job in simple element operations. The ranges depend on the thread
    count; use `run_parts` where the result must not.
    """
    if work < 2 * GRAIN or n < 2 or (threads := threads_for(work)) == 1:
        return [kernel(0, n, *args)]
    parts = min(n, threads * _PARTS_PER_THREAD, work // GRAIN)
    return run_parts(lambda p: kernel(n * p // parts, n * (p + 1) // parts, *args), parts)
