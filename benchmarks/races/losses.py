import numpy as np

import jitops as jo
from benchmarks.common import place
from benchmarks.races import Heat, row


def against_torch(ours, name, device, *arrays):
    import torch

    theirs = getattr(torch.nn.functional, name)
    tensors, arrays = [torch.from_numpy(x).to(device) for x in arrays], place(arrays, device)
    return Heat(lambda: ours(*arrays), {"torch": lambda: theirs(*tensors)})


@row("huber, 40M", 1.5, "cuda", ("cuda", 40_000_000))
@row("huber, 10M", 2.4, "cpu", ("cpu", 10_000_000))
def huber(device, n):
    pair = np.random.default_rng(0).standard_normal((2, n), np.float32)
    return against_torch(jo.losses.huber, "huber_loss", device, *pair)


@row("softmax_cross_entropy (8192, 4096)", 1.5, "cuda", ("cuda", 8192))
@row("softmax_cross_entropy (2048, 4096)", 2.5, "cpu", ("cpu", 2048))
def cross_entropy(device, rows):
    rng = np.random.default_rng(0)
    logits, ids = rng.standard_normal((rows, 4096), np.float32), rng.integers(0, 4096, rows)
    return against_torch(jo.losses.softmax_cross_entropy, "cross_entropy", device, logits, ids)
