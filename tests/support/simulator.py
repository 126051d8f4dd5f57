"""Runs CUDA kernels as plain Python, with one greenlet for each GPU thread.

Numba's own simulator has no warp operations, needs an operating-system thread for each GPU thread
(over a second for one block with a barrier), and cannot share a process with the real compiler.
This one runs a few blocks at a time under a seeded schedule, switches threads at atomics, and holds
stores back until a fence (see memory.py), so code that relies on an order tends to fail. It refuses
negative indices and barriers that cannot complete, and fills shared and local memory with garbage.

Arithmetic is NumPy's, which differs from Numba's: ``float32 * 0.5`` stays float32, and
``int32 + 1`` stays int32. Kernels should cast where that matters.
"""

import contextlib
import itertools
import random
import sys
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
from greenlet import getcurrent, greenlet

from tests.support.fake_cupy import garbage
from tests.support.memory import Memory, View

Dim3 = namedtuple("Dim3", "x y z")
WARP = 32
SHARED_BYTES = 48 * 1024


def _dim3(size):
    size = size if isinstance(size, tuple) else (size,)
    return Dim3(*map(int, size), *(1,) * (3 - len(size)))


def _positions(dim):
    return [Dim3(x, y, z) for z, y, x in itertools.product(*map(range, dim[::-1]))]


def _unsigned(word):
    return int(word) % (1 << 8 * getattr(word, "itemsize", 8))


class Thread(greenlet):
    waiting = None  # (what it waits at, the value it brought)
    reply = None


