"""Label a Zarr volume into Zarr, on workers whose memory is under a quarter of the labels' size.

Run it with ``python -m benchmarks.dask_out_of_core``, or through asv. It needs Linux.
"""

import contextlib
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np

import jitops as jo
from benchmarks.regions import blobs

WORKERS, WORKER_BYTES = 2, 400_000_000
TILE, TILES, CHUNK = 160, 6, 120  # along each axis
# Dask imports CuPy wherever it is installed, and its libraries would fill a third of a worker.
WITHOUT_CUPY = "import sys; sys.modules['cupy'] = None"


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


def high_water_mark():
    """This process's id, and the most memory that it has ever had resident."""
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return os.getpid(), 1024 * int(kilobytes)


def measure(folder):
    """Return the seconds taken, the bytes of the labels and the sum of the workers' peaks."""
    import dask
    import dask.array as da
    import zarr

    import jitops.dask

    # No region leaves its tile, which makes the answer known. Chunks cut through the tiles.
    tile = np.pad(blobs((TILE - 1,) * 3), (0, 1))
    per_tile = jo.label(tile, connectivity=26)[1]
    layer = np.tile(tile, (1, TILES, TILES))
    layout = {"shape": (TILE * TILES,) * 3, "chunks": (CHUNK,) * 3}
    source = zarr.create_array(folder / "mask", dtype=bool, **layout)
    for z in range(0, TILE * TILES, CHUNK):
        source[z : z + CHUNK] = layer.take(range(z, z + CHUNK), 0, mode="wrap")
    target = zarr.create_array(folder / "labels", dtype=np.int32, **layout)
    # Fill the cache of kernels, as compiling takes memory of its own.
    jitops.dask.label(da.from_array(tile, TILE // 2), connectivity=26)[0].compute()

    with (
        # A worker that pauses for want of memory may never go on. This way it is killed instead.
        dask.config.set({"distributed.worker.memory.pause": False}),
        local_client(memory_limit=WORKER_BYTES, preload=[WITHOUT_CUPY]) as client,
    ):
        before = dict(client.run(high_water_mark).values())
        start = time.perf_counter()
        labels, count = jitops.dask.label(da.from_zarr(source), connectivity=26)
        written = labels.store(target, lock=False, compute=False)
        _, count = dask.compute(written, count, scheduler=client)
        seconds = time.perf_counter() - start
        peaks = dict(client.run(high_water_mark).values())
    assert peaks.keys() == before.keys(), "a worker ran out of memory"
    assert count == per_tile * TILES**3
    last, in_layer = jo.label(layer, connectivity=26)
    last[layer] += (TILES - 1) * in_layer
    assert np.array_equal(target[-TILE:], last)
    return seconds, target.nbytes, sum(peaks.values())


class OutOfCore:
    timeout = 900

    def setup_cache(self):
        with tempfile.TemporaryDirectory() as folder:
            return measure(Path(folder))

    def track_time(self, result):
        return result[0]

    def track_peak_memory(self, result):
        return result[2]

    track_time.unit, track_peak_memory.unit = "seconds", "bytes"


if __name__ == "__main__":
    seconds, size, peak = OutOfCore().setup_cache()
    limit = WORKERS * WORKER_BYTES
    print(f"labels          {size / 1e6:7,.0f} MB, {size / limit:.1f} times the limit")
    print(f"workers' limit  {limit / 1e6:7,.0f} MB")
    print(f"workers' peak   {peak / 1e6:7,.0f} MB")
    print(f"time            {seconds:7.1f} s")
