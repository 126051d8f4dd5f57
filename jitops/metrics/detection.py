"""COCO's mean average precision, for boxes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.arrays.layout import dense
from jitops._core.arrays.sorting import best_first
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.calls.transfer import moved, to_host
from jitops._core.checks import as_int, as_real, refuse_where
from jitops._core.devices import CPU
from jitops._core.interrupts import uninterrupted
from jitops._core.jit.threads import run_ranges
from jitops.metrics.coco_kernels import RANGES, judge, trace_curves

_SIZES = ("small", "medium", "large")
_RECALL_LEVELS = np.linspace(0, 1, 101)
_NO_CROWD, _NO_AREAS = np.empty(0, np.bool_), np.empty(0)
_CONSTANT = int(Role.CONSTANT)


class _Record(NamedTuple):
    """What is kept of some images: four arrays for the detections, and two for the true boxes."""

    scores: Array
    classes: Array
    ranks: Array
    verdicts: Array
    true_classes: Array
    counted: Array


def _numbers(name: str, values: Any) -> list[Any]:
    try:
        listed = list(values)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of numbers, got {values!r}") from None
    if not listed:
        raise ValueError(f"{name} must hold at least one number, got none")
    return listed


def _as_boxes(name: str, boxes: Array) -> Array:
    if boxes.shape[1:] != (4,):
        if boxes.shape != (0,):
            raise ValueError(f"{name} must have shape (N, 4), got shape {boxes.shape}")
        boxes = boxes.reshape(0, 4)
    return dense(boxes, np.float64)


def _column(name: str, values: Array, of: str, count: int) -> Array:
    if values.shape != (count,):
        raise ValueError(
            f"{name} must have one value for each row of {of}, shape ({count},), "
            f"got shape {values.shape}"
        )
    return values


def _as_classes(name: str, classes: Array) -> Array:
    """A copy as int64. Detectors often return classes as a column of floats."""
    if classes.dtype.kind == "f" or classes.dtype == np.uint64:
        whole = (classes == np.floor(classes)) & (abs(classes) < 2.0**63)
        refuse_where(name, classes, ~whole, "hold whole numbers that fit in int64")
    return classes.astype(np.int64)


def _grouped(classes: Array, scores: Array) -> tuple[Array, Array]:
    """The distinct classes, and the stable order by class and then falling score."""
    order = np.argsort(-scores)  # far quicker than a stable sort, which the keys below make up for
    ranked, bits = scores[order], len(order).bit_length()
    keys = np.cumsum(np.concatenate([[False], ranked[1:] != ranked[:-1]]))[: len(order)]
    order = np.sort(keys << bits | order) & (1 << bits) - 1
    names, numbers = np.unique(classes, return_inverse=True)
    numbers = numbers.astype(np.min_scalar_type(len(names)))
    return names, order[np.argsort(numbers[order], kind="stable")]


def _mean(values: Array) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan


class MeanAveragePrecision:
    """COCO's evaluation of detected boxes, as pycocotools computes it.

    Give `update` each image in turn, then call `compute`. Arrays may be of any kind and on any
    device; the matching runs on the host, so `update` waits for the GPU.

    Parameters
    ----------
    iou_thresholds : sequence of float, optional
        In [0, 1]. The default is COCO's ten, from 0.5 to 0.95.
    max_detections : sequence of int
        Limits on the detections of each image and class. Each gives a ``mar_`` figure, and all
        other figures use the largest.

    Examples
    --------
    >>> metric = jo.metrics.MeanAveragePrecision()
    >>> metric.update([[0, 0, 10, 8], [50, 50, 60, 60]], [0.9, 0.8], [1, 1], [[0, 0, 10, 10]], [1])
    >>> figures = metric.compute()
    >>> figures["map"], figures["map_50"], figures["map_large"], figures["per_class"]
    (0.7, 1.0, nan, {1: 0.7})
    """

    def __init__(
        self,
        iou_thresholds: Sequence[float] | None = None,
        max_detections: Sequence[int] = (1, 10, 100),
    ) -> None:
        given = np.linspace(0.5, 0.95, 10) if iou_thresholds is None else iou_thresholds
        self._thresholds = np.array(
            [as_real("iou_thresholds", x, 0, 1) for x in _numbers("iou_thresholds", given)]
        )
        limits = _numbers("max_detections", max_detections)
        self._limits = sorted({as_int("max_detections", x, minimum=1) for x in limits})
        self._bounds = self._thresholds.clip(0, 1 - 1e-10)  # equal boxes match, despite rounding
        self._records = [self._blank(np.empty(0), np.empty(0, np.int64), np.empty(0, np.int64))]

    def _blank(self, scores: Array, classes: Array, true_classes: Array) -> _Record:
        ranks = np.empty(len(scores), np.int64)
        verdicts = np.empty((len(scores), len(self._thresholds)), np.uint8)
        counted = np.empty(len(true_classes), np.uint8)
        return _Record(scores, classes, ranks, verdicts, true_classes, counted)

    def update(
        self,
        boxes: Array,
        scores: Array,
        classes: Array,
        true_boxes: Array,
        true_classes: Array,
        *,
        crowd: Array | None = None,
        areas: Array | None = None,
    ) -> None:
        """Add one image. Equal scores go by the order of updates, and then of rows.

        Parameters
        ----------
        boxes, scores, classes : arrays, shapes (N, 4), (N,) and (N,)
            The detections, as rows ``(x1, y1, x2, y2)`` in pixels. Classes are whole numbers.
        true_boxes, true_classes : arrays, shapes (M, 4) and (M,)
        crowd : array of shape (M,), optional
            Not 0 for a true box around a crowd. It need not be found, and detections inside it
            are neither right nor wrong.
        areas : array of shape (M,), optional
            What makes a true box small, medium or large, by default its own area. COCO's
            annotations give the area of the mask.

        Raises
        ------
        ValueError
            For a box that is not finite, a NaN score, or lengths that differ. Nothing is added.
        """
        given = {"boxes": boxes, "scores": scores, "classes": classes}
        given |= {"true_boxes": true_boxes, "true_classes": true_classes}
        for name, value in given.items():
            if value is None:
                raise TypeError(f"{name} must be an array, got None")
        given |= {"crowd": crowd, "areas": areas}
        with Boundary(given.items()) as boundary:
            arrays = [boundary.take(name, value, _CONSTANT) for name, value in given.items()]
            if boundary.device != CPU:
                arrays = [None if x is None else moved(x, CPU) for x in arrays]
        self._records.append(self._judged(*arrays))

    def _judged(self, *arrays: Array) -> _Record:
        boxes, scores, classes, true_boxes, true_classes, crowd, areas = arrays
        boxes, true_boxes = _as_boxes("boxes", boxes), _as_boxes("true_boxes", true_boxes)
        found, true = ("boxes", len(boxes)), ("true_boxes", len(true_boxes))
        record = self._blank(
            _column("scores", scores, *found).astype(np.float64),
            _as_classes("classes", _column("classes", classes, *found)),
            _as_classes("true_classes", _column("true_classes", true_classes, *true)),
        )
        crowd = _NO_CROWD if crowd is None else _column("crowd", crowd, *true) != 0
        areas = _NO_AREAS if areas is None else dense(_column("areas", areas, *true), np.float64)
        if not judge(
            (boxes, record.scores, record.classes, best_first(record.scores)),
            (true_boxes, record.true_classes, crowd, areas),
            self._bounds,
            self._limits[-1],
            (record.ranks, record.verdicts, record.counted),
        ):
            refuse_where("boxes", boxes, ~np.isfinite(boxes), "be finite")
            refuse_where("true_boxes", true_boxes, ~np.isfinite(true_boxes), "be finite")
            refuse_where("scores", record.scores, np.isnan(record.scores), "not be NaN")
            refuse_where("areas", areas, ~(areas >= 0), "be at least 0")
            raise ValueError("true_boxes must have areas that float64 can hold")
        return record

    def _settings(self) -> dict[str, Array]:
        return {"iou_thresholds": self._thresholds.copy(), "max_detections": np.array(self._limits)}

    def _require_settings(self, name: str, settings: Mapping[str, Array]) -> None:
        for key, own in self._settings().items():
            if not np.array_equal(own, settings[key]):
                raise ValueError(
                    f"{name} must have the {key} {own.tolist()}, got {settings[key].tolist()}"
                )

    def merge(self, other: MeanAveragePrecision) -> None:
        """Add the images of `other`, such as another worker's, after this one's own."""
        if not isinstance(other, MeanAveragePrecision):
            raise TypeError(f"other must be a MeanAveragePrecision, got {type(other).__name__}")
        self._require_settings("other", other._settings())
        self._records = self._records + other._records

    def _whole(self) -> _Record:
        return _Record(*map(np.concatenate, zip(*self._records, strict=True)))

    def compute(self) -> dict[str, Any]:
        """Return the figures for the images so far, as Python floats.

        Returns
        -------
        dict
            ``map`` is the AP, averaged over thresholds and classes; ``map_50`` and ``map_75`` are
            at one threshold; ``map_small``, ``map_medium`` and ``map_large`` are for areas up to
            32², up to 96² and beyond. ``mar_1``, ``mar_10``, ``mar_100``, ``mar_small``,
            ``mar_medium`` and ``mar_large`` are the mean recalls. ``per_class`` maps each class
            seen to its AP. A figure with no true box, or whose threshold is not in use, is NaN.
        """
        scores, classes, ranks, verdicts, true_classes, counted = self._whole()
        found, order = _grouped(classes, scores)
        names = np.union1d(found, true_classes)
        starts = np.append(np.searchsorted(classes[order], names), len(order))
        numbers: Array = np.searchsorted(names, true_classes)
        totals = np.stack(
            [
                np.bincount(numbers[counted >> k & 1 > 0], minlength=len(names))
                for k in range(RANGES)
            ],
            1,
        )
        precision = np.full((len(names), RANGES, len(self._thresholds)), np.nan)
        recall = np.full((*precision.shape, len(self._limits)), np.nan)
        ranked = starts, ranks[order], dense(verdicts.take(order, 0).T)
        args = ranked, totals, (np.array(self._limits), _RECALL_LEVELS), (precision, recall)
        run_ranges(trace_curves, len(names), RANGES * verdicts.size, *args)

        overall = precision[:, 0]
        return {
            "map": _mean(overall),
            "map_50": _mean(overall[:, abs(self._thresholds - 0.5) < 1e-7]),
            "map_75": _mean(overall[:, abs(self._thresholds - 0.75) < 1e-7]),
            **{f"map_{size}": _mean(precision[:, k]) for k, size in enumerate(_SIZES, 1)},
            **{f"mar_{most}": _mean(recall[:, 0, :, m]) for m, most in enumerate(self._limits)},
            **{f"mar_{size}": _mean(recall[:, k, :, -1]) for k, size in enumerate(_SIZES, 1)},
            "per_class": dict(zip(names.tolist(), overall.mean(1).tolist(), strict=True)),
        }

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of the whole state, as NumPy arrays by name."""
        return self._settings() | self._whole()._asdict()

    @uninterrupted
    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Take the images of a `state_dict` in place of this one's own.

        Raises `ValueError`, with nothing changed, if the settings differ or an entry does not fit.
        """
        keys = [*self._settings(), *_Record._fields]
        if not isinstance(state, Mapping) or set(state) != set(keys):
            got = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"state must be a dict with the entries {keys}, got {got}")
        try:
            arrays = {key: np.array(to_host(f"state[{key!r}]", state[key])) for key in keys}
        except TypeError as error:
            raise ValueError(str(error)) from None
        self._require_settings("state", arrays)
        loaded = _Record(*(arrays[key] for key in _Record._fields))
        found, true = loaded.scores.size, loaded.true_classes.size
        model = self._blank(np.empty(found), np.empty(found, np.int64), np.empty(true, np.int64))
        for key, x, like in zip(_Record._fields, loaded, model, strict=True):
            if (x.shape, x.dtype) != (like.shape, like.dtype):
                raise ValueError(
                    f"state[{key!r}] must have shape {like.shape} and dtype {like.dtype}, "
                    f"got shape {x.shape} and dtype {x.dtype}"
                )
        refuse_where("state['scores']", loaded.scores, np.isnan(loaded.scores), "not be NaN")
        self._records = [loaded]
