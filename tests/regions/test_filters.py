import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
from jitops.regions.filters import morphology
from tests.regions import reference


@pytest.fixture(params=["bits", "distances"])
def _either_way(request, monkeypatch):
    if request.param == "distances":
        monkeypatch.setattr(morphology, "_ball", lambda *_: None)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    ("shape", "radius", "spacing"),
    [
        ((150,), 70, None),
        ((4, 135), 1, None),
        ((12, 14), 5**0.5, None),
        ((12, 14), 0, None),
        ((12, 14), np.inf, None),
        ((5, 6, 7), 2.1, (2, 0.7, 1)),
    ],
)
def test_balls(device, shape, radius, spacing, rng):
    mask = np.zeros(shape, bool)
    mask.flat[rng.integers(mask.size, size=1 + mask.size // 160)] = True
    want = reference.dilate(mask, radius, spacing)
    for order in "CF":
        there = device.put(mask) if order == "C" else device.put(mask.T.copy()).T
        np.testing.assert_array_equal(
            device.get(jo.dilate(there, radius, spacing=spacing)), want, strict=True
        )
        np.testing.assert_array_equal(
            device.get(jo.erode(~there, radius, spacing=spacing)), ~want, strict=True
        )


@pytest.mark.usefixtures("many_threads")
@pytest.mark.parametrize("radius", [1.5, 10, 40, 90])
def test_larger_balls(radius, rng):
    mask = rng.random((200, 4200)) < 1e-4
    np.testing.assert_array_equal(
        jo.dilate(mask, radius), ndimage.distance_transform_edt(~mask) <= radius
    )


@pytest.mark.parametrize(
    ("shape", "size", "share"),
    [
        ((70,), (4,), 0.7),
        ((6, 70), (3, 4), 0.5),
        ((3, 200), (2, 150), 0.995),
        ((4, 5, 6), (5, 2, 9), 0.1),
    ],
)
def test_structures(device, shape, size, share, rng):
    structure = rng.random(size) < share
    structure.flat[0] = True
    sparse = rng.random(shape) < 0.7 / structure.sum()

    def eroded(x):
        return ndimage.binary_erosion(x, structure, border_value=1)

    def dilated(x):
        return ndimage.binary_dilation(x, structure)

    for function, mask, want in [
        (jo.dilate, sparse, dilated(sparse)),
        (jo.erode, ~sparse, eroded(~sparse)),
        (jo.opening, ~sparse, dilated(eroded(~sparse))),
        (jo.closing, sparse, eroded(dilated(sparse))),
    ]:
        np.testing.assert_array_equal(
            device.call(function, mask, structure=structure), want, strict=True
        )
        np.testing.assert_array_equal(function(mask.copy("F"), structure=structure), want)


def test_an_empty_structure(device):
    mask, nothing = np.eye(3, dtype=bool), np.zeros((3, 3))
    assert device.call(jo.erode, mask, structure=nothing).all()
    assert not device.call(jo.dilate, mask, structure=nothing).any()


def test_axes(device, rng):
    labels, axes = reference.patches(rng, (7, 2, 9)), (2, 0)
    structure = np.array([[1, 1, 0], [0, 0, 1]])
    for function, x, options in [
        (jo.dilate, labels == 1, {"structure": structure}),
        (jo.closing, labels == 1, {"radius": 2, "spacing": (1, 2)}),
        (jo.find_boundaries, labels, {"connectivity": 2}),
        (jo.local_maxima, rng.random(labels.shape, np.float32), {"min_distance": (1, 3)}),
    ]:
        want = reference.each_image(lambda x, f=function, o=options: f(x.copy(), **o), axes, x)
        np.testing.assert_array_equal(device.call(function, x, axes=axes, **options), want)


@pytest.mark.parametrize(
    ("shape", "distance"),
    [((120,), 50), ((9, 11), 0), ((9, 30), (1, 8)), ((4, 5, 6), 2), ((3, 4), 99)],
)
def test_local_maxima(device, shape, distance, rng):
    image = rng.integers(-20, 20, shape).astype(np.float32)
    image.flat[[3, 5, 8]] = np.nan, -np.inf, np.nan
    for options in [{}, {"threshold": 17}, {"mask": rng.random(shape) < 0.5}]:
        got = device.call(jo.local_maxima, image, min_distance=distance, **options)
        np.testing.assert_array_equal(
            got, reference.local_maxima(image, distance, **options), strict=True
        )


@pytest.mark.usefixtures("many_threads")
@pytest.mark.parametrize("distance", [5, 7, 48, 49, 400])
def test_larger_windows(distance, rng):
    image = rng.random((60, 2500), np.float32)
    want = image == ndimage.maximum_filter(image, 2 * distance + 1, mode="nearest")
    np.testing.assert_array_equal(jo.local_maxima(image, min_distance=distance), want)


def test_thresholds_are_exact():
    def count(values, dtype, threshold):
        return jo.local_maxima(np.array(values, dtype), min_distance=0, threshold=threshold).sum()

    top = [0, 2**64 - 2, 2**64 - 1]
    limits = [-np.inf, -1, 0, 0.5, 2**64 - 2, 2**64 - 1, np.inf]
    assert [count(top, np.uint64, t) for t in limits] == [3, 3, 2, 2, 1, 0, 0]
    for dtype in (np.float16, np.float32):
        limits = [None, -np.inf, 0.1, 1e99]
        assert [count([-np.inf, 0.1, np.inf], dtype, t) for t in limits] == [3, 2, 1, 0]


@pytest.mark.parametrize("mode", ["inner", "outer", "thick"])
@pytest.mark.parametrize(
    ("shape", "rank"), [((70,), 1), ((5, 131), 1), ((9, 8), 2), ((4, 5, 6), 2)]
)
def test_find_boundaries(device, mode, shape, rank, rng):
    segmentation = pytest.importorskip("skimage.segmentation")
    labels = reference.patches(rng, shape, 3)
    want = segmentation.find_boundaries(labels, rank, mode)
    got = device.call(jo.find_boundaries, labels, connectivity=rank, mode=mode)
    np.testing.assert_array_equal(got, want, strict=True)
    sparse = np.asfortranarray(labels.astype(np.uint64) << 62)
    np.testing.assert_array_equal(jo.find_boundaries(sparse, connectivity=rank, mode=mode), want)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (jo.erode, {"radius": -1}, r"radius must be in \[0, inf\], got -1"),
        (jo.dilate, {"spacing": (1,)}, "spacing must be one number or 2"),
        (jo.opening, {"structure": [1, 1]}, r"structure must have 2 axes.* got shape \(2,\)"),
        (jo.closing, {"structure": [[1]], "radius": 2}, "radius and spacing must not be given"),
        (jo.local_maxima, {"min_distance": -1}, "min_distance must be at least 0"),
        (jo.local_maxima, {"min_distance": [1]}, "min_distance must be one integer or 2"),
        (jo.local_maxima, {"threshold": np.nan}, "threshold must be a number"),
        (jo.local_maxima, {"mask": [1, 1]}, "mask must have the shape of the image"),
        (jo.find_boundaries, {"mode": "subpixel"}, "mode must be one of"),
        (jo.find_boundaries, {"connectivity": 3}, "connectivity must be a rank"),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(np.ones((2, 2), np.int32), **options)
