"""Plans on the CPU: an op's kernel calls for one signature, replayed in one compiled call.

They are found as on a GPU (see `sketch`), and run the same kernels on the same ranges of work.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from itertools import starmap
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy import empty, ndarray

from jitops._core import tree
from jitops._core.arrays.kinds import BFLOAT16, PLAIN_DTYPES, Array, like_numpy
from jitops._core.calls import widening
from jitops._core.calls.sketch import (
    Address,
    CheckFailed,
    Launch,
    Pending,
    Recording,
    Sketch,
    Step,
    Unrecordable,
    place_buffers,
)
from jitops._core.devices import CPU
from jitops._core.jit import crew, threads
from jitops._core.jit.compile import Kernel, kernel
from jitops._core.jit.entries import entry_of
from jitops._core.jit.signatures import spread
from jitops._core.jit.threads import get_num_threads, run_ranges

OFTEN = 8  # calls of one signature before it is recorded, which costs as much as some twenty
_MOST_SIGNATURES = 512  # for one op
# Bytes, beyond the float32 copies that an ordinary call makes: a plan holds all its temporaries.
_MOST_SCRATCH = 1 << 24
_BYTE = np.dtype(np.uint8)


@kernel
def _fill(lo: int, hi: int, out: Any, bits: Any) -> None:
    for i in range(lo, hi):
        out[np.uint64(i)] = bits


@kernel
def _copy(lo: int, hi: int, out: Any, source: Any) -> None:
    for i in range(lo, hi):
        out[np.uint64(i)] = source[np.uint64(i)]


@kernel
def _is_set(lo: int, hi: int, flag: Any) -> bool:
    return bool(flag[0])


@like_numpy
class HostSketch(Sketch):
    """A NumPy array in a recording."""

    def _bits(self) -> Any:
        return self.ravel().view(f"u{self.itemsize}")

    def copy(self) -> Any:
        out: Any = self.recording.empty(self.shape, self.dtype)
        run_ranges(_copy, self.size, self.size // 2, out._bits(), self._bits())
        return out

    def fill(self, value: Any) -> None:
        bits = self.dtype.type(value).view(f"u{self.itemsize}")
        run_ranges(_fill, self.size, self.size // 4, self._bits(), bits)

    def expect_zero(self) -> None:
        run_ranges(_is_set, 1, 1, self.ravel())

    def read_for(self, finish: Callable[..., Any], arrays: Sequence[Sketch]) -> Pending:
        return Pending(lambda *made: finish(*made[:-1], made[-1].tolist()), [*arrays, self])


class HostRecording(Recording):
    sketch, diverted = HostSketch, threads.diverted

    def __init__(self) -> None:
        self.device, self.sizes, self.steps, self.conversions = SimpleNamespace(id=CPU), [], [], []
        self.constants: dict[int, ndarray[Any, Any]] = {}

    def constant(self, table: ndarray[Any, Any]) -> ndarray[Any, Any]:
        """Let kernels read a real array that never changes. The plan keeps it alive."""
        return self.constants.setdefault(id(table), table)

    def _note_launch(self, function: Any, n: int, work: int, args: Any) -> None:  # type: ignore[override]
        def build(args: Any) -> Step:
            numbers: list[Any] = []
            signature = spread(args, numbers, lambda x: x.ctypes.data * bool(x.size))
            if (entry := entry_of(function, signature)) is None:
                raise Unrecordable
            return Step((entry, n, work // threads.PLANNED_GRAIN), numbers)

        if not (crew.AVAILABLE and type(function) is Kernel):
            raise Unrecordable
        # At once, or the op would go on to read what the kernel has not written there.
        real = {id(x) for x in tree.leaves(args) if isinstance(x, ndarray) and x.size}
        if real - self.constants.keys():
            raise Unrecordable
        self.steps.append(Launch(function, args, build))


class HostPlan:
    """Like `replay.Plan`. Without a `kind`, its addresses are the ``id`` of NumPy arrays."""

    def __init__(
        self,
        recording: HostRecording,
        steps: Sequence[Step],
        given: Sequence[int],
        outputs: Sequence[Any],
        kind: Any,
    ) -> None:
        places, scratch = place_buffers(recording, steps, given, outputs)
        if scratch > _MOST_SCRATCH + sum(wide.nbytes for *_, wide, _ in recording.conversions):
            raise Unrecordable
        self._constants = recording.constants
        self._layouts: list[Any] = [(x.shape, x.dtype) for x in outputs]
        self._new: Any = empty
        if not all(x.flags.c_contiguous for x in outputs):
            self._new, self._layouts = (
                ndarray,
                [(x.shape, x.dtype, None, 0, x.strides) for x in outputs],
            )
        self._layouts += [(scratch, _BYTE)] * bool(scratch)
        self._count, self._wrap = len(outputs), kind and kind.from_numpy
        if any(x.dtype == BFLOAT16 for x in outputs):
            self._wrap = kind.from_any
        self._pack = struct.Struct(f"{len(given) + len(self._layouts)}q").pack
        self._threads, records = 1, []
        for (entry, n, parts), numbers in steps:
            patches = []
            for number, word in entry.places:
                if type(x := numbers[number]) is Address:
                    which, offset = places[x.buffer]
                    patches.append(
                        (word, which, not kind or which >= len(given), offset + x.offset)
                    )
            words = entry.packer.pack(*[0 if type(x) is Address else x for x in numbers])
            records.append(crew.step_of(entry, n, parts, words, patches))
            self._threads = max(self._threads, min(n, parts, get_num_threads()))
        self._steps = b"".join(records) + crew.END

    def run(self, addresses: Any) -> list[Array]:
        """The outputs. It may raise `CheckFailed`."""
        made = [*starmap(self._new, self._layouts)]
        if crew.run_steps(self._steps, self._pack(*addresses, *map(id, made)), self._threads):
            raise CheckFailed  # or a kernel has raised, as it will again in the ordinary call
        del made[self._count :]
        return [*map(self._wrap, made)] if self._wrap else made


class NumPyPlans(dict[Any, Any]):
    """An op's replays on NumPy arrays, by the keys that its wrapper makes; None where it has none.

    A replay, like `missing`, takes the key and all the arguments. It gives the result, or None.
    """

    def __init__(self, body: Callable[[tuple[Any, ...]], Any], is_direct: bool) -> None:
        self._body, self._is_direct = body, is_direct
        self._calls: dict[int, int] = {}  # by the key's hash, so that no argument is kept alive

    def missing(self, key: Any, *values: Any) -> Any:
        counts, code = self._calls, hash(key)
        counts[code] = calls = counts.get(code, 0) + 1
        if calls < OFTEN:
            if len(counts) > _MOST_SIGNATURES:
                self.clear()
        elif not all(map(_can_be_keyed, values)) or ... in key:
            counts[code] = -100 * OFTEN
        else:
            try:
                self[key] = self._recorded(values)
            except Exception:  # if it is the caller's error, the ordinary call raises it again
                self[key] = None
        return None

    def clear(self) -> None:
        super().clear()
        self._calls.clear()

    def _recorded(self, values: tuple[Any, ...]) -> Any:
        with HostRecording() as recording:
            inputs = [recording.given(*_layout(x)) for x in (None, *values)]
            pairs = zip(inputs[1:], values, strict=True)
            given = [widening.argument(new) if type(x) is ndarray else x for new, x in pairs]
            result = self._body(tuple(given))
            finish, outputs = widening.results(result)
        (steps,) = widening.settled(recording, outputs, recording.steps)
        widening.require_gain(recording, steps, self._is_direct)
        run = HostPlan(recording, steps, range(len(inputs)), outputs, None).run

        def replay(*values: Any) -> Any:
            try:
                made = run(map(id, values))
            except CheckFailed:  # perhaps as every call will
                self.pop(values[0], None)
                self._calls[hash(values[0])] = -100 * OFTEN
                return None
            return finish(*made) if finish else made[0]

        return replay


def _layout(x: Any) -> tuple[Any, Any, Any]:
    if type(x) is not ndarray:
        return _BYTE, (), ()
    if not x.flags.aligned:
        raise Unrecordable
    return x.dtype, x.shape, x.strides


def _can_be_keyed(x: Any) -> bool:
    if type(x) is tuple:
        return all(type(item) is int for item in x)
    if type(x) is ndarray:
        return x.dtype in PLAIN_DTYPES or x.dtype == np.float16
    return x is None or type(x) in (bool, int, float, str)
