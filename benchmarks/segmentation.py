import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed
from benchmarks.regions import blobs

MOMENTS = ["eccentricity", "axis_major_length", "perimeter", "euler_number"]
HULLS = ["solidity", "feret_diameter_max"]


def basins(shape):
    return basins_of(blobs(shape))


def basins_of(mask):
    """What splits a mask: its negated distances, markers at their peaks, and the mask."""
    depth = jo.distance_transform(mask)
    peaks = jo.local_maxima(depth, min_distance=5, mask=mask)
    return -depth, jo.label(peaks, connectivity=mask.ndim)[0], mask


def cells(shape):
    """The blobs, split into regions that touch."""
    image, markers, mask = basins(shape)
    return jo.watershed(image, markers, mask=mask)


class DistanceTransform(Timed):
    params = ([(64, 64), (2048, 2048), (192, 192, 192)], DEVICES)

    def prepare(self, shape, put):
        mask = put(blobs(shape))
        return lambda: jo.distance_transform(mask)


class ExpandLabels(Timed):
    params = ([64, 2048], DEVICES)

    def prepare(self, size, put):
        labels = put(jo.label(blobs((size, size)))[0])
        return lambda: jo.expand_labels(labels, 5)


class Dilate(Timed):
    """The radii lie on both sides of the change from bits to distances."""

    params = ([1, 10, 60, 70, 500], DEVICES)

    def prepare(self, radius, put):
        mask = put(blobs((2048, 2048)))
        return lambda: jo.dilate(mask, radius)


class LocalMaxima(Timed):
    params = ([64, 2048], DEVICES)

    def prepare(self, size, put):
        image = put(jo.distance_transform(blobs((size, size))))
        return lambda: jo.local_maxima(image, min_distance=5, threshold=0)


class Watershed(Timed):
    params = ([(64, 64), (2048, 2048), (128, 128, 128)], DEVICES)

    def prepare(self, shape, put):
        image, markers, mask = put(basins(shape))
        return lambda: jo.watershed(image, markers, mask=mask)


class _OfCells(Timed):
    params = ([(64, 64), (1024, 1024)], DEVICES)

    def prepare(self, shape, put):
        labels = cells(shape)
        arrays = put((labels, np.roll(labels, 2, 0), np.unique(labels)))
        return lambda: self.op(*arrays)


class FindBoundaries(_OfCells):
    def op(self, labels, moved, ids):
        return jo.find_boundaries(labels)


class Shapes(_OfCells):
    def op(self, labels, moved, ids):
        return jo.region_stats(labels, properties=MOMENTS + HULLS)


class Remap(_OfCells):
    def op(self, labels, moved, ids):
        return jo.remap(labels, ids, ids[::-1])


class MatchLabels(_OfCells):
    def op(self, labels, moved, ids):
        return jo.match_labels(labels, moved)


class Contacts(_OfCells):
    def op(self, labels, moved, ids):
        return jo.contacts(labels)
