"""Moments against NumPy and torch; the norms and the softmax family against torch."""

import numpy as np

import jitops as jo
from benchmarks.common import place
from benchmarks.races import Heat, row


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tensor(values, device, grad=False):
    import torch

    return torch.from_numpy(values).to(device).requires_grad_(grad)


def moments(shape, axis, device):
    import torch

    host = normal(shape) + 3
    x, t = place(host, device), tensor(host, device)
    peers = {"torch": lambda: torch.var_mean(t, axis, correction=0)[::-1]}
    peers["NumPy" if device == "cpu" else "CuPy"] = lambda: (x.mean(axis), x.var(axis))
    return Heat(lambda: jo.moments(x, axis), peers)


def forward(ours, theirs, shapes, device):
    """Both get the same tensors. `theirs` takes ``torch`` before them."""
    import torch

    args = [tensor(normal(shape, seed), device) for seed, shape in enumerate(shapes)]
    return Heat(lambda: ours(*args), {"torch": lambda: theirs(torch, *args)})


def with_backward(ours, theirs, shapes, device):
    import torch

    args = [tensor(normal(shape, seed), device, True) for seed, shape in enumerate(shapes)]
    results = theirs(torch, *args)
    results = results if isinstance(results, tuple) else (results,)
    seeds = [torch.randn_like(y) for y in results]  # in the layout of the results
    return Heat(
        lambda: torch.autograd.grad(ours(*args), args, seeds),
        {"torch": lambda: torch.autograd.grad(theirs(torch, *args), args, seeds)},
    )


def channels_last(function):
    """`function` on its image, given as (N, H, W, C), as torch's channels-last (N, C, H, W)."""
    return lambda *args: function(*(x.permute(0, 3, 1, 2) if is_image(x) else x for x in args))


def is_image(x):
    return getattr(x, "ndim", 0) == 4


def register(device, rows, images, moment_targets, layer_norm_target):
    matrix, image, last = (rows, 1024), (images, 64, 56, 56), (images, 56, 56, 64)
    reductions = (image, (0, 2, 3)), (matrix, 1), (matrix, 0)
    for (shape, axis), target in zip(reductions, moment_targets, strict=True):
        row(f"moments {shape} over {axis}", target, device, (shape, axis, device))(moments)
    pair = jo.moments, lambda torch, x: torch.var_mean(x, correction=0)[::-1]
    row("moments 10M, with backward", 1, device, (*pair, [(10_000_000,)], device))(with_backward)

    batch = (
        jo.batch_norm,
        lambda torch, x, w, b: torch.nn.functional.batch_norm(x, None, None, w, b, True),
    )
    group = (
        lambda x, w, b: jo.group_norm(x, 8, w, b),
        lambda torch, x, w, b: torch.nn.functional.group_norm(x, 8, w, b),
    )
    instance = (
        jo.instance_norm,
        lambda torch, x, w, b: torch.nn.functional.instance_norm(x, weight=w, bias=b),
    )
    features, channels = [(1024,), (1024,)], [(64,), (64,)]
    races = {
        f"layer_norm {matrix}": (
            jo.layer_norm,
            lambda torch, x, w, b: torch.nn.functional.layer_norm(x, (1024,), w, b),
            [matrix, *features],
        ),
        f"rms_norm {matrix}": (
            jo.rms_norm,
            lambda torch, x, w: torch.nn.functional.rms_norm(x, (1024,), w, 1e-5),
            [matrix, (1024,)],
        ),
        f"weight_norm {matrix}": (
            jo.weight_norm,
            lambda torch, v, g: torch._weight_norm(v, g, 0),
            [matrix, (rows, 1)],
        ),
        f"batch_norm {matrix}": (*batch, [matrix, *features]),
    }
    for name, pair in {"batch_norm": batch, "group_norm": group, "instance_norm": instance}.items():
        races[f"{name} {image}"] = (*pair, [image, *channels])
        races[f"{name} {last} NHWC"] = (*map(channels_last, pair), [last, *channels])
    for name in ("softmax", "log_softmax", "logsumexp", "logcumsumexp"):
        races[f"{name} {(rows // 4, 4096)}"] = (
            getattr(jo, name),
            lambda torch, x, name=name: getattr(torch, name)(x, -1),
            [(rows // 4, 4096)],
        )
    for name, race in races.items():
        target = layer_norm_target if name.startswith("layer_norm") else 1
        row(name, 1, device, (*race, device))(forward)
        row(f"{name}, with backward", target, device, (*race, device))(with_backward)


register("cpu", 8192, 64, moment_targets=(10, 10, 10), layer_norm_target=1.2)
register("cuda", 32768, 256, moment_targets=(2, 1, 2), layer_norm_target=1)
