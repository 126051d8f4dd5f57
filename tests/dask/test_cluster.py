"""On a cluster of worker processes."""

import os
import threading

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from scipy import ndimage

import jitops as jo
import jitops.dask as jd
from jitops._core.jit.cache import cache_dir
from tests.dask.common import assert_same, blobs, computed, detections
from tests.dask.test_stores import as_hdf5, as_memmap

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    with (
        # Dask would otherwise set OMP_NUM_THREADS in this process, for all the tests that follow.
        dask.config.set({"distributed.nanny.pre-spawn-environ": {}}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def cache(client, tmp_path):
    """An empty folder in place of the workers' cache of compiled kernels."""

    def use(folder):
        os.environ["JITOPS_CACHE_DIR"] = str(folder or "")

    client.run(use, tmp_path / "kernels")
    yield tmp_path / "kernels"
    client.run(use, cache_dir())


def test_zarr_to_zarr_from_a_cold_cache_with_no_extra_threads(client, cache, rng, tmp_path):
    """This comes first, while the workers have compiled nothing."""
    image = blobs(rng, (100, 160, 200))
    stored = zarr.create_array(tmp_path / "image", data=image, chunks=(50, 80, 100))
    target = zarr.create_array(
        tmp_path / "labels", shape=image.shape, chunks=(50, 80, 100), dtype="i4"
    )
    client.run(jo.set_num_threads, 4)
    labels, count = jd.label(da.from_zarr(stored), connectivity=26)
    _, count = dask.compute(
        labels.store(target, lock=False, compute=False), count, scheduler=client
    )
    assert_same((target[:], count), ndimage.label(image, np.ones((3, 3, 3))))
    assert any(cache.iterdir())
    names = client.run(lambda: {thread.name for thread in threading.enumerate()})
    assert len(names) == 2 and not any("jitops" in each for each in names.values())


def test_every_family(client, rng):
    image = rng.random((40, 60))
    boxes, scores, counts = detections(rng)

    def pipeline(ops, image, boxes):
        labels = ops.remove_small_regions(ops.label(image > 0.6)[0], 3)
        return [
            ops.region_stats(labels, image, properties=["area", "var"]),
            ops.contacts(ops.expand_labels(labels, 2)),
            ops.moments(image, 0),
            ops.segment_sum(image, labels, 500),
            ops.nms(boxes, scores, 0.5),
        ]

    lazy = pipeline(jd, da.from_array(image, 20), da.from_array(boxes, (counts, 4)))
    want = pipeline(jo, image, boxes)
    assert_same(computed(lazy, client), want, 1e-12)


def test_workers_open_the_files(client, rng, tmp_path):
    image = blobs(rng, (20, 30, 40))
    labels, _ = jd.label(as_memmap(tmp_path, image))
    got = jd.label_overlap(labels, as_hdf5(tmp_path, image.astype(np.int32)))["area"]
    assert_same(computed(got, client), np.bincount(ndimage.label(image)[0].ravel())[1:])


def test_persisted_and_shuffled_inputs(client, rng):
    image = blobs(rng, (40, 60))
    with client.as_current():
        persisted = client.persist(da.from_array(image, (40, 6)))
        shuffled = da.from_array(image, (40, 6)).rechunk((5, 60), method="p2p")
        for lazy in (persisted, persisted.rechunk(15, method="tasks"), shuffled):
            assert_same(computed(jd.label(lazy), client), ndimage.label(image))


@pytest.mark.parametrize("fatal_read", [1, 2], ids=["first pass", "second pass"])
def test_a_worker_that_dies_midway(client, fatal_read, rng, tmp_path):
    image = blobs(rng, (120, 120))
    client.wait_for_workers(2)
    log = tmp_path / "reads"

    def read(chunk, block_id=None):
        if block_id == (3, 3):
            with log.open("a") as file:
                print(os.getpid(), file=file)
            if len(log.read_text().split()) == fatal_read:
                os._exit(1)
        return chunk

    labels, count = jd.label(da.from_array(image, 20).map_blocks(read, meta=image[:0]))
    got = computed((labels, count, jd.region_stats(labels, properties="area")["area"]), client)
    want, count = ndimage.label(image)
    assert_same(got, (want, count, np.bincount(want.ravel())[1:]))
    readers = log.read_text().split()
    assert readers[fatal_read - 1] not in readers[fatal_read:] != []
