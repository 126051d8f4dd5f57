"""`LSTM`: stacked layers over sequences of different lengths."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.arrays.randomness import generator
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.transfer import to_host
from jitops._core.checks import as_bool, as_int, as_real, require_integers
from jitops.nn.layers import as_size, dropout, promoted, shape_of, sized
from jitops.nn.module import Module
from jitops.nn.parameter import Parameter, branch
from jitops.nn.recurrence import Steps, recur
from jitops.scatter import gather


def _uniform(rng: np.random.Generator, shape: tuple[int, ...], bound: float) -> np.ndarray:
    return rng.uniform(-bound, bound, shape)


class _Packing(NamedTuple):
    """Where the steps of a padded batch lie among the packed rows."""

    steps: Steps
    order: Array = None  # the sequences, longest first; None if all are of full length
    rank: Array = None  # the inverse of `order`
    source: Array = None  # for each packed row, its place in the flat batch
    target: Array = None  # for each place, its packed row; -1 in the padding


def _as_lengths(lengths: Any, time: int, batch: int) -> np.ndarray:
    lengths = to_host("lengths", lengths)
    require_integers("lengths", lengths)
    if lengths.shape != (batch,):
        raise ValueError(f"lengths must have shape ({batch},), got shape {lengths.shape}")
    if (wrong := lengths[(lengths < 0) | (lengths > time)]).size:
        raise ValueError(f"lengths must be in [0, {time}], the length of x, got {wrong[0]}")
    return lengths.astype(np.int64)


def _packing(lengths: Any, time: int, batch: int, xp: Any) -> _Packing:
    if lengths is not None:
        lengths = _as_lengths(lengths, time, batch)
    if lengths is None or (lengths == time).all():
        return _Packing(tuple((t * batch, batch) for t in range(time if batch else 0)))
    order = np.argsort(-lengths, kind="stable")
    running = np.arange(time)[:, None] < lengths[order]
    source = (np.arange(time)[:, None] * batch + order)[running]
    target = np.full(time * batch, -1)
    target[source] = np.arange(source.size)
    counts = [count for count in running.sum(1).tolist() if count]
    steps = tuple(zip(itertools.accumulate(counts, initial=0), counts, strict=False))
    return _Packing(steps, *map(xp.asarray, (order, np.argsort(order), source, target)))


def _take(x: Array, indices: Array, axis: int = 0) -> Array:
    return x if indices is None else gather(x, indices, axis=axis, mode="drop")


def _stacked(arrays: tuple[Array, ...]) -> Array:
    return np.stack(arrays) if len(arrays) > 1 else arrays[0].reshape(1, *arrays[0].shape)


@op("x", "h", "c", weights=Role.SEQUENCE, nullable=("h", "c"))
def _run(x: Array, h: Array, c: Array, weights: Any, lengths: Any, lstm: LSTM) -> Any:
    x, h, c, *weights = promoted(x, h, c, *weights)
    x = x.swapaxes(0, 1) if lstm.batch_first else x
    (time, batch, features), xp = x.shape, array_module(x)
    directions, width = 1 + lstm.bidirectional, lstm.hidden_size
    shape = (lstm.num_layers * directions, batch, width)
    for name, state in (("h", h), ("c", c)):
        if state is not None and state.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got shape {state.shape}")
    packing = _packing(lengths, time, batch, xp)
    h, c = (xp.zeros(shape, x.dtype) if s is None else _take(s, packing.order, 1) for s in (h, c))
    rows = _take(x.reshape(time * batch, features), packing.source)

    count, results = len(weights) // shape[0], []
    for layer in range(lstm.num_layers):
        if layer and lstm.training and lstm.dropout:
            rows = dropout(rows, lstm.dropout, rng=lstm.rng)
        for direction in range(directions):
            k = layer * directions + direction
            w_ih, w_hh, *biases = weights[k * count : (k + 1) * count]
            bias = biases[0] + biases[1] if biases else xp.zeros(4 * width, x.dtype)
            steps = packing.steps[::-1] if direction else packing.steps
            results.append(recur(rows, w_ih, w_hh, bias, h[k], c[k], steps=steps))
        outs = [result[0] for result in results[-directions:]]
        rows = np.concatenate(outs, axis=1) if lstm.bidirectional else outs[0]

    y = _take(rows, packing.target).reshape(time, batch, directions * width)
    _, *states = zip(*results, strict=True)
    h, c = (_take(_stacked(state), packing.rank, 1) for state in states)
    return y.swapaxes(0, 1) if lstm.batch_first else y, (h, c)


class LSTM(Module):
    """Stacked long short-term memory layers, as torch's ``LSTM``.

    The parameters have torch's names, shapes and order of gates: ``weight_ih_l0``,
    ``weight_hh_l0``, ``bias_ih_l0``, ``bias_hh_l0`` and so on, ending in ``_reverse`` for the
    second direction. All start uniform within ``1 / sqrt(hidden_size)``.

    Parameters
    ----------
    input_size : int or None
        None takes it from the first input.
    hidden_size, num_layers : int
    bias : bool
    batch_first : bool
        Inputs and outputs are ``(batch, time, features)``, not ``(time, batch, features)``.
    dropout : float
        In training, applied to the output of every layer but the last.
    bidirectional : bool
    dtype : dtype
    rng : int or numpy.random.Generator, optional
        Seeds the initial values and the dropout.

    Examples
    --------
    >>> lstm = jo.nn.LSTM(3, 8, num_layers=2)
    >>> y, (h, c) = lstm(np.ones((5, 2, 3), np.float32), lengths=[5, 2])
    >>> y.shape, h.shape
    ((5, 2, 8), (2, 2, 8))
    >>> np.array_equal(h[-1, 1], y[1, 1]), bool(y.array[2:, 1].any())
    (True, False)
    """

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        dtype: Any = np.float32,
        rng: Any = None,
    ) -> None:
        inputs = as_size("input_size", input_size)
        self.hidden_size = width = as_int("hidden_size", hidden_size, minimum=1)
        self.num_layers = as_int("num_layers", num_layers, minimum=1)
        self.batch_first = as_bool("batch_first", batch_first)
        self.dropout = as_real("dropout", dropout, 0, 1)
        self.bidirectional = as_bool("bidirectional", bidirectional)
        rng, initializer = generator(rng), partial(_uniform, bound=width**-0.5)
        suffixes = ("", "_reverse")[: 1 + self.bidirectional]
        self._names = []
        for layer, suffix in itertools.product(range(self.num_layers), suffixes):
            features = width * len(suffixes) if layer else inputs
            shapes: dict[str, Any] = {"weight_ih": (features,), "weight_hh": (width,)}
            shapes.update({"bias_ih": (), "bias_hh": ()} if as_bool("bias", bias) else {})
            for kind, rest in shapes.items():
                self._names.append(f"{kind}_l{layer}{suffix}")
                new = Parameter(
                    shape=(4 * width, *rest), initializer=initializer, dtype=dtype, rng=rng
                )
                setattr(self, self._names[-1], new)
        self.rng = branch(rng)

    def forward(
        self, x: Array, state: tuple[Array, Array] | None = None, *, lengths: Array = None
    ) -> tuple[Array, tuple[Array, Array]]:
        """Run over a batch of sequences.

        Parameters
        ----------
        x : array of shape (time, batch, input_size)
        state : pair of arrays of shape (num_layers * directions, batch, hidden_size), optional
            The hidden and cell states to start from. By default 0.
        lengths : integers of shape (batch,), optional
            In any order; 0 is allowed. What lies beyond a length is never read and costs nothing.
            They may be on the host whatever the device; on a GPU, reading them waits for it.

        Returns
        -------
        y : array of shape (time, batch, directions * hidden_size)
            The last layer's outputs; 0 beyond each length.
        state : pair of arrays
            After each sequence's own last step.
        """
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(f"state must be a pair (h, c), got {type(state).__name__}")
        weights, shape = tuple([getattr(self, name) for name in self._names]), shape_of(x)
        features = weights[0]._layout[0][1]
        if len(shape) != 3 or features not in (None, shape[2]):
            axes = "batch, time" if self.batch_first else "time, batch"
            expected = f"({axes}, {features or 'input_size'})"
            raise ValueError(f"x must have shape {expected}, got shape {shape}")
        h, c = state or (None, None)
        if features is not None:
            return _run(x, h, c, weights, lengths, self)
        with sized(weights, (4 * self.hidden_size, shape[2])):
            return _run(x, h, c, weights, lengths, self)
