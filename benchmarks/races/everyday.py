"""The sizes of daily work, at which a call's own cost counts."""

import numpy as np

import jitops as jo
from benchmarks.boxes import objects
from benchmarks.races import Heat, close, row
from benchmarks.races.boxes import same_boxes
from benchmarks.races.regions import same_regions
from benchmarks.regions import blobs
from benchmarks.scatter import make_data, make_ids

PREFIX = "everyday "


def add(name, target, heat, *args):
    row(PREFIX + name, target, args=args)(heat)


def close_as_floats(ours, theirs):
    return close(ours.float(), theirs.float(), 2e-2)


def against_torch(ours, theirs, arrays, how):
    """`how` is "NumPy", "tensors", "backward" or the name of a narrow dtype."""
    import torch

    tensors = [torch.from_numpy(x) for x in arrays]
    if how in ("float16", "bfloat16"):
        tensors = [x.to(getattr(torch, how)) for x in tensors]
        peers = {"torch": lambda: theirs(torch, *tensors)}
        return Heat(lambda: ours(*tensors), peers, close_as_floats)
    if how != "backward":
        mine = arrays if how == "NumPy" else tensors
        return Heat(lambda: ours(*mine), {"torch": lambda: theirs(torch, *tensors)})
    varied = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    seed = torch.randn_like(theirs(torch, *tensors))
    return Heat(
        lambda: torch.autograd.grad(ours(*tensors), varied, seed),
        {"torch": lambda: torch.autograd.grad(theirs(torch, *tensors), varied, seed)},
    )


def layer_norm(shape, how):
    def theirs(torch, x, weight, bias):
        return torch.nn.functional.layer_norm(x, shape[1:], weight, bias)

    return against_torch(jo.layer_norm, theirs, [make_data(*shape), *make_data(2, shape[1])], how)


def softmax(shape, axis, how):
    return against_torch(
        lambda x: jo.softmax(x, axis), lambda _, x: x.softmax(axis), [make_data(*shape)], how
    )


def group_norm():
    return against_torch(
        lambda x, weight, bias: jo.group_norm(x, 8, weight, bias),
        lambda torch, x, weight, bias: torch.nn.functional.group_norm(x, 8, weight, bias),
        [make_data(8, 64, 28, 28), *make_data(2, 64)],
        "NumPy",
    )


def cross_entropy():
    return against_torch(
        jo.losses.softmax_cross_entropy,
        lambda torch, *args: torch.nn.functional.cross_entropy(*args),
        [make_data(256, 1000), make_ids(256, 1000)],
        "backward",
    )


def photograph(dtype):
    import cv2

    image = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (1080, 1920, 3), dtype)
    return Heat(
        lambda: jo.moments(image, (0, 1)),
        {"OpenCV": lambda: cv2.meanStdDev(image)},
        lambda ours, theirs: close(ours, (theirs[0].ravel(), theirs[1].ravel() ** 2)),
    )


def skipping_nan():
    import numbagg

    x = make_data(2000, 2000).astype(np.float64)
    x[x > np.quantile(x, 0.9)] = np.nan
    peers = {"numbagg": lambda: (numbagg.nanmean(x), numbagg.nanvar(x, ddof=0))}
    return Heat(lambda: jo.moments(x, skip_nan=True), peers)


def segment_sum(items, n):
    from numpy_groupies import aggregate_nb

    x, ids = make_data(items), make_ids(items, n)
    heat = against_torch(
        lambda x, ids: jo.segment_sum(x, ids, n),
        lambda torch, x, ids: torch.zeros(n).scatter_add_(0, ids, x),
        [x, ids],
        "NumPy",
    )
    heat.peers["numpy_groupies"] = lambda: aggregate_nb(ids, x, size=n)
    return heat


def propagate(edges, nodes):
    import torch
    from scipy import sparse

    x, targets = make_data(nodes, 64), np.sort(make_ids(edges, nodes))
    sources = np.random.default_rng(1).integers(0, nodes, edges)
    starts = np.searchsorted(targets, np.arange(nodes + 1))
    matrix = sparse.csr_array((np.ones(edges, np.float32), sources, starts), (nodes, nodes))
    bags = [torch.from_numpy(each) for each in (sources, x, starts[:-1])]
    peers = {
        "embedding_bag": lambda: torch.nn.functional.embedding_bag(*bags, mode="sum"),
        "SciPy CSR": lambda: matrix @ x,
    }
    return Heat(lambda: jo.propagate(x, sources, targets, nodes), peers)


def gather(edges, nodes):
    arrays = [make_data(nodes, 64), make_ids(edges, nodes)]
    return against_torch(jo.gather, lambda _, x, ids: x.index_select(0, ids), arrays, "NumPy")


