import numpy as np

import jitops as jo
from benchmarks.races import Heat, close, row, to_numpy
from benchmarks.races.regions import CUBE, SQUARE, brain, spiral
from benchmarks.regions import blobs, intensities, segments, smooth
from benchmarks.segmentation import HULLS, MOMENTS, basins, basins_of, cells

LARGE_SQUARE, LARGE_CUBE = (4096, 4096), (256, 256, 256)


def mostly_equal(share):
    """A check for results whose ties resolve otherwise."""
    return lambda ours, theirs: np.mean(to_numpy(ours) == to_numpy(theirs)) >= share


@row("distance_transform, 2048² blobs", 2.5)
def distances(mask=None):
    import cv2

    mask = blobs(SQUARE) if mask is None else mask
    return Heat(
        lambda: jo.distance_transform(mask),
        {
            "OpenCV": lambda: cv2.distanceTransform(
                mask.view("u1"), cv2.DIST_L2, cv2.DIST_MASK_PRECISE
            )
        },
    )


@row("distance_transform, 192³ blobs, anisotropic", 5, args=(blobs, False))
@row("distance_transform, brain, anisotropic", 1, args=(brain, False))
@row("distance_transform by value, 192³ segments", 1, args=(segments, True))
def distances_in_space(make, by_value):
    import edt

    image, spacing = make(CUBE), (3, 1, 1)
    return Heat(
        lambda: jo.distance_transform(image, spacing=spacing, by_value=by_value),
        {"edt": lambda: edt.edt(image, anisotropy=spacing, parallel=jo.get_num_threads())},
    )


@row("distance_transform, 2048², one large disc", 1)
def long_distances():
    return distances(np.pad(disc(1000), (23, 24)))


@row("expand_labels by 5, 2048² blobs", 15)
def expand():
    from skimage.segmentation import expand_labels

    labels = jo.label(blobs(SQUARE))[0]
    return Heat(
        lambda: jo.expand_labels(labels, 5), {"scikit-image": lambda: expand_labels(labels, 5)}
    )


@row("local_maxima within 5, 2048²", 1)
def maxima():
    import cv2

    image, box = smooth(SQUARE, 5), np.ones((11, 11), np.uint8)
    return Heat(
        lambda: jo.local_maxima(image, min_distance=5),
        {"OpenCV": lambda: image == cv2.dilate(image, box)},
    )


def markers_at(shape, count):
    markers = np.zeros(shape, np.int32)
    markers.flat[np.random.default_rng(0).choice(markers.size, count, replace=False)] = np.arange(
        1, count + 1
    )
    return markers


def constant(shape):
    return np.zeros(shape, np.float32), markers_at(shape, 10), None


def winding(shape):
    markers = np.zeros(shape, np.int32)
    markers[0, 0] = 1
    return np.zeros(shape, np.float32), markers, spiral(shape)


def crowded(shape):
    return intensities(shape), markers_at(shape, 1_000_000), None


def lonely(shape):
    return intensities(shape), markers_at(shape, 2), None


def folds(_):
    return basins_of(np.ascontiguousarray(brain(None)))  # else scikit-image 0.26 floods nothing


def gradient(shape):
    return (
        np.hypot(*np.gradient(smooth(shape, 5).astype(np.float64))),
        markers_at(shape, 2000),
        None,
    )


@row("watershed, 2048² distances", 8, args=(basins, SQUARE))
@row("watershed, 128³ distances", 8, args=(basins, (128, 128, 128)))
@row("watershed, brain distances", 1, args=(folds, None))
@row("watershed, 2048² float64 gradient", 1, args=(gradient, SQUARE))
@row("watershed, 2048² constant", 1, args=(constant, SQUARE))
@row("watershed, 2048² spiral", 1, args=(winding, SQUARE))
@row("watershed, 2048² noise, 1M markers", 1, args=(crowded, SQUARE))
@row("watershed, 2048² noise, 2 markers", 1, args=(lonely, SQUARE))
def flood(make, shape):
    from skimage.segmentation import watershed

    image, markers, mask = make(shape)
    return Heat(
        lambda: jo.watershed(image, markers, mask=mask),
        {"scikit-image": lambda: watershed(image, markers, mask=mask)},
        mostly_equal(0.97),
    )


def disc(radius):
    return np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius


@row("dilate by 1, 2048² blobs", 1, args=(1,))
@row("dilate by 10, 2048² blobs", 4, args=(10,))
def dilate(radius):
    import cv2

    mask, ball = blobs(SQUARE), disc(radius).view(np.uint8)
    return Heat(
        lambda: jo.dilate(mask, radius), {"OpenCV": lambda: cv2.dilate(mask.view("u1"), ball)}
    )


@row("find_boundaries, 2048² blobs", 20)
def boundaries():
    from skimage.segmentation import find_boundaries

    labels = jo.label(blobs(SQUARE))[0]
    return Heat(
        lambda: jo.find_boundaries(labels),
        {"scikit-image": lambda: find_boundaries(labels, mode="inner")},
    )


@row("region_stats, ellipse, perimeter, Euler number, 1024²", 100, args=(MOMENTS,))
@row("region_stats, solidity, Feret diameter, 1024²", 50, args=(HULLS,))
def shapes(names):
    from skimage.measure import regionprops_table

    labels = jo.label(blobs((1024, 1024)))[0]
    return Heat(
        lambda: jo.region_stats(labels, properties=names),
        {"regionprops_table": lambda: regionprops_table(labels, properties=names)},
        lambda ours, theirs: all(close(ours[name], theirs[name], 1e-6) for name in names),
    )


