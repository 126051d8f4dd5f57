"""Gives torch tensors a ``grad_fn`` that runs the tape.

An op is recorded on Variables as usual, and the whole recording becomes one node of torch's graph.
With ``create_graph=True`` the backward pass is recorded and attached in the same way, and so is a
tangent. Between the passes torch holds every large array, so that its hooks can free or move them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from jitops._core import tree
from jitops._core.arrays.kinds import TORCH, Array, detach, is_native
from jitops._core.arrays.layout import unexpanded
from jitops._core.arrays.unwidened import Unwidened, in_full, is_half, unwidened
from jitops._core.calls.boundary import Boundary
from jitops._core.tracers import has_tangent, in_dual_level
from jitops.autodiff.tangents import push_forward
from jitops.autodiff.tape import Node, Probe, backpropagate, reachable, replay, unshared
from jitops.autodiff.variable import Variable, recording, setting, source_of, traced

_SMALL = 1 << 12  # bytes that cost less to keep than to hand to torch


class Bridge:
    """The tensors that one call differentiates, and the Variables that stand for them."""

    def __init__(self, tensors: Iterable[Array] = (), variables: Iterable[Variable] = ()) -> None:
        self.tensors, self.variables = list(tensors), list(variables)

    def copy(self) -> Bridge:
        return Bridge(self.tensors, self.variables)

    def watch(self, tensor: Array, array: Array) -> Variable:
        self.tensors.append(tensor)
        self.variables.append(traced(array, (Probe(), 0)))
        return self.variables[-1]

    def attach(self, result: Any, constants: Sequence[Array]) -> Any:
        """Turn the Variables in `result` into tensors that depend on the watched ones.

        `constants` are saved as well, so that torch notices if they change before the backward.
        """
        items = tree.leaves(result)
        outputs = [item for item in items if source_of(item)]
        if not outputs:
            return result
        kept = [tensor for tensor in constants if not tensor.is_inference()]
        tensors = iter(_function().apply((self.variables, outputs, kept), *self.tensors))
        return tree.unflatten(result, [next(tensors) if source_of(x) else x for x in items])


class Versions:
    """Results that a backward pass reads. Unlike saved ones they may change, as in ``y += 1``."""

    def __init__(self, tensors: Iterable[Array]) -> None:
        self._counters = [tensor.detach() for tensor in tensors]
        for alias in self._counters:
            alias.data = _nothing(alias.dtype, alias.device)  # it keeps only the shared version
        self._versions = [alias._version for alias in self._counters]

    def changed(self) -> bool:
        return self._versions != [alias._version for alias in self._counters]


@functools.cache
def _nothing(dtype: Any, device: Any) -> Array:
    with sys.modules["torch"].inference_mode(False):
        return sys.modules["torch"].empty(0, dtype=dtype, device=device)


class _Saved(NamedTuple):
    """Stands for an array that torch holds, perhaps before broadcasting to `shape`."""

    position: int
    shape: tuple[int, ...]


class _Narrow(NamedTuple):
    """Stands for an `Unwidened` array."""

    bits: Any
    stored: str
    dtype: Any


def _tensor_of(x: Array, like: Array) -> Array:
    return TORCH.from_bits(x.bits, x.stored, like) if is_half(x) else TORCH.wrap(x, like)


def _viewed(tensor: Array, is_direct: bool, record: bool) -> tuple[Array, Array]:
    """A tensor and its array. One that was `Unwidened` is so again, unless the pass is recorded."""
    if is_direct and not record:
        return tensor, unwidened(TORCH.bits(tensor), TORCH.dtype_name(tensor))
    tensor = tensor.float() if is_direct else tensor
    return tensor, TORCH.unwrap(tensor)


def _mapped(function: Any, args: Any, options: dict[str, Any], out: Any) -> tuple[Any, Any, Any]:
    return (
        [*map(function, args)],
        {name: function(value) for name, value in options.items()},
        tuple(map(function, out)) if type(out) is tuple else function(out),
    )


class _Recording:
    """What one node of torch's graph holds: the calls, with a `_Saved` for each large array."""

    def __init__(self, inputs: list[Variable], outputs: list[Variable], saved: list[Array]) -> None:
        """`saved` starts with the tensors of `inputs`, and is extended."""
        self.inputs, self.given, self.results = len(inputs), len(saved), Versions(())
        self.is_direct = [[is_half(x.array) for x in side] for side in (inputs, outputs)]
        places: dict[int, Any] = {id(x.array): _Saved(i, x.shape) for i, x in enumerate(inputs)}

        def put(x: Any) -> Any:  # no recursion, whose cycle would keep `saved` from being freed
            is_narrow = isinstance(x, Unwidened) and id(x) not in places
            return _Narrow(place(x.bits), x.stored, x.dtype) if is_narrow else place(x)

        def place(x: Any) -> Any:
            if id(x) not in places:
                if not is_native(x):
                    return x
                if x.nbytes <= _SMALL:
                    return x if x.base is None else x.copy()
                places[id(x)] = _Saved(len(saved), x.shape)
                saved.append(TORCH.wrap(unexpanded(x), saved[0]))
            return places[id(x)]

        leaves = [x._source[0] for x in inputs]  # type: ignore[index]
        calls, _ = reachable([y._source[0] for y in outputs], set(leaves))  # type: ignore[index]
        numbers = {node: i for i, node in enumerate(leaves + calls)}

        def link(source: Any) -> Any:
            return (numbers[source[0]], source[1]) if source and source[0] in numbers else None

        self.outputs = [link(y._source) for y in outputs]
        self.calls = [
            (x.primitive, _mapped(put, x.args, x.options, x.out), [*map(link, x.parents)], x.site)
            for x in calls
        ]

    def restore(self, saved: Sequence[Array], record: bool) -> tuple[Bridge, list[Node], list[Any]]:
        """The inputs, the calls and the source of each output, made anew around what torch kept."""
        inputs = [*map(_viewed, saved, self.is_direct[0], repeat(record))]
        arrays = {i: array for i, (_, array) in enumerate(inputs)}

        def get(x: Any) -> Any:
            if type(x) is not _Narrow:
                return fetch(x)
            narrow = unwidened(fetch(x.bits), *x[1:])
            return in_full(narrow) if record else narrow

        def fetch(x: Any) -> Any:
            if type(x) is not _Saved:
                return x
            if x.position not in arrays:
                array = TORCH.unwrap(saved[x.position])
                whole = array.shape == x.shape
                arrays[x.position] = array if whole else np.broadcast_to(array, x.shape)
            return arrays[x.position]

        bridge = Bridge()
        nodes: list[Any] = [source_of(bridge.watch(*pair))[0] for pair in inputs]  # type: ignore[index]
        for primitive, held, links, site in self.calls:
            parents = [link and (nodes[link[0]], link[1]) for link in links]
            nodes.append(Node(primitive, *_mapped(get, *held), parents, site))
        if self.results.changed():
            replay(nodes[self.inputs :])
        return bridge, nodes, [link and (nodes[link[0]], link[1]) for link in self.outputs]

    def _give(self, bridge: Bridge, results: list[Array], saved: Sequence[Array]) -> list[Array]:
        results = bridge.attach(results, saved[self.inputs : self.given])
        return [_tensor_of(x, saved[0]) if is_native(x) else x for x in results]

    def backward(self, saved: Sequence[Array], gradients: Sequence[Array]) -> list[Array]:
        given = (*saved[: self.inputs], *gradients)
        record = sys.modules["torch"].is_grad_enabled() or any(map(has_tangent, given))
        bridge, nodes, sources = self.restore(saved, record)
        leaves, calls = nodes[: self.inputs], nodes[self.inputs :]
        seeds = [*_taken(bridge, sources, gradients, self.is_direct[1], record)]
        with setting(recording, record):
            found = backpropagate(seeds, calls, set(leaves), trace=traced if record else None)
        results = unshared([found.get(leaf) for leaf in leaves], [detach(g) for _, g in seeds])
        return self._give(bridge, results, saved)

    def forward(self, saved: Sequence[Array], tangents: Any, values: list[Array]) -> list[Array]:
        bridge, nodes, sources = self.restore(saved, True)
        record = any(map(TORCH.needs_grad, bridge.tensors))
        given = dict(_taken(bridge, nodes[: self.inputs], tangents, self.is_direct[0], True))
        outputs = [*map(traced, values, sources)]
        with setting(recording, True):
            results = push_forward(outputs, nodes[self.inputs :], given, record)
        return self._give(bridge, results, saved)


