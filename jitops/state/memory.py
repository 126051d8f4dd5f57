"""The key-value memory of Kaiser et al., "Learning to Remember Rare Events" (2017)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jitops._core.arrays.dtypes import as_float, cast
from jitops._core.arrays.kinds import Array, array_module, detach
from jitops._core.arrays.randomness import generator
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.checks import as_finite, as_int, as_positive, one_of
from jitops._core.interrupts import uninterrupted
from jitops.scatter import scatter_update, segment_sum
from jitops.state.base import CONSTANT, Buffer, as_dtype, as_indices, require_shape, take
from jitops.state.rows import require_finite

_BLANK = -1


def _unit(x: Array) -> Array:
    """Rows of length 1, whatever their scale. A row of zeros stays so, and gets no gradient."""
    scale = np.abs(detach(x)).max(axis=1, keepdims=True)
    is_zero = scale == 0
    x = np.where(is_zero, 1, x / np.where(is_zero, 1, scale))
    return np.where(is_zero, 0, x / np.sqrt((x * x).sum(axis=1, keepdims=True)))


def _along(x: Array, columns: Array) -> Array:
    """``np.take_along_axis(x, columns, 1)``, in a third of its time on small arrays."""
    return x[array_module(x).arange(len(x))[:, None], columns]


class KeyValueMemory(Buffer):
    """Unit keys with a label and an age each, looked up by cosine similarity.

    Queries are ``(batch, key_size)``, of any length but finite, and labels are integers in
    ``[0, num_labels)``. Checking them waits for the GPU. A slot that was never written matches
    nothing.

    Parameters
    ----------
    size, key_size, num_labels : int
    neighbors : int
        How many of the nearest keys `query` reports and `loss` considers; at most `size` are used.
    margin : float
        By which the nearest right key should beat the nearest wrong one.
    age_noise : float
        A new key replaces the one whose age plus uniform noise within this bound is greatest.
    rng : int or numpy.random.Generator, optional
        For that noise, which is drawn on the host, so that a seed means the same on each device.
    dtype : float32 or float64
    device : str

    Examples
    --------
    >>> memory = jo.state.KeyValueMemory(8, 2, num_labels=5, rng=0)
    >>> memory.update([[1.0, 0.0], [0.0, 1.0]], [3, 4])
    >>> labels, confidence = memory.query([[0.1, 2.0]])
    >>> labels[:, 0]
    array([4])
    >>> memory.loss([[1.0, 1.0]], [3])
    array(0.1)
    """

    def __init__(
        self,
        size: int,
        key_size: int,
        num_labels: int,
        *,
        neighbors: int = 256,
        margin: float = 0.1,
        age_noise: float = 8.0,
        rng: Any = None,
        dtype: Any = np.float32,
        device: str = "cpu",
    ) -> None:
        super().__init__(device)
        self.size = size = as_int("size", size, minimum=1)
        self.key_size = as_int("key_size", key_size, minimum=1)
        self.num_labels = as_int("num_labels", num_labels, minimum=1)
        self.neighbors = min(as_int("neighbors", neighbors, minimum=1), size)
        self.margin = as_positive("margin", margin)
        self.age_noise = as_finite("age_noise", age_noise, 0)
        self._keys = self._allocate(
            "keys", (size, self.key_size), as_dtype(dtype, floats_only=True)
        )
        self._labels = self._allocate("labels", (size,), np.int64, _BLANK, self.num_labels - 1)
        self._ages = self._allocate("ages", (size,), np.int64, most=2**63 - 1)
        self._recent = self._allocate("recent", (self.num_labels,), np.int64, _BLANK, size - 1)
        self._state["rng"] = generator(rng)

    def _queries(self, boundary: Boundary, queries: Array, role: int = CONSTANT) -> Array:
        queries = take(boundary, "queries", queries, role)
        if queries.ndim != 2 or queries.shape[1] != self.key_size:
            raise ValueError(
                f"queries must have shape (batch, {self.key_size}), got shape {queries.shape}"
            )
        require_finite("queries", detach(queries))
        return _unit(as_float(queries))

    def _true_labels(self, boundary: Boundary, labels: Array, batch: int) -> Array:
        labels = take(boundary, "labels", labels)
        require_shape("labels", labels, (batch,))
        return as_indices("labels", labels, self.num_labels)

    def _similarities(self, queries: Array) -> Array:
        products = cast(detach(queries), self._keys.dtype) @ self._keys.T
        return np.where(self._labels == _BLANK, -np.inf, products)

    def _nearest(self, similarities: Array) -> Array:
        """The slots of the nearest keys, nearest first; equally near ones in the slots' order."""
        slots = np.argpartition(-similarities, self.neighbors - 1, axis=1)[:, : self.neighbors]
        slots = np.sort(slots, axis=1)
        order = np.argsort(-_along(similarities, slots), axis=1, kind="stable")
        slots = _along(slots, order)
        # If more keys tie for nearest than there are neighbours, still agree with `update`.
        slots[:, 0] = similarities.argmax(axis=1)
        return slots

    def query(self, queries: Array) -> tuple[Array, Array]:
        """Return the labels of the nearest keys, nearest first, and the confidence in each.

        Both are ``(batch, neighbors)``; ``labels[:, 0]`` is the memory's answer. The confidence is
        the softmax of the similarities times ``max(1, log(0.2 * neighbors) / margin)``. Where the
        memory has too few keys, the label is -1 and the confidence 0. No gradient flows.
        """
        with self._crossing(queries=queries) as boundary:
            queries = self._queries(boundary, queries)
            similarities = self._similarities(queries)
            slots = self._nearest(similarities)
            near = _along(similarities, slots)
            sharpness = max(1.0, math.log(0.2 * self.neighbors) / self.margin)
            terms = np.exp((near - np.maximum(near[:, :1], -2)) * sharpness)
            confidence = terms / np.maximum(terms.sum(axis=1, keepdims=True), 1)
            result = self._labels[slots], cast(confidence, queries.dtype)
            return boundary.give(result, "queries")

    def loss(self, queries: Array, labels: Array, *, reduction: str = "mean") -> Array:
        """Return ``max(0, wrong - right + margin)``, differentiable in `queries`.

        ``right`` and ``wrong`` are the greatest similarities to a key with and without the true
        label, among the nearest keys and the one last written for that label. A query that lacks
        either costs 0. `reduction` is "mean", "sum" or "none".
        """
        one_of("reduction", reduction, ("mean", "sum", "none"))
        with self._crossing(queries=queries, labels=labels) as boundary:
            queries = self._queries(boundary, queries, Role.ARRAY)
            labels = self._true_labels(boundary, labels, len(queries))[:, None]
            similarities, xp = self._similarities(queries), array_module(labels)
            slots, recent = self._nearest(similarities), self._recent[labels]
            slots = xp.concatenate([slots, np.where(recent == _BLANK, slots[:, :1], recent)], 1)
            near, found = _along(similarities, slots), self._labels[slots]
            right, wrong = found == labels, (found != labels) & (found != _BLANK)

            def best_key(among: Array) -> Array:
                column = np.where(among, near, -np.inf).argmax(axis=1)[:, None]
                return self._keys[_along(slots, column)[:, 0]]

            direction = cast(best_key(wrong) - best_key(right), queries.dtype)
            hinge = (queries * direction).sum(axis=1) + self.margin
            losses = np.where(right.any(axis=1) & wrong.any(axis=1) & (hinge > 0), hinge, 0)
            if reduction != "none":
                count = max(len(losses), 1) if reduction == "mean" else 1
                losses = (losses.sum(keepdims=True) / count).reshape(())
            return boundary.give(losses, "queries")

    def _slots_to_replace(self, in_use: Array) -> Array:
        """Slots in the order they give way: blank, then oldest, and those `in_use` last."""
        xp = array_module(in_use)
        noise = self._state["rng"].uniform(-self.age_noise, self.age_noise, self.size)
        youth = xp.empty(self.size + 1)  # the last takes each `size` in `in_use`, which means none
        youth[:-1] = np.where(self._labels == _BLANK, -np.inf, -(self._ages + xp.asarray(noise)))
        youth[in_use] = np.inf
        return np.argsort(youth[:-1], kind="stable")

    @uninterrupted
    def update(self, queries: Array, labels: Array) -> None:
        """Remember a batch of at most `size` examples.

        A key that is nearest to queries with its own label moves to the direction of its sum with
        them. Every other query gets a slot of its own: a blank one, or else one of the oldest.
        Those slots' ages become 0, and the others grow by 1.
        """
        with self._crossing(queries=queries, labels=labels) as boundary:
            queries = cast(self._queries(boundary, queries), self._keys.dtype)
            batch = len(queries)
            labels = self._true_labels(boundary, labels, batch)
            if batch > self.size:
                raise ValueError(f"queries must have at most size={self.size} rows, got {batch}")
            nearest = self._similarities(queries).argmax(axis=1)
            hit = self._labels[nearest] == labels
            free = self._slots_to_replace(np.where(hit, nearest, self.size))
            slots = np.where(hit, nearest, free[np.maximum((~hit).cumsum() - 1, 0)])
            groups = np.searchsorted(np.sort(slots), slots)
            sums = segment_sum(queries, groups, batch, mode="drop", deterministic=True)[groups]
            old = np.where(hit[:, None], self._keys[slots], 0)
            new = _unit(old + sums)
            new = np.where((new == 0).all(axis=1, keepdims=True), old, new)  # they cancelled
            self._ages += 1
            # Queries that share a slot have the same label and the same new key.
            self._keys[slots], self._labels[slots], self._ages[slots] = new, labels, 0
            scatter_update(self._recent, labels, slots, inplace=True, mode="drop")
