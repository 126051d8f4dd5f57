"""`Linear`, `Embedding` and `dropout`, and what all layers share."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import as_float, cast, float_dtype
from jitops._core.arrays.kinds import Array, detach, device_of
from jitops._core.arrays.layout import dense
from jitops._core.arrays.randomness import new_key
from jitops._core.arrays.unwidened import result_like
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import (
    FLOATS,
)
from jitops._core.checks import as_bool, as_int, as_real, require_integers
from jitops._core.devices import CPU
from jitops._core.loops.index import Each
from jitops._core.rules.draws import uniform32
from jitops.autodiff import primitive
from jitops.autodiff.shapes import unbroadcast
from jitops.nn.module import Module
from jitops.nn.parameter import Parameter, fan_in_uniform
from jitops.scatter import gather


def as_size(name: str, value: Any) -> int | None:
    """An input size, which None leaves to the first call."""
    return None if value is None else as_int(name, value, minimum=1)


def shape_of(x: Any) -> tuple[int, ...]:
    shape = getattr(x, "shape", None)
    return np.shape(x) if shape is None else tuple(shape)


@contextmanager
def sized(parameters: Sequence[Parameter], shape: tuple[int, ...]) -> Iterator[None]:
    """Give `shape` to those not yet initialised, and take it back if the first call fails."""
    fresh = [(p, copy.deepcopy(p._rng)) for p in parameters if not p.initialized]
    try:
        for parameter, _ in fresh:
            parameter.initialize(shape)
        yield
    except BaseException:
        for parameter, rng in fresh:
            parameter._assign(None)
            parameter._rng = rng
        raise


def promoted(first: Array, *others: Array) -> Sequence[Array]:
    """The arrays, of which the `others` may be None, in their widest float dtype."""
    arrays, dtype = (first, *others), first.dtype
    for x in others:
        if dtype.kind != "f" or (x is not None and x.dtype != dtype):
            dtype = float_dtype(*[x.dtype for x in arrays if x is not None])
            return [x if x is None else cast(x, dtype) for x in arrays]
    return arrays


def _as_rows(x: Array) -> Array:
    """As one matrix: NumPy would multiply a stack of them one at a time."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@primitive
def _affine(x: Array, weight: Array, bias: Array) -> Array:
    outputs, inputs = weight.shape
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"x must have shape (..., {inputs}), got shape {x.shape}")
    y = _as_rows(x) @ weight.T
    if bias is not None:
        y += bias
    return y if x.ndim == 2 else y.reshape(*x.shape[:-1], outputs)


@_affine.defvjp_joint
def _affine_rule(needed: Any, g: Array, out: Array, x: Array, weight: Array, bias: Array) -> Any:
    g = _as_rows(g)
    return (
        needed[0] and (g @ weight).reshape(x.shape),
        needed[1] and g.T @ _as_rows(x),
        needed[2] and unbroadcast(g, bias),
    )


@op("x", "weight", "bias", nullable=("bias",))
def _linear(x: Array, weight: Array, bias: Array) -> Array:
    return _affine(*promoted(x, weight, bias))


class Linear(Module):
    """``x @ weight.T + bias``, over the last axis of `x`.

    Parameters
    ----------
    in_features : int or None
        None takes it from the first input.
    out_features : int
    bias : bool
    dtype : dtype
        Of the parameters. A result has the wider of this and the input's float dtype, except that
        half-precision input gives a half-precision result.
    rng : int or numpy.random.Generator, optional
        Seeds the initial values.

    Attributes
    ----------
    weight : Parameter of shape (out_features, in_features)
        At first uniform within ``1 / sqrt(in_features)``.
    bias : Parameter of shape (out_features,), or None
        At first 0.

    Examples
    --------
    >>> layer = jo.nn.Linear(None, 2)
    >>> layer(np.ones((5, 3))).shape, layer.weight.shape
    ((5, 2), (2, 3))
    """

    def __init__(
        self,
        in_features: int | None,
        out_features: int,
        *,
        bias: bool = True,
        dtype: Any = np.float32,
        rng: Any = None,
    ) -> None:
        self.out_features = as_int("out_features", out_features, minimum=1)
        shape = (self.out_features, as_size("in_features", in_features))
        self.weight = Parameter(shape=shape, initializer=fan_in_uniform, dtype=dtype, rng=rng)
        self.bias = constant(as_bool("bias", bias), shape[0], 0, dtype)

    def forward(self, x: Array) -> Array:
        """Map ``(..., in_features)`` to ``(..., out_features)``."""
        if self.weight.initialized:
            return _linear(x, self.weight, self.bias)
        if not (shape := shape_of(x)):
            raise ValueError("x must have shape (..., in_features), got shape ()")
        with sized([self.weight], (self.out_features, shape[-1])):
            return _linear(x, self.weight, self.bias)


