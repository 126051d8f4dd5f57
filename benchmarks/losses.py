import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


class Huber(Timed):
    params = ([8, 1_000_000, 10_000_000], DEVICES)

    def prepare(self, size, put):
        predictions, targets = put(normal(2, size))
        return lambda: jo.losses.huber(predictions, targets)


class CrossEntropyGradient(Timed):
    params = ([2, 200, 2000], DEVICES)

    def prepare(self, size, put):
        logits, ids = put((normal(size, 4096), np.arange(size)))
        return lambda: jo.grad(jo.losses.softmax_cross_entropy)(logits, ids)


class Ndcg(Timed):
    params = ([100, 1000, 10_000], DEVICES)

    def prepare(self, size, put):
        scores, relevance = put(normal(2, size, 100))
        return lambda: jo.metrics.ndcg(scores, relevance, 10)


class Categorical(Timed):
    params = ([100, 1000, 10_000], DEVICES)

    def prepare(self, size, put):
        probs = put(np.abs(normal(size, 100)))
        return lambda: jo.random.categorical(probs, rng=0)
