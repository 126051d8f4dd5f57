import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed
from benchmarks.scatter import make_data, make_ids


class Buffer(Timed):
    """A step of a fixed size in buffers of growing size."""

    params = ([1_000, 100_000], DEVICES)

    def setup(self, size, device):
        self.device = device
        super().setup(size, device)


class FrameHistory(Buffer):
    def prepare(self, size, put):
        history = jo.state.FrameHistory(size, 4, 64, device=self.device)
        frames, rows = put((make_data(256, 64), np.arange(256)))
        return lambda: (history.push(frames, rows), history.read(rows))


class EpisodeBuffer(Buffer):
    def prepare(self, size, put):
        steps, rows = put((make_data(256, 8), np.arange(256)))
        buffer = jo.state.EpisodeBuffer(steps[0], size, 16, device=self.device)
        return lambda: (buffer.append(steps, rows), buffer.clear(rows))


class SparseMovingAverage(Buffer):
    def prepare(self, size, put):
        average = jo.state.SparseMovingAverage((size, 64), device=self.device)
        rows, values = put((make_ids(256, size), make_data(256, 64)))
        return lambda: average.update(rows, values)


class TopN(Buffer):
    def prepare(self, size, put):
        top = jo.state.TopN(size, device=self.device)
        top.insert(*put((np.arange(size), make_data(size))))
        ids, scores = put((make_ids(64, size), make_data(64)))
        return lambda: (top.insert(ids, scores), top.best(10))


class KeyValueMemory(Buffer):
    def prepare(self, size, put):
        memory = jo.state.KeyValueMemory(size, 64, 100, rng=0, device=self.device)
        queries, labels = put((make_data(32, 64), make_ids(32, 100)))
        return lambda: (memory.loss(queries, labels), memory.update(queries, labels))


class ThinStack(Timed):
    """A hundred steps and their gradient, by the depth of the stack."""

    params = ([10, 1_000], DEVICES)

    def prepare(self, size, put):
        memory, x = put((make_data(32, size, 64), make_data(32, 64)))
        indices = put(make_ids(3200, size).reshape(100, 32))

        def run(x):
            stack = memory
            for index in indices:
                x, stack = jo.state.thin_stack_get(jo.state.thin_stack_set(stack, index, x), index)
            return x.sum()

        return lambda: jo.grad(run)(x)
