import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed


def make_ids(items, segments, kind="uniform", seed=0):
    """Uniform, sorted or skewed ids. Skewed is Zipf 1.3: one id has a quarter of the items."""
    rng = np.random.default_rng(seed)
    if kind == "skewed":
        return (rng.zipf(1.3, items) - 1) % segments
    ids = rng.integers(segments, size=items)
    return np.sort(ids) if kind == "sorted" else ids


def make_data(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


class SegmentSum(Timed):
    params = ([10, 100_000, 10_000_000], DEVICES)
    op, kind, options = "segment_sum", "uniform", {}

    def prepare(self, size, put):
        segments = size // 100 + 3
        data, ids = put((make_data(size), make_ids(size, segments, self.kind)))
        return lambda: getattr(jo, self.op)(data, ids, segments, mode="drop", **self.options)


class SegmentSumSkewed(SegmentSum):
    kind = "skewed"


class SegmentSumSorted(SegmentSum):
    kind = "sorted"


class SegmentSumDeterministic(SegmentSum):
    options = {"deterministic": True}


class SegmentMax(SegmentSum):
    op = "segment_max"


class SegmentVar(SegmentSum):
    op = "segment_var"


class SegmentSoftmax(SegmentSum):
    op = "segment_softmax"


class SegmentSumGradient(Timed):
    params = SegmentSum.params

    def prepare(self, size, put):
        segments = size // 100 + 3
        data, ids, g = put((make_data(size), make_ids(size, segments), make_data(segments)))
        return lambda: jo.vjp(lambda x: jo.segment_sum(x, ids, segments, mode="drop"), data)[1](g)


class SegmentSumRowsHalf(Timed):
    params = ([10, 10_000, 200_000], DEVICES)

    def prepare(self, size, put):
        rows, ids = put((make_data(size, 64).astype(np.float16), make_ids(size, size // 4)))
        return lambda: jo.segment_sum(rows, ids, size // 4, mode="drop")


class SegmentSumRows(Timed):
    params = ([10, 10_000, 200_000], DEVICES)

    def prepare(self, size, put):
        table, ids, rows = make_data(size // 4, 64), make_ids(size, size // 4), make_data(size, 64)
        arrays = put((table, ids, rows))
        return lambda: self.apply(*arrays)

    def apply(self, table, ids, rows):
        return jo.segment_sum(rows, ids, len(table), mode="drop")


class ScatterUpdateRows(SegmentSumRows):
    def apply(self, table, ids, rows):
        return jo.scatter_update(table, ids, rows, mode="drop")


class GatherRows(SegmentSumRows):
    def apply(self, table, ids, rows):
        return jo.gather(table, ids, mode="drop")


class ScatterAddInPlace(Timed):
    """A thousand updates: the time must not grow with the target."""

    params = ([10_000, 10_000_000], DEVICES)

    def prepare(self, size, put):
        arrays = put((make_data(size), make_ids(1000, size), make_data(1000)))
        return lambda: jo.scatter_add(*arrays, inplace=True, mode="drop")
