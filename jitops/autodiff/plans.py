"""Replays an op and its gradient, for tensors that need one and for Variables on a GPU.

The tape runs once, on sketches. After that each pass is a plan, and the whole call is one node of
the tape or of torch's graph. A gradient that is differentiated again goes the ordinary way.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

from jitops._core.arrays.kinds import (
    CUPY,
    HOST_TORCH,
    TORCH,
    Array,
    detach,
    is_recorded,
)
from jitops._core.calls import widening
from jitops._core.calls.boundary import Widened
from jitops._core.calls.replay import (
    Body,
    Call,
    Plans,
    Replay,
    with_arrays,
)
from jitops._core.calls.sketch import CheckFailed, Unrecordable, buffer_of, buffers_in
from jitops._core.tracers import in_dual_level, torch_transform
from jitops.autodiff.primitive import Primitive
from jitops.autodiff.tape import Probe, backpropagate, reachable
from jitops.autodiff.torch_bridge import Versions, has_hooks
from jitops.autodiff.transforms import vjp
from jitops.autodiff.variable import source_of, traced


class _Passes:
    """The forward and backward plans of one signature."""

    def __init__(self, body: Body, call: Call, values: tuple[Any, ...]) -> None:
        self._body, self._values = body, with_arrays(values, itertools.repeat(...))
        self._kind = kind = call.kind
        leaves = [Probe() if watched else None for watched in call.watched()]
        new_recording, new_plan = call.tools()
        with new_recording() as recording:
            inputs = call.sketches(recording)
            pairs = zip(map(widening.widened, inputs), leaves, strict=True)
            wide = [traced(x, (leaf, 0)) if leaf else x for x, leaf in pairs]
            result = self.ordinary([*map(widening.argument, inputs, wide)])
            self.several = type(result) is tuple
            results = result if self.several else (result,)
            ends = [source_of(y.array if type(y) is Widened else y) for y in results]
            sources, outputs = [*filter(None, ends)], [*map(widening.result, results)]
            calls, _ = reachable([node for node, _ in sources], targets := {*filter(None, leaves)})
            if len(sources) < len(outputs):
                raise Unrecordable
            forward, recording.steps, made = recording.steps, [], len(recording.sizes)
            seeds = [recording.given(y.dtype, y.shape, y.strides) for y in outputs]
            starts = zip(sources, [*map(widening.widened, seeds)], strict=True)
            if not (found := backpropagate(starts, calls, targets)):
                raise Unrecordable
            reached = zip(leaves, inputs, strict=True)
            gradients = [widening.narrowed(found[at], x) for at, x in reached if at in found]
        there, back = widening.settled(recording, outputs + gradients, forward, recording.steps)
        widening.require_gain(recording, there, call.is_direct)
        self.outputs, self._seeds = len(outputs), [*map(kind.layout_for, seeds)]
        self.has_gradient = [leaf in found for leaf in leaves]
        read, own = buffers_in(back), {*map(buffer_of, inputs + outputs)}
        self.is_read = [buffer_of(y) in read for y in outputs]
        kept = [recording.whole(buffer) for buffer in sorted(read - own) if buffer < made]
        self._forward = new_plan(recording, there, range(len(inputs)), outputs + kept, kind)
        given = [*inputs, *kept, *itertools.compress(outputs, self.is_read), *seeds]
        self._used = [buffer_of(x) in read for x in given]
        self._backward = new_plan(recording, back, [*map(buffer_of, given)], gradients, kind)

    def ordinary(self, arrays: Sequence[Array]) -> Any:
        return self._body(with_arrays(self._values, arrays))

    def forward(self, addresses: list[int]) -> list[Array]:
        """The op's results, then what else the backward pass reads."""
        return self._forward.run(addresses)

    def backward(self, saved: Sequence[Array], seeds: Sequence[Array]) -> list[Array] | None:
        """`saved` is the arguments, what `forward` gave after the results, and the results read."""
        seeds = [*map(self._kind.laid_out, seeds, self._seeds)]
        try:
            given, address = zip((*saved, *seeds), self._used, strict=True), self._kind.address
            return self.by_argument(self._backward.run([used and address(x) for x, used in given]))
        except CheckFailed:
            return None

    def by_argument(self, gradients: Sequence[Array]) -> list[Array]:
        supply = iter(gradients)
        return [next(supply) if has else None for has in self.has_gradient]


