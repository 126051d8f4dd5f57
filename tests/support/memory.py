"""Global memory as a simulated block sees it: as late as a GPU is allowed to show it.

A block works on a private copy. Its stores leave that copy, and other blocks' stores arrive in it,
only at a fence or at the end of the launch. Atomics act on the real memory. One thread's fence
counts for its whole block, which is kinder than a GPU.
"""

import functools

import numpy as np

from jitops._core import tree
from tests.support.fake_cupy import aligned_like, at_address


class Memory(np.ndarray):
    """An array as a kernel sees it. Numba would wrap a negative index, but none is ever meant."""

    def __getitem__(self, key):
        return np.ndarray.__getitem__(self, _checked(key))

    def __setitem__(self, key, value):
        if type(value) is int and self.dtype.kind in "iu":
            value = np.uint64(value % 2**64)  # a store truncates
        if isinstance(value, np.generic):
            value = value.astype(self.dtype)
        np.ndarray.__setitem__(self, _checked(key), value)


class Float16s(Memory):
    """What a kernel's Python sees in place of `coded.CodedArray`. It holds the bits."""

    dtype = np.dtype(np.float32)
    widen = staticmethod(lambda bits: np.float32(bits.view(np.float16)))
    narrow = staticmethod(lambda value: np.float16(value).view(np.uint16))

    def __getitem__(self, key):
        found = super().__getitem__(key)
        return found if type(key) is slice else self.widen(found)

    def __setitem__(self, key, value):
        np.ndarray.__setitem__(self, _checked(key), self.narrow(np.float32(value)))


class BFloat16s(Float16s):
    widen = staticmethod(lambda bits: np.uint32(int(bits) << 16).view(np.float32))
    narrow = staticmethod(
        lambda value: 0x7FC0 if np.isnan(value) else round(int(value.view(np.uint32)) / 65536)
    )


@functools.cache
def _coded(label):
    """The class for a dtype of `coded.dtype_for`."""
    stored, _, wide, _ = label.split("_")
    if stored in ("float16", "bfloat16"):
        return Float16s if stored == "float16" else BFloat16s
    widen = staticmethod(lambda bits: (bits != 0 if stored == "bool" else bits).astype(wide))
    return type(stored, (Float16s,), {"dtype": np.dtype(wide), "widen": widen, "narrow": None})


def _checked(key):
    for part in key if type(key) is tuple else (key,):
        if type(part) is not slice and part < 0:
            raise IndexError(f"negative index {key} in a kernel")
    return key


def _regions(args):
    """The bytes of the arrays among `args`. Those that overlap are one region."""
    arrays = [x for x in tree.leaves(args) if isinstance(x, np.ndarray) and x.size]
    spans = []
    for start, end in sorted((x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays):
        if spans and start < spans[-1][1]:
            start, end = spans[-1][0], max(end, spans[-1][1])
            spans.pop()
        spans.append((start, end))
    return [at_address(start, (end - start,), np.uint8) for start, end in spans]


class View:
    """One block's copy of the arrays of a launch, in `args`. Unless `private`, the real ones."""

    def __init__(self, args, private):
        regions = _regions(args) if private else []
        self._copies = [(real, aligned_like(real), real.copy()) for real in regions]
        self.args = tree.map_leaves(self._own, args)

    def _find(self, address, side):
        for copies in self._copies:
            if 0 <= (at := address - copies[side].ctypes.data) < copies[side].size:
                return copies, at
        return None, 0

    def _own(self, x):
        if not isinstance(x, np.ndarray):
            return x
        copies, at = self._find(x.ctypes.data, 0)
        if copies and x.size:
            x = copies[1][at : at + x.nbytes].view(x.dtype).reshape(x.shape)
        if x.dtype.names:
            return x.view(x.dtype[0]).view(_coded(*x.dtype.names))
        return x.view(Memory)

    def exchange(self, copies=None):
        for real, mine, before in copies or self._copies:
            np.copyto(real, mine, where=mine != before)
            mine[:] = before[:] = real

    def unpublished(self):
        """Where the block has changed each region since its last fence, and to what."""
        changed = [np.flatnonzero(mine != before) for _, mine, before in self._copies]
        return [
            (real, at, mine[at]) for (real, mine, _), at in zip(self._copies, changed, strict=True)
        ]

    def atomically(self, array, index, update):
        """Replace an element by ``update(element)``, and return what it was."""
        array[index]  # checks the bounds
        steps = zip(index if type(index) is tuple else (index,), array.strides, strict=True)
        copies, at = self._find(array.ctypes.data + sum(int(i) * n for i, n in steps), 1)
        element = [[each[at : at + array.itemsize] for each in copies]] if copies else []
        if element:
            self.exchange(element)
        old = array[index]
        array[index] = update(old)
        if element:
            self.exchange(element)
        return old
