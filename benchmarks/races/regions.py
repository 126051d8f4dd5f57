import numpy as np

import jitops as jo
from benchmarks.races import Heat, close, row, to_numpy
from benchmarks.regions import blobs, intensities, noise, segments

SQUARE, CUBE = (2048, 2048), (192, 192, 192)
RANKS = {4: 1, 8: 2, 6: 1, 18: 2, 26: 3}


def same_regions(ours, theirs):
    """Whether two label images are equal but for the numbering, which the peers do not share."""
    (ours, count), theirs = ours, to_numpy(theirs)
    ours, renamed = to_numpy(ours), np.zeros(count + 1, theirs.dtype)
    renamed[ours] = theirs
    return np.array_equal(renamed[ours], theirs) and np.unique(renamed[1:]).size == count


def checkerboard(shape):
    return np.indices(shape).sum(0) % 2 == 0


def comb(shape):
    image = np.zeros(shape, bool)
    image[:, ::2] = image[-1] = True
    return image


def spiral(shape):
    y, x = np.indices(shape)
    depth = np.minimum(np.minimum(y, x + 2), np.minimum(shape[0] - 1 - y, shape[1] - 1 - x))
    return np.where((x + 2 <= y) & (x < shape[0] - 1 - y) & (2 * x < shape[1]), x, depth) % 2 == 0


def fortran_blobs(shape):
    return np.asfortranarray(blobs(shape))


def fortran_noise(shape):
    return np.asfortranarray(noise(shape))


def brain(_):
    """The MNI152 grey matter, in Fortran order as it is stored."""
    from nilearn import datasets

    return np.asfortranarray(datasets.load_mni152_gm_template().get_fdata() > 0.5)


def label(make, shape, neighbours):
    import cc3d
    import cv2

    image = make(shape)
    pixels = image.view(np.uint8)
    # cc3d 4.1 is faster on booleans, but labels some background if they have three columns.
    given = pixels if image.shape[-1] == 3 else image
    peers = {"cc3d": lambda: cc3d.connected_components(given, connectivity=neighbours)}
    if image.ndim == 2:
        peers["OpenCV"] = lambda: cv2.connectedComponents(pixels, connectivity=neighbours)[1]
    return Heat(lambda: jo.label(image, connectivity=neighbours), peers, same_regions)


for target, name, *args in [
    (3, "2048², noise, 8", noise, SQUARE, 8),
    (3, "2048², blobs, 8", blobs, SQUARE, 8),
    (3, "2048², blobs, 4", blobs, SQUARE, 4),
    (3, "192³, blobs, 26", blobs, CUBE, 26),
    *[(1, f"1,400,000 x 3, noise, {n}", noise, (1_400_000, 3), n) for n in (4, 8)],
    *[(1, f"3 x 1,400,000, noise, {n}", noise, (3, 1_400_000), n) for n in (4, 8)],
    *[
        (1, f"2048², {make.__name__.replace('_', ' ')}, {n}", make, SQUARE, n)
        for make in (checkerboard, comb, spiral, fortran_blobs, fortran_noise)
        for n in (4, 8)
    ],
    *[(1, f"brain, {n}", brain, None, n) for n in (6, 26)],
]:
    row(f"label, {name}-connected", target, args=args)(label)


def label_by_value(shape, neighbours, order):
    import cc3d

    image = segments(shape).copy(order)
    return Heat(
        lambda: jo.label(image, connectivity=neighbours, by_value=True),
        {"cc3d": lambda: cc3d.connected_components(image, connectivity=neighbours)},
        same_regions,
    )


for name, *args in [
    ("2048², 8-connected", SQUARE, 8, "C"),
    ("192³, 6-connected", CUBE, 6, "C"),
    ("192³, 26-connected", CUBE, 26, "C"),
    ("192³, 26-connected, Fortran", CUBE, 26, "F"),
]:
    row(f"label by value, {name}", 1.5, args=args)(label_by_value)


def label_on_cuda(make, shape, neighbours):
    from cupyx.scipy import ndimage

    image = jo.to_device(make(shape), "cuda")
    structure = to_numpy(ndimage.generate_binary_structure(len(shape), RANKS[neighbours]))
    return Heat(
        lambda: jo.label(image, connectivity=neighbours),
        {"cupyx": lambda: ndimage.label(image, structure)[0]},
        same_regions,
    )


for name, *args in [
    ("4096², noise, 8", noise, (4096, 4096), 8),
    ("4096², blobs, 8", blobs, (4096, 4096), 8),
    ("4096², blobs, 4", blobs, (4096, 4096), 4),
    ("256³, blobs, 26", blobs, (256, 256, 256), 26),
]:
    row(f"label, {name}-connected", 5, "cuda", args)(label_on_cuda)


@row("variance per label, 2048² blobs", 12, args=(SQUARE, "cpu"))
@row("variance per label, 4096² blobs", 100, "cuda", ((4096, 4096), "cuda"))
def variance(shape, device):
    if device == "cpu":
        from scipy import ndimage
    else:
        from cupyx.scipy import ndimage

    labels, count = jo.label(blobs(shape))
    labels, image, index = jo.to_device(
        (labels, intensities(shape), np.arange(1, count + 1)), device
    )
    return Heat(
        lambda: jo.region_stats(labels, image, properties=["var"])["var"],
        {"SciPy" if device == "cpu" else "cupyx": lambda: ndimage.variance(image, labels, index)},
    )


@row("region_stats, 2048² blobs", 3, args=(blobs, SQUARE, False))
@row("region_stats, 192³ blobs", 3, args=(blobs, CUBE, False))
@row("region_stats, 192³ segments", 3, args=(segments, CUBE, True))
@row("region_stats, 2048² noise", 1, args=(noise, SQUARE, False))
def geometry(make, shape, by_value):
    import cc3d

    labels = jo.label(make(shape), by_value=by_value, dtype=np.uint32)[0]
    return Heat(
        lambda: jo.region_stats(labels),
        {"cc3d": lambda: cc3d.statistics(labels, no_slice_conversion=True)},
        lambda ours, theirs: close(
            (ours["area"], ours["centroid-0"]),
            (theirs["voxel_counts"][1:], theirs["centroids"][1:, 0]),
        ),
    )


@row("region_stats with an image, 2048² blobs", 30)
def default_table():
    from skimage.measure import regionprops_table

    labels, image = jo.label(blobs(SQUARE))[0], intensities(SQUARE)
    names = {name: f"intensity_{name}" for name in ("mean", "std", "min", "max")}
    properties = ["label", "area", "bbox", "centroid", *names.values()]
    return Heat(
        lambda: jo.region_stats(labels, image),
        {"regionprops_table": lambda: regionprops_table(labels, image, properties)},
        lambda ours, theirs: all(
            close(ours[key.removeprefix("intensity_")], theirs[key]) for key in theirs
        ),
    )
