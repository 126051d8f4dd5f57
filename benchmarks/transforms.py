"""What ops cost under torch.compile and jax.jit."""

import jitops as jo
from benchmarks.scatter import make_data, make_ids


def model_step(rows, training, compiled):
    """A block of a network with a norm, a segment sum and a loss. Gives its loss or gradients."""
    import torch

    def loss(x, ids, classes, first, second, weight, bias):
        hidden = torch.nn.functional.gelu(jo.layer_norm(x, weight, bias) @ first + 1) * 0.5
        pooled = jo.segment_sum(x + torch.tanh(hidden @ second), ids, len(classes))
        return jo.losses.softmax_cross_entropy(pooled / 8, classes)

    data = make_data(rows, 128), make_ids(rows, rows // 8), make_ids(rows // 8, 128)
    weights = make_data(128, 256) / 12, make_data(256, 128) / 16, *make_data(2, 128)
    args = [*map(torch.from_numpy, data + weights)]
    varied = [x.requires_grad_(training) for x in args[3:]]
    run = torch.compile(loss, fullgraph=True, dynamic=False) if compiled else loss
    return lambda: torch.autograd.grad(run(*args), varied) if training else run(*args)


def jitted(function):
    import jax

    x, run = jax.numpy.asarray(make_data(16)), jax.jit(function)
    return lambda: run(x).block_until_ready()


class Compiled:
    params, param_names = ([2048], [False, True]), ("rows", "training")
    timeout = 300

    def setup(self, rows, training):
        try:
            self.call = model_step(rows, training, compiled=True)
        except ImportError as error:
            raise NotImplementedError from error
        for _ in range(10):
            self.call()

    def time_step(self, rows, training):
        self.call()


class Jitted:
    def setup(self):
        try:
            self.call = jitted(jo.softmax)
        except ImportError as error:
            raise NotImplementedError from error
        for _ in range(10):
            self.call()

    def time_call(self):
        self.call()
