"""The tape: a graph of recorded calls, and the walk back through it.

A node points to its parents and never to a Variable, so the graph has no cycles and is freed the
moment its last result is. Nodes are numbered as they are made, which is a topological order.
"""

from __future__ import annotations

import itertools
import linecache
import operator
import weakref
from collections.abc import Callable, Collection, Iterable
from types import CodeType
from typing import Any, TypeAlias

import numpy as np

from jitops._core.arrays.kinds import Array, Traced, as_array, detach, device_of, kind_of
from jitops._core.arrays.layout import is_permuted_dense
from jitops._core.devices import device_name, name_failure

_numbers = itertools.count()


class Node:
    """One call of a primitive. `args` and `out` are plain arrays; None once released."""

    __slots__ = ("args", "number", "options", "out", "parents", "primitive", "site")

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
        self.parents, self.site, self.number = parents, site, next(_numbers)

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


Source: TypeAlias = tuple[Node, int]
"""A node, and which of its results is meant."""


def _owner(x: Array) -> Any:
    """The array that `x` is a view of, or `x` itself."""
    while hasattr(base := getattr(x, "base", None), "base"):
        x = base
    return x


class _Overwrites:
    """The memory that ops have changed in place while the tape may still refer to it."""

    def __init__(self) -> None:
        self.ops: set[Any] = set()  # the primitives that stand for them; no rule reads the memory
        # By the owner's id: a weak reference, and the numbers of its last and last recorded write,
        # and how to tell the user who wrote.
        self.latest: dict[int, list[Any]] = {}

    def note(self, x: Array, writer: str, *, recorded: bool) -> None:
        """Call this after writing to `x`, and before recording the write.

        `writer` ends the sentence "The gradient may need values that ...".
        """
        key = id(owner := _owner(x))
        if key not in self.latest:
            reference = weakref.ref(owner, lambda _: self.latest.pop(key, None))
            self.latest[key] = [reference, -1, -1, writer]
        entry = self.latest[key]
        entry[1] = next(_numbers)
        if recorded:
            entry[2] = entry[1]

    def require_intact(self, node: Node) -> None:
        if node.primitive in self.ops:
            return
        outs = node.out if type(node.out) is tuple else (node.out,)
        makers = [(x, node) for x in (*node.args, *outs)]
        makers += [(x, by[0]) for x, by in zip(node.args, node.parents, strict=True) if by]
        for x, maker in makers:
            entry = self.latest.get(id(_owner(x)))
            # A leaf's values may change between steps. Only a recorded write gives it a successor.
            if entry and entry[1 + isinstance(maker, Leaf)] > maker.number:
                raise RuntimeError(
                    f"the gradient of {node.primitive.__name__} may need values that {entry[3]}"
                    f"{node.where()}"
                )


overwrites = _Overwrites()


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

    def deliver(source: Source, gradient: Array) -> None:
        slots = pending.setdefault(source[0], {})
        slots[source[1]] = slots[source[1]] + gradient if source[1] in slots else gradient

    for source, seed in seeds:
        deliver(source, seed)
    for node in reversed(calls):
        if node in pending:
            needed = [bool(p) and (targets is None or p[0] in useful) for p in node.parents]  # type: ignore[index]
            gradients = _apply_rule(node, pending.pop(node), needed, trace) if any(needed) else []
            for position, gradient in gradients:
                deliver(node.parents[position], gradient)  # type: ignore[arg-type]
        if release:
            node.args = node.out = node.options = None  # type: ignore[assignment]
    return {node: as_array(slots[0]) for node, slots in pending.items() if 0 in slots}


def is_float(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    if dtype is None or dtype.kind in "biu":  # a dtype's name is slow to make
        return False
    return dtype.kind == "f" or dtype.name == "bfloat16"


def _apply_rule(
    node: Node, slots: dict[int, Array], needed: list[bool], trace: Any
) -> list[tuple[int, Array]]:
    if overwrites.latest:
        overwrites.require_intact(node)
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
    try:
        found = node.primitive.pull_back(node, needed, g, out, args)
    except Exception as error:
        name_failure(error, f"the gradient of {node.primitive.__name__}")
        raise
    return [(position, _checked(node, position, gradient)) for position, gradient in found]


def _describe(x: Any) -> str:
    kind = kind_of(x)
    if kind is None or kind.foreign:
        return f"{type(x).__module__}.{type(x).__name__}".removeprefix("builtins.")
    return f"an array on {device_name(device_of(x))}"


def _checked(node: Node, position: int, gradient: Any) -> Array:
    """Refuse a gradient that is not like its argument."""
    gradient = as_array(gradient)
    x, plain = as_array(node.args[position]), detach(gradient)
    problem: tuple[type[Exception], str, str]
    if kind_of(plain) is not kind_of(x) or device_of(plain) != device_of(x):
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

    def owner(x: Array) -> int:
        while getattr(x, "base", None) is not None:
            x = x.base
        return id(x)

    taken = {owner(seed) for seed in seeds}
    results = []
    for x in gradients:
        if x is not None and not isinstance(x, Traced):
            whole = is_permuted_dense(x)
            if owner(x) in taken or not whole or not getattr(x.flags, "writeable", True):
                x = x.copy("K" if whole else "C")
            taken.add(owner(x))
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
