"""The thin stack of Bowman et al., "A Fast Unified Model for Parsing and Sentence Understanding".

Each call takes a *handle*, which is the stack as an array or a Variable, and returns the next one,
on the same memory. No gradient rule here reads the stack's values, so overwriting them is
safe; the tape and torch are told of each write, and refuse the rule of any other op that kept them.
Going backwards, the steps likewise hand one gradient buffer along.
"""

from __future__ import annotations

import weakref
from typing import Any

from jitops._core.arrays import torch_versions
from jitops._core.arrays.kinds import Array, Traced, array_module, detach
from jitops._core.arrays.layout import may_overlap
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.checks import require_broadcast
from jitops._core.untraced import eagerly
from jitops.autodiff.primitive import primitive
from jitops.autodiff.shapes import unbroadcast
from jitops.autodiff.stale import successions
from jitops.autodiff.variable import recording, source_of
from jitops.scatter import gather, scatter_add, scatter_update
from jitops.scatter.values import as_values
from jitops.state.base import AS_STORED, as_indices, take

_VALUES = int(Role.NUMBER | Role.KEEP_HALF | Role.STORED)
_consumed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Step:
    """One call: the slots it touches, and the call before it."""

    def __init__(self, slots: tuple[Array, Array], earlier: _Step | None) -> None:
        self.slots = slots
        # Weak, or freeing a long chain would recurse.
        self.earlier = earlier and weakref.ref(earlier)
        self.gift: Any = None  # a reference to a gradient that nothing else can see

    def changed(self, g: Array, scatter: Any, values: Array) -> Array:
        """The stack's gradient `g` after `scatter`: in place, if the next step made it for us."""
        inplace = self.gift is not None and self.gift() is g and not isinstance(values, Traced)
        self.gift = None
        g = scatter(g, self.slots, values, inplace=inplace, mode="drop")
        if not isinstance(g, Traced) and self.earlier and (earlier := self.earlier()):
            earlier.gift = weakref.ref(g)
        return g


@primitive
def _read(stack: Array, *, step: _Step) -> tuple[Array, Array]:
    return stack[step.slots], stack


@primitive
def _written(stack: Array, values: Array, *, step: _Step) -> Array:
    """Record a write that is made outside, so that replaying the tape cannot repeat it."""
    return stack


@primitive
def _copied(stack: Array) -> Array:
    return stack.copy()


successions.ops |= {_read, _written, _copied}
_WRITER = (
    "thin_stack_set has overwritten: until its last write, read a stack only with thin_stack_get"
)
_copied.defvjp(lambda g, out, stack: g)
_read.defvjp(lambda g, out, stack, step: step.changed(g[1], scatter_add, g[0]))


@_written.defvjp_joint
def _written_rule(
    needed: Any, g: Array, out: Array, stack: Array, values: Array, *, step: _Step
) -> tuple[Array, Array]:
    of_values = needed[1] and unbroadcast(gather(g, step.slots, mode="drop"), values)
    return needed[0] and step.changed(g, scatter_update, 0), of_values


def _is_computed(stack: Array) -> bool:
    """Whether it is a Variable that an op other than these two has made."""
    node, which = source_of(stack) or (None, 0)
    return node is not None and (node.primitive, which) not in (
        (None, 0),
        (_written, 0),
        (_read, 1),
    )