def _taken(bridge: Bridge, places: Any, tensors: Any, direct: list[bool], record: bool) -> Any:
    """Each place that has a tensor, with its array, which is watched if torch differentiates it."""
    for place, tensor, is_direct in zip(places, tensors, direct, strict=True):
        if place and tensor is not None:
            tensor, array = _viewed(tensor, is_direct, record)
            yield place, bridge.watch(tensor, array) if TORCH.needs_grad(tensor) else array


def has_hooks() -> bool:
    """Whether hooks now see the tensors that are saved."""
    ask = getattr(sys.modules["torch"]._C._autograd, "_top_saved_tensors_default_hooks", None)
    if ask is not None:
        return ask(True) is not None
    try:
        with sys.modules["torch"].autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


def graph_is_kept() -> bool:
    """Whether the running backward pass was given ``retain_graph=True``."""
    autograd = sys.modules["torch"]._C._autograd
    return getattr(autograd, "_get_current_graph_task_keep_graph", lambda: True)()


@functools.cache
def _function() -> Any:
    torch = sys.modules["torch"]

    class Jitops(torch.autograd.Function):  # type: ignore[name-defined]
        @staticmethod
        def forward(ctx: Any, call: Any, *tensors: Array) -> tuple[Array, ...]:
            inputs, outputs, constants = call
            saved = [*tensors, *constants]
            ctx.recorded = recorded = _Recording(inputs, outputs, saved)
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*saved)
            if in_dual_level():
                ctx.save_for_forward(*saved)
                ctx.arrays = [y.array for y in outputs]
            results = tuple(_tensor_of(y.array, tensors[0]) for y in outputs)
            recorded.results = Versions(results)
            return results

        @staticmethod
        def backward(ctx: Any, *gradients: Array) -> tuple[Array, ...]:
            saved = ctx.saved_tensors  # raises if one has changed, or the graph has been freed
            with Boundary([("input", saved[0])]):
                results = ctx.recorded.backward(saved, gradients)
            if not graph_is_kept():
                ctx.recorded = None
            return None, *results

        @staticmethod
        def jvp(ctx: Any, _: None, *tangents: Array) -> tuple[Array, ...]:
            arrays, ctx.arrays = ctx.arrays, None
            return tuple(ctx.recorded.forward(ctx.saved_tensors, tangents, arrays))

    return Jitops


Boundary.new_bridge = Bridge
