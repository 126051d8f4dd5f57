"""`SGD` and `Adam`, with torch's conventions."""

from __future__ import annotations

import math
from typing import Any

from jitops._core.arrays.kinds import Array
from jitops._core.calls.updates import Pair, apply_all
from jitops._core.checks import as_bool, as_finite, as_real
from jitops._core.jit.compile import rule
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import sqrt
from jitops.optim.optimizer import Optimizer, Rate


@rule
def _gradient(w: Any, g: Any, scale: float, decay: float) -> Any:
    """`g` clipped, plus weight decay; no decay must mean none even where `w` is infinite."""
    g = g * type(w)(scale)
    return g + type(w)(decay) * w if decay else g


@Each
def _descend(i: int, w: Array, grad: Array, numbers: Any) -> None:
    rate, scale, decay = numbers
    w[i] -= type(w[i])(rate) * _gradient(w[i], grad[i], scale, decay)


@Each
def _descend_with_momentum(i: int, w: Array, grad: Array, v: Array, numbers: Any) -> None:
    rate, scale, decay, momentum, share, nesterov = numbers
    real = type(w[i])
    g = _gradient(w[i], grad[i], scale, decay)
    velocity = real(momentum) * v[i] + real(share) * g
    v[i] = velocity
    w[i] -= real(rate) * (g + real(momentum) * velocity if nesterov else velocity)


@rule
def _adam_averages(i: int, w: Array, grad: Array, m: Array, v: Array, numbers: Any) -> Any:
    _, scale, decay, _, beta1, beta2, _, _ = numbers
    real = type(w[i])
    g = _gradient(w[i], grad[i], scale, decay)
    mean = m[i] + real(1 - beta1) * (g - m[i])
    square = real(beta2) * v[i] + real(1 - beta2) * g * g
    m[i], v[i] = mean, square
    return mean, square


@rule
def _adam_moved(w: Any, mean: Any, square: Any, numbers: Any) -> Any:
    rate, _, _, shrink, _, _, debias, eps = numbers
    real = type(w)
    return real(shrink) * w - real(rate) * mean / (sqrt(square) * real(debias) + real(eps))


@Each
def _adam(i: int, w: Array, grad: Array, m: Array, v: Array, numbers: Any) -> None:
    mean, square = _adam_averages(i, w, grad, m, v, numbers)
    w[i] = _adam_moved(w[i], mean, square, numbers)


@Each
def _amsgrad(i: int, w: Array, grad: Array, m: Array, v: Array, top: Array, numbers: Any) -> None:
    mean, square = _adam_averages(i, w, grad, m, v, numbers)
    square = top[i] if top[i] > square else square
    top[i], w[i] = square, _adam_moved(w[i], mean, square, numbers)


def as_decay_rate(name: str, value: Any) -> float:
    """`value` as the weight that a moving average gives its past: in ``[0, 1)``."""
    beta = as_real(name, value, 0, 1)
    if beta == 1:
        raise ValueError(f"{name} must be below 1, got {beta}")
    return beta