def _begin(boundary: Boundary, stack: Array, index: Array, writes: bool) -> tuple[Array, _Step]:
    """Check a call; return the stack to work on and the step."""
    given = stack
    if writes and stack is not None and not _is_computed(stack):
        stack = boundary.take_written("stack", stack, AS_STORED)
    else:
        stack = take(boundary, "stack", stack, AS_STORED)
    if stack is not given and str(getattr(given, "dtype", "")).endswith("bfloat16"):
        raise TypeError("stack must not be bfloat16, which every step would have to convert whole")
    if isinstance(stack, Traced) and _consumed.get(id(stack)) is stack:
        raise ValueError(
            "stack must be the handle that the latest thin_stack_get or thin_stack_set returned, "
            "got one that has been consumed"
        )
    if stack.ndim != 3:
        raise ValueError(f"stack must have shape (batch, depth, width), got shape {stack.shape}")
    index = as_indices("index", take(boundary, "index", index), stack.shape[1])
    require_broadcast("index", index.shape, stack.shape[:1])
    earlier, source = None, source_of(stack)
    if _is_computed(stack):  # the rule of the op that made it may need its values
        stack = _copied(stack)
    elif source:
        earlier = (source[0].options or {}).get("step")
    return stack, _Step((array_module(index).arange(len(stack)), index), earlier)


def _consume(stack: Array) -> None:
    if isinstance(stack, Traced):
        _consumed[id(stack)] = stack


def _get(stack: Array, index: Array) -> tuple[Array, Array]:
    with Boundary([("stack", stack), ("index", index)]) as boundary:
        raw, step = _begin(boundary, stack, index, writes=False)
        result = _read(raw, step=step)
        _consume(stack)
        with torch_versions.values_unneeded(boundary.kind):
            values, handle = boundary.give(result)
        torch_versions.succeed(stack, handle)
        return values, handle


def _set(stack: Array, index: Array, values: Array) -> Array:
    with Boundary([("stack", stack), ("index", index), ("values", values)]) as boundary:
        raw, step = _begin(boundary, stack, index, writes=True)
        values = take(boundary, "values", values, _VALUES)
        values = as_values("values", values, raw, raw.shape[::2], raw.dtype)
        memory, new = detach(raw), detach(values)
        memory[step.slots] = new.copy() if may_overlap(memory, new) else new
        successions.note(memory, _WRITER, recorded=raw is not memory and recording.get())
        torch_versions.mark_predecessors_written(stack)
        result = _written(raw, values, step=step)
        _consume(stack)
        with torch_versions.values_unneeded(boundary.kind):
            return boundary.give(result)


def thin_stack_get(stack: Array, index: Array) -> tuple[Array, Array]:
    """Read ``stack[b, index[b]]`` for each batch row ``b``, and consume the handle `stack`.

    See `thin_stack_set`. It waits for the GPU to check `index`.

    Parameters
    ----------
    stack : array, shape (batch, depth, width)
    index : int or integer array, shape (batch,)

    Returns
    -------
    values : array, shape (batch, width)
    stack : array
        The handle for the next call.

    Examples
    --------
    >>> values, stack = jo.state.thin_stack_get(np.arange(4.0).reshape(2, 2, 1), [1, 0])
    >>> values
    array([[1.],
           [2.]])
    """
    return eagerly(_get, stack, index)


def thin_stack_set(stack: Array, index: Array, values: Array) -> Array:
    """Write ``stack[b, index[b]] = values[b]`` in place, and return the stack's next handle.

    Unlike other in-place ops it differentiates, and a step copies neither the stack nor its
    gradient. The price is that `stack` is consumed: a Variable that is passed again raises
    `ValueError`. Until the last write, differentiate through the stack only by `thin_stack_get`:
    another op may keep values that are later overwritten, and the backward pass then raises
    `RuntimeError`. It waits for the GPU to check `index`.

    Parameters
    ----------
    stack : array, shape (batch, depth, width)
        A Variable that some other op computed is copied, once.
    index : int or integer array, shape (batch,)
    values : array
        Broadcasts to ``(batch, width)``.

    Examples
    --------
    >>> x = jo.Variable(np.array([[3.0]]))
    >>> stack = jo.state.thin_stack_set(np.zeros((1, 4, 1)), [2], x * x)
    >>> top, stack = jo.state.thin_stack_get(stack, [2])
    >>> top.backward()
    >>> x.grad
    array([[6.]])
    """
    return eagerly(_set, stack, index, values)
