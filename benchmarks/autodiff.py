import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed


class Recording:
    """The difference between the two kinds of input is the cost of recording one op."""

    params = ["array", "Variable"]
    param_names = ["input"]

    def setup(self, kind):
        self.x = np.ones(8, np.float32)
        self.x = jo.Variable(self.x) if kind == "Variable" else self.x

    def time_multiply(self, kind):
        self.x * self.x

    def time_exp(self, kind):
        np.exp(self.x)


class NothingToDifferentiate:
    """A primitive on plain arrays, beside the function that it wraps."""

    params = ["function", "primitive"]
    param_names = ["callee"]

    def setup(self, callee):
        self.x = np.ones(8, np.float32)
        self.function = jo.primitive(np.exp) if callee == "primitive" else np.exp

    def time_call(self, callee):
        self.function(self.x)


class MomentsGradient(Timed):
    params = ([1_000_000, 10_000_000], DEVICES)

    def prepare(self, size, put):
        x = put(np.random.default_rng(0).standard_normal(size, np.float32))
        return lambda: jo.grad(lambda x: jo.moments(x)[1])(x)


class SegmentSumGradient(Timed):
    params = MomentsGradient.params

    def prepare(self, size, put):
        rng = np.random.default_rng(0)
        x, ids = put((rng.random(size, np.float32), rng.integers(0, size // 100, size)))
        return lambda: jo.grad(lambda x: jo.segment_sum(x, ids, size // 100).sum())(x)
