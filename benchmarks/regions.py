import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed


def smooth(shape, sigma, seed=0):
    from scipy import ndimage

    return ndimage.gaussian_filter(np.random.default_rng(seed).random(shape, np.float32), sigma)


def noise(shape):
    return np.random.default_rng(0).random(shape) < 0.5


def blobs(shape):
    """Smoothed noise with 35% foreground."""
    field = smooth(shape, 5 if len(shape) == 2 else 3)
    return field > np.quantile(field, 0.65)


def segments(shape):
    """Touching regions of many values and no background, as in a dense segmentation."""
    bands = [np.floor(smooth(shape, 8, seed) * 150).astype(np.uint32) for seed in range(3)]
    return bands[0] << 16 | bands[1] << 8 | bands[2]


def intensities(shape):
    return np.random.default_rng(1).random(shape, np.float32)


class LabelNoise(Timed):
    params = ([8, 512, 2048], DEVICES)

    def prepare(self, size, put):
        image = put(noise((size, size)))
        return lambda: jo.label(image, connectivity=8)


class LabelBlobs(Timed):
    params = ([512, 2048], DEVICES)

    def prepare(self, size, put):
        image = put(blobs((size, size)))
        return lambda: jo.label(image)


class LabelVolume(Timed):
    params = ([64, 192], DEVICES)

    def prepare(self, size, put):
        image = put(blobs((size,) * 3))
        return lambda: jo.label(image, connectivity=26)


class LabelByValue(Timed):
    params = ([64, 192], DEVICES)

    def prepare(self, size, put):
        image = put(segments((size,) * 3))
        return lambda: jo.label(image, connectivity=26, by_value=True)


class RegionStats(Timed):
    params = ([16, 512, 2048], DEVICES)

    def prepare(self, size, put):
        labels, image = put((jo.label(blobs((size, size)))[0], intensities((size, size))))
        return lambda: jo.region_stats(labels, image)


class RemoveSmallRegions(Timed):
    params = ([512, 2048], DEVICES)

    def prepare(self, size, put):
        labels = put(jo.label(noise((size, size)))[0])
        return lambda: jo.remove_small_regions(labels, 20)


class FillHoles(Timed):
    params = ([512, 2048], DEVICES)

    def prepare(self, size, put):
        mask = put(~blobs((size, size)))
        return lambda: jo.fill_holes(mask)
