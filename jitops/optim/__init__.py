"""Optimizers that change parameters in place, and a dual solver for linear models."""

from jitops._pickling import publish as _publish
from jitops.optim.descent import SGD, Adam
from jitops.optim.dual import sdca
from jitops.optim.elastic import elastic_average
from jitops.optim.yellowfin import YellowFin

__all__ = ["SGD", "Adam", "YellowFin", "elastic_average", "sdca"]
_publish(__name__)
