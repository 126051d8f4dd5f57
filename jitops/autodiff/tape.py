"""The tape: a graph of recorded calls, and the walk back through it.

A node points to its parents and never to a Variable, so the graph has no cycles and is freed the
moment its last result is. Nodes are numbered as they are made, which is a topological order.
"""

from __future__ import annotations

import linecache
import operator
from collections.abc import Callable, Collection, Iterable
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jitops._core import tree
from jitops._core.arrays.kinds import Array, Traced, as_array, detach, device_of, is_native, kind_of
from jitops._core.arrays.layout import is_permuted_dense
from jitops._core.arrays.unwidened import memory_of
from jitops._core.arrays.writes import clock, held_log
from jitops._core.calls.boundary import is_plain
from jitops._core.devices import device_name, name_failure
from jitops.autodiff.stale import (
    Stale,
    hide_stale,
    owner,
    require_fresh_options,
    stale_error,
    successions,
)


class Node:
    """One call of a primitive. `args` and `out` are plain arrays; None once released."""

    __slots__ = ("args", "log", "number", "options", "out", "parents", "primitive", "site")

    def __init__(
        self,
        primitive: Any,
        args: Any,
        options: dict[str, Any],
        out: Any,
        parents: list[Source | None],
        site: tuple[CodeType, int] | None,
    ) -> None:
        self.primitive, self.args, self.options, self.out = primitive, args, options, out
        self.parents, self.site, self.number = parents, site, next(clock)
        self.log: Any = primitive and held_log()

    def where(self) -> str:
        """The user's line that made the call, for the end of an error message."""
        if self.site is None:
            return ""
        code, line = self.site
        text = linecache.getline(code.co_filename, line).strip()
        place = f'File "{code.co_filename}", line {line}, in {code.co_name}'
        return f"\nThe forward call:\n  {place}\n    {text}"


class Leaf(Node):
    """Where gradients end. `live` says that someone may still ask for this one."""

    __slots__ = ("grad", "live")

    def __init__(self) -> None:
        super().__init__(None, (), {}, None, [], None)
        self.grad: Array = None
        self.live = True


class Probe(Leaf):
    """A leaf that the library has made, to differentiate one call."""

    __slots__ = ()


Source: TypeAlias = tuple[Node, int]
"""A node, and which of its results is meant."""


class Part(NamedTuple):
    """What a rule may give for a plain gradient that is 0 outside a few elements.

    Many of them then cost one whole gradient and their own elements.
    """

    whole: Callable[[], Array]  # a new array
    add_to: Callable[[Array], None]  # in place


def reachable(roots: Iterable[Node], targets: Collection[Node] = ()) -> tuple[list[Node], bool]:
    """The calls that lead from `targets` (or from any leaf) to `roots`, oldest first.

    Also says whether `roots` depend on anything else that is being differentiated.
    """
    floor = min((target.number for target in targets), default=-1)
    stack, seen, calls, outside = list(roots), set(), [], False
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if node in targets:
            outside |= not isinstance(node, Leaf)
        elif isinstance(node, Leaf):
            outside |= node.live
        elif node.number < floor:  # older than every target, so it cannot depend on one
            outside = True
        else:
            calls.append(node)
            stack.extend([parent[0] for parent in node.parents if parent])
    calls.sort(key=operator.attrgetter("number"))
    return calls, outside


def backpropagate(
    seeds: Iterable[tuple[Source, Array]],
    calls: list[Node],
    targets: Collection[Node] | None,
    *,
    trace: Callable[[Array, Source | None], Any] | None = None,
    release: bool = False,
) -> dict[Node, Array]:
    """Pull `seeds` back through `calls`; return the gradient of each target (None: each leaf).

    With `trace`, rules receive Variables, so that their own work is recorded.
    """
    useful = set(targets or ())
    for node in calls:
        if node.args is None:
            raise RuntimeError(
                f"the graph through {node.primitive.__name__} has been freed: pass "
                f"retain_graph=True to the earlier backward(){node.where()}"
            )
        if targets is not None and any(p and p[0] in useful for p in node.parents):
            useful.add(node)

    pending: dict[Node, dict[int, Array]] = {}
    halves: dict[Source, Any] = {}  # the dtypes of the gradients that are being summed in float32
    own: dict[Source, Array] = {}  # gradients that nothing else refers to

    def deliver(source: Source, gradient: Any) -> None:
        slots = pending.setdefault(source[0], {})
        earlier = slots.get(source[1])
        if is_part := type(gradient) is Part:
            if earlier is not None and own.get(source) is earlier:
                gradient.add_to(earlier)
                return
            gradient = gradient.whole()
        if earlier is not None:
            if earlier.dtype.itemsize == 2:
                halves[source], earlier = earlier.dtype, earlier.astype(np.float32)
            gradient = earlier + gradient
        if is_part and is_native(gradient) and gradient.itemsize > 2:
            own[source] = gradient
        slots[source[1]] = gradient

    def collect(node: Node) -> dict[int, Array]:
        slots = pending.pop(node)
        for i in slots if own else ():
            own.pop((node, i), None)
        for i in slots if halves else ():
            if (node, i) in halves:
                slots[i] = slots[i].astype(halves[node, i])
        return slots

    for source, seed in seeds:
        deliver(source, seed)
    for node in reversed(calls):
        if node in pending:
            needed = [bool(p) and (targets is None or p[0] in useful) for p in node.parents]  # type: ignore[index]
            gradients = _apply_rule(node, collect(node), needed, trace) if any(needed) else []
            for position, gradient in gradients:
                deliver(node.parents[position], gradient)  # type: ignore[arg-type]
        if release:
            node.args = node.out = node.options = node.log = None  # type: ignore[assignment]
    return {node: as_array(collect(node)[0]) for node in list(pending) if 0 in pending[node]}


