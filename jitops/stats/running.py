"""Moments of data that arrives in batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jitops._core.arrays.allocation import filled
from jitops._core.arrays.gpu_interop import refuse_capture
from jitops._core.arrays.kinds import Array, array_module, device_of
from jitops._core.arrays.layout import dense
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.calls.dimensions import by_name
from jitops._core.calls.transfer import to_device
from jitops._core.checks import as_axes, as_bool, as_int
from jitops._core.devices import CPU, device_name
from jitops._core.interrupts import uninterrupted
from jitops._core.loops.axes import reduction
from jitops._core.loops.index import Each
from jitops._core.rules.moments import merged_variances
from jitops._core.untraced import eagerly
from jitops.stats.variance import Axes, kept_moments

f64 = np.float64
_FIELDS = ("count", "mean", "var")


@Each
def _merge(at: Any, out: Any, state: Any, counts: Any, means: Any, variances: Any) -> None:
    """`counts` may be one count for all."""
    i, n = np.int64(at), len(means)
    mine, theirs = state[i], counts[min(i, len(counts) - 1)]
    mean, var = state[n + i], state[2 * n + i]
    if mine == 0:
        mean, var = means[i], variances[i]
    elif theirs != 0:
        _, mean, var = merged_variances((0, mean, var), mine, (0, means[i], variances[i]), theirs)
    out[i], out[n + i], out[2 * n + i] = mine + theirs, mean, var


def _no_data(shape: tuple[int, ...], like: Array) -> Array:
    state = array_module(like).zeros((3, *shape))
    state[1:] = np.nan
    return state


def _merged(name: str, state: Array, counts: Array, means: Array, variances: Array) -> Array:
    """A new state: `state`, or None, joined with the moments of the argument called `name`."""
    parts = [counts, means, variances]
    state = _no_data(means.shape, means) if state is None else state
    if state.shape[1:] != means.shape:
        raise ValueError(
            f"{name} must have moments of shape {state.shape[1:]} like the earlier data, "
            f"got shape {means.shape}"
        )
    mine, theirs = device_of(state), device_of(means)
    if mine != theirs and CPU not in (mine, theirs):
        raise TypeError(
            f"{name} and the earlier data must be on the same device, got {device_name(theirs)} "
            f"and {device_name(mine)}; see jitops.to_device"
        )
    if mine != theirs:
        state, parts = to_device((state, parts), device_name(max(mine, theirs)))
    with Boundary([(name, state)]):
        out = array_module(state).empty(state.shape)
        _merge.run(means.size, 8, out.ravel(), state.ravel(), *[dense(x).ravel() for x in parts])
    return out


def _checked_state(name: str, state: Any) -> Array:
    if not isinstance(state, Mapping) or set(state) != set(_FIELDS):
        got = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"{name} must be a dict with the keys {list(_FIELDS)}, got {got}")
    named = [(f"{name}[{field!r}]", state[field]) for field in _FIELDS]
    try:
        with Boundary(named) as boundary:
            arrays = [boundary.take(*pair, Role.CONSTANT) for pair in named]
            shapes = [getattr(each, "shape", None) for each in arrays]
            if None in shapes or len(set(shapes)) > 1:
                raise ValueError(f"{name} must hold arrays of one shape, got the shapes {shapes}")
            stacked = array_module(arrays[0]).stack([each.astype(f64) for each in arrays])
            if bool((stacked[::2] < 0).any()):
                raise ValueError(f"{name} must not hold a negative count or variance")
            return dense(stacked) if stacked.ndim > 1 or bool(stacked[0] != 0) else None
    except TypeError as error:
        raise ValueError(str(error)) from None


class RunningMoments:
    """The mean and the variance of everything seen so far, in constant memory.

    Batches and other instances are merged by an exact formula in float64, so neither their order
    nor their sizes matter beyond rounding. The state moves to the GPU with the first CUDA array,
    and only `load_state_dict` waits for it. No gradient flows through.

    Parameters
    ----------
    axis : int or sequence of int, optional
        The axes of each batch to reduce: 0 keeps moments for each feature. By default, all. For
        DataArrays they may be names.
    skip_nan : bool
        Leave out the elements that are NaN.

    Examples
    --------
    >>> seen = jo.RunningMoments()
    >>> seen.update([1.0, 2.0])
    >>> seen.update(4.0, weights=2)
    >>> seen
    RunningMoments(count=4.0, mean=2.75, var=1.6875)
    """

    def __init__(self, axis: Axes = None, *, skip_nan: bool = False) -> None:
        if axis is not None:
            several = isinstance(axis, tuple | list | range)
            given: Any = axis if several else [axis]
            axis = tuple(x if isinstance(x, str) else as_int("axis", x) for x in given)  # type: ignore[misc]
        self._axis, self._skip_nan = axis, as_bool("skip_nan", skip_nan)
        self._state: Array = None  # count, mean and variance, stacked; replaced, never changed

    def update(self, x: Array, weights: Array = None) -> None:
        """Add a batch, or one number. `weights` mean what they do in `moments`."""
        self._state = eagerly(self._updated, "x", x, weights)

    def _updated(self, name: str, x: Array, weights: Array) -> Array:
        if x is None:
            raise TypeError(f"{name} must be an array or a number, got None")
        given = {name: x, "weights": weights, "axis": self._axis}
        x, weights, axis = by_name(given, (name, "weights")).values()
        with Boundary([(name, x), ("weights", weights)]) as boundary:
            refuse_capture("the state of running moments", boundary.device)
            x = boundary.take(name, x, Role.CONSTANT | Role.DIRECT)
            weights = boundary.take("weights", weights, Role.CONSTANT)
            axes = as_axes(axis, x.ndim)
            _, shape, length, _ = reduction(x.shape, axes)
            mean, var, *total = kept_moments(x, weights, axes, self._skip_nan, 0.0, f64)
            counts = total[0] if total else filled(x, (), length, f64)
            return _merged(name, self._state, counts, mean.reshape(shape), var)

    def merge(self, other: RunningMoments) -> None:
        """Add everything that `other` has seen. `other` is unchanged."""
        self._state = self._joined("other", other)

    def _joined(self, name: str, other: RunningMoments) -> Array:
        if not isinstance(other, RunningMoments):
            raise TypeError(f"{name} must be a RunningMoments, got {type(other).__name__}")
        if (state := other._state) is None:
            return self._state
        with Boundary([(name, state)]):
            return _merged(name, self._state, state[0, ...], state[1, ...], state[2, ...])

    def _field(self, index: int) -> Array:
        state = _no_data((), None) if self._state is None else self._state
        with Boundary([("state", state)]):
            return state[index, ...].copy()

    @property
    def count(self) -> Array:
        """The number of elements, or their total weight: a float64 NumPy or CuPy array."""
        return self._field(0)

    @property
    def mean(self) -> Array:
        """Their mean, an array like `count`; NaN before any data."""
        return self._field(1)

    @property
    def var(self) -> Array:
        """Their variance, which divides by `count`."""
        return self._field(2)

    @property
    def std(self) -> Array:
        """The square root of `var`."""
        var = self.var
        with Boundary([("var", var)]):
            return np.sqrt(var, out=var)

    def state_dict(self) -> dict[str, Array]:
        """Return copies of `count`, `mean` and `var`, by name."""
        return {field: self._field(index) for index, field in enumerate(_FIELDS)}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Continue from a `state_dict`. A bad one raises `ValueError` and changes nothing."""
        self._state = _checked_state("state", state)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value}" for name, value in self.state_dict().items())
        return f"{type(self).__name__}({fields})"


