import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed


class PolynomialDecay(Timed):
    params = ([10, 100_000, 1_000_000], DEVICES)

    def prepare(self, size, put):
        rate, steps = jo.schedules.polynomial_decay(0.1, 1000, cycle=True), put(np.arange(size))
        return lambda: rate(steps)


class OneStep:
    params = ["polynomial_decay", "cosine_decay", "cosine_restarts", "one_cycle"]
    param_names = ["schedule"]

    def setup(self, name):
        self.rate = getattr(jo.schedules, name)(0.1, 1000)

    def time_call(self, name):
        self.rate(7654)
