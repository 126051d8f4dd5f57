import numpy as np
from scipy import ndimage

from tests.cases import Case
from tests.regions import reference


def speckle(rng):
    return (rng.integers(0, 3, (9, 11)).astype(float),)


def labels(rng):
    return (ndimage.label(rng.random((9, 11)) < 0.5)[0] * 3,)


def with_image(*channels):
    return lambda rng: (*labels(rng), rng.random((9, 11, *channels)) + 0.5)


def no_labels(rng):
    return (np.zeros((0, 3), np.int32),)


def sizes(x):
    _, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
    return counts[inverse].reshape(x.shape) * (x != 0)


def relabel(x):
    old = np.setdiff1d(x, np.int32(0))
    return (np.searchsorted(old, x, "right") * (x != 0)).astype(np.int32), old


def largest(x):
    return x * (x == x[sizes(x) == sizes(x).max()].min()) if x.size else x


def inner(x):
    border = np.ones(x.shape, bool)
    border[(slice(1, -1),) * x.ndim] = False
    return x * ~np.isin(x, x[border])


def stats(label, inputs, properties=None, **more):
    options = {"properties": properties, **more.pop("options", {})}
    return Case(
        "region_stats", inputs, reference.region_stats, options, waits=True, label=label, **more
    )


CASES = [
    Case("label", speckle, reference.label, empty=lambda rng: (np.zeros((0, 3)),), waits=True),
    Case(
        "label",
        speckle,
        reference.label,
        {"connectivity": 2, "by_value": True, "wrap": True},
        waits=True,
        label="by-value",
    ),
    stats("shape", labels),
    stats("sums", with_image(), ["sum", "mean"], grad=(1,), wide=("sum",)),
    stats("channels", with_image(2), ["mean"], grad=(1,), options={"index": [6, 0, 3, 6]}),
    stats("spread", with_image(), ["var", "std", "min", "max", "median"], wide=("var",)),
    stats(
        "places",
        with_image(2),
        ["area", "argmin", "argmax", "weighted_centroid", "covariance"],
        dtype=np.float64,
        options={"spacing": (0.5, 3)},
    ),
    Case("relabel", labels, relabel, empty=no_labels, waits=True),
    Case(
        "remove_small_regions",
        lambda rng: (*labels(rng), 3),
        lambda x, least: x * (sizes(x) >= least),
        empty=lambda rng: (*no_labels(rng), 3),
        waits=True,
    ),
    Case("keep_largest_regions", labels, largest, waits=True),
    Case("clear_border", labels, inner, waits=True),
    Case("fill_holes", speckle, ndimage.binary_fill_holes, empty=no_labels, waits=True),
]
TESTED_IN = {"find_objects": "regions/test_measure.py"}
