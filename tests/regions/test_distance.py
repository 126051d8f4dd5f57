import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
from jitops.regions.distance import envelope
from tests.regions import reference

SPACES = [((40,), 0.3), ((13, 37), None), ((13, 37), (2.5, 0.7)), ((5, 6, 7), (3, 1, 1.1))]
SPACES += [((3, 1, 4, 5), None)]


@pytest.mark.parametrize(("shape", "spacing"), SPACES)
@pytest.mark.parametrize("share", [0.5, 0.97])
def test_distances_and_indices(device, shape, spacing, share, rng):
    mask = rng.random(shape) < share
    mask.flat[17] = False
    want = ndimage.distance_transform_edt(mask, spacing)
    options = {"spacing": spacing, "return_indices": True}
    for dtype, bound in [(np.float32, 2e-7), (np.float64, 1e-15)]:
        on_cpu = jo.distance_transform(mask, dtype=dtype, **options)
        np.testing.assert_allclose(on_cpu[0], want.astype(dtype), bound, strict=True)
        gaps = (on_cpu[1] - np.indices(shape)).T * (spacing or 1)
        np.testing.assert_allclose(np.linalg.norm(gaps, axis=-1).T, want, bound)
        assert not mask[tuple(on_cpu[1])].any() and on_cpu[1].dtype == np.int32
        there = device.put(mask.T.copy()).T
        np.testing.assert_equal(
            device.get(jo.distance_transform(there, dtype=dtype, **options)), on_cpu
        )


@pytest.mark.parametrize(("shape", "spacing"), SPACES)
def test_by_value(device, shape, spacing, rng):
    labels = reference.patches(rng, shape, 3)
    options = {"spacing": spacing, "by_value": True, "squared": True, "return_indices": True}
    got, nearest = device.call(jo.distance_transform, labels, **options)
    np.testing.assert_allclose(got, reference.distances(labels, spacing, True) ** 2, 3e-7)
    np.testing.assert_array_equal(labels[tuple(nearest)] != labels, labels != 0)
    gaps = (nearest - np.indices(shape)).T * (spacing or 1)
    np.testing.assert_allclose((gaps**2).sum(-1).T, got, 3e-7)


@pytest.mark.usefixtures("many_threads")
@pytest.mark.parametrize("order", "CF")
def test_larger_images(order, rng):
    for shape, share in [
        ((300, 270), 0.9995),
        ((300, 270), 0.6),
        ((9000, 2), 0.999),
        ((150, 9, 140), 0.99),
    ]:
        mask = np.asarray(rng.random(shape) < share, order=order)
        got = jo.distance_transform(mask, return_indices=True, dtype=np.float64)
        np.testing.assert_equal(got, ndimage.distance_transform_edt(mask, return_indices=True))
        np.testing.assert_array_equal(jo.distance_transform(mask), got[0].astype(np.float32))


@pytest.mark.usefixtures("many_threads")
@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 1, 2), (0.65, 2.1, 0.7)])
@pytest.mark.parametrize("order", "CF")
def test_shortcuts_change_no_bit(spacing, order, rng, monkeypatch):
    """With 3 steps, the search gives up in the middle of most panels."""
    shape = (21, 35, 40)
    mask = np.asarray(rng.random(shape) < np.linspace(0.9, 1, 40), order=order)
    labels = np.asarray(reference.patches(rng, shape, 3), order=order)
    seeds = np.asarray(rng.integers(1, 99, shape, np.int32) * ~mask, order=order)

    def results():
        return [
            jo.distance_transform(mask, spacing=spacing),
            jo.distance_transform(mask, spacing=spacing, return_indices=True),
            jo.distance_transform(labels, spacing=spacing, by_value=True),
            jo.expand_labels(seeds, 4, spacing=spacing),
        ]

    got = results()
    np.testing.assert_allclose(got[0], ndimage.distance_transform_edt(mask, spacing), 2e-7)
    for steps in (3, 0):
        monkeypatch.setattr(envelope, "_MOST_STEPS", steps)
        np.testing.assert_equal(results(), got)


def test_sparse_ids_against_edt(rng):
    edt = pytest.importorskip("edt")
    labels = np.asfortranarray(reference.patches(rng, (20, 30, 25)).astype(np.uint64) << 60)
    got = jo.distance_transform(labels, by_value=True, spacing=(4, 4, 40))
    np.testing.assert_allclose(got, edt.edt(labels, anisotropy=(4, 4, 40)), 1e-6)


def test_no_background(device):
    stack = np.ones((2, 3, 4), bool)
    stack[1, 0, 0] = False
    got, nearest = device.call(jo.distance_transform, stack, axes=(1, 2), return_indices=True)
    assert np.isinf(got[0]).all() and (nearest[:, 0] == -1).all()
    assert np.isfinite(got[1]).all() and (nearest[:, 1] == 0).all()
    assert device.call(jo.distance_transform, np.array(True)) == np.inf
    assert not device.call(jo.expand_labels, np.zeros((3, 4), np.int32), np.inf).any()


def test_axes(device, rng):
    labels = reference.patches(rng, (7, 2, 9)) * (rng.random((7, 2, 9)) < 0.2)
    options = {"spacing": (0.7, 1.9), "axes": (2, 0)}
    want = reference.each_image(lambda x: reference.distances(x, (0.7, 1.9)), (2, 0), labels == 0)
    np.testing.assert_allclose(
        device.call(jo.distance_transform, labels == 0, **options), want, 2e-7
    )
    grown = device.call(jo.expand_labels, labels, 2, **options)
    np.testing.assert_array_equal(grown != 0, want <= 2)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_any_unit(unit):
    got = jo.distance_transform(np.array([[0, 1], [1, 1]], bool), spacing=(3 * unit, 4 * unit))
    np.testing.assert_allclose(got, np.array([[0, 4], [3, 5]]) * unit, 2e-7)


@pytest.mark.parametrize(("shape", "spacing"), SPACES)
def test_expand_labels(device, shape, spacing, rng):
    segmentation = pytest.importorskip("skimage.segmentation")
    labels = (rng.integers(1, 99, shape) * (rng.random(shape) < 0.05)).astype(np.int32)
    for distance in (0, 2**0.5, 3, np.inf):
        want = segmentation.expand_labels(labels, distance, spacing or 1)
        got = device.call(jo.expand_labels, labels, distance, spacing=spacing)
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("order", "CF")
def test_memory(order, rng):
    mask = np.asarray(rng.random((600, 700)) < 0.9, order=order)
    jo.distance_transform(mask)
    tracemalloc.start()
    jo.distance_transform(mask)
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert held < 4 * mask.size + 24 * 4 * 700 * jo.get_num_threads()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"spacing": (1, 2, 3)}, ValueError, "spacing must be one number or 2"),
        ({"spacing": (1, 0)}, ValueError, "spacing must be above 0"),
        ({"spacing": np.nan}, ValueError, "spacing must be a number"),
        ({"spacing": (1e-9, 1e9)}, ValueError, "spacing must have steps within"),
        ({"dtype": int}, TypeError, "dtype must be NumPy's float32 or float64"),
        ({"axes": (0, 0)}, ValueError, "axes must not repeat"),
        ({"squared": "no"}, TypeError, "squared must be True or False"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        jo.distance_transform(np.ones((2, 2), bool), **options)


def test_a_negative_distance():
    with pytest.raises(ValueError, match=r"distance must be in \[0, inf\], got -1"):
        jo.expand_labels([0, 1], -1)
