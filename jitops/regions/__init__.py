"""Connected regions of images and volumes: labeling, measuring and cleaning."""

from jitops.regions.labeling import label

__all__ = ["label"]
