"""Half precision in a recording. An op's body sees float32, converted on its way in and out.

A conversion and its copy are then left out if all the kernels concerned can do it as they go.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from jitops._core import tree
from jitops._core.arrays import unwidened
from jitops._core.arrays.kinds import BFLOAT16, ON_HOST, detach
from jitops._core.arrays.layout import is_permuted_dense
from jitops._core.calls.boundary import Widened
from jitops._core.calls.sketch import (
    Address,
    Launch,
    Pending,
    Recording,
    Sketch,
    Step,
    Unrecordable,
    buffer_of,
    buffers_in,
)
from jitops._core.jit import coded
from jitops._core.loops.elementwise import map_rule
from jitops._core.rules.scalar import itself

NAMES = {np.dtype(np.float16): "float16", BFLOAT16: "bfloat16"}


def _converted(x: Sketch, dtype: Any, name: str) -> Sketch:
    """`x` in `dtype`. One of the two is float32, and the other is called `name`."""
    if not (isinstance(x, Sketch) and x.size and is_permuted_dense(x)):
        raise Unrecordable
    if type(x) in ON_HOST and name == "float16" and not coded.cpu_converts():
        raise Unrecordable
    narrows, recording = x.dtype == np.float32, x.recording
    label = coded.dtype_for(name, "written" if narrows else "read")
    flat = x._view((x.size,), (x.itemsize,), None if narrows else label)
    out = map_rule(itself, flat.shape, label if narrows else dtype, flat)
    if not narrows or recording.sizes[buffer_of(x)] == x.nbytes:
        pair = (flat, out) if narrows else (out, flat)
        recording.conversions.append((recording.steps[-1], name, *pair))
    strides = tuple(stride // x.itemsize * out.itemsize for stride in x.strides)
    return out._view(x.shape, strides, np.dtype(dtype))


def widened(x: Sketch) -> Sketch:
    """`x`, or its values in float32 if it has half precision."""
    return _converted(x, np.float32, NAMES[x.dtype]) if x.dtype in NAMES else x


def narrowed(x: Sketch, like: Sketch) -> Sketch:
    """A float32 `x` in the precision of `like`, if that is half."""
    return _converted(x, like.dtype, NAMES[like.dtype]) if like.dtype in NAMES else x


def argument(given: Sketch, wide: Any = None) -> Any:
    """What an op is called with. `wide` is `widened` of `given`, or a Variable of that."""
    wide = widened(given) if wide is None else wide
    return Widened(wide, NAMES[given.dtype], given) if given.dtype in NAMES else wide


def result(y: Any) -> Any:
    """The array that the caller gets for one of an op's results."""
    return narrowed(detach(y.array), y.given) if type(y) is Widened else detach(y)


def results(y: Any) -> tuple[Callable[..., Any] | None, Sequence[Any]]:
    """What makes an op's result `y` from a plan's outputs, unless it is the only one; and those."""
    if type(y) is Pending:
        return y.finish, y.arrays
    return (lambda *x: x, [*map(result, y)]) if type(y) is tuple else (None, [result(y)])


def is_widened(x: Any) -> bool:
    """Whether `x` is a sketch of a large argument of half precision.

    Its call is replayed from the first, so it may go another way than the ordinary call would.
    """
    conversions = (
        x.recording.conversions if isinstance(x, Sketch) and x.size >= unwidened.LARGE else ()
    )
    return any(buffer_of(wide) == buffer_of(x) for *_, wide, _ in conversions)


def require_gain(recording: Recording, steps: Sequence[Step], is_direct: bool) -> None:
    """Refuse settled `steps` that widen a large argument which the ordinary call reads directly."""
    used = buffers_in(steps)
    if is_direct and any(
        buffer_of(wide) in used
        and recording.sizes[buffer_of(half)] < 0
        and half.size >= unwidened.LARGE
        for *_, wide, half in recording.conversions
    ):
        raise Unrecordable


def _sketches(step: Launch) -> list[Sketch]:
    return [x for x in tree.leaves(step.args) if isinstance(x, Sketch)]


def _converts(step: Launch | Step, buffer: int, side: str) -> bool:
    return (
        isinstance(step, Launch)
        and side in getattr(step.kernel, "takes_coded", ())
        and all(
            x.ndim == 1 and x.dtype == np.float32 for x in _sketches(step) if buffer_of(x) == buffer
        )
    )


def settled(
    recording: Recording, outputs: Sequence[Any], *passes: Sequence[Launch | Step]
) -> list[list[Step]]:
    """The steps of each pass, compiled, without the conversions that are not needed."""
    users: dict[int, list[Launch | Step]] = collections.defaultdict(list)
    for step in (step for steps in passes for step in steps):
        if isinstance(step, Launch):
            addresses = [x.data.ptr for x in _sketches(step)]
        else:
            addresses = [x for x in step.numbers if type(x) is Address]
        for buffer in {x.buffer for x in addresses}:
            users[buffer].append(step)

    kept = {buffer_of(y) for y in outputs if isinstance(y, Sketch)}
    worth = any(
        x.size >= unwidened.LARGE or type(x) not in ON_HOST for *_, x, _ in recording.conversions
    )
    in_place_of: dict[int, Sketch] = {}
    dropped = set()
    for conversion, name, wide, half in recording.conversions:
        buffer = buffer_of(wide)
        others = [step for step in users[buffer] if step is not conversion]
        is_result = recording.sizes[buffer_of(half)] >= 0
        if buffer in kept or buffer in in_place_of or (is_result and not others):
            continue
        sides = chain(["result"], repeat("again")) if is_result else repeat("argument")
        if all(
            worth and _converts(step, buffer, side)
            for step, side in zip(others, sides, strict=False)
        ):
            use = others[0].kernel.takes_coded["result"] if is_result else "read"  # type: ignore[union-attr]
            in_place_of[buffer] = half.view(coded.dtype_for(name, use))
            dropped.add(id(conversion))

    def direct(x: Any) -> Any:
        if not isinstance(x, Sketch) or (half := in_place_of.get(buffer_of(x))) is None:
            return x
        return half._view(x.shape, (2,), None, x.data.ptr.offset // 2)

    return [
        [
            step.build(tree.map_leaves(direct, step.args)) if isinstance(step, Launch) else step
            for step in steps
            if id(step) not in dropped
        ]
        for steps in passes
    ]