@row("remap, 192³ uint64 cells", 3, args=(cells,))
@row("remap, 192³ uint64 segments", 1, args=(segments,))
def remap(make):
    import fastremap

    labels = make(CUBE).astype(np.uint64) * np.uint64(2**30 + 1)
    old = np.unique(labels)
    new = np.random.default_rng(0).permutation(old)
    table = dict(zip(old.tolist(), new.tolist(), strict=True))
    return Heat(
        lambda: jo.remap(labels, old, new), {"fastremap": lambda: fastremap.remap(labels, table)}
    )


@row("label_overlap, 192³ cells", 8)
def overlap():
    from scipy import sparse

    a = cells(CUBE)
    b, ones = np.roll(a, 2, (0, 1, 2)), np.ones(a.size, np.int32)
    return Heat(
        lambda: jo.label_overlap(a, b),
        {"SciPy sparse": lambda: sparse.csr_array((ones, (a.ravel(), b.ravel())))},
        lambda ours, theirs: close(ours["area"], theirs[1:, 1:].data),
    )


@row("contacts, 192³ cells", 6, args=(cells,))
@row("contacts, 192³ segments", 1, args=(segments,))
def contacts(make):
    import cc3d

    labels = make(CUBE)
    return Heat(
        lambda: jo.contacts(labels),
        {"cc3d": lambda: cc3d.contacts(labels, connectivity=6)},
        lambda ours, theirs: close(ours["area"], [theirs[pair] for pair in sorted(theirs)]),
    )


@row("the microscope example, from its mask to its table", 10)
def microscope():
    from scipy import ndimage
    from skimage import color, data, filters, measure, morphology, segmentation

    hematoxylin, _, dab = np.moveaxis(color.rgb2hed(data.immunohistochemistry()), -1, 0)
    stain = filters.gaussian(hematoxylin, sigma=1.5)
    stained = stain > filters.threshold_local(stain, 61, offset=-0.007)
    names = ["area", "eccentricity", "solidity", "perimeter", "intensity_mean"]

    def ours():
        mask = jo.opening(jo.fill_holes(stained), 2)
        depth = jo.distance_transform(mask)
        markers, _ = jo.label(jo.local_maxima(depth, min_distance=4, threshold=0), connectivity=8)
        split = jo.watershed(-depth, markers, mask=mask)
        nuclei, _ = jo.relabel(jo.clear_border(jo.remove_small_regions(split, 30)))
        return jo.region_stats(nuclei, dab, properties=names)

    def theirs():
        mask = ndimage.binary_erosion(ndimage.binary_fill_holes(stained), disc(2), border_value=1)
        mask = ndimage.binary_dilation(mask, disc(2))
        depth = ndimage.distance_transform_edt(mask)
        markers, _ = ndimage.label(
            mask & (depth == ndimage.maximum_filter(depth, 9)), np.ones((3, 3))
        )
        split = segmentation.watershed(-depth, markers, mask=mask)
        split = segmentation.clear_border(morphology.remove_small_objects(split, max_size=29))
        return measure.regionprops_table(segmentation.relabel_sequential(split)[0], dab, names)

    return Heat(
        ours,
        {"SciPy, scikit-image": theirs},
        lambda a, b: all(close(a[name].mean(), b[name].mean(), 0.02) for name in names),
    )


@row("distance_transform, 4096² blobs", 3, "cuda", (LARGE_SQUARE,))
@row("distance_transform, 256³ blobs", 3, "cuda", (LARGE_CUBE,))
def distances_on_cuda(shape):
    from cupyx.scipy import ndimage

    mask = jo.to_device(blobs(shape), "cuda")
    return Heat(
        lambda: jo.distance_transform(mask),
        {"cupyx": lambda: ndimage.distance_transform_edt(mask, float64_distances=False)},
    )


@row("dilate by 1, 4096² blobs", 3, "cuda", (1,))
@row("dilate by 10, 4096² blobs", 3, "cuda", (10,))
def dilate_on_cuda(radius):
    from cupyx.scipy import ndimage

    mask, ball = jo.to_device((blobs(LARGE_SQUARE), disc(radius)), "cuda")
    return Heat(
        lambda: jo.dilate(mask, radius), {"cupyx": lambda: ndimage.binary_dilation(mask, ball)}
    )


@row("local_maxima within 5, 4096²", 3, "cuda")
def maxima_on_cuda():
    from cupyx.scipy import ndimage

    image = jo.to_device(smooth(LARGE_SQUARE, 5), "cuda")
    return Heat(
        lambda: jo.local_maxima(image, min_distance=5),
        {"cupyx": lambda: image == ndimage.maximum_filter(image, 11)},
    )


@row("expand_labels by 5, 4096² blobs", 3, "cuda", ("expand_labels", {"distance": 5}))
@row("find_boundaries, 4096² blobs", 3, "cuda", ("find_boundaries", {"mode": "inner"}))
def against_cucim(name, options):
    from cucim.skimage import segmentation

    labels = jo.to_device(jo.label(blobs(LARGE_SQUARE))[0], "cuda")
    ours, theirs = getattr(jo, name), getattr(segmentation, name)
    return Heat(
        lambda: ours(labels, **options),
        {"cuCIM": lambda: theirs(labels, **options)},
        mostly_equal(0.99),
    )
