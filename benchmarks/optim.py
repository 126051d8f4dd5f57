import numpy as np
from scipy import sparse

import jitops as jo
from benchmarks.common import DEVICES, Timed


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Step(Timed):
    params = ([10, 100_000, 10_000_000], DEVICES)

    def stepper(self, optimizer, size, put, **options):
        weights = jo.nn.Parameter(put(noise(size)))
        weights.grad = put(noise(size, 1))
        return optimizer([weights], 1e-3, **options).step


class Adam(Step):
    def prepare(self, size, put):
        return self.stepper(jo.optim.Adam, size, put)


class SGD(Step):
    def prepare(self, size, put):
        return self.stepper(jo.optim.SGD, size, put, momentum=0.9)


class YellowFin(Step):
    def prepare(self, size, put):
        return self.stepper(jo.optim.YellowFin, size, put)


class ElasticAverage(Step):
    def prepare(self, size, put):
        worker, center = put([noise(size), noise(size, 1)])
        return lambda: jo.optim.elastic_average(worker, center, 1e-6)


class DenseSdca(Timed):
    params = ([1000, 100_000], DEVICES)

    def prepare(self, size, put):
        x = noise((size, 100))
        x, y = put([x, x @ noise(100, 1) + 5 * noise(size, 2) > 0])
        return lambda: jo.optim.sdca(x, y, loss="logistic", l2=100, tol=0, max_epochs=5)


class SparseSdca(Timed):
    params = ([1000, 100_000], ["cpu"])

    def prepare(self, size, put):
        rng = np.random.default_rng(0)
        entries = (np.arange(size).repeat(30), rng.integers(50_000, size=30 * size))
        x = sparse.csr_array((noise(30 * size), entries), (size, 50_000))
        y = x @ noise(50_000, 1) > 0
        return lambda: jo.optim.sdca(x, y, loss="hinge", tol=0, max_epochs=5)
