"""What the gradient optimizers share: finding parameters, the learning rate, clipping, state."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.gpu_interop import refuse_capture
from jitops._core.arrays.kinds import Array, array_module, detach, device_of, holds_floats
from jitops._core.calls.transfer import duplicate, moved
from jitops._core.calls.updates import Pair
from jitops._core.checks import as_bool, as_finite, as_positive
from jitops._core.interrupts import uninterrupted
from jitops._core.jit.compile import rule
from jitops._core.loops.elementwise import sum_rule
from jitops.autodiff.tape import Leaf
from jitops.autodiff.variable import source_of
from jitops.checkpoint import protocol
from jitops.nn.parameter import Parameter
from jitops.optim.paths import by_path, distinct

Rate = float | Callable[[int], float]
_NAMES = ("parameter {!r}", "the gradient of parameter {!r}")


def as_rate(name: str, rate: Any) -> Rate:
    return rate if callable(rate) else as_finite(name, rate, 0)


def rate_at(name: str, rate: Rate, step: int) -> float:
    return as_finite(f"{name}({step})", rate(step), 0) if callable(rate) else rate


def _require_leaf(path: str, param: Any) -> None:
    if source := source_of(param):
        is_leaf = isinstance(source[0], Leaf)
    else:
        is_leaf = getattr(param, "is_leaf", True) or param.retains_grad
    if not is_leaf:
        raise ValueError(
            f"parameter {path!r} was computed from another, so it never gets a gradient: train "
            "that one, or make a new parameter from jitops.stop_gradient of this"
        )


@rule
def square(x: Any) -> Any:
    return np.float64(x) * np.float64(x)


def total(term: Callable[[Any], Any], arrays: Iterable[tuple[Pair, Array]]) -> float:
    """The sum of the rule `term` over arrays, each on its pair's device. It waits for the GPU."""
    parts, result = [], 0.0
    for pair, x in arrays:
        with pair:
            parts.append((pair, sum_rule(term, x.shape, np.float64, x)))
    for pair, part in parts:  # read only once all are queued
        with pair:
            result += float(part)
    return result


@dataclass(slots=True)
class Slots:
    """The state kept for one parameter: flat arrays, which stand for ones of `shape`."""

    steps: int
    shape: tuple[int, ...]
    arrays: list[Array]
    place: tuple[Any, int] | None = None  # the dtype and the device that the arrays all have


