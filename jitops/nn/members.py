"""Reading and writing what a module holds.

A member is a parameter, a buffer, a generator, or an object with a ``state_dict`` of its own.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from jitops._core.calls.transfer import duplicate, moved
from jitops._core.interrupts import uninterrupted
from jitops.autodiff.variable import plain
from jitops.checkpoint import protocol
from jitops.nn.parameter import Parameter, branch
from jitops.stats import Summary


class Buffer:
    """An array or a number. Modules that share the cell still share it after it has moved."""

    def __init__(self, name: str, value: Any) -> None:
        self.set(name, value)

    def set(self, name: str, value: Any) -> None:
        if isinstance(value, int | float) and not isinstance(value, np.generic):
            self.value: Any = value
        else:
            self.value = plain(name, value)

    @property
    def is_array(self) -> bool:
        return hasattr(self.value, "shape")

    def move(self, device: int) -> None:
        if self.is_array:
            self.value = moved(self.value, device)

    def planned_write(self, name: str, value: Any) -> Callable[[], None]:
        """Check that `value` fits, and return the call that writes it."""
        if not self.is_array:
            return partial(self.set, name, protocol.checked_number(name, value))
        if isinstance(value, int | float):
            value = np.asarray(value)
        array = protocol.checked_array(name, value, self.value.shape, self.value.dtype)
        protocol.require_writable(name, self.value)
        return partial(protocol.overwrite, name, self.value, array)

    def __deepcopy__(self, memo: dict[int, Any]) -> Buffer:
        return Buffer("buffer", duplicate(self.value) if self.is_array else self.value)


@lru_cache(maxsize=1024)
def registers(kind: type) -> bool:
    """Whether an attribute of this class is a member."""
    return issubclass(kind, Parameter | np.random.Generator) or protocol.keeps_state(kind)


def stand_ins(members: Iterable[Any], mode: str) -> dict[int, Any]:
    """What ``deepcopy`` is to put in the place of objects, for a `mode` of `Module.repeat`."""
    memo = {}
    for member in members:
        if mode == "share":
            memo[id(member)] = member
        elif isinstance(member, np.random.Generator):
            memo[id(member)] = branch(member)
        elif mode == "init" and isinstance(member, Parameter) and member._rng:
            memo[id(member._rng)] = branch(member._rng)
    return memo


def value_of(member: Any) -> Any:
    """What a member holds now, not copied."""
    if isinstance(member, Parameter):
        return member.array if member.initialized else None
    if isinstance(member, Buffer):
        return member.value
    return member if isinstance(member, np.random.Generator) else member.state_dict()


def _planned_write(path: str, member: Any, value: Any) -> Callable[[], None]:
    """Check that `value` fits `member`, and return the call that writes it."""
    if isinstance(member, np.random.Generator):
        state = protocol.checked_stream(path, value, member)
        return partial(setattr, member.bit_generator, "state", state)
    if isinstance(member, Buffer):
        return member.planned_write(path, value)
    if value is not None or not member._is_lazy:
        value = protocol.checked_array(path, value, *member._layout)
        if member.initialized:
            protocol.require_writable(path, member)
    return partial(member._assign, value)


@uninterrupted
def write_all(name: str, values: Mapping[str, Any], members: dict[str, Any]) -> None:
    """Write `values` to the `members` at the same paths, or raise with nothing changed."""
    optional = (np.random.Generator, Summary)
    required = dict.fromkeys(path for path, x in members.items() if not isinstance(x, optional))
    protocol.require_keys(name, values, required, members)
    writes, loads = [], []
    for path, member in members.items():
        if protocol.has_state(member):
            if path not in values:
                warnings.warn(
                    f"there is no entry for the Summary {path}: it is empty", stacklevel=3
                )
            loads.append((path, member, values.get(path, {})))
        elif path in values:
            writes.append(_planned_write(path, member, values[path]))
    protocol.load_all(loads)
    for write in writes:
        write()
