"""CuPy chunks. The scheduler is the synchronous one, as the simulator has no place for threads."""

import dask.array as da
import numpy as np
import pytest

import jitops as jo
import jitops.dask as jd
from tests.dask.common import assert_same, computed, detections


def check(cuda, name, x, chunks, *args, **options):
    lazy = da.from_array(x, chunks).map_blocks(cuda.put, meta=cuda.put(x[:0]))
    result = getattr(jd, name)(lazy, *cuda.put(args), **cuda.put(options))
    for part in result.values() if isinstance(result, dict) else [result]:
        assert isinstance(getattr(part, "_meta", lazy._meta), cuda.xp.ndarray)
    assert_same(cuda.get(computed(result)), getattr(jo, name)(x, *args, **options), 1e-11, 1e-13)


def test_label(cuda, rng):
    image = rng.integers(0, 3, (2, 6, 7), np.uint8)
    options = {"connectivity": 8, "by_value": True, "wrap": (True, False), "axes": (1, 2)}
    check(cuda, "label", image, (2, 3, 4), **options)
    labels, count = computed(jd.label(da.from_array(cuda.put(image[0]), (3, 7))))
    assert_same((cuda.get(labels), count), jo.label(image[0]))


def test_regions(cuda, rng):
    labels, image = rng.integers(0, 6, (4, 5), np.int32), rng.random((4, 5)) + 1e9
    names = ["bbox", "covariance", "mean", "std", "max", "argmin", "weighted_centroid"]
    check(cuda, "region_stats", labels, (2, 5), image, properties=names, index=[4, 0, 9], spacing=2)
    check(cuda, "region_stats", labels, (2, 5))
    check(cuda, "remove_small_regions", labels, (2, 5), 4)


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("expand_labels", [2], {}),
        ("find_boundaries", [], {}),
        ("closing", [], {}),
        ("local_maxima", [], {"mask": np.tri(5, 6) > 0}),
        ("keep_largest_regions", [2], {"axes": 1}),
        ("clear_border", [], {"axes": 0}),
        ("fill_holes", [], {}),
        ("relabel", [], {}),
        ("remap", [[3, 1], [7, 3]], {}),
        ("keep_labels", [[3, 1]], {}),
        ("label_overlap", [np.tri(5, 6, dtype=np.int32)], {}),
        ("contacts", [], {"spacing": (2, 3)}),
        ("contacts", [], {"axes": 1}),
        ("region_stats", [], {"axes": 1, "index": [3, 1]}),
        ("region_stats", [], {"properties": ["euler_number", "solidity", "extent"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_other_region_ops(cuda, name, args, options, rng):
    check(cuda, name, rng.integers(-4, 6, (5, 6), np.int32).clip(0), (3, 4), *args, **options)


def test_moments(cuda, rng):
    x = rng.random((6, 4)) + 1e9
    check(cuda, "moments", x, (3, 2), 0, weights=rng.random(4))
    check(cuda, "moments", x, (3, 4))


@pytest.mark.parametrize("name", [name for name in jd.__all__ if name.startswith("segment_")])
def test_segments(cuda, name, rng):
    check(cuda, name, rng.random(8) + 1e3, 4, [0, 2, 2, 9, 0, 0, 2, 1], 4, mode="drop")


def test_nms(cuda, rng):
    boxes, scores, counts = detections(rng, tiles=2, objects=2)
    check(cuda, "nms", boxes, (counts, 4), scores, 0.5, score_threshold=0.1, max_output=9)


def test_chunks_on_different_devices_are_refused(cuda):
    x = da.from_array(cuda.put(np.ones(4)), 2)
    with pytest.raises(TypeError, match="x and weights must be on the same device"):
        jd.moments(x, weights=da.ones(4))
