"""Loading a checkpoint into live objects, all or nothing."""

from __future__ import annotations

import copy
import os
import sys
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np

from jitops._core import tree
from jitops._core.arrays.kinds import Array, is_native, kind_of
from jitops._core.calls.transfer import moved, replacement
from jitops._core.devices import parse_device
from jitops._core.interrupts import uninterrupted
from jitops.autodiff.variable import plain
from jitops.checkpoint import protocol
from jitops.checkpoint.read import read_file
from jitops.checkpoint.schema import SavedObject
from jitops.checkpoint.write import as_path
from jitops.stats import Summary

_ABSENT: Any = object()


def _unwrapped(saved: Any, device: int) -> Any:
    """Saved data as the user gets it: states for objects, and arrays on `device`."""
    if isinstance(saved, SavedObject):
        return _unwrapped(saved.state, device)
    if isinstance(saved, dict):
        return {key: _unwrapped(item, device) for key, item in saved.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(_unwrapped(item, device) for item in saved)
    return saved if kind_of(saved) is None else moved(saved, device)


def _is_value(target: Any) -> bool:
    """Whether `target` holds nothing that loads in place, so that the saved data replaces it."""
    if protocol.has_state(target):
        return False
    if isinstance(target, Mapping):
        return all(map(_is_value, target.values()))
    if isinstance(target, list | tuple):
        return all(map(_is_value, target))
    return target is None or isinstance(target, str | int | float | np.generic)


def _in_class_of(target: Any, value: Any) -> Any:
    """`value` as a ``defaultdict`` or a named tuple, say, if that is what it replaces."""
    if isinstance(target, dict) and isinstance(value, dict):
        new = copy.copy(target)
        new.clear()
        new.update({key: _in_class_of(target.get(key), item) for key, item in value.items()})
        return new
    if hasattr(target, "_fields") and isinstance(value, tuple) and len(value) == len(target):
        return type(target)(*map(_in_class_of, target, value))
    return value


def _described(saved: Any) -> str:
    return saved.kind if isinstance(saved, SavedObject) else type(saved).__name__


class _InTorch:
    """One of torch's modules or optimizers, which take only tensors, and may fail halfway."""

    def __init__(self, target: Any) -> None:
        self._target, self.state_dict = target, target.state_dict

    def load_state_dict(self, state: Any) -> None:
        def tensor(x: Any) -> Any:
            return sys.modules["torch"].from_dlpack(x) if is_native(x) else x

        before = protocol.snapshot(self.state_dict())
        try:
            self._target.load_state_dict(tree.map_leaves(tensor, state))
        except (KeyError, RuntimeError, ValueError) as error:
            self._target.load_state_dict(before)
            raise ValueError(f"torch says: {error}") from None


def _refuse_torch_state(target: Any, saved: Any, where: str) -> None:
    """A torch optimizer's ``state_dict`` has no place for a state before its first step."""
    saved = saved.state if isinstance(saved, SavedObject) else saved
    if all(isinstance(x, dict) and x.keys() == {"state", "param_groups"} for x in (target, saved)):
        if isinstance(saved["state"], dict) and any(
            k not in target["state"] for k in saved["state"]
        ):
            raise ValueError(
                f"{where} is a copy of a torch optimizer's state, which lacks what the file has: "
                "put the optimizer itself there"
            )


class _Plan:
    """The changes that a load makes. Gathering them checks all but the objects' own states."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.objects: list[tuple[str, Any, Any]] = []
        self.writes: list[Callable[[], Any]] = []
        self.emptied: list[str] = []

    def add(self, target: Any, saved: Any, where: str) -> Any:
        """Plan to load `saved` into `target`; return what then takes the place of `target`."""
        if saved is _ABSENT and isinstance(target, Summary):
            self.emptied.append(where)
            saved = {}
        if protocol.has_state(target):
            self._require(saved, SavedObject | dict, where, f"the state of {type(target).__name__}")
            by_torch = getattr(target.load_state_dict, "__module__", "").startswith("torch.")
            self.objects.append(
                (where, _InTorch(target) if by_torch else target, _unwrapped(saved, self.device))
            )
        elif isinstance(target, MutableMapping):
            self._add_mapping(target, {} if saved is _ABSENT else saved, where)
        elif isinstance(target, list | tuple):
            return self._add_sequence(target, saved, where)
        elif isinstance(target, np.random.Generator):
            self._require(saved, np.random.Generator, where, "a generator")
            state = protocol.checked_stream(where, saved, target)
            self.writes.append(partial(setattr, target.bit_generator, "state", state))
        elif kind_of(target) is not None:
            return self._add_array(target, saved, where)
        else:
            raise TypeError(
                f"{where} must be an object with load_state_dict, an array, a generator, or a dict "
                f"or list of them, got {type(target).__name__}"
            )
        return target

    @staticmethod
    def _require(saved: Any, types: Any, where: str, expected: str) -> None:
        if saved is _ABSENT:
            raise ValueError(f"it has no entry for {where}")
        if not isinstance(saved, types):
            raise ValueError(f"{where} needs {expected}, but the file has {_described(saved)}")

    def _add_item(self, target: Any, saved: Any, where: str) -> Any:
        _refuse_torch_state(target, saved, where)
        if not _is_value(target):
            return self.add(target, saved, where)
        self._require(saved, object, where, "a value")
        return _in_class_of(target, _unwrapped(saved, self.device))

    def _add_mapping(self, target: MutableMapping[Any, Any], saved: Any, where: str) -> None:
        self._require(saved, dict, where, "a dict")
        for key, item in target.items():
            new = self._add_item(item, saved.get(key, _ABSENT), f"{where}[{key!r}]")
            self.writes.append(partial(target.__setitem__, key, new))

    def _add_sequence(self, target: Any, saved: Any, where: str) -> Any:
        if saved is _ABSENT:
            saved = [_ABSENT] * len(target)
        if type(saved) not in (list, tuple):
            raise ValueError(f"{where} needs a list, but the file has {_described(saved)}")
        if len(saved) != len(target):
            raise ValueError(f"{where} has {len(target)} items, but the file has {len(saved)}")
        items = [self._add_item(x, saved[i], f"{where}[{i}]") for i, x in enumerate(target)]
        if isinstance(target, tuple):
            return type(target)(*items) if hasattr(target, "_fields") else tuple(items)
        self.writes.append(partial(target.__setitem__, slice(None), items))
        return target

    def _add_array(self, target: Array, saved: Any, where: str) -> Array:
        self._require(saved, np.ndarray, where, "an array")
        raw = plain(where, target)
        values = protocol.checked_array(f"the entry for {where}", saved, raw.shape, raw.dtype)
        if (new := replacement(where, target, values)) is not None:
            return new
        protocol.require_writable(where, target)
        self.writes.append(partial(protocol.overwrite, where, target, values))
        return target

    @uninterrupted
    def carry_out(self) -> None:
        protocol.load_all(self.objects)
        for write in self.writes:
            write()


def load(path: str | os.PathLike[str], into: Any = None, *, device: str = "cpu") -> Any:
    """Read a file that `save` wrote, on whichever device that ran.

    Parameters
    ----------
    path : str or path
    into : object, optional
        What to restore, nested like what was saved. Modules, optimizers, arrays and generators
        change in place and stay on their devices; numbers and strings are replaced in the dict or
        list that holds them. A dict may leave out keys that the file has. A `Summary` for which
        the file has no entry is emptied, with a warning.
    device : str
        Where to put the arrays that have no place in `into`.

    Returns
    -------
    object
        `into`, or without it the saved data, with the ``state_dict`` of each object in its place.

    Raises
    ------
    ValueError
        If the file is cut short, damaged, of another kind or from a newer format, or does not fit
        `into`. The message names the file and the cause, and `into` is left as it was.

    Examples
    --------
    >>> jo.save("run.npz", {"model": jo.nn.Linear(3, 2), "epoch": 4})
    >>> run = jo.load("run.npz", into={"model": jo.nn.Linear(None, 2), "epoch": 0})
    >>> run["model"].weight.shape, run["epoch"]
    ((2, 3), 4)
    """
    path, place = as_path(path), parse_device(device)
    try:
        saved = read_file(path)
        if into is None:
            return _unwrapped(saved, place)
        _refuse_torch_state(into, saved, "into")
        if isinstance(into, dict) and not into and isinstance(saved, dict) and saved:
            raise ValueError("into is empty, so nothing would be restored: leave it out")
        plan = _Plan(place)
        result = plan.add(into, saved, "into")
        for where in plan.emptied:
            warnings.warn(f"{path} has no entry for the Summary {where}: it is empty", stacklevel=2)
        plan.carry_out()
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return result
