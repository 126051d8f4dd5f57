"""What all the ops share: laziness, inputs, memory, the second pass and threads."""

import collections
import inspect
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from dask.callbacks import Callback
from dask.sizeof import sizeof
from scipy import ndimage

import jitops as jo
import jitops.dask as jd
from jitops.dask import seams
from tests.dask.common import assert_same, blobs, computed, never_computed
from tests.support import run_python, threads

REST = {"nms": (None, 0.5), "remove_small_regions": (2,), "expand_labels": (2,)}
REST |= {"remap": ([1], [2]), "keep_labels": ([1],), "label_overlap": (np.ones((6, 4), np.int32),)}
REST["match_labels"] = REST["label_overlap"]
REST |= {name: ([0] * 6, 2) for name in jd.__all__ if name.startswith("segment_")}
each_op = pytest.mark.parametrize("name", jd.__all__)


@each_op
def test_the_signature_is_that_of_the_op_in_memory(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.name == "num_segments" or repr(p.default)) for p in found]

    assert parameters(jd) == parameters(jo)


@each_op
def test_nothing_is_computed_and_the_plain_op_points_here(name):
    x = never_computed((6, 4), np.int32)
    getattr(jd, name)(x, *REST.get(name, ()))
    with pytest.raises(TypeError, match=f"use jitops.dask.{name}, or call .compute"):
        getattr(jo, name)(x, *REST.get(name, ()))


@each_op
def test_inputs_that_are_refused(name):
    x = never_computed((6, 4), np.int32)
    for bad, error, message in [
        (x[x[:, 0] > 0], ValueError, "must have known chunk sizes.*compute_chunk_sizes"),
        (x.astype(complex), TypeError, "complex"),
        (da.ma.masked_equal(x, 0), TypeError, "masked"),
        (dask.delayed(x), TypeError, "must be a Dask array"),
        (None, TypeError, "must be an array"),
    ]:
        with pytest.raises(error, match=message):
            getattr(jd, name)(bad, *REST.get(name, ()))


def test_zarr_arrays_stay_lazy_and_lists_are_taken():
    stored = zarr.zeros((4, 4), chunks=(2, 2), dtype="u1")
    labels, _ = jd.label(stored)
    stored[:] = np.eye(4)
    assert_same(computed(labels), np.diag(np.arange(1, 5, dtype=np.int32)))
    assert computed(jd.label([1, 0, 1]))[1] == 2


class Source:
    """An array that counts its reads, and how many of the chunks read are alive at once."""

    def __init__(self, values):
        self.values, self.reads = values, collections.Counter()
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim
        self.alive, self.most_alive = weakref.WeakValueDictionary(), 0

    def __getitem__(self, key):
        chunk = self.values[key].copy()
        if chunk.size:
            self.reads[str(key)] += 1
            self.alive[id(chunk)] = chunk
            self.most_alive = max(self.most_alive, len(self.alive))
        return chunk

    def lazy(self, chunks):
        return da.from_array(self, chunks, name=False)


def test_a_pipeline_holds_few_chunks_and_reads_once_for_each_pass(rng):
    source = Source(blobs(rng, (96, 96)).astype(np.uint8))
    x = source.lazy(12)
    labels = jd.remove_small_regions(jd.label((x > 0) & (x < 2))[0], 9)
    target = np.zeros(source.shape, np.int32)
    dask.compute(labels.store(target, compute=False), jd.region_stats(labels), scheduler="sync")
    assert_same(target, jo.remove_small_regions(ndimage.label(source.values)[0], 9))
    assert set(source.reads.values()) == {3}
    assert source.most_alive <= 3


def test_without_the_private_parts_of_dask_chunks_are_held(rng, monkeypatch):
    source = Source(blobs(rng, (48, 48)).astype(np.uint8))
    x = source.lazy(12)
    with monkeypatch.context() as patch:
        patch.delattr(dask._task_spec, "convert_legacy_graph")
        with pytest.warns(RuntimeWarning, match="tested with Dask 20.*holds all its chunks"):
            labels = jd.label(x)[0]
            sums = jd.segment_sum(x * 1.0, labels, 200)
    want = ndimage.label(source.values)[0]
    got = dask.compute(labels, sums, scheduler="sync")
    assert_same(got, (want, np.bincount(want.ravel(), source.values.ravel(), 200)))
    assert set(source.reads.values()) == {1}


def test_margins_and_lazy_tables_hold_few_chunks(rng):
    source = Source(ndimage.label(blobs(rng, (96, 96)))[0])

    def pipeline(ops, labels):
        grown = ops.expand_labels(labels, 2)
        table = ops.region_stats(grown, properties=["area", "euler_number"])
        kept = ops.keep_labels(grown, table["label"][table["area"] > 60])
        return ops.contacts(kept), ops.region_stats(kept * ops.opening(kept), properties="area")

    assert_same(computed(pipeline(jd, source.lazy(12))), pipeline(jo, source.values))
    assert source.most_alive <= 4


def test_each_margin_costs_one_more_read(rng):
    source = Source(blobs(rng, (48, 48)))
    got = computed(jd.dilate(jd.erode(jd.dilate(source.lazy(12)))))
    assert_same(got, jo.dilate(jo.closing(source.values)))
    assert set(source.reads.values()) == {4}


