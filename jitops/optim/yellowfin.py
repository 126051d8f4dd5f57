"""`YellowFin`: momentum SGD that tunes its own learning rate and momentum."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.calls.transfer import moved
from jitops._core.calls.updates import Pair, apply_all
from jitops._core.checks import as_bool, as_int
from jitops._core.devices import CPU
from jitops._core.interrupts import uninterrupted
from jitops._core.jit.compile import rule
from jitops._core.loops.index import Each
from jitops.checkpoint import protocol
from jitops.optim.descent import as_decay_rate
from jitops.optim.optimizer import Optimizer, Rate, as_rate, rate_at, square, total

_MIN_VARIANCE = 1e-6
_MIN_SQUARED_NORM = 1e-150  # a smaller gradient counts as zero; the tuner squares this again


@Each
def _update(i: int, w: Array, grad: Array, v: Array, mean: Array, numbers: Any) -> None:
    rate, scale, momentum, share = numbers
    real = type(w[i])
    g = real(scale) * grad[i]
    velocity = real(momentum) * v[i] + g
    v[i] = velocity
    mean[i] += real(share) * (g - mean[i])
    w[i] -= real(rate) * velocity


@rule
def _is_nonzero(x: Any) -> Any:
    return np.float64(x != 0)


def _cubic_gap(p: float) -> float:
    """``1 - x`` for the root in [0, 1] of ``(1 - x)**3 = p * x``."""
    if not 1e-300 < p < 1e300:
        return float(p > 1)
    return min(1.0, 2 * math.sqrt(p / 3) * math.sinh(math.asinh(1.5 * math.sqrt(3 / p)) / 3))


@dataclasses.dataclass
class _Tuner:
    """The tuned values, and the debiased moving averages that they come from."""

    momentum: float
    count: int = 0  # of the gradients measured
    start_weight: float = 1.0  # the rate is start_weight * lr + learned_rate
    learned_rate: float = 0.0
    low: float = 0.0  # curvature, or its logarithm
    high: float = 0.0
    norm: float = 0.0
    squared_norm: float = 0.0
    distance: float = 0.0
    density: float = 0.0

    def average(self, share: float, **values: float) -> None:
        for name, value in values.items():
            setattr(self, name, (1 - share) * getattr(self, name) + share * value)


class YellowFin(Optimizer):
    """Momentum SGD that tunes its own learning rate and momentum (Zhang and Mitliagkas, 2017).

    From the gradients it estimates the range of curvatures, their variance and the distance to the
    optimum, and moves both values towards the best ones for that quadratic. An all-zero gradient
    leaves the estimates as they are, and one that is not finite raises `ValueError`. The tuner
    runs on the host, so a step waits for the GPU.

    Parameters
    ----------
    params, clip_norm
        As for `SGD`.
    lr : float or schedule
        The rate that the tuner starts from. Its weight shrinks by `beta` at each step.
    momentum : float
        The momentum that the tuner starts from.
    lr_factor : float or schedule
        Multiplies the tuned rate. Use it to anneal.
    beta : float
        The decay rate of all moving averages, in [0, 1).
    window : int
        The curvature range is that of the last `window` squared gradient norms.
    log_curvature : bool
        Average the logarithms of the range's ends, which forgets a spike sooner.
    sparsity_debias : bool
        Correct the estimates for the share of gradient entries that are zero.

    Examples
    --------
    >>> w = jo.nn.Parameter(np.array([1.0, 2.0]))
    >>> optimizer = jo.optim.YellowFin([w], lr=0.1)
    >>> for _ in range(50):
    ...     optimizer.zero_grads()
    ...     np.sum(w * w).backward()
    ...     optimizer.step()
    >>> bool(np.abs(w.array).max() < 1e-3), optimizer.momentum > 0
    (True, True)
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 0.1,
        momentum: float = 0.0,
        *,
        lr_factor: Rate = 1.0,
        beta: float = 0.999,
        window: int = 20,
        log_curvature: bool = False,
        sparsity_debias: bool = False,
        clip_norm: float | None = None,
    ) -> None:
        self._tuner = _Tuner(as_decay_rate("momentum", momentum))
        self._factor = as_rate("lr_factor", lr_factor)
        self._beta = as_decay_rate("beta", beta)
        self._window = np.zeros(as_int("window", window, minimum=1, maximum=2**24))
        self._log = as_bool("log_curvature", log_curvature)
        self._sparse = as_bool("sparsity_debias", sparsity_debias)
        super().__init__(params, lr, clip_norm, ("velocity", "mean"))

    @property
    def momentum(self) -> float:
        """The momentum of the next step."""
        return self._tuner.momentum

    @property
    def current_lr(self) -> float:
        """The learning rate of the next step."""
        tuned = self._tuner.start_weight * super().current_lr + self._tuner.learned_rate
        return tuned * rate_at("lr_factor", self._factor, self.steps)

    def _advance(self, pairs: dict[str, Pair], rate: float) -> None:
        tuner, squares = self._tuner, self._squared_norm(pairs)
        scale = self._clipping(squares)
        squares *= scale * scale
        measured = squares > _MIN_SQUARED_NORM
        # The weight of the newest value in a zero-debiased average.
        share = (1 - self._beta) / (1 - self._beta ** (tuner.count + 1)) if measured else 0.0
        density = 1.0
        if measured and self._sparse:
            nonzero = total(_is_nonzero, ((pair, pair.y) for pair in pairs.values()))
            density = nonzero / sum(pair.y.size for pair in pairs.values())
        states, numbers = self._next_slots(pairs), (rate, scale, tuner.momentum, share)
        apply_all(_update, [(pair, (*slots.arrays, numbers)) for pair, slots in states])
        if measured:
            self._measure(share, squares, density)
            if tuner.count > 1:
                self._tune(total(square, ((pair, slots.arrays[1]) for pair, slots in states)))

    def _measure(self, share: float, squares: float, density: float) -> None:
        tuner = self._tuner
        self._window[tuner.count % len(self._window)] = squares
        tuner.count += 1
        filled = self._window[: tuner.count]
        ends = filled[filled.argmin()], filled[filled.argmax()]
        low, high = map(math.log if self._log else float, ends)
        norm = math.sqrt(squares)
        tuner.average(share, low=low, high=high, density=density, norm=norm, squared_norm=squares)
        tuner.average(share, distance=tuner.norm / tuner.squared_norm)

    def _tune(self, squared_mean: float) -> None:
        tuner = self._tuner
        low, high = (
            tuner.density * (math.exp(end) if self._log else end) for end in (tuner.low, tuner.high)
        )
        variance = tuner.density * max(_MIN_VARIANCE, tuner.squared_norm - squared_mean)
        reach = tuner.distance / math.sqrt(tuner.density) * low
        # 1 - sqrt(momentum), kept apart because it would cancel where the momentum is near 1.
        gap = min(_cubic_gap(reach * reach / (2 * variance)), 2 / (math.sqrt(high / low) + 1))
        tuner.average(
            1 - self._beta, momentum=(1 - gap) ** 2, learned_rate=gap * gap / low, start_weight=0
        )

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state: that of `SGD`, the tuner's and the curvature window."""
        tuner = dataclasses.asdict(self._tuner)
        return {**super().state_dict(), "tuner": tuner, "window": self._window.copy()}

    @uninterrupted
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` returned, or raise `ValueError` with nothing changed."""
        protocol.require_keys("state", state, ("tuner", "window"), ("steps", "lr", "params"))
        rest = dict(state)
        saved = rest.pop("tuner")
        protocol.require_keys("tuner", saved, vars(self._tuner))
        tuner = _Tuner(**{k: protocol.checked_number(f"tuner[{k!r}]", v) for k, v in saved.items()})
        protocol.checked_count("tuner['count']", tuner.count)
        window = protocol.checked_array("window", rest.pop("window"), self._window.shape, float)
        super().load_state_dict(rest)
        self._tuner, self._window[:] = tuner, moved(window, CPU)
