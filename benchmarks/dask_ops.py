"""jitops.dask on the threaded scheduler, graph building included. The size is the chunk count."""

import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed
from benchmarks.dask_out_of_core import job
from benchmarks.regions import blobs, intensities

SIDE = 512


def lazily(op, put, arrays, *args, chunks=SIDE, **options):
    """A call that computes `op` of ``jitops.dask`` on chunks of `arrays`."""
    import dask
    import dask.array as da

    import jitops.dask

    lazy = [da.from_array(put(x), (chunks, -1)[: x.ndim], name=False) for x in arrays]
    return lambda: dask.compute(getattr(jitops.dask, op)(*lazy, *args, **options))


class DaskLabel(Timed):
    params = ([10, 100], DEVICES)

    def prepare(self, size, put):
        return lazily("label", put, [blobs((size * SIDE, SIDE))], connectivity=8)


class DaskRegionStats(Timed):
    params = ([10, 100], DEVICES)

    def prepare(self, size, put):
        shape = (size * SIDE, SIDE)
        return lazily("region_stats", put, [jo.label(blobs(shape))[0], intensities(shape)])


class DaskExpandLabels(Timed):
    params = ([10, 100], DEVICES)

    def prepare(self, size, put):
        return lazily("expand_labels", put, [jo.label(blobs((size * SIDE, SIDE)))[0]], 3)


class DaskContacts(Timed):
    params = ([10, 100], DEVICES)

    def prepare(self, size, put):
        labels = jo.expand_labels(jo.label(blobs((size * SIDE, SIDE)))[0], 10)
        return lazily("contacts", put, [labels])


class DaskGraph:
    """The graph of the out-of-core job, which is built and never run."""

    params, param_names = [100, 1000, 10_000, 100_000], ["chunks"]
    number, repeat, warmup_time, timeout = 1, 1, 0, 1800

    def setup(self, chunks):
        self.time_building(8)  # its checks of the options load kernels

    def build(self, chunks):
        import dask.array as da

        import jitops.dask

        side = round(chunks ** (1 / 3))
        shape = 128 * np.array([round(chunks / side**2), side, side])
        return job(jitops.dask, da.zeros(shape.tolist(), dtype=np.uint16, chunks=128))

    def time_building(self, chunks):
        self.build(chunks)

    def track_tasks_per_chunk(self, chunks):
        labels, table = self.build(chunks)
        return sum(map(len, table["area"].dask.layers.values())) / labels.npartitions

    track_tasks_per_chunk.unit = "tasks"


class DaskMoments(Timed):
    params = ([10, 100], DEVICES)

    def prepare(self, size, put):
        return lazily("moments", put, [intensities((size * SIDE, SIDE))], 0)


class DaskSegmentSum(Timed):
    params = ([10, 100], DEVICES)

    def prepare(self, size, put):
        ids = np.random.default_rng(0).integers(0, 10_000, size * SIDE**2)
        return lazily("segment_sum", put, [intensities(ids.shape), ids], 10_000, chunks=SIDE**2)


class DaskNms(Timed):
    params = ([10, 100], DEVICES)

    def prepare(self, size, put):
        rng, objects, candidates = np.random.default_rng(0), 150, 20
        centres = rng.uniform(0, 1100, (size, objects, 1, 2))
        centres[..., 0] += 1000 * np.arange(size)[:, None, None]  # a strip of overlapping tiles
        centres = (centres + rng.normal(0, 4, (size, objects, candidates, 2))).reshape(-1, 2)
        boxes = np.hstack([centres - 24, centres + 24]).astype(np.float32)
        return lazily(
            "nms", put, [boxes, intensities(len(boxes))], 0.5, chunks=objects * candidates
        )