class Summary(Mapping[str, RunningMoments]):
    """A `RunningMoments` for each name, for logging a training loop. It reads like a dict of them.

    `add` does not wait for the GPU; `means` and `statistics` do.

    Examples
    --------
    >>> summary = jo.Summary()
    >>> summary.add({"loss": 3.0, "accuracy": 0.5})
    >>> summary.add({"loss": 1.0})
    >>> summary.means()
    {'loss': 2.0, 'accuracy': 0.5}
    >>> summary.statistics()["loss.std"]
    1.0
    """

    # A mapping compares by value, but the moments inside it do not.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self) -> None:
        self._moments: dict[str, RunningMoments] = {}

    def __getitem__(self, name: str) -> RunningMoments:
        return self._moments[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._moments)

    def __len__(self) -> int:
        return len(self._moments)

    def _entry(self, name: str) -> RunningMoments:
        if not isinstance(name, str):
            raise TypeError(f"names must be strings, got {name!r}")
        return self._moments.get(name) or RunningMoments()

    @uninterrupted
    def _commit(self, states: dict[str, Array]) -> None:
        for name, state in states.items():
            self._moments.setdefault(name, self._entry(name))._state = state

    def add(self, values: Mapping[str, Array], weights: Array = None) -> None:
        """Add a number, or every element of an array, under each name.

        `weights`, such as the batch size, broadcasts to each value.
        """
        if not isinstance(values, Mapping):
            raise TypeError(f"values must be a dict, got {type(values).__name__}")
        self._commit(
            {
                name: eagerly(self._entry(name)._updated, f"values[{name!r}]", value, weights)
                for name, value in values.items()
            }
        )

    def merge(self, other: Summary) -> None:
        """Add everything that `other` has seen. `other` is unchanged."""
        if not isinstance(other, Summary):
            raise TypeError(f"other must be a Summary, got {type(other).__name__}")
        self._commit({k: self._entry(k)._joined(f"other[{k!r}]", v) for k, v in other.items()})

    def clear(self) -> None:
        """Forget every name."""
        self._moments = {}

    def means(self) -> dict[str, float]:
        """Return each name's mean."""
        return {name: float(seen.mean) for name, seen in self.items()}

    def statistics(self) -> dict[str, float]:
        """Return each name's mean, and its standard deviation under ``name + ".std"``."""
        found = {}
        for name, seen in self.items():
            found[name], found[f"{name}.std"] = float(seen.mean), float(seen.std)
        if len(found) < 2 * len(self):
            clash = next(name for name in self if f"{name}.std" in self)
            raise ValueError(f"the name '{clash}.std' hides the deviation of {clash!r}")
        return found

    def state_dict(self) -> dict[str, dict[str, Array]]:
        """Return each name's `RunningMoments.state_dict`."""
        return {name: seen.state_dict() for name, seen in self.items()}

    def load_state_dict(self, state: Mapping[str, Mapping[str, Array]]) -> None:
        """Start over from a `state_dict`. A bad one raises `ValueError` and changes nothing."""
        if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
            raise ValueError(f"state must be a dict with strings for keys, got {state!r}")
        states = {name: _checked_state(f"state[{name!r}]", each) for name, each in state.items()}
        for name, each in states.items():
            if each is not None and each.ndim > 1:
                raise ValueError(f"state[{name!r}] must hold scalars, got shape {each.shape[1:]}")
        self.clear()
        self._commit(states)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._moments})"