def nms(name, n):
    import torch
    import torchvision

    arrays = [*objects(n)[:2], make_ids(n, 80)][: 2 + (name == "batched_nms")]
    args = *map(torch.from_numpy, arrays), 0.5
    ours, theirs = getattr(jo, name), getattr(torchvision.ops, name)
    return Heat(lambda: ours(*args), {"torchvision": lambda: theirs(*args)}, same_boxes)


def box_iou():
    from pycocotools import mask

    boxes = objects(60)[0]
    sized, crowds = jo.box_convert(boxes, "xyxy", "xywh").astype(np.float64), [0] * 60
    peers = {"pycocotools": lambda: mask.iou(sized, sized, crowds)}
    return Heat(lambda: jo.box_iou(boxes, boxes), peers)


def giou_loss(n):
    import torch
    import torchvision

    a, b = (torch.from_numpy(objects(n, seed=seed)[0]) for seed in (0, 1))
    a.requires_grad_()
    theirs = torchvision.ops.generalized_box_iou_loss
    return Heat(
        lambda: torch.autograd.grad(jo.losses.box_iou_loss(a, b, metric="giou"), a),
        {"torchvision": lambda: torch.autograd.grad(theirs(a, b, "mean"), a)},
    )


def label(side, measured):
    import cv2

    pixels = (image := blobs((side, side))).view(np.uint8)
    if not measured:
        peers = {"OpenCV": lambda: cv2.connectedComponents(pixels, connectivity=8)[1]}
        return Heat(lambda: jo.label(image, connectivity=8), peers, same_regions)
    return Heat(
        lambda: jo.region_stats(jo.label(image, connectivity=8)[0]),
        {"OpenCV": lambda: cv2.connectedComponentsWithStats(pixels, connectivity=8)[2]},
        lambda ours, theirs: sorted(ours["area"]) == sorted(theirs[1:, 4]),
    )


def relabel():
    import fastremap

    labels = jo.label(blobs((160,) * 3))[0].astype(np.uint64) * np.uint64(2**40 + 1)
    return Heat(
        lambda: jo.relabel(labels),
        {"fastremap": lambda: fastremap.renumber(labels)[0]},
        lambda ours, theirs: np.array_equal(ours[0], theirs),
    )


for how, targets in (
    ("NumPy", (1, 1.1, 1.3)),
    ("tensors", (0.6, 0.9, 1.2)),
    ("backward", (0.6, 0.9, 1.2)),
):
    for shape, target in zip([(8, 768), (128, 768), (512, 1024)], targets, strict=True):
        add(f"layer_norm {shape}, {how}", target, layer_norm, shape, how)
for shape in (64, 1000), (8, 128, 128), (8400, 80):
    add(f"softmax {shape}", 1.3, softmax, shape, -1, "NumPy")
for shape in (1, 21, 128, 128), (8, 21, 256, 256):
    add(f"softmax {shape} over 1", 1.3, softmax, shape, 1, "NumPy")
add("group_norm (8, 64, 28, 28)", 1.2, group_norm)
add("softmax_cross_entropy (256, 1000), backward", 1.2, cross_entropy)
for how in "float16", "bfloat16":
    add(f"layer_norm (4096, 1024), {how}", 1, layer_norm, (4096, 1024), how)
    add(f"softmax (4096, 1024), {how}", 1, softmax, (4096, 1024), -1, how)
for dtype in "uint8", "uint16":
    add(f"moments (1080, 1920, 3), {dtype}", 1, photograph, dtype)
add("moments (2000, 2000), skipping NaN", 4, skipping_nan)
for items, n, target in (10_000, 100, 1), (1_000_000, 1000, 1.8):
    add(f"segment_sum, {items:,} into {n:,}", target, segment_sum, items, n)
for edges, nodes, *targets in (10_556, 2708, 1, 1), (500_000, 50_000, 1.2, 1.4):
    for heat, target in zip((propagate, gather), targets, strict=True):
        add(f"{heat.__name__}, {edges:,} on {nodes:,} x 64", target, heat, edges, nodes)
for name, target in ("nms", 2), ("batched_nms", 4):
    for n in 50, 1000:
        add(f"{name}, {n:,}, tensors", target, nms, name, n)
add("box_iou, 60 x 60", 4, box_iou)
for n in 512, 100_000:
    add(f"GIoU loss, {n:,}, backward", 4, giou_loss, n)
for side in 64, 256, 512, 1024:
    add(f"label, {side}²", 1.5 if side == 64 else 2.5, label, side, False)
    add(f"label and region_stats, {side}²", 1.5 if side == 64 else 3, label, side, True)
add("relabel, 160³, sparse uint64", 2.5, relabel)