def is_float(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    if dtype is None or dtype.kind in "biu":  # a dtype's name is slow to make
        return False
    return dtype.kind == "f" or dtype.name == "bfloat16"


def _apply_rule(
    node: Node, slots: dict[int, Array], needed: list[bool], trace: Any
) -> list[tuple[int, Array]]:
    if successions.latest:
        successions.require_intact(node)
    args, out = node.args, node.out
    if trace:
        args = [trace(x, p) if p else x for x, p in zip(args, node.parents, strict=True)]
    if type(out) is tuple:
        g: Any = tuple(
            as_array(slots[i]) if i in slots else np.zeros_like(x) if is_float(x) else None
            for i, x in enumerate(out)
        )
        if trace:
            out = tuple(trace(x, (node, i)) if is_float(x) else x for i, x in enumerate(out))
    else:
        g = as_array(slots[0])
        if trace:
            out = trace(out, (node, 0))
    stale = False
    if node.log.latest > node.number and node.primitive not in successions.ops:
        require_fresh_options(node)
        args, out = hide_stale(node, (args, out), (node.args, node.out))
        stale = any(type(x) is Stale for x in tree.leaves((args, out)))
    try:
        found = node.primitive.pull_back(node, needed, g, out, args)
        return [(position, _checked(node, position, gradient)) for position, gradient in found]
    except Exception as error:
        if stale:
            raise stale_error(node) from None
        name_failure(error, f"the gradient of {node.primitive.__name__}")
        raise


def _describe(x: Any) -> str:
    kind = kind_of(x)
    if kind is None or kind.foreign:
        return f"{type(x).__module__}.{type(x).__name__}".removeprefix("builtins.")
    return f"an array on {device_name(device_of(x))}"


def _checked(node: Node, position: int, gradient: Any) -> Array:
    """Refuse a gradient that is not like its argument."""
    x = node.args[position]
    alike = is_plain(gradient) and is_plain(x)
    if type(gradient) is Part or (alike and (gradient.shape, gradient.dtype) == (x.shape, x.dtype)):
        return gradient
    gradient = as_array(gradient)
    x, plain = as_array(x), detach(gradient)
    problem: tuple[type[Exception], str, str]
    if kind_of(memory_of(plain)) is not kind_of(memory_of(x)) or device_of(plain) != device_of(x):
        problem = TypeError, _describe(x), _describe(plain)
    elif plain.dtype != x.dtype and plain.dtype != x.dtype.newbyteorder("="):
        problem = TypeError, f"dtype {x.dtype}", f"dtype {plain.dtype}"
    elif plain.shape != x.shape:
        problem = ValueError, f"shape {x.shape}", f"shape {plain.shape}"
    else:
        return gradient
    error, expected, got = problem
    raise error(
        f"the gradient rule of {node.primitive.__name__} for {node.primitive.argument(position)} "
        f"must return {expected}, got {got}{node.where()}"
    )


def unshared(gradients: Iterable[Array], seeds: Iterable[Array]) -> list[Array]:
    """Copy those `gradients` that share memory with a seed or each other, or are not writable.

    Rules pass views along freely; what reaches the user must be safe to change in place.
    """
    taken = {id(owner(seed)) for seed in seeds}
    results = []
    for x in gradients:
        if x is not None and not isinstance(x, Traced):
            whole = is_permuted_dense(x)
            if id(owner(x)) in taken or not whole or not getattr(x.flags, "writeable", True):
                x = x.copy("K" if whole else "C")
            taken.add(id(owner(x)))
        results.append(x)
    return results


def replay(calls: list[Node]) -> None:
    """Recompute the recorded results, in case their memory has since been written to."""
    for node in calls:
        for position, parent in enumerate(node.parents):
            if parent and not isinstance(parent[0], Leaf):
                out = parent[0].out
                node.args[position] = out[parent[1]] if type(out) is tuple else out
        node.out = node.primitive(*node.args, **node.options)