def constant(wanted: bool, shape: Any, value: float, dtype: Any) -> Parameter | None:
    return Parameter(shape=shape, initializer=value, dtype=dtype) if wanted else None


def _normal_rows(rng: np.random.Generator, shape: tuple[int, ...], zero: int | None) -> np.ndarray:
    rows = rng.standard_normal(shape)
    if zero is not None:
        rows[zero] = 0
    return rows


@op("weight", ids=Role.CONSTANT)
def _embed(weight: Array, ids: Array, padding: int | None) -> Array:
    require_integers("ids", ids)
    # On the CPU, a gradient that does not depend on the thread count costs next to nothing.
    rows = gather(weight, ids, deterministic=device_of(weight) == CPU)
    if padding is None or rows is detach(rows):
        return rows
    return np.where((ids == padding)[..., None], detach(rows), rows)


class Embedding(Module):
    """A table with a vector for each id.

    Parameters
    ----------
    num_embeddings, embedding_dim : int
    padding_idx : int, optional
        An id whose vector starts as 0 and gets no gradient.
    dtype, rng
        As for `Linear`.

    Attributes
    ----------
    weight : Parameter of shape (num_embeddings, embedding_dim)
        At first standard normal.

    Examples
    --------
    >>> jo.nn.Embedding(10, 2, padding_idx=0)([[0, 0]]).array
    array([[[0., 0.],
            [0., 0.]]], dtype=float32)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        dtype: Any = np.float32,
        rng: Any = None,
    ) -> None:
        count = as_int("num_embeddings", num_embeddings, minimum=1)
        shape = (count, as_int("embedding_dim", embedding_dim, minimum=1))
        if padding_idx is not None:
            padding_idx = as_int("padding_idx", padding_idx, minimum=-count, maximum=count - 1)
            padding_idx %= count
        self.padding_idx = padding_idx
        initializer = partial(_normal_rows, zero=padding_idx)
        self.weight = Parameter(shape=shape, initializer=initializer, dtype=dtype, rng=rng)

    def forward(self, ids: Array) -> Array:
        """Map integers of any shape to ``(*ids.shape, embedding_dim)``.

        An id out of range raises `IndexError`; that check waits for the GPU.
        """
        return _embed(self.weight, ids, self.padding_idx)


@Each
def _drop(i: int, out: Array, x: Array, key: Any, p: float, scale: float) -> None:
    real = type(x[i])
    out[i] = x[i] * real(scale) if uniform32(key, i) >= np.float32(p) else real(0)


@primitive
def _dropped(x: Array, *, key: Any, p: float) -> Array:
    out = result_like(x, x.shape, x.dtype)
    _drop.run(out.size, 4, out.ravel(), dense(x).ravel(), key, p, 1 / (1 - p) if p < 1 else 1.0)
    return out


# The key makes the mask again, so none is kept.
_dropped.defvjp(lambda g, out, x, key, p: _dropped(g, key=key, p=p))


@op(x=Role.DIRECT, results=FLOATS)
def dropout(x: Array, p: float = 0.5, *, training: bool = True, rng: Any = None) -> Array:
    """Zero each element with probability `p`, and divide the others by ``1 - p``.

    A generator gives the same mask on both devices. It never waits for the GPU.

    Parameters
    ----------
    x : array
    p : float
        In [0, 1].
    training : bool
        If False the result is a copy of `x`. In a module, pass ``self.training``.
    rng : int or numpy.random.Generator, optional
        A seed gives the same mask at every call, so training needs a generator. One that is an
        attribute of a module is saved with it.

    Examples
    --------
    >>> sorted(set(jo.nn.dropout(np.ones(100), 0.75, rng=0).tolist()))
    [0.0, 4.0]
    """
    p, x = as_real("p", p, 0, 1), as_float(x)
    if not as_bool("training", training) or p == 0:
        return x.copy()
    return _dropped(x, key=new_key(rng, x), p=p)
