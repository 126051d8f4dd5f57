"""The outputs of a Q-function, for discrete and for continuous actions."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import as_float, cast, float_dtype
from jitops._core.arrays.kinds import Array, array_module
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    FLOATS,
    Spec,
    floats,
)
from jitops._core.calls.transfer import as_follower
from jitops._core.checks import require_broadcast, require_integers
from jitops._core.tracers import is_compiling
from jitops.nn.layers import promoted, shape_of
from jitops.scatter import gather


@op(
    q_values=Role.CONSTANT,
    cpu_plans=False,
    results=lambda q_values: Spec(q_values.shape[:1], np.int64),
)
def _best(q_values: Array) -> Array:
    return q_values.argmax(1).astype(np.int64, copy=False)


@op(
    "q_values",
    actions=Role.CONSTANT,
    cpu_plans=False,
    results=lambda q_values: Spec(q_values.shape[:1], q_values.dtype),
)
def _chosen(q_values: Array, actions: Array, mode: str) -> Array:
    require_integers("actions", actions)
    if actions.shape != (len(q_values),):
        raise ValueError(f"actions must have shape ({len(q_values)},), got shape {actions.shape}")
    try:
        return gather(q_values, (array_module(actions).arange(len(actions)), actions), mode=mode)
    except IndexError as error:
        raise IndexError(f"actions must be in [0, {q_values.shape[1]}): {error}") from None


@op(
    "value",
    "best",
    results=lambda value, best: Spec(
        value.shape, np.promote_types(floats(value).dtype, floats(best).dtype)
    ),
)
def _difference(value: Array, best: Array) -> Array:
    """As an op, so that it runs on the arrays' device and not on the current one."""
    return as_float(value) - as_float(best)


class DiscreteActionValue:
    """The values of a finite set of actions, for a batch of states.

    Values keep their gradients, and only `evaluate_actions` waits for the GPU.

    Parameters
    ----------
    q_values : array of shape (batch, actions)

    Examples
    --------
    >>> q = jo.nn.DiscreteActionValue(np.array([[1.0, 3.0], [5.0, 2.0]]))
    >>> q.greedy_actions, q.max, q.evaluate_actions([0, 1])
    (array([1, 0]), array([3., 5.]), array([1., 2.]))
    """

    def __init__(self, q_values: Array) -> None:
        shape = shape_of(q_values)
        if len(shape) != 2 or not shape[1]:
            raise ValueError(f"q_values must have shape (batch, actions), got shape {shape}")
        self.q_values = q_values

    @property
    def greedy_actions(self) -> Array:
        """The best action in each state, as int64; of equal ones, the first."""
        return _best(self.q_values)

    @property
    def max(self) -> Array:
        """The value of each greedy action, of shape (batch,)."""
        return _chosen(self.q_values, self.greedy_actions, "clip")

    def evaluate_actions(self, actions: Array) -> Array:
        """Return the value of one action for each state. One out of range raises `IndexError`."""
        return _chosen(self.q_values, actions, "raise")

    def compute_advantage(self, actions: Array) -> Array:
        """Return ``evaluate_actions(actions) - max``."""
        return _difference(self.evaluate_actions(actions), self.max)


@op(
    "mu",
    low=Role.CONSTANT,
    high=Role.CONSTANT,
    nullable=("low", "high"),
    cpu_plans=False,
    results=FLOATS,
)
def _clipped(mu: Array, low: Array, high: Array) -> Array:
    best = as_float(mu).copy()
    for bound, beyond in ((low, np.less), (high, np.greater)):
        if bound is not None:
            bound = cast(bound, best.dtype)
            best = np.where(beyond(best, bound), bound, best)
    return best


