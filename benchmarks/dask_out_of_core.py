"""From a Zarr volume to stored labels and a table, on two workers of 1 GB each.

The job thresholds, labels, removes the small regions, expands the rest and measures them. Run it
through asv, or with ``python -m benchmarks.dask_out_of_core [--tiles N] [--kill]``. It needs Linux.

Under asv a worker cannot import this package, so no function from here may be sent to one.
"""

import argparse
import contextlib
import os
import re
import signal
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jitops as jo
from benchmarks.regions import smooth

WORKERS, WORKER_BYTES = 2, 1_000_000_000
THRESHOLD, MIN_SIZE, DISTANCE = 1164, 30, 2
PROPERTIES = ["area", "centroid", "mean"]
# Dask imports CuPy wherever it is installed, and its libraries would fill an eighth of a worker.
WITHOUT_CUPY = "import sys; sys.modules['cupy'] = None"


class Volume(NamedTuple):
    """A cube of equal tiles that no region leaves, so that the answer is known. Chunks cut them."""

    tiles: int  # along each axis
    tile: int = 160
    chunk: int = 200

    def pattern(self):
        field = smooth((self.tile - 2 * DISTANCE - 2,) * 3, 4)
        field = 1000 + 100 * (field - field.mean()) / field.std()
        return np.pad(field.astype(np.uint16), DISTANCE + 1)

    def create(self, path, dtype):
        import zarr

        layout = {"shape": (self.tile * self.tiles,) * 3, "chunks": (self.chunk,) * 3}
        codec = zarr.codecs.BloscCodec(cname="lz4")
        return zarr.create_array(path, dtype=dtype, compressors=codec, **layout)

    def write(self, path):
        stored, pattern = self.create(path, np.uint16), self.pattern()
        side = np.arange(stored.shape[0]) % self.tile
        cuts = [slice(at, at + self.chunk) for at in range(0, len(side), self.chunk)]
        for z in cuts:
            for y in cuts:
                stored[z, y] = pattern[side[z]][:, side[y]].take(side, 2)
        return stored


def job(ops, volume):
    labels, _ = ops.label(volume > THRESHOLD, connectivity=26, dtype=np.int32)
    labels = ops.expand_labels(ops.remove_small_regions(labels, MIN_SIZE), DISTANCE)
    return labels, ops.region_stats(labels, volume, properties=PROPERTIES)


def check(volume, stored, table):
    """Compare every row, and the labels of a diagonal of tiles, with one tile's in memory."""
    from scipy import ndimage

    pattern, grid = volume.pattern(), (volume.tiles,) * 3
    labels, rows = job(jo, pattern)
    # Regions are numbered by their first elements, in the whole volume.
    found = ndimage.label(pattern > THRESHOLD, np.ones((3, 3, 3)))[0]
    firsts = np.unravel_index(np.unique(found, return_index=True)[1][1:], found.shape)
    corners = np.indices(grid)[..., None] * volume.tile
    firsts = np.ravel_multi_index(tuple(map(np.add, corners, firsts)), stored.shape)
    numbers = 1 + firsts.ravel().argsort().argsort().reshape(firsts.shape)
    for k in range(volume.tiles):
        own = slice(k * volume.tile, (k + 1) * volume.tile)
        assert np.array_equal(stored[own, own, own], np.append(0, numbers[k, k, k])[labels])
    kept = numbers[..., rows["label"] - 1]
    rows |= {f"centroid-{k}": rows[f"centroid-{k}"] + corners[k] for k in range(3)}
    order = kept.ravel().argsort()
    for name, column in (rows | {"label": kept}).items():
        want = np.broadcast_to(column, kept.shape).ravel()[order]
        np.testing.assert_allclose(table[name], want, 1e-12, err_msg=name)


@contextlib.contextmanager
def local_client(**options):
    """A client of worker processes with one thread each, reachable from this machine alone."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            **options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def high_water_mark(pid):
    """The most memory that a process has ever had resident."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def kill_midway(pid, target, futures):
    """Kill a worker once a third of the labels are written."""
    while target.nchunks_initialized < target.nchunks / 3:
        assert not any(each.done() for each in futures), "the job ended too soon"
        time.sleep(0.05 if target.nchunks < 100 else 2)
    os.kill(pid, signal.SIGKILL)


def measure(volume, kill=False):
    """Return the seconds taken, the highest peak of a worker's memory, and the table's length."""
    import dask
    import dask.array as da

    import jitops.dask

    # Fill the cache of kernels, as compiling takes time and memory of its own.
    dask.compute(job(jitops.dask, da.from_array(volume.pattern(), volume.tile // 2)))
    with (
        tempfile.TemporaryDirectory() as folder,
        # A worker that pauses for want of memory may never go on. This way it is killed instead.
        dask.config.set({"distributed.worker.memory.pause": False}),
        local_client(memory_limit=WORKER_BYTES, preload=[WITHOUT_CUPY]) as client,
    ):
        source = volume.write(Path(folder, "volume"))
        target = volume.create(Path(folder, "labels"), np.int32)
        pids = set(client.run(os.getpid).values())
        start = time.perf_counter()
        labels, table = job(jitops.dask, da.from_zarr(source))
        futures = client.compute([labels.store(target, lock=False, compute=False), *table.values()])
        if kill:
            kill_midway(pids.pop(), target, futures)
        _, *columns = client.gather(futures)
        seconds = time.perf_counter() - start
        client.wait_for_workers(WORKERS)
        last = set(client.run(os.getpid).values())
        assert pids <= last, "a worker ran out of memory"
        peak = max(map(high_water_mark, last))
        check(volume, target, dict(zip(table, columns, strict=True)))
    return seconds, peak, len(columns[0])


class _Job:
    timeout = 3600

    def track_time(self, result):
        return result[0]

    def track_peak_memory(self, result):
        return result[1]

    track_time.unit, track_peak_memory.unit = "seconds", "bytes"


class OutOfCore(_Job):
    """8.2 GB of uint16 become 16.4 GB of labels."""

    def setup_cache(self):
        return measure(Volume(10))


class OutOfCoreSmall(_Job):
    """CI runs this one. A worker is killed on the way."""

    def setup_cache(self):
        return measure(Volume(3, tile=64, chunk=48), kill=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiles", type=int, default=10, help="of 160 voxels, along each axis")
    parser.add_argument("--kill", action="store_true", help="kill a worker midway")
    arguments = parser.parse_args()
    seconds, peak, regions = measure(volume := Volume(arguments.tiles), arguments.kill)
    print(f"volume           {2 * (volume.tiles * volume.tile) ** 3 / 1e6:9,.0f} MB")
    print(f"regions          {regions:9,}")
    print(f"a worker's peak  {peak / 1e6:9,.0f} MB of {WORKER_BYTES / 1e6:,.0f}")
    print(f"time             {seconds:9.1f} s")
