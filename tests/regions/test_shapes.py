import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
from jitops.regions.measure import hull
from tests.regions import reference

skimage = pytest.importorskip("skimage")

ANY_SPACE = "num_pixels equivalent_diameter_area extent axis_major_length axis_minor_length".split()
ANY_SPACE += ["euler_number"]
PLANAR = "eccentricity orientation area_convex solidity feret_diameter_max".split()
PERIMETERS = ["perimeter", "perimeter_crofton"]


def assert_as_in_scikit_image(got, labels, names, image=None, spacing=None):
    want = skimage.measure.regionprops_table(labels, image, ["label", *names], spacing=spacing)
    assert list(got) == list(want)
    if "orientation" in want:  # it is an axis, and a round region has none
        turn = np.sin(got["orientation"] - want.pop("orientation"))
        assert (abs(turn) * want["eccentricity"]).max() < 1e-6
    for name, column in want.items():
        np.testing.assert_allclose(got[name], column, 1e-9, 1e-6, err_msg=name)


@pytest.mark.parametrize("spacing", [None, (0.3, 0.3), (2, 0.7)])
def test_images(device, spacing, rng, monkeypatch):
    monkeypatch.setattr(hull, "_MOST_CORNERS", 100)
    labels = reference.patches(rng, (14, 150))
    labels[:, 70:] = ndimage.label(rng.random((14, 80)) < 0.4)[0] * 6
    labels[5:9, 3:140], labels[6, 66], labels[0, 0], labels[13, 31] = 7, 0, 8, 8
    names = ANY_SPACE + PLANAR + PERIMETERS * (spacing != (2, 0.7))
    for there in (device.put(labels), device.put(labels.T.copy()).T):
        got = device.get(jo.region_stats(there, properties=names, spacing=spacing))
        assert_as_in_scikit_image(got, labels, names, spacing=spacing)


@pytest.mark.usefixtures("many_threads")
def test_a_real_image():
    image = skimage.data.coins()
    labels = jo.remove_small_regions(jo.label(image > 110)[0], 4)
    names = ANY_SPACE + PLANAR + PERIMETERS + ["centroid_weighted"]
    names += [f"intensity_{name}" for name in ("mean", "std", "min", "max")]
    image = image.astype(np.float64)
    assert_as_in_scikit_image(
        jo.region_stats(labels, image, properties=names), labels, names, image
    )


def test_symmetric_regions_have_scikit_images_orientation():
    for shape in (
        np.ones((1, 1)),
        np.ones((3, 3)),
        np.ones((2, 5)),
        np.ones((5, 2)),
        np.eye(4),
        np.eye(4)[::-1],
    ):
        labels = np.pad(shape, 3).astype(np.int32)
        want = skimage.measure.regionprops(labels)[0].orientation
        assert jo.region_stats(labels, properties="orientation")["orientation"] == pytest.approx(
            [want]
        )


def test_volumes(device, rng):
    labels = reference.patches(rng, (6, 7, 8), 3) * (rng.random((6, 7, 8)) < 0.8)
    sparse = device.put((labels.astype(np.uint64) << 60).T.copy()).T
    got = device.get(jo.region_stats(sparse, properties=ANY_SPACE, spacing=(3, 1, 0.5)))
    got["label"] >>= 60
    assert_as_in_scikit_image(got, labels, ANY_SPACE, spacing=(3, 1, 0.5))


@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
def test_a_hollow_cube_is_a_sphere(ndim):
    labels = np.pad(np.zeros((2,) * ndim, np.int32), 1, constant_values=1)
    got = jo.region_stats(labels, properties="euler_number")
    assert got["euler_number"].tolist() == [1 - (-1) ** ndim]


@pytest.mark.parametrize("spacing", [(1, 1, 1), (2, 1, 0.5)])
def test_the_surface_of_a_ball(spacing):
    z, y, x = np.ogrid[tuple(slice(-21, 21, step) for step in spacing)]
    ball = (z**2 + y**2 + x**2 <= 20**2).astype(np.int32)
    for order in "CF":
        got = jo.region_stats(ball.copy(order), properties="surface_area", spacing=spacing)
        assert got["surface_area"] == pytest.approx([4 * np.pi * 20**2], rel=0.01)


def test_an_absent_label(device):
    got = device.call(
        jo.region_stats,
        np.eye(3, dtype=np.int32),
        index=[4],
        properties=ANY_SPACE + PLANAR + PERIMETERS,
    )
    assert {name for name, (x,) in got.items() if x == 0} == {
        "num_pixels",
        "euler_number",
        "area_convex",
    }
    assert sum(np.isnan(x) for (x,) in got.values()) == len(got) - 4
    none = device.call(jo.region_stats, np.zeros((2, 2), np.int32), properties=list(got))
    assert [(x.shape, x.dtype) for x in none.values()][1:] == [
        ((0,), x.dtype) for x in got.values()
    ][1:]


@pytest.mark.parametrize("index", [None, [2, 9, 1]])
def test_a_batch(device, index, rng):
    labels, image = reference.patches(rng, (6, 2, 7, 2), 3), rng.random((6, 2, 7, 2, 2))
    names = ["area", "bbox", "centroid", "covariance", "mean", "argmax", "weighted_centroid"]
    options = {
        "properties": [*names, "perimeter", "euler_number", *PLANAR],
        "spacing": 0.5,
        "index": index,
    }
    got = device.call(jo.region_stats, labels, image, axes=(2, 0), **options)
    tables = []
    for i, j in np.ndindex(2, 2):
        own = jo.region_stats(labels[:, i, :, j].T, image[:, i, :, j].swapaxes(0, 1), **options)
        rows = len(own["label"])
        tables.append({"batch-0": np.full(rows, i), "batch-1": np.full(rows, j)} | own)
    assert list(got) == list(tables[0])
    for name, column in got.items():
        want = np.concatenate([table[name] for table in tables])
        np.testing.assert_allclose(column, want, 1e-9, 1e-9, err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (
            (2, 2, 2),
            {"properties": "solidity"},
            "2 spatial axes for the property 'solidity', got 3",
        ),
        ((2, 2), {"properties": "surface_area"}, "3 spatial axes"),
        ((), {"properties": "extent"}, "spatial axes for the property 'extent', got 0"),
        ((2, 2), {"properties": "perimeter", "spacing": (1, 2)}, "spacing must be the same along"),
        ((2, 2), {"properties": "intensity_mean"}, "image must be given"),
        ((2, 2), {"axes": 1, "spacing": (1, 2)}, "spacing must be one number or 1"),
        ((2, 2), {"axes": ()}, "axes must name at least one axis"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ValueError, match=message):
        jo.region_stats(np.ones(shape, np.int32), **options)
