"""Large calls beside a plain read of their arguments and a plain write of their results."""

import statistics

import numpy as np

import jitops as jo
from benchmarks import boxes, regions
from benchmarks.race import sample
from benchmarks.scatter import make_data, make_ids
from jitops._core import tree
from jitops._core.jit.compile import kernel
from jitops._core.jit.threads import run_ranges


@kernel
def _read(lo, hi, words):
    seen = np.uint32(0)
    for i in range(lo, hi):
        seen = np.uint32(seen + words[np.uint64(i)])
    return seen == 1


@kernel
def _write(lo, hi, words):
    for i in range(lo, hi):
        words[np.uint64(i)] = i


def plain_pass(args, results):
    """A call that moves as many bytes, on as many threads."""
    read = [x.ravel("K").view(np.uint32) for x in args if isinstance(x, np.ndarray)]
    written = [x.nbytes // 4 for x in tree.leaves(results) if isinstance(x, np.ndarray)]

    def call():
        for words in read:
            run_ranges(_read, words.size, words.size, words)
        for size in written:
            run_ranges(_write, size, size, np.empty(size, np.uint32))

    return call


def jobs():
    ids, some = make_ids(10**7, 10**5), boxes.objects(2000)[0]
    cells = jo.label(regions.blobs((160,) * 3))[0].astype(np.uint64) * np.uint64(2**40 + 1)
    edges = make_ids(500_000, 50_000, seed=1), make_ids(500_000, 50_000, "sorted")
    yield "nms, 30,000", jo.nms, *boxes.objects(30_000), 0.5
    yield "box_iou, 2,000 x 2,000", jo.box_iou, some, some
    yield "label, 2048², blobs", lambda x: jo.label(x, connectivity=8), regions.blobs((2048, 2048))
    yield "label, 192³, blobs", lambda x: jo.label(x, connectivity=26), regions.blobs((192,) * 3)
    yield "relabel, 160³", jo.relabel, cells
    yield "segment_sum, 10M into 100,000", jo.segment_sum, make_data(10**7), ids, 10**5
    yield (
        "segment_sum, 1M into 1,000",
        jo.segment_sum,
        make_data(10**6),
        make_ids(10**6, 1000),
        1000,
    )
    yield "segment_sum, rows", jo.segment_sum, make_data(200_000, 64), ids[:200_000] // 2, 50_000
    yield "propagate, 500,000 edges", jo.propagate, make_data(50_000, 64), *edges, 50_000
    yield "moments (64, 64, 56, 56)", jo.moments, make_data(64, 64, 56, 56), (0, 2, 3)
    yield "moments (8192, 1024) over 0", jo.moments, make_data(8192, 1024), 0
    yield "layer_norm (8192, 1024)", jo.layer_norm, make_data(8192, 1024)
    yield "softmax (8, 21, 256, 256) over 1", jo.softmax, make_data(8, 21, 256, 256), 1
    yield "huber, 10M", jo.losses.huber, *make_data(2, 10**7)
    logits = make_data(2048, 4096), make_ids(2048, 4096)
    yield "softmax_cross_entropy (2048, 4096)", jo.losses.softmax_cross_entropy, *logits


def ratios():
    """Each job's name, its milliseconds, and its time over that of the `plain_pass`."""
    for name, function, *args in jobs():
        calls = (lambda f=function, args=args: f(*args)), plain_pass(args, function(*args))
        times = [[], []]
        for side in (1, 0) * 6:
            times[side] += sample(calls[side], "cpu", 0.1)
        ours, plain = map(statistics.median, times)
        yield name, 1e3 * ours, ours / plain