def _for_variables(name: str, body: Body, call: Call, values: tuple[Any, ...]) -> Replay:
    passes = _Passes(body, call, values)

    def forward(*arrays: Array) -> tuple[Array, ...]:
        return tuple(passes.forward([x.data.ptr for x in arrays]))

    forward.__name__ = name
    step, count = Primitive(forward), passes.outputs
    step._reads = lambda args, out: (args, *itertools.compress(out, passes.is_read))

    @step.defvjp_joint
    def gradients(needed: Any, g: Any, out: Any, *arrays: Array) -> Any:
        if not is_recorded(*g, *arrays):
            read = itertools.compress(out, passes.is_read)
            if found := passes.backward((*arrays, *out[count:], *read), g[:count]):
                return found

        def ordinary(*varied: Array) -> Any:
            given = zip(arrays, passes.by_argument(varied), strict=True)
            return passes.ordinary([x if new is None else new for x, new in given])

        _, pull_back = vjp(ordinary, *itertools.compress(arrays, passes.has_gradient))
        return passes.by_argument(pull_back(g[:count] if passes.several else g[0]))

    def replay(call: Call) -> Any:
        pairs = zip(call.arrays, passes.has_gradient, strict=True)
        made = step(*[x if has else detach(x) for x, has in pairs])
        return made[:count] if passes.several else made[0]

    return replay


def _for_tensors(name: str, body: Body, call: Call, values: tuple[Any, ...]) -> Replay:
    passes, is_from_first = _Passes(body, call, values), call.is_large()
    stride = sys.modules["torch"].Tensor.stride

    def replay(call: Call) -> Any:
        # Torch refuses to save an inference tensor. Its checkpoints run an op twice, and expect it
        # to save the same tensors, though a plan may have been made in between.
        if any(x.is_inference() for x in call.arrays):
            return None
        if (hooked := has_hooks()) and not is_from_first:
            return None
        describe = _layout if hooked else stride
        outputs = _function().apply((passes, call.addresses, describe), *call.arrays)
        return outputs if passes.several else outputs[0]

    return replay


def _layout(x: Array) -> Any:
    """All that a hook might change in a tensor that it gives back."""
    return x.stride(), x.shape, x.dtype, x.device, x.is_neg()


def _recomputed(passes: _Passes, saved: Sequence[Array], seeds: Sequence[Array]) -> list[Array]:
    torch = sys.modules["torch"]
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that an argument that was computed from another is not counted twice.
        inputs = [x.view_as(x) for x in saved]
        wanted = [x.requires_grad_() for x in itertools.compress(inputs, passes.has_gradient)]
        result = passes.ordinary(inputs)
    return passes.by_argument(torch.autograd.grad(result, wanted, seeds, create_graph=again))


@functools.cache
def _function() -> Any:
    torch = sys.modules["torch"]

    class JitopsPlan(torch.autograd.Function):  # type: ignore[name-defined]
        @staticmethod
        def forward(ctx: Any, how: Any, *tensors: Array) -> tuple[Array, ...]:
            passes, addresses, describe = how
            made = passes.forward(addresses)
            read = [*itertools.compress(made, passes.is_read)]
            # A result's `data` has a version of its own, so the result may still be changed.
            saved = *tensors, *made[passes.outputs :], *[y.data for y in read]
            ctx.save_for_backward(*saved)
            ctx.how = passes, Versions(read), describe, [*map(describe, saved)]
            return tuple(made[: passes.outputs])

        @staticmethod
        def backward(ctx: Any, *seeds: Array) -> tuple[Array, ...]:
            saved, found = ctx.saved_tensors, None  # raises if one has changed or has been freed
            passes, read, describe, layouts = ctx.how
            inputs = saved[: len(passes.has_gradient)]
            if not (
                torch.is_grad_enabled() or in_dual_level() or read.changed() or torch_transform()
            ):
                if layouts == [*map(describe, saved)]:  # one's `data` may be another
                    found = passes.backward(saved, seeds)
            return None, *(found or _recomputed(passes, inputs, seeds))

    return JitopsPlan


Plans.with_gradient |= {CUPY: _for_variables, TORCH: _for_tensors, HOST_TORCH: _for_tensors}
