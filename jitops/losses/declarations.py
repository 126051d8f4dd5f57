"""The results of the losses."""

from __future__ import annotations

from jitops._core.calls.results import Spec, floats


def of_elements(predictions: Spec, targets: Spec, reduction: str) -> Spec:
    like = predictions if predictions.dtype.kind == "f" else targets
    return floats(like, predictions.shape if reduction == "none" else ())


def of_rows(first: Spec, /, reduction: str = "mean") -> Spec:
    """For a loss with a value for each row along the last axis."""
    return floats(first, first.shape[:-1] if reduction == "none" else ())
