import numpy as np

import jitops as jo
from benchmarks.common import DEVICES, Timed
from benchmarks.optim import noise


def training_step(layer, x, **options):
    """A call that runs `layer` forwards and backwards and steps its parameters."""
    layer.to("cpu" if isinstance(x, np.ndarray) else "cuda")
    optimizer = jo.optim.SGD(layer, 1e-3)

    def step():
        optimizer.zero_grads()
        y = layer(x, **options)
        y = y[0] if isinstance(y, tuple) else y
        (y * y).mean().backward()
        optimizer.step()
        return y.array

    return step


class LSTMStep(Timed):
    """A batch of 64 sequences of 30 steps; the size is the width."""

    params = ([32, 256], DEVICES)

    def prepare(self, size, put):
        return training_step(jo.nn.LSTM(size, size, rng=0), put(noise((30, 64, size))))


class RaggedLSTMStep(LSTMStep):
    def prepare(self, size, put):
        lstm, lengths = jo.nn.LSTM(size, size, rng=0), np.arange(64) % 30 + 1
        return training_step(lstm, put(noise((30, 64, size))), lengths=lengths)


class Conv2dStep(Timed):
    """A batch of 32 images of 32 channels; the size is their side."""

    params = ([8, 32], DEVICES)

    def prepare(self, size, put):
        conv = jo.nn.Conv2d(32, 32, 3, padding=1, weight_norm=True, rng=0)
        return training_step(conv, put(noise((32, 32, size, size))))