class Simulator:
    """Stands in for the ``numba.cuda`` module."""

    warpsize = WARP
    seed = 0

    def __init__(self):
        self.shared = SimpleNamespace(array=self._shared_array)
        self.local = SimpleNamespace(
            array=lambda shape, dtype, **_: garbage(shape, dtype).view(Memory)
        )
        self.atomic = SimpleNamespace(
            add=self._atomic(np.add),
            sub=self._atomic(np.subtract),
            max=self._atomic(lambda old, new: new if new > old else old),
            min=self._atomic(lambda old, new: new if new < old else old),
            and_=self._atomic(np.bitwise_and),
            or_=self._atomic(np.bitwise_or),
            xor=self._atomic(np.bitwise_xor),
            exch=self._atomic(lambda old, new: new),
            cas=self._atomic(lambda old, expected, new: new if old == expected else old),
        )
        self._random = random.Random(0)

    def launch(self, function, grid, block, args, together=4):
        """Blocks start in a shuffled order, and so many run `together`."""
        self.gridDim, self.blockDim = _dim3(grid), _dim3(block)
        assert np.prod(self.blockDim) <= 1024 and max(self.gridDim[1:]) <= 65535
        self._random.seed(self.seed)
        waiting, running = _positions(self.gridDim), []
        self._random.shuffle(waiting)
        private, self._stores = len(waiting) > 1, []
        while waiting or running:
            while waiting and len(running) < together:
                running.append(each := greenlet(lambda: self._run_block(function)))
                each.state = waiting.pop(), {}, View(args, private)
            (each,) = self._random.choices(running, range(1, len(running) + 1))
            self.blockIdx, self._shared, self._view = each.state
            each.switch()
            running = [each for each in running if not each.dead]
        for region, at, values in self._stores:
            region[at] = values

    @np.errstate(all="ignore")
    def _run_block(self, function):
        args = self._view.args
        threads = []
        for rank, position in enumerate(_positions(self.blockDim)):
            thread = Thread(lambda _: function(*args))
            thread.gr_context = getcurrent().gr_context  # which holds NumPy's error state
            thread.rank, thread.position = rank, position
            threads.append(thread)
        ready = threads[:]
        while ready:
            self._random.shuffle(ready)
            for thread in ready:
                self.threadIdx, self.laneid = thread.position, thread.rank % WARP
                thread.waiting = None
                thread.switch(thread.reply)
            ready = self._release(threads)
            if self._random.random() < 0.3:
                getcurrent().parent.switch()
        self._stores += self._view.unpublished()
        stuck = {thread.waiting[0] for thread in threads if not thread.dead}
        assert not stuck, f"deadlock in {function.__name__}: threads wait at {stuck}"

    def _release(self, threads):
        """Complete each barrier that all its threads have reached; return who may go on."""
        alive = [thread for thread in threads if not thread.dead]
        ready, groups = [], {}
        for thread in alive:
            if thread.waiting is None:
                ready.append(thread)
            else:
                point = thread.waiting[0]
                groups.setdefault((point, point[0] == "warp" and thread.rank // WARP), []).append(
                    thread
                )
        for (point, warp), group in groups.items():
            if point[0] == "warp":
                lanes = threads[warp * WARP : (warp + 1) * WARP]
                expected = sum(point[1] >> lane & 1 and not t.dead for lane, t in enumerate(lanes))
            else:
                expected = len(alive)
            if len(group) == expected:
                size = WARP if point[0] == "warp" else len(threads)
                values = {thread.rank % size: thread.waiting[1] for thread in group}
                for thread in group:
                    thread.reply = values
                ready += group
        return ready

    def _meet(self, point, value):
        thread = getcurrent()
        thread.waiting = (point, value)
        return thread.parent.switch()

    def _in_block(self, value):
        caller = sys._getframe(2)
        return self._meet(("block", caller.f_code.co_name, caller.f_lineno), value).values()

    def _in_warp(self, name, mask, value):
        mask = int(mask) & 0xFFFFFFFF
        assert mask >> self.laneid & 1, f"lane {self.laneid} is not in the mask of {name}"
        return self._meet(("warp", mask, name), value)

    def _shared_array(self, shape, dtype, **_):
        caller = sys._getframe(1)
        site = (caller.f_code, caller.f_lasti)
        if site not in self._shared:
            self._shared[site] = garbage(shape, dtype).view(Memory)
            assert sum(x.nbytes for x in self._shared.values()) <= SHARED_BYTES
        return self._shared[site]

    def _atomic(self, update):
        def atomic(array, index, *operands):
            if self._random.random() < 0.5:
                getcurrent().parent.switch()
            values = [
                np.uint64(x % 2**64) if type(x) is int and array.dtype.kind in "iu" else x
                for x in operands
            ]
            values = [np.asarray(x).astype(array.dtype)[()] for x in values]
            return self._view.atomically(array, index, lambda old: update(old, *values))

        return atomic

    def _shuffle(self, name, mask, value, lane):
        values = self._in_warp(name, mask, value)
        if not 0 <= lane < WARP:
            return value
        return values[lane] if lane in values else garbage((), np.asarray(value).dtype)[()]

    def shfl_sync(self, mask, value, lane):
        return self._shuffle("shfl", mask, value, int(lane) % WARP)

    def shfl_up_sync(self, mask, value, delta):
        return self._shuffle("shfl_up", mask, value, self.laneid - int(delta))

    def shfl_down_sync(self, mask, value, delta):
        return self._shuffle("shfl_down", mask, value, self.laneid + int(delta))

    def shfl_xor_sync(self, mask, value, bits):
        return self._shuffle("shfl_xor", mask, value, self.laneid ^ int(bits))

    def ballot_sync(self, mask, predicate):
        votes = self._in_warp("ballot", mask, predicate)
        return np.uint32(sum(1 << lane for lane, vote in votes.items() if vote))

    def any_sync(self, mask, predicate):
        return any(self._in_warp("any", mask, predicate).values())

    def all_sync(self, mask, predicate):
        return all(self._in_warp("all", mask, predicate).values())

    def match_any_sync(self, mask, value):
        values = self._in_warp("match_any", mask, value)
        return np.uint32(sum(1 << lane for lane, other in values.items() if other == value))

    def syncwarp(self, mask=0xFFFFFFFF):
        self._in_warp("syncwarp", mask, None)

    def syncthreads(self):
        self._in_block(None)

    def syncthreads_count(self, predicate):
        return sum(map(bool, self._in_block(predicate)))

    def syncthreads_or(self, predicate):
        return int(any(self._in_block(predicate)))

    def syncthreads_and(self, predicate):
        return int(all(self._in_block(predicate)))

    def threadfence(self):
        self._view.exchange()

    def lanemask_lt(self):
        return np.uint32((1 << self.laneid) - 1)

    @staticmethod
    def popc(word):
        return _unsigned(word).bit_count()

    @staticmethod
    def ffs(word):
        return (_unsigned(word) & -_unsigned(word)).bit_length()

    @staticmethod
    def clz(word):
        return 8 * word.itemsize - _unsigned(word).bit_length()

    @contextlib.contextmanager
    def standing_in_for(self, placeholder):
        """Give the `cuda` that kernels import this simulator's attributes."""
        original = type(placeholder)
        forward = {"__getattr__": lambda _, name: getattr(self, name)}
        placeholder.__class__ = type("Simulated", (original,), forward)
        try:
            yield
        finally:
            placeholder.__class__ = original
