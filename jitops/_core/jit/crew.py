"""Running lists of kernel calls from compiled code, on threads that never take the GIL.

The caller posts a job on a *board*, and takes its parts from the front while workers take them from
the back, so each tends to meet the same memory again. A worker that finds nothing polls
briefly, and then sleeps on a lock. A caller that finds the board in use works alone.

Polling takes a core from whatever runs next, such as torch's own workers. So a small job is shared
only if it closely follows another, which shows that little else runs in between.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jitops._core.jit.compile import built_once, kernel, rule
from jitops._core.jit.entries import MOST_WORDS, Entry

FLAGGED, RAISED = 1, 2
AVAILABLE = os.name == "posix"
PARTS_PER_THREAD = 4
_CLOSE, _PATIENCE = 30_000, 40_000  # nanoseconds: between such jobs, and before a worker sleeps
LARGE = 16  # parts of a job that is worth waking a worker for in any case
_CLOCK = getattr(time, "CLOCK_MONOTONIC", 0)
_MOST_WORKERS = 255
# Offsets on the board, in bytes. What different threads write lies in different cache lines.
_OWNER, _ENDED, _CLAIMS, _DONE, _OUTCOME, _JOB, _CALLS, _WORKERS = 0, 8, 64, 128, 136, 192, 256, 320
_ASLEEP = 1
_FIRST_FIELD = object.__basicsize__  # where an ndarray keeps the address of its data
_CONTENT = bytes.__basicsize__ - 1
_HEADER, _PATCH = struct.Struct("5q"), struct.Struct("4q")
_WORD = ir.IntType(64)


def _on_word(count: int, emit: Any) -> Any:
    """An intrinsic of an address and `count` more integers."""

    @intrinsic
    def operation(context: Any, operands: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first, *rest = (builder.extract_value(args[0], k) for k in range(1 + count))
            return _EMITTERS[emit](builder, builder.inttoptr(first, _WORD.as_pointer()), *rest)

        return types.int64(types.UniTuple(types.int64, 1 + count)), build

    return operation


def _emit_call(builder: Any, function: Any, *args: Any) -> Any:
    kind = ir.FunctionType(_WORD, [_WORD] * len(args))
    return builder.call(builder.bitcast(function, kind.as_pointer()), args)


_EMITTERS: dict[str, Any] = {
    "load": lambda b, at: b.load_atomic(at, "seq_cst", 8),
    "swap": lambda b, at, new: b.atomic_rmw("xchg", at, new, "seq_cst"),
    "add": lambda b, at, step: b.atomic_rmw("add", at, step, "seq_cst"),
    "or": lambda b, at, bits: b.atomic_rmw("or", at, bits, "seq_cst"),
    "replace": lambda b, at, old, new: b.extract_value(b.cmpxchg(at, old, new, "seq_cst"), 0),
    "call": _emit_call,
}
_load, _swap, _add, _or = (_on_word(int(k != "load"), k) for k in ("load", "swap", "add", "or"))
_replace, _call = _on_word(2, "replace"), _on_word(3, "call")


@intrinsic
def _words_at(context: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _WORD.as_pointer())

    return types.CPointer(types.int64)(types.int64), build


@intrinsic
def _stack_words(context: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            return builder.ptrtoint(builder.alloca(_WORD, MOST_WORDS), _WORD)

    return types.int64(), build


@rule
def _now(board: int) -> int:
    moment = _stack_words()
    _call((_words_at(board + _CALLS)[3], _CLOCK, moment, 0))
    return _words_at(moment)[0] * 10**9 + _words_at(moment)[1]


@rule
def _take_part(board: int, from_back: bool) -> bool:
    """Run one part of the posted job, if any is left. It stays posted until that one is done."""
    claims = _load((board + _CLAIMS,))
    front, back = claims >> 32, claims & 0xFFFFFFFF
    if front >= back:
        return False
    if _replace((board + _CLAIMS, claims, claims - 1 if from_back else claims + 2**32)) == claims:
        job, part = _words_at(board + _JOB), back - 1 if from_back else front
        n, parts = job[2], job[3]
        outcome = _call((job[0], job[1], n * part // parts, n * (part + 1) // parts))
        if outcome:
            _or((board + _OUTCOME, outcome))
        _add((board + _DONE, 1))
    return True


@kernel
def _serve(board: int, index: int) -> None:
    calls, state, busy = _words_at(board + _CALLS), board + _WORKERS + 64 * index, _now(board)
    while True:
        if index < _load((board + _JOB + 32,)) and _take_part(board, True):
            busy = _now(board)
        elif _now(board) - busy < _PATIENCE:
            _call((calls[2], 0, 0, 0))
        else:  # a job posted just now goes without this worker
            _swap((state, _ASLEEP))
            _call((calls[0], _words_at(state)[1], 1, 0))
            busy = _now(board)


@rule
def _share(board: int, helpers: int, entry: int, words: int, n: int, parts: int) -> int:
    job, calls = _words_at(board + _JOB), _words_at(board + _CALLS)
    job[0], job[1], job[2], job[3], job[4] = entry, words, n, parts, helpers
    _words_at(board + _DONE)[0] = _words_at(board + _OUTCOME)[0] = 0
    _swap((board + _CLAIMS, parts))
    for index in range(helpers):
        state = board + _WORKERS + 64 * index
        if _load((state,)) == _ASLEEP:
            _swap((state, 0))
            _call((calls[1], _words_at(state)[1], 0, 0))
    while _take_part(board, False):
        pass
    waited = 0
    while _load((board + _DONE,)) < parts:
        waited += 1
        if waited > 10_000:  # the worker may be waiting for this core
            _call((calls[2], 0, 0, 0))
    outcome = _load((board + _OUTCOME,))
    _swap((board + _OWNER, 0))
    return outcome


@kernel
def _run_steps(board: int, threads: int, steps: int, given: int) -> int:
    address, addresses = _stack_words(), _words_at(given)
    words, step = _words_at(address), _words_at(steps)
    while step[0]:
        entry, n, parts, count, patches = step[0], step[1], step[2], step[3], step[4]
        for k in range(count):
            words[k] = step[5 + k]
        for k in range(5 + count, 5 + count + 4 * patches, 4):
            start = addresses[step[k + 1]]
            words[step[k]] = step[k + 3] + (
                _words_at(start + _FIRST_FIELD)[0] if step[k + 2] else start
            )
        worth, parts = parts, min(parts, n)
        helpers = min(parts, threads) - 1
        pays = helpers > 0 and (worth >= LARGE or _now(board) - _load((board + _ENDED,)) < _CLOSE)
        if pays and _replace((board + _OWNER, 0, 1)) == 0:
            shares = (helpers + 1) * max(1, min(PARTS_PER_THREAD, parts // (4 * helpers + 4)))
            outcome = _share(board, helpers, entry, address, n, shares)
        else:
            outcome = _call((entry, address, 0, n))
        if helpers > 0:
            _swap((board + _ENDED, _now(board)))
        if outcome:
            return outcome
        steps += 8 * (5 + count + 4 * patches)
        step = _words_at(steps)
    return 0


Patch = tuple[int, int, bool, int]
"""A word, the given number that goes there, whether that is an ndarray's ``id``, and an offset."""
END = bytes(8)


