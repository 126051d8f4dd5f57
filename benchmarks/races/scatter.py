import numpy as np

import jitops as jo
from benchmarks.common import place
from benchmarks.races import Heat, close, row, to_numpy
from benchmarks.scatter import make_data, make_ids


class Problem:
    """The same memory as our arrays and as torch's tensors."""

    def __init__(self, device, shape, segments, kind="uniform"):
        import torch

        self.torch, self.device, self.n = torch, device, segments
        # On CUDA "raise" would wait for the GPU, which torch's device-side assertion does not.
        self.mode = "raise" if device == "cpu" else "drop"
        self.data, self.ids = place((make_data(*shape), make_ids(shape[0], segments, kind)), device)
        self.table = place(make_data(segments, *shape[1:]), device)
        self.x, self.i, self.t = map(torch.from_dlpack, (self.data, self.ids, self.table))
        self.spread = self.i.view(-1, *[1] * (len(shape) - 1)).expand_as(self.x)

    def ours(self, op, **options):
        return lambda: op(self.data, self.ids, self.n, mode=self.mode, **options)

    def scatter_add(self, x):
        return self.torch.zeros_like(self.t).scatter_add_(0, self.spread, x)

    def amax(self):
        lowest = self.torch.full_like(self.t, -np.inf)
        return lowest.scatter_reduce_(0, self.spread, self.x, "amax")

    def sums(self):
        zeros = self.torch.zeros_like
        return {
            "torch scatter_add_": lambda: self.scatter_add(self.x),
            "torch index_add_": lambda: zeros(self.t).index_add_(0, self.i, self.x),
        }


def segment_sum(p):
    def add_at():
        out = np.zeros_like(p.table)
        jo.get_array_module(out).add.at(out, p.ids, p.data)
        return out

    library = "np.add.at" if p.device == "cpu" else "cupy.add.at"
    slow = p.device == "cpu" and p.data.ndim > 1  # NumPy's has no fast path for rows
    return Heat(p.ours(jo.segment_sum), p.sums() | ({} if slow else {library: add_at}))


def deterministic_sum(p):
    def deterministically(call):
        def run():
            p.torch.use_deterministic_algorithms(True)
            try:
                return call()
            finally:
                p.torch.use_deterministic_algorithms(False)

        return run

    peers = {name: deterministically(call) for name, call in p.sums().items()}
    return Heat(p.ours(jo.segment_sum, deterministic=True), peers)


def gradient(p):
    def ours():
        _, pullback = jo.vjp(lambda x: jo.segment_sum(x, p.ids, p.n, mode=p.mode), p.data)
        return pullback(p.table)

    x = p.x.detach().requires_grad_()
    return Heat(ours, {"torch": lambda: p.torch.autograd.grad(p.scatter_add(x), x, p.t)})


def segment_max(p):
    return Heat(p.ours(jo.segment_max), {"torch": p.amax})


def segment_mean(p):
    def mean():
        index = p.i.view(-1, *[1] * (p.x.ndim - 1)).expand_as(p.x)
        return p.torch.zeros_like(p.t).scatter_reduce_(0, index, p.x, "mean", include_self=False)

    return Heat(p.ours(jo.segment_mean, fill_value=0), {"torch": mean})


def segment_softmax(p):
    def composed():
        terms = (p.x - p.amax().index_select(0, p.i)).exp_()
        return terms.div_(p.scatter_add(terms).index_select(0, p.i))

    return Heat(p.ours(jo.segment_softmax), {"torch": composed})


def scatter_update(p):
    def agree(ours, theirs):
        """torch lets any duplicate win, so only the other rows can be compared."""
        single = np.bincount(to_numpy(p.ids), minlength=p.n) <= 1
        return close(to_numpy(ours)[single], to_numpy(theirs)[single])

    peers = {
        "torch index_copy": lambda: p.t.index_copy(0, p.i, p.x),
        "torch index_put": lambda: p.t.index_put((p.i,), p.x),
    }
    return Heat(lambda: jo.scatter_update(p.table, p.ids, p.data, mode=p.mode), peers, agree)


def gather(p):
    peers = {"torch": lambda: p.t.index_select(0, p.i)}
    return Heat(lambda: jo.gather(p.table, p.ids, mode=p.mode), peers)


SIZES = {
    "cpu": {
        "values": ((10_000_000,), 100_000),
        "rows": ((200_000, 64), 50_000),
        "few": ((200_000,), 4_000_000),
    },
    "cuda": {
        "values": ((50_000_000,), 100_000),
        "rows": ((1_000_000, 64), 250_000),
        "few": ((1_000_000,), 20_000_000),
    },
}
# The name, the heat, the items, the ids, and the targets on the CPU and on CUDA.
RACES = [
    ("segment_sum", segment_sum, "values", "uniform", 2, 1),
    ("segment_sum", segment_sum, "values", "skewed", 2, 5),
    ("segment_sum", segment_sum, "values", "sorted", 1, 1),
    ("segment_sum", segment_sum, "rows", "uniform", 1.3, 1),
    ("segment_sum", segment_sum, "few", "uniform", 1, 1),
    ("segment_sum deterministic", deterministic_sum, "values", "uniform", 1, 2),
    ("segment_sum and gradient", gradient, "values", "uniform", 1, 1),
    ("segment_max", segment_max, "values", "uniform", 1, 1),
    ("segment_max", segment_max, "rows", "uniform", 1, 1),
    ("segment_mean", segment_mean, "values", "uniform", 1, 1),
    ("segment_mean", segment_mean, "rows", "uniform", 1, 1),
    ("segment_softmax", segment_softmax, "values", "uniform", 1, 1),
    ("segment_softmax", segment_softmax, "rows", "uniform", 1, 1),
    ("scatter_update", scatter_update, "rows", "uniform", 1, 1),
    ("gather", gather, "rows", "uniform", 1, 1),
]


def prepare(heat, *problem):
    return heat(Problem(*problem))


for name, heat, items, kind, *targets in RACES:
    for device, target in zip(SIZES, targets, strict=True):
        shape, segments = SIZES[device][items]
        size = " x ".join(f"{n:,}" for n in shape)
        title = f"{name}, {size} into {segments:,}" + ("" if kind == "uniform" else f", {kind}")
        row(title, target, device, (heat, device, shape, segments, kind))(prepare)