class SGD(Optimizer):
    r"""Stochastic gradient descent with momentum, equal to ``torch.optim.SGD`` step for step.

    .. math:: v \leftarrow \mu v + (1 - \text{dampening}) g, \quad w \leftarrow w - \text{lr}\, v

    A step is one kernel for each parameter. It waits for the GPU only with `clip_norm`.

    Parameters
    ----------
    params : Module, array, or nested lists and dicts of them
        Changed in place. The arrays are Variables, torch tensors or plain arrays.
    lr : float or schedule
    momentum : float
    dampening : float
        Not applied to a parameter's first step.
    weight_decay : float
        Adds ``weight_decay * w`` to the gradient.
    nesterov : bool
        Step along :math:`g + \mu v`. It needs momentum, and no dampening.
    clip_norm : float, optional
        First scale the gradients down, if need be, so that their joint norm is at most this. A
        norm that is not finite raises `ValueError`.

    Examples
    --------
    >>> w = jo.nn.Parameter(np.array([1.0, 2.0]))
    >>> optimizer = jo.optim.SGD([w], lr=0.1, momentum=0.9)
    >>> np.sum(w * w).backward()
    >>> optimizer.step()
    >>> w.array
    array([0.8, 1.6])
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        *,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        clip_norm: float | None = None,
    ) -> None:
        self._momentum = as_finite("momentum", momentum, 0)
        self._dampening = as_real("dampening", dampening, 0, 1)
        self._decay = as_finite("weight_decay", weight_decay, 0)
        self._nesterov = as_bool("nesterov", nesterov)
        if self._nesterov and (self._dampening or not self._momentum):
            raise ValueError(
                "nesterov needs a momentum above 0 and no dampening, got "
                f"momentum={momentum} and dampening={dampening}"
            )
        super().__init__(params, lr, clip_norm, ("velocity",) if self._momentum else ())

    def _advance(self, pairs: dict[str, Pair], rate: float) -> None:
        common, jobs = (rate, self._scale(pairs), self._decay), []
        for pair, slots in self._next_slots(pairs):
            share = 1.0 if slots.steps == 1 else 1 - self._dampening
            more = (self._momentum, share, float(self._nesterov)) if self._momentum else ()
            jobs.append((pair, (*slots.arrays, common + more)))
        apply_all(_descend_with_momentum if self._momentum else _descend, jobs)


class Adam(Optimizer):
    r"""Adam (Kingma and Ba, 2015), equal to ``torch.optim.Adam`` step for step.

    .. math:: w \leftarrow w - \text{lr}\, \hat m / (\sqrt{\hat v} + \epsilon)

    :math:`\hat m` and :math:`\hat v` are the debiased moving averages of the gradient and its
    square. A step is one kernel for each parameter. It waits for the GPU only with `clip_norm`.

    Parameters
    ----------
    params, lr, clip_norm
        As for `SGD`.
    betas : pair of float
        The decay rates of the two averages, in [0, 1).
    eps : float
    weight_decay : float
        Adds ``weight_decay * w`` to the gradient.
    decoupled_weight_decay : bool
        Multiply `w` by ``1 - lr * weight_decay`` instead, as AdamW does.
    amsgrad : bool
        Divide by the largest :math:`v` so far.

    Examples
    --------
    >>> params = {"w": np.array([1.0, -2.0])}
    >>> optimizer = jo.optim.Adam(params, lr=jo.schedules.cosine_decay(0.1, 1000))
    >>> optimizer.step(jo.grad(lambda p: np.sum(p["w"] ** 2))(params))
    >>> params["w"].round(6)
    array([ 0.9, -1.9])
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        amsgrad: bool = False,
        clip_norm: float | None = None,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, got {betas!r}")
        self._betas = tuple(as_decay_rate(f"betas[{i}]", beta) for i, beta in enumerate(betas))
        self._eps = as_finite("eps", eps, 0)
        self._decay = as_finite("weight_decay", weight_decay, 0)
        self._decoupled = as_bool("decoupled_weight_decay", decoupled_weight_decay)
        self._amsgrad = as_bool("amsgrad", amsgrad)
        names = ("mean", "square", "max_square")
        super().__init__(params, lr, clip_norm, names[: 2 + self._amsgrad])

    def _advance(self, pairs: dict[str, Pair], rate: float) -> None:
        scale, (beta1, beta2), jobs = self._scale(pairs), self._betas, []
        decay, shrink = (0.0, 1 - rate * self._decay) if self._decoupled else (self._decay, 1.0)
        for pair, slots in self._next_slots(pairs):
            size = rate / (1 - beta1**slots.steps)
            debias = 1 / math.sqrt(1 - beta2**slots.steps)
            numbers = (size, scale, decay, shrink, beta1, beta2, debias, self._eps)
            jobs.append((pair, (*slots.arrays, numbers)))
        apply_all(_amsgrad if self._amsgrad else _adam, jobs)