def step_of(entry: Entry, n: int, parts: int, words: bytes, patches: Sequence[Patch]) -> bytes:
    """One call of a kernel over ``range(n)``, whose work is worth so many `parts`."""
    header = _HEADER.pack(entry.address, n, parts, len(words) // 8, len(patches))
    return b"".join([header, words, *[_PATCH.pack(*patch) for patch in patches]])


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Crew:
    def __init__(self) -> None:
        self.threads = 1
        self._growing = threading.Lock()
        # Never freed: a worker may still look at it while the interpreter ends.
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        words = (_WORKERS + 64 * _MOST_WORKERS) // 8
        start = allocate(("PyMem_RawCalloc", ctypes.pythonapi))(words + 8, 8)
        self.board = start + -start % 64
        self._words = np.ctypeslib.as_array((ctypes.c_int64 * words).from_address(self.board))

    @built_once
    def enter(self) -> Any:
        return _run_steps.dispatcher.compile((types.int64,) * 4)

    def grow(self, threads: int) -> None:
        serve, api = _serve.dispatcher.compile((types.int64,) * 2), ctypes.pythonapi
        libc = ctypes.CDLL(None)
        calls = (
            api.PyThread_acquire_lock,
            api.PyThread_release_lock,
            libc.sched_yield,
            libc.clock_gettime,
        )
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))
        hold = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(_address_of(calls[0]))
        with self._growing:
            self._words[_CALLS // 8 :][:4] = [*map(_address_of, calls)]
            while self.threads < min(threads, _MOST_WORKERS + 1):
                index, lock = self.threads - 1, new_lock()
                hold(lock, 1)
                self._words[(_WORKERS + 64 * index) // 8 + 1] = lock
                worker = threading.Thread(None, serve, "jitops", (self.board, index), daemon=True)
                self.threads += 1  # first, or a Ctrl-C could give two workers one place
                try:
                    worker.start()
                except RuntimeError:  # at interpreter exit, or out of threads: the caller copes
                    return


_crew: Any = None


def _forget() -> None:
    global _crew
    _crew = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def run_steps(steps: bytes, given: bytes, threads: int) -> int:
    """Run `steps`, which stop at `END`, or at the first that gives `FLAGGED` or `RAISED`."""
    global _crew
    if (crew := _crew) is None:
        crew = _crew = _Crew()
    if threads > crew.threads:
        if crew.threads <= _MOST_WORKERS:
            crew.grow(threads)
        threads = min(threads, crew.threads)
    return crew.enter(crew.board, threads, id(steps) + _CONTENT, id(given) + _CONTENT)
