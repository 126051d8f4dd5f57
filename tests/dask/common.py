"""What the tests of jitops.dask share."""

import dask
import dask.array as da
import numpy as np
from scipy import ndimage

import jitops as jo
import jitops.dask as jd
from jitops._core import tree


def cuts(rng, size, most=4):
    """Random chunk sizes for one axis."""
    edges = np.unique([0, size, *rng.integers(0, size + 1, rng.integers(most))])
    return tuple(np.diff(edges).tolist()) or (0,)


def scattered(rng, x, most=4):
    """`x` in random chunks."""
    return da.from_array(x, tuple(cuts(rng, size, most) for size in x.shape))


def computed(result, scheduler="sync"):
    """Lazy results as arrays, after checking that they are what their metadata promised."""
    (values,) = dask.compute(result, scheduler=scheduler)
    for lazy, value in zip(tree.leaves(result), tree.leaves(values), strict=True):
        assert lazy.dtype == value.dtype
        assert all(n == m or np.isnan(n) for n, m in zip(lazy.shape, value.shape, strict=True))
    return values


def assert_same(got, want, rtol=0.0, atol=0.0):
    """Arrays, or trees of them, have the same dtypes, shapes and values."""
    got, want = tree.named_leaves(got, ""), tree.named_leaves(want, "")
    assert [name for name, _ in got] == [name for name, _ in want]
    for (name, actual), (_, expected) in zip(got, want, strict=True):
        actual, expected = np.asarray(actual), np.asarray(expected)
        if expected.dtype.kind == "f":
            bound = rtol and max(rtol, 8 * float(np.finfo(expected.dtype).eps))
            np.testing.assert_allclose(actual, expected, bound, atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=name, strict=True)


def agree(rng, name, x, *args, most=4, **options):
    """An op gives the same in random chunks as in memory. Return that."""
    got = computed(getattr(jd, name)(scattered(rng, x, most), *args, **options))
    assert_same(got, getattr(jo, name)(x, *args, **options))
    return got


def blobs(rng, shape, sigma=1.5):
    field = ndimage.gaussian_filter(rng.random(shape), sigma)
    return field > np.quantile(field, 0.65)


def detections(rng, tiles=3, objects=12, size=400):
    """Boxes and scores, tile by tile, and each tile's count. Objects straddle the borders."""
    centres = np.repeat(rng.uniform(0, tiles * size, (tiles**2 * objects, 2)), 6, 0)
    centres += rng.normal(0, 8, centres.shape)
    sides = rng.uniform(30, 60, centres.shape)
    home = ((centres + rng.normal(0, 20, centres.shape)) // size).clip(0, tiles - 1) @ [tiles, 1]
    boxes = np.hstack([centres - sides, centres + sides])[np.argsort(home, kind="stable")]
    counts = tuple(np.bincount(home.astype(int), minlength=tiles**2).tolist())
    return boxes.astype(np.float32), rng.random(len(boxes), np.float32).round(2), counts


def never_computed(shape, dtype=np.float32, chunks=2):
    """An array that fails the test if any chunk of it is computed."""

    def fail(_):
        raise AssertionError("a chunk was computed")

    return da.zeros(shape, chunks=chunks).map_blocks(fail, meta=np.zeros(0, dtype))
