"""Plans: what an op does for one signature, recorded once and then replayed.

A signature is the kind, dtype and layout of each array, and the value of each option. Replaying
skips the op's checks and choices, and makes no array but the results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from jitops._core import devices, tree
from jitops._core.arrays.kinds import (
    CUPY,
    HOST_TORCH,
    NUMPY,
    PLANNED_KINDS,
    TORCH,
    TRACED,
    Array,
    Kind,
    Replayed,
    detach,
    device_of,
    is_new,
    kind_of,
)
from jitops._core.arrays.unwidened import is_half, is_large
from jitops._core.calls import host_plans, widening
from jitops._core.calls.sketch import (
    Address,
    CheckFailed,
    Recording,
    Sketch,
    Step,
    Unrecordable,
    place_buffers,
)
from jitops._core.jit.threads import get_num_threads
from jitops._core.tracers import in_dual_level

_LITERALS = frozenset({type(None), bool, int, str})
_MOST_PLANS = 512  # for one op


class Call:
    """The signature of a call, as `key`, and the arrays in it with their addresses."""

    __slots__ = ("addresses", "arrays", "is_direct", "key", "kind")

    def __init__(self, is_direct: bool) -> None:
        self.is_direct = is_direct  # whether the op needs no plan to read half precision
        self.key: list[Any] = []
        self.arrays: list[Array] = []
        self.addresses: list[int] = []
        self.kind: Any = None

    def read(self, values: Sequence[Any], kinds: dict[type, Replayed]) -> bool:
        """Take in `values`; say whether they are only options, and arrays of one of `kinds`."""
        key = self.key
        for value in values:
            key.append(cls := type(value))
            if cls in _LITERALS:
                key.append(value)
            elif cls is float:
                key.append(value.hex())  # 0.0 and -0.0 are equal, and NaN is not
            elif cls is tuple and self.read(value, kinds):
                key.append(len(value))
            elif kind := kinds.get(cls) or (is_new(value) and kinds.get(cls)):
                found, results = kind.locate(value), CUPY if kind is TRACED else kind
                if found is None or (self.kind or results) is not results:
                    return False
                self.kind = results
                self.arrays.append(value)
                self.addresses.append(found[0])
                key.append(found[1])
            else:
                return False
        return True

    def watched(self) -> list[bool]:
        """Whether each array is being differentiated."""
        return [(kind_of(x) or NUMPY).needs_grad(x) for x in self.arrays]

    def is_large(self) -> bool:
        """Whether it has much half precision, which only a plan can write directly."""
        return any(is_half(x) or is_large(detach(x)) for x in self.arrays)

    def tools(self) -> tuple[type[Recording], Any]:
        """The classes of its recording and of its plans."""
        if self.kind.on_host:
            return host_plans.HostRecording, host_plans.HostPlan
        return Recording, Plan

    def sketches(self, recording: Recording) -> list[Sketch]:
        if any(device_of(x) != recording.device.id for x in self.arrays):
            raise Unrecordable
        return [recording.given(*self.kind.layout_of(detach(x))) for x in self.arrays]


class Plan:
    """Recorded `steps`, ready to run on the `given` buffers.

    The `outputs` become arrays of `kind`, and all other buffers parts of one scratch. A step that
    returns numbers adds them to the outputs.
    """

    def __init__(
        self,
        recording: Recording,
        steps: Sequence[Step],
        given: Sequence[int],
        outputs: Sequence[Any],
        kind: Replayed,
    ) -> None:
        places, self._scratch = place_buffers(recording, steps, given, outputs)
        self._kind, self._device = kind, recording.device.id
        self._layouts = [kind.layout_for(x) for x in outputs]
        self._steps = [
            (
                run,
                numbers,
                [
                    (position, places[x.buffer][0], places[x.buffer][1] + x.offset)
                    for position, x in enumerate(numbers)
                    if type(x) is Address
                ],
            )
            for run, numbers in steps
        ]

    def run(self, addresses: list[int]) -> list[Array]:
        """The outputs. It extends `addresses`, and may raise `CheckFailed`."""
        kind, outputs = self._kind, []
        for layout in self._layouts:
            array, address = kind.allocate(layout)
            outputs.append(array)
            addresses.append(address)
        if self._scratch:  # freed on return: the allocators order its reuse on the stream
            _owner, address = kind.reserve(self._scratch, self._device)
            addresses.append(address)
        stream = kind.current_stream(self._device)
        for run, numbers, pointers in self._steps:
            numbers = numbers.copy()
            for position, which, offset in pointers:
                numbers[position] = addresses[which] + offset
            if words := run(stream, numbers):
                outputs.append(words)
        return outputs


Body = Callable[[tuple[Any, ...]], Any]
"""An op, given all its arguments in one tuple."""
Replay = Callable[[Call], Any]
"""Gives the op's result for a call of the recorded signature, or None if it cannot."""


def with_arrays(values: tuple[Any, ...], arrays: Iterable[Any]) -> tuple[Any, ...]:
    """`values` with the next of `arrays` in place of each array or `...`."""
    supply = iter(arrays)
    return tree.map_leaves(lambda x: next(supply) if x is ... or kind_of(x) else x, values)


def _record(name: str, body: Body, call: Call, values: tuple[Any, ...]) -> Replay:
    new_recording, new_plan = call.tools()
    with new_recording() as recording:
        result = body(with_arrays(values, [*map(widening.argument, call.sketches(recording))]))
        finish, outputs = widening.results(result)
    (steps,) = widening.settled(recording, outputs, recording.steps)
    widening.require_gain(recording, steps, call.is_direct)
    plan = new_plan(recording, steps, range(len(call.arrays)), outputs, call.kind)
    if finish is None:
        return lambda call: plan.run(call.addresses)[0]
    return lambda call: finish(*plan.run(call.addresses))


class Plans:
    """The plans of one op."""

    # Filled by `autodiff`: for each kind, what records a call that is being differentiated.
    with_gradient: ClassVar[dict[Kind, Callable[[str, Body, Call, tuple[Any, ...]], Replay]]] = {}

    def __init__(self, name: str, body: Body, is_direct: bool) -> None:
        self._name, self._body, self._is_direct = name, body, is_direct
        self._replays: dict[tuple[Any, ...], Any] = {}

    def run(self, values: tuple[Any, ...], kinds: dict[type, Replayed] = PLANNED_KINDS) -> Any:
        """The op's result, or None if the call has to go the ordinary way.

        A signature is recorded when it has come again, which that of a ragged batch may never.
        """
        call = Call(self._is_direct)
        if not call.read(values, kinds) or call.kind is None:
            return None
        if call.kind is TORCH:
            if in_dual_level():
                return None
            if TORCH.device(call.arrays[0]) == devices.CPU:
                call.kind = HOST_TORCH
        if call.kind.on_host:
            key, often = (get_num_threads(), *call.key), host_plans.OFTEN
        else:
            key, often = (devices.current_device(), *call.key), 2
        if type(replay := self._replays.get(key, 0)) is int:  # the calls so far
            if len(self._replays) >= _MOST_PLANS:
                self._replays.clear()
            if replay + 1 < often and (replay or not call.is_large()):
                self._replays[key] = replay + 1
                return None
            try:
                record = Plans.with_gradient[call.kind] if any(call.watched()) else _record
                replay = record(self._name, self._body, call, values)
            except Exception:  # if it is the caller's error, the ordinary call raises it again
                replay = None
            self._replays[key] = replay
        try:
            return replay and replay(call)
        except CheckFailed:
            if call.kind.on_host and not call.is_large():  # perhaps as every call will
                self._replays[key] = -100 * often
            return None
