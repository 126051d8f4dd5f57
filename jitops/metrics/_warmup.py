"""The calls that `jitops.precompile` makes for this family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitops import metrics


def warm_up(put: Callable[[Any], Any], dtype: Any) -> None:
    x, ids = put(np.ones((2, 3), dtype)), put(np.arange(2))
    metrics.accuracy(ids, ids, x[:, 0])
    metrics.ndcg(x, x)
    metrics.entropy(x)
    detections = metrics.MeanAveragePrecision()
    boxes = put(np.ones((2, 4), dtype))
    detections.update(boxes, x[:, 0], ids, boxes, ids)
    detections.compute()