class Optimizer(abc.ABC):
    """Changes parameters in place, by their gradients."""

    def __init__(
        self, params: Any, lr: Rate, clip_norm: float | None, slot_names: tuple[str, ...]
    ) -> None:
        # Containers are searched at each step, which finds the parameters that are added later.
        self._params = list(params) if isinstance(params, Iterator | type({}.values())) else params
        found = distinct("params", self._params)
        for path, param in found.items():
            _require_leaf(path, param)
        if not hasattr(params, "named_parameters"):
            if not found:
                raise ValueError("params must hold at least one parameter, got none")
            if not any(isinstance(x, Parameter) or holds_floats(x) for x in found.values()):
                raise TypeError("params must hold at least one array of floats, got none")
        self.lr = lr
        self._clip_norm = None if clip_norm is None else as_positive("clip_norm", clip_norm)
        self._slot_names = slot_names
        self._slots: dict[str, Slots] = {}
        self._steps = 0

    @property
    def lr(self) -> Rate:
        """The learning rate: a float, or a schedule that is called with `steps`. It may be set."""
        return self._lr

    @lr.setter
    def lr(self, rate: Rate) -> None:
        self._lr = as_rate("lr", rate)

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        return self._steps

    @property
    def current_lr(self) -> float:
        """The learning rate of the next step."""
        return rate_at("lr", self._lr, self._steps)

    def zero_grads(self) -> None:
        """Reset the gradient of every parameter to None, which `backward` takes for zero."""
        for param in distinct("params", self._params).values():
            if hasattr(param, "grad"):
                param.grad = None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """`zero_grads`, in torch's spelling. Without `set_to_none`, gradients become zeros."""
        if as_bool("set_to_none", set_to_none):
            return self.zero_grads()
        for path, param in distinct("params", self._params).items():
            if getattr(param, "grad", None) is not None:
                protocol.overwrite(_NAMES[1].format(path), param.grad, np.zeros(()))

    @uninterrupted
    def step(self, grads: Any = None) -> None:
        """Update each parameter that has a gradient. If it raises, nothing has changed.

        Ctrl-C takes effect after the step.

        Parameters
        ----------
        grads : array, or nested lists and dicts of arrays, optional
            Gradients nested like `params`, as `jitops.grad` returns them. Those of an array that is
            there twice are added. By default each parameter's ``grad`` is used.
        """
        pairs, rate = self._pairs(grads), self.current_lr
        for device in {pair.device for pair in pairs.values()}:
            refuse_capture("an optimizer's step count and rate", device)
        self._advance(pairs, rate)
        self._steps += 1

    @abc.abstractmethod
    def _advance(self, pairs: dict[str, Pair], rate: float) -> None: ...

    def _pairs(self, grads: Any) -> dict[str, Pair]:
        params, given, pairs = distinct("params", self._params), None, {}
        if grads is not None:
            found = by_path("grads", grads)
            given = {path: g for path, g in found.items() if path in params or g is not None}
            if given.keys() != params.keys():
                self._add_tied(params, given)
                protocol.require_keys("grads", given, params)
        for path, param in params.items():
            try:
                grad = param.grad if given is None else detach(given[path])
            except AttributeError:
                raise TypeError("grads must be given where params holds plain arrays") from None
            if grad is None:
                _require_leaf(path, param)
            else:
                pair = pairs[path] = Pair(detach(param), grad, _NAMES, path, False)
                slots = self._slots.get(path)
                if slots and slots.shape != pair.shape and slots.arrays:
                    raise ValueError(
                        f"parameter {path!r} must keep the shape of its state, {slots.shape}, "
                        f"got shape {pair.shape}"
                    )
        return pairs

    def _add_tied(self, params: dict[str, Any], given: dict[str, Any]) -> None:
        """Move each gradient `given` for a later path of an array to its first."""
        first = {id(param): path for path, param in params.items()}
        for path, param in by_path("params", self._params).items():
            if path in given and (home := first.get(id(param), path)) != path:
                mine, theirs = given.pop(path), given.get(home)
                if theirs is None or (mine is theirs is getattr(param, "grad", None)):
                    given[home] = mine  # a `grad` is the sum already
                else:  # each is checked before they can broadcast
                    for where, grad in ((home, theirs), (path, mine)):
                        Pair(detach(param), detach(grad), _NAMES, where, False)
                    given[home] = detach(mine) + detach(theirs)

    def _next_slots(self, pairs: dict[str, Pair]) -> list[tuple[Pair, Slots]]:
        """Each parameter's state, counted one step on. It follows the parameter's device."""
        found, made = [], {}
        for path, pair in pairs.items():
            slots = self._slots.get(path)
            if slots is None or slots.place != (pair.x.dtype, pair.device):
                slots = made[path] = self._beside(pair, slots)
            found.append((pair, slots))
        self._slots.update(made)  # only now, since memory may have run out
        for _, slots in found:
            slots.steps += 1
        return found

    def _beside(self, pair: Pair, old: Slots | None) -> Slots:
        dtype = pair.x.dtype
        with pair:
            if old is None:
                arrays = [array_module(pair.x).zeros(pair.x.size, dtype) for _ in self._slot_names]
            else:
                arrays = [cast(moved(x, pair.device), dtype) for x in old.arrays]
        return Slots(old.steps if old else 0, pair.shape, arrays, (dtype, pair.device))

    def _squared_norm(self, pairs: dict[str, Pair]) -> float:
        squares = total(square, ((pair, pair.y) for pair in pairs.values()))
        if not math.isfinite(squares):
            raise ValueError(f"the gradients must have a finite norm, got {math.sqrt(squares)}")
        return squares

    def _clipping(self, squares: float) -> float:
        """The factor that brings a gradient of this squared norm within `clip_norm`."""
        limit = self._clip_norm
        return 1.0 if limit is None else limit / max(limit, math.sqrt(squares))

    def _scale(self, pairs: dict[str, Pair]) -> float:
        return 1.0 if self._clip_norm is None else self._clipping(self._squared_norm(pairs))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state: the step count, a float `lr`, and each parameter's arrays.

        A schedule and the other options are not part of it.
        """
        present = distinct("params", self._params)
        params = {
            path: {
                "steps": slots.steps,
                **{
                    key: duplicate(x).reshape(slots.shape)
                    for key, x in zip(self._slot_names, slots.arrays, strict=True)
                },
            }
            for path, slots in self._slots.items()
            if path in present
        }
        return {
            "steps": self._steps,
            "lr": None if callable(self._lr) else self._lr,
            "params": params,
        }

    @uninterrupted
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` returned, from any device.

        A saved `lr` replaces a float, but not a schedule. If `state` does not fit, `ValueError` is
        raised and nothing changes.
        """
        protocol.require_keys("state", state, ("steps", "lr", "params"))
        steps = protocol.checked_count("steps", state["steps"])
        rate = state["lr"]
        if rate is not None:
            rate = as_finite("lr", protocol.checked_number("lr", rate), 0)
        params = distinct("params", self._params)
        protocol.require_keys("params", state["params"], (), params)
        self._slots = {
            path: self._checked_slots(f"params[{path!r}]", saved, params[path])
            for path, saved in state["params"].items()
        }
        self._steps = steps
        if rate is not None and not callable(self._lr):
            self._lr = rate

    def _checked_slots(self, name: str, saved: Any, param: Any) -> Slots:
        protocol.require_keys(name, saved, ("steps", *self._slot_names))
        shape: Any
        if isinstance(param, Parameter):
            shape, device = param._layout[0], param._place
        else:
            shape, device = tuple(param.shape), device_of(param)
        arrays = []
        for key in self._slot_names:
            array = protocol.checked_array(f"{name}[{key!r}]", saved[key], shape, np.float64)
            shape = array.shape
            arrays.append(moved(duplicate(array).ravel(), device))
        return Slots(protocol.checked_count(f"{name}['steps']", saved["steps"]), shape, arrays)