@pytest.mark.parametrize(
    "measure",
    [
        lambda ops, x, labels: ops.region_stats(labels, x, properties="mean"),
        lambda ops, x, labels: ops.segment_sum(x, labels, 500),
        lambda ops, x, labels: ops.moments(x, weights=1.0 * labels),
    ],
    ids=["region_stats", "segment_sum", "moments"],
)
def test_an_image_is_not_held_until_its_own_labels_are_ready(measure, rng):
    source = Source(blobs(rng, (96, 96)) + rng.random((96, 96)))
    x = source.lazy(12)
    got = computed(measure(jd, x, jd.label(x >= 1)[0]))
    assert_same(got, measure(jo, source.values, jo.label(source.values >= 1)[0]), 1e-12)
    assert source.most_alive <= 4
    shuffled = x.rechunk((8, 24))  # whose reads serve several chunks each
    assert_same(computed(measure(jd, shuffled, jd.label(x >= 1)[0])), got, 1e-12)


def test_chunks_that_several_tasks_share_are_read_again_late(rng):
    source = Source(blobs(rng, (40, 400)))
    labels, _ = jd.label(source.lazy((20, 10)).rechunk((10, 20)))
    assert_same(computed(labels, "threads"), ndimage.label(source.values)[0])
    assert set(source.reads.values()) == {2}
    assert source.most_alive <= 20


def test_no_result_but_the_labels_is_as_large_as_a_chunk(rng):
    """On noise, where each chunk has thousands of regions."""
    image = da.random.default_rng(0).random((1024, 1024), np.float32, chunks=256) < 0.4
    sizes = {}
    with Callback(posttask=lambda key, result, *_: sizes.update({key: sizeof(result)})):
        count = jd.label(image)[1].compute(scheduler="sync")
    assert count == ndimage.label(image.compute())[1] > 100_000
    assert max(sizes.values()) < 256 * 256 * 4 / 2


SOURCES = {
    "random": lambda x: da.random.default_rng(1).random(x.shape, chunks=x.chunks),
    "overlap": lambda x: x.map_overlap(ndimage.uniform_filter, depth=1, boundary="reflect"),
    "reduction": lambda x: x - x.mean() + jd.moments(x, 0)[0],
    "long chain": lambda x: sum([x / 50] * 50),
    "slices": lambda x: da.concatenate([x[::-1], x[[5, 0, 7]]]).T[1:],
    "persisted": lambda x: (x + 0).persist(),
    "optimized": lambda x: dask.optimize(jd.label(x > 0.5)[0] % 2)[0],
    "delayed": lambda x: da.block(
        [[da.from_delayed(part, (6, 6), float) for part in row] for row in x.to_delayed()]
    ),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_the_second_pass_over_any_graph(make, rng):
    image = make(da.from_array(rng.random((12, 18)), 6)) > 0.5
    labels, _ = jd.label(image)
    want = ndimage.label(image.compute())[0]
    assert_same(computed([labels, labels[7:, 2:] * image[7:, 2:]]), [want, want[7:, 2:]])
    assert_same(labels.compute(optimize_graph=False), want)


def test_tasks_that_claim_resources_are_not_repeated(rng):
    source = Source(blobs(rng, (12, 12)))
    with dask.annotate(resources={"GPU": 1}):
        image = source.lazy(6).map_blocks(np.copy)
    assert_same(computed(jd.label(image)), ndimage.label(source.values))
    assert set(source.reads.values()) == {1}


def test_an_image_that_changes_between_the_passes_is_an_error(rng):
    image = da.zeros((40, 40), chunks=20).map_blocks(lambda x: rng.random(x.shape) < 0.5, dtype="?")
    with pytest.raises(RuntimeError, match="changed between the two passes"):
        computed(jd.label(image))
    image = image.persist()
    assert_same(computed(jd.label(image)), ndimage.label(image.compute()))


def test_tasks_grow_with_the_chunks_and_no_faster():
    def size(n):
        labels, _ = jd.label(da.ones((n, 4, 4), bool, chunks=1), connectivity=26)
        return sum(map(len, labels.dask.get_all_dependencies().values()))

    assert size(40) < 12 * size(4)


@pytest.mark.parametrize("axes", [None, (1, 2)])
def test_a_whole_pipeline_grows_with_the_chunks_and_no_faster(axes):
    def size(n):
        labels, _ = jd.label(da.ones((n, 6, 6), bool, chunks=2), axes=axes)
        labels = jd.expand_labels(jd.remove_small_regions(labels, 2, axes=axes), 1, axes=axes)
        graph = jd.region_stats(labels, axes=axes)["area"].dask
        return len(graph.layers), sum(map(len, graph.get_all_dependencies().values()))

    (few_layers, few), (many_layers, many) = size(16), size(160)
    assert many_layers == few_layers and many < 11 * few


def test_a_task_uses_one_thread(monkeypatch):
    seen = set()

    def label(*args, **options):
        seen.add(jo.get_num_threads())
        return jo.label(*args, **options)

    monkeypatch.setattr(seams, "label", label)
    with threads(4):
        computed(jd.label(da.ones((4, 4), bool, chunks=2)), "threads")
        computed(jd.label(da.ones((4, 4), bool, chunks=2)), "sync")
        assert (seen, jo.get_num_threads()) == ({1}, 4)


@pytest.mark.slow
def test_without_dask_the_import_names_the_extra():
    program = """
        import sys
        sys.modules["dask"] = None
        try:
            import jitops.dask
        except ImportError as error:
            print(error)
    """
    assert 'its "dask" extra' in run_python(program)