@op(
    "mu",
    "mat",
    "v",
    "actions",
    cpu_plans=False,
    results=lambda mu, mat, v: Spec(mu.shape[:1], float_dtype(mu.dtype, mat.dtype, v.dtype)),
)
def _quadratic(mu: Array, mat: Array, v: Array, actions: Array) -> Array:
    if actions.shape != mu.shape:
        raise ValueError(f"actions must have shape {mu.shape}, got shape {actions.shape}")
    mu, mat, v = promoted(mu, mat, v)
    away = cast(actions, mu.dtype) - mu
    return v.reshape(len(mu)) - (away[:, :, None] * mat * away[:, None, :]).sum((1, 2)) / 2


def _as_bound(name: str, bound: Any, shape: tuple[int, ...]) -> Any:
    if bound is not None:
        require_broadcast(name, shape_of(bound), shape)
    # The bounds of an action space live on the host, wherever `mu` is.
    return as_follower(bound)


@op(low=Role.CONSTANT, high=Role.CONSTANT)
def _require_ordered(low: Array, high: Array) -> None:
    if not (low <= high).all():
        raise ValueError(f"min_action must be at most max_action, got {low} and {high}")


@op("mu", low=Role.CONSTANT, high=Role.CONSTANT, results=lambda mu: mu)
def _once_ordered(mu: Array, low: Array, high: Array) -> Array:
    """The check as a step of a graph, which keeps only what a result depends on."""
    _require_ordered(low, high)
    return mu.copy()


class QuadraticActionValue:
    r"""The values of continuous actions, as in normalized advantage functions (Gu et al., 2016).

    .. math:: Q(a) = v - \tfrac12 (a - \mu)^T M (a - \mu)

    Values and greedy actions keep their gradients.

    Parameters
    ----------
    mu : array of shape (batch, size)
    mat : array of shape (batch, size, size)
        :math:`M`, positive semidefinite.
    v : array of shape (batch,) or (batch, 1)
    min_action, max_action : float or array that broadcasts to `mu`, optional
        They may be NumPy arrays whatever the device. If both are on a GPU, checking that they are
        in order waits for it.

    Examples
    --------
    >>> q = jo.nn.QuadraticActionValue([[0.0, 3.0]], np.eye(2)[None], [10.0], max_action=1)
    >>> q.greedy_actions, q.max, q.evaluate_actions([[0.0, 0.0]])
    (array([[0., 1.]]), array([8.]), array([5.5]))
    """

    def __init__(
        self, mu: Array, mat: Array, v: Array, min_action: Array = None, max_action: Array = None
    ) -> None:
        shape = shape_of(mu)
        if len(shape) != 2:
            raise ValueError(f"mu must have shape (batch, size), got shape {shape}")
        if shape_of(mat) != (*shape, shape[1]):
            raise ValueError(f"mat must have shape {(*shape, shape[1])}, got shape {shape_of(mat)}")
        if shape_of(v) not in (shape[:1], (shape[0], 1)):
            raise ValueError(f"v must have shape {shape[:1]}, got shape {shape_of(v)}")
        self._low = _as_bound("min_action", min_action, shape)
        self._high = _as_bound("max_action", max_action, shape)
        if min_action is not None and max_action is not None:
            if is_compiling():
                mu = _once_ordered(mu, self._low, self._high)
            else:
                _require_ordered(self._low, self._high)
        self.mu, self.mat, self.v = mu, mat, v

    @property
    def greedy_actions(self) -> Array:
        """`mu`, clipped to the bounds.

        That is the best action within them if `mat` is diagonal or no bound is reached.
        """
        return _clipped(self.mu, self._low, self._high)

    @property
    def max(self) -> Array:
        """The value of each greedy action, of shape (batch,)."""
        return self.evaluate_actions(self.greedy_actions)

    def evaluate_actions(self, actions: Array) -> Array:
        """Return the values of `actions`, of shape (batch, size). They are not clipped."""
        return _quadratic(self.mu, self.mat, self.v, actions)

    def compute_advantage(self, actions: Array) -> Array:
        """Return ``evaluate_actions(actions) - max``."""
        return _difference(self.evaluate_actions(actions), self.max)
