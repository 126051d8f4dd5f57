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


def blobs(rng):
    return (reference.nuclei(rng, (9, 11)),)


def patches(rng):
    return (reference.patches(rng, (9, 11)),)


def two_labelings(rng):
    (a,) = patches(rng)
    return a, np.roll(a, 1, 1) * 2


def landscape(rng):
    return rng.normal(size=(6, 7)), np.int32(
        np.arange(42).reshape(6, 7) * (rng.random((6, 7)) < 0.1)
    )


def expand_labels(x, distance):
    if not x.any():
        return x
    gaps, nearest = ndimage.distance_transform_edt(x == 0, return_indices=True)
    return x[tuple(nearest)] * (gaps <= distance)


def inner_boundaries(x):
    if not x.ndim or not x.size:
        return np.zeros(x.shape, bool)
    faces = ndimage.generate_binary_structure(x.ndim, 1)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return (x != 0) & (ndimage.morphological_gradient(ranks, footprint=faces) != 0)


def remap(x, old, new):
    table = dict(zip(old.flat, np.broadcast_to(new, old.shape).flat, strict=True))
    return np.array([table.get(each, each) for each in x.flat], x.dtype).reshape(x.shape)


def ellipses(x, properties):
    ids = np.setdiff1d(x, np.int32(0))
    points = [np.argwhere(x == each) for each in ids]
    spreads = [np.linalg.eigvalsh(np.atleast_2d(np.cov(p.T, bias=True)))[-1] for p in points]
    lengths = [2 * np.sqrt((x.ndim + 2) * spread) for spread in spreads]
    extents = [len(p) / np.prod(np.ptp(p, 0) + 1) for p in points]
    return {"label": ids, "axis_major_length": np.array(lengths), "extent": np.array(extents)}


def no_mask(rng):
    return (np.zeros((0, 3), bool),)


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
    Case(
        "region_stats",
        patches,
        ellipses,
        {"properties": ("axis_major_length", "extent")},
        waits=True,
        label="ellipses",
    ),
    Case(
        "distance_transform",
        blobs,
        lambda x, spacing, dtype: reference.distances(x, spacing),
        {"spacing": (2, 0.5), "dtype": "float64"},
        empty=no_mask,
    ),
    Case("expand_labels", labels, expand_labels, {"distance": 1}, empty=no_labels),
    Case("erode", blobs, reference.erode, {"radius": 1.5}, empty=no_mask),
    Case("dilate", blobs, reference.dilate, {"radius": 1.5}, empty=no_mask),
    Case("opening", blobs, lambda x: reference.dilate(reference.erode(x))),
    Case("closing", blobs, lambda x: reference.erode(reference.dilate(x))),
    Case(
        "local_maxima",
        speckle,
        reference.local_maxima,
        {"threshold": 0},
        empty=lambda rng: (np.zeros((0, 3)),),
    ),
    Case("find_boundaries", patches, inner_boundaries, empty=no_labels),
    Case(
        "watershed",
        landscape,
        reference.watershed,
        empty=lambda rng: (np.zeros((0, 3)), *no_labels(rng)),
        waits=True,
    ),
    Case(
        "remap",
        lambda rng: (*patches(rng), np.int32([1, 2]), np.int32([2, 9])),
        remap,
        empty=lambda rng: (*no_labels(rng), np.int32([1]), np.int32([2])),
        waits=True,
    ),
    Case(
        "keep_labels",
        lambda rng: (*patches(rng), np.int32([3, 1])),
        lambda x, ids: x * np.isin(x, ids),
        waits=True,
    ),
    Case(
        "label_overlap",
        two_labelings,
        reference.label_overlap,
        empty=lambda rng: 2 * no_labels(rng),
        dtype=np.float64,
        waits=True,
    ),
    Case(
        "match_labels",
        two_labelings,
        reference.match_labels,
        {"iou_threshold": 0.4},
        empty=lambda rng: 2 * no_labels(rng),
        dtype=np.float64,
        waits=True,
    ),
    Case("contacts", patches, reference.contacts, empty=no_labels, waits=True),
]
TESTED_IN = {"find_objects": "regions/test_measure.py"}
