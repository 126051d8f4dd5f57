"""Format version 1: between Python values and a JSON manifest with named arrays.

Every later release must read what this writes, so a change to it needs a new `VERSION`. The
checkpoint guide is its specification.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from jitops._core.arrays.kinds import Array, kind_of
from jitops._core.calls.transfer import to_host
from jitops.checkpoint.protocol import has_state

VERSION = 1
VERSION_ENTRY = "jitops_checkpoint_version"
MANIFEST_ENTRY = "manifest"

Node = dict[str, Any]

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_NAME_LIMIT = 1000  # a zip entry's name has a 16-bit length


class SavedObject(NamedTuple):
    """The state of an object, and the name of the class that it came from."""

    kind: str
    state: Any


class Encoder:
    """Describes values as nodes of the manifest, and collects their arrays on the host."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._open: set[int] = set()

    def encode(self, value: Any, where: str, entry: str) -> Node:
        """`where` names the value in errors, and `entry` its array in the file."""
        if id(value) in self._open:
            raise ValueError(f"{where} must not contain itself")
        self._open.add(id(value))
        node = self._node(value, where, entry)
        self._open.remove(id(value))
        return node

    def _node(self, value: Any, where: str, entry: str) -> Node:
        if value is None:
            return {"type": "none"}
        if isinstance(value, str):
            return {"type": "str", "value": _text(value)}
        if isinstance(value, np.generic):
            return {"type": "scalar", "entry": self._store(np.asarray(value), where, entry)}
        if isinstance(value, bool):
            return {"type": "bool", "value": value}
        # As text: JSON has no NaN, and many of its readers round large integers.
        if isinstance(value, int):
            return {"type": "int", "value": str(int(value))}
        if isinstance(value, float):
            return {"type": "float", "value": repr(float(value))}
        if isinstance(value, np.random.Generator):
            state = value.bit_generator.state
            if type(value.bit_generator).__name__ not in _BIT_GENERATORS:
                raise TypeError(f"{where} must use one of {', '.join(_BIT_GENERATORS)}")
            return {"type": "generator", "state": self.encode(state, where, entry)}
        if has_state(value):
            node = self.encode(value.state_dict(), f"{where}.state_dict()", entry)
            return {"type": "object", "class": type(value).__name__, "state": node}
        if isinstance(value, Mapping):
            pairs = [[_key(k, where), self._item(k, v, where, entry)] for k, v in value.items()]
            return {"type": "dict", "items": pairs}
        if isinstance(value, list | tuple):
            items = [self._item(i, item, where, entry) for i, item in enumerate(value)]
            return {"type": "list" if isinstance(value, list) else "tuple", "items": items}
        return {"type": "array", "entry": self._store(value, where, entry)}

    def _item(self, key: Any, value: Any, where: str, entry: str) -> Node:
        part = quote(str(key), safe="", errors="replace")
        part = part if part.strip(".") else f"_{part}"  # unzipping must not leave the folder
        return self.encode(value, f"{where}[{key!r}]", f"{entry}/{part}")

    def _store(self, value: Array, where: str, entry: str) -> str:
        try:
            kind = kind_of(value)
        except TypeError as error:
            raise TypeError(f"{where} {error}") from None
        if kind is None:
            raise TypeError(
                f"{where} must be an array, a number, a string, a numpy.random.Generator, an "
                "object with state_dict and load_state_dict, or a dict, list or tuple of them, "
                f"got {type(value).__name__}"
            )
        name = entry = entry[:_NAME_LIMIT]
        while name in self.arrays:  # the keys 1 and "1", say
            name = f"{entry}#{len(self.arrays)}"
        self.arrays[name] = to_host(where, value)
        return name


def _text(value: str) -> str:
    return str.__str__(value)  # for a member of an enum of strings, `str` would give its name


def _key(key: Any, where: str) -> str | int:
    if isinstance(key, str):
        return _text(key)
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return int(key)
    raise TypeError(f"the keys of {where} must be strings or integers, got {key!r}")


def _generator(state: dict[str, Any]) -> np.random.Generator:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(f"unknown bit generator {state['bit_generator']!r}")
    # NumPy reads memory at these positions without checking them.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a generator's position is out of range")
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return np.random.Generator(bits)


def decode(node: Node, read: Callable[[str], np.ndarray]) -> Any:
    """The value that `node` describes; `read` gives an entry's array."""
    match node:
        case {"type": "none"}:
            return None
        case {"type": "str", "value": str(value)} | {"type": "bool", "value": bool(value)}:
            return value
        case {"type": "int", "value": str(text)}:
            return int(text)
        case {"type": "float", "value": str(text)}:
            return float(text)
        case {"type": "array", "entry": str(entry)}:
            return read(entry)
        case {"type": "scalar", "entry": str(entry)}:
            return read(entry).reshape(())[()]
        case {"type": "list", "items": list(items)}:
            return [decode(item, read) for item in items]
        case {"type": "tuple", "items": list(items)}:
            return tuple(decode(item, read) for item in items)
        case {"type": "dict", "items": list(items)}:
            return {key: decode(item, read) for key, item in items}
        case {"type": "generator", "state": state}:
            return _generator(decode(state, read))
        case {"type": "object", "class": str(kind), "state": state}:
            return SavedObject(kind, decode(state, read))
    raise ValueError(f"the manifest has an unknown node: {node!r:.80}")
