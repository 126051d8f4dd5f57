"""Gives torch tensors a ``grad_fn`` that runs the tape.

An op is recorded on Variables as usual, and the whole recording becomes one node of torch's graph.
With ``create_graph=True`` the backward pass is recorded and attached in the same way.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

from jitops._core import tree
from jitops._core.arrays.kinds import TORCH, Array, detach, is_native
from jitops._core.calls.boundary import Boundary
from jitops.autodiff.tape import Leaf, backpropagate, reachable, replay, unshared
from jitops.autodiff.variable import Variable, recording, setting, source_of, traced


class Bridge:
    """The tensors that one call differentiates, and the leaves that stand for them."""

    def __init__(self, tensors: Any = (), leaves: Any = ()) -> None:
        self.tensors: list[Array] = list(tensors)
        self.leaves: list[Leaf] = list(leaves)

    def copy(self) -> Bridge:
        return Bridge(self.tensors, self.leaves)

    def watch(self, tensor: Array, array: Array) -> Variable:
        self.tensors.append(tensor)
        self.leaves.append(Leaf())
        return traced(array, (self.leaves[-1], 0))

    def attach(self, result: Any, constants: list[Array]) -> Any:
        """Turn the Variables in `result` into tensors that depend on the watched ones.

        `constants` are saved as well, so that torch notices if they change before the backward.
        """
        items = tree.leaves(result)
        outputs = [item for item in items if source_of(item)]
        if not outputs:
            return result
        kept = [tensor for tensor in constants if not tensor.is_inference()]
        tensors = iter(_function().apply(_Recording(self, outputs, kept), *self.tensors))
        return tree.unflatten(result, [next(tensors) if source_of(x) else x for x in items])


class Versions:
    """Results that a backward pass reads. Unlike saved ones they may change, as in ``y += 1``."""

    def __init__(self, tensors: Iterable[Array]) -> None:
        self.aliases = [tensor.detach() for tensor in tensors]  # which share the version counters
        self._versions = [alias._version for alias in self.aliases]

    def changed(self) -> bool:
        return self._versions != [alias._version for alias in self.aliases]


class _Recording:
    """What one node of torch's graph holds."""

    def __init__(self, bridge: Bridge, outputs: list[Variable], constants: list[Array]) -> None:
        self.leaves, self.outputs, self.constants = bridge.leaves, outputs, constants
        self.results = Versions(())

    def forward(self, like: Array) -> tuple[Array, ...]:
        results = tuple(TORCH.wrap(output.array, like) for output in self.outputs)
        self.results = Versions(results)
        return results

    def backward(self, saved: tuple[Array, ...], gradients: tuple[Array, ...]) -> list[Array]:
        record = sys.modules["torch"].is_grad_enabled()
        bridge = Bridge(saved[: len(self.leaves)], self.leaves)
        seeds = []
        for output, tensor in zip(self.outputs, gradients, strict=True):
            if tensor is not None:
                seed = TORCH.unwrap(tensor)
                watched = record and tensor.requires_grad
                seeds.append((output._source, bridge.watch(tensor, seed) if watched else seed))
        targets = set(self.leaves)
        calls, _ = reachable([output._source[0] for output in self.outputs], targets)  # type: ignore[index]
        if self.results.changed():
            replay(calls)
            self.results = Versions(())
        with setting(recording, record):
            found = backpropagate(seeds, calls, targets, trace=traced if record else None)  # type: ignore[arg-type]
        results = unshared([found.get(leaf) for leaf in self.leaves], [detach(g) for _, g in seeds])
        results = bridge.attach(results, list(saved[len(self.leaves) :]))
        return [TORCH.wrap(x, saved[0]) if is_native(x) else x for x in results]


def graph_is_kept() -> bool:
    """Whether the running backward pass was given ``retain_graph=True``."""
    autograd = sys.modules["torch"]._C._autograd
    return getattr(autograd, "_get_current_graph_task_keep_graph", lambda: True)()


@functools.cache
def _function() -> Any:
    torch = sys.modules["torch"]

    class Jitops(torch.autograd.Function):  # type: ignore[name-defined]
        @staticmethod
        def forward(ctx: Any, recorded: _Recording, *tensors: Array) -> tuple[Array, ...]:
            ctx.recorded = recorded
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*tensors, *recorded.constants)
            recorded.constants = []
            return recorded.forward(tensors[0])

        @staticmethod
        def backward(ctx: Any, *gradients: Array) -> tuple[Array, ...]:
            saved = ctx.saved_tensors  # raises if one has changed, or the graph has been freed
            with Boundary([("input", saved[0])]):
                results = ctx.recorded.backward(saved, gradients)
            if not graph_is_kept():
                ctx.recorded = None
            return None, *results

    return Jitops


Boundary.new_bridge = Bridge
