import contextlib
import io

import numpy as np

import jitops as jo
from benchmarks import detection as data
from benchmarks.races import Heat, close, row
from benchmarks.races.boxes import tensors


def on_both(name, target, *args):
    def register(function):
        row(name, 1.5, "cuda", ("cuda", *args))(function)
        return row(name, target, "cpu", ("cpu", *args))(function)

    return register


def with_backward(function, x):
    """The call that gives the gradient in `x`, from a seed that is made once."""
    import torch

    seed = torch.ones_like(function(x.requires_grad_()))
    return lambda: torch.autograd.grad(function(x), x, seed)[0]


@on_both("roi_align, 1,000 boxes on (1, 256, 200, 272)", 8, False)
@on_both("roi_align, the same with backward", 10, True)
def roi_align(device, backward):
    import torchvision

    x, boxes = tensors(device, data.pyramid()[0], data.proposals(1000))

    def ours(x=x):
        return jo.roi_align(x, boxes, 7, spatial_scale=0.25, sampling_ratio=2)

    def theirs(x=x):
        return torchvision.ops.roi_align(x, [boxes], 7, 0.25, 2, True)

    if backward:
        return Heat(with_backward(ours, x), {"torchvision": with_backward(theirs, x)})
    return Heat(ours, {"torchvision": theirs})


@on_both("pyramid_roi_align, 1,000 boxes on 4 levels", 6)
def pyramid(device):
    import torchvision

    boxes, *levels = tensors(device, data.proposals(1000), *data.pyramid())
    named = dict(zip("0123", levels, strict=True))
    peer = torchvision.ops.MultiScaleRoIAlign(list(named), 7, 2)
    options = {"spatial_scales": data.SCALES, "sampling_ratio": 2, "aligned": False}
    return Heat(
        lambda: jo.pyramid_roi_align(levels, boxes, 7, **options),
        {"torchvision": lambda: peer(named, [boxes], [data.IMAGE])},
    )


@row("mask_iou, 100 x 100 of 480 x 640", 4)
def mask_iou():
    from pycocotools import mask

    a, b = data.ellipses(100), data.ellipses(100, 1)
    theirs = [np.asfortranarray(x.transpose(1, 2, 0), np.uint8) for x in (a, b)]
    peers = {"pycocotools": lambda: mask.iou(*map(mask.encode, theirs), [0] * len(b))}
    return Heat(lambda: jo.mask_iou(a, b), peers)


@on_both("match_boxes, 200,000 anchors and 50 targets", 15)
def match_boxes(device):
    from torchvision.models.detection._utils import Matcher
    from torchvision.ops import box_iou

    anchors, targets = tensors(device, data.anchors(200_000), data.proposals(50))
    matcher = Matcher(0.7, 0.3, allow_low_quality_matches=True)
    return Heat(
        lambda: jo.match_boxes(anchors, targets, 0.7, 0.3, keep_best=True),
        {"torchvision": lambda: matcher(box_iou(targets, anchors))},
    )


@row("linear_assignment, 100 x 100", 1, args=(100,))
@row("linear_assignment, 1,000 x 1,000", 1.5, args=(1000,))
def assignment(n):
    import lap
    from scipy.optimize import linear_sum_assignment

    cost = np.random.default_rng(0).random((n, n))
    peers = {"SciPy": lambda: linear_sum_assignment(cost)[1], "lap": lambda: lap.lapjv(cost)[1]}
    return Heat(lambda: jo.linear_assignment(cost)[1], peers)


@row("MeanAveragePrecision, 500 images of 100 detections", 2)
def mean_average_precision():
    import hotcoco

    images, found, true = data.evaluation(500), [], []
    for image, (boxes, scores, classes, true_boxes, true_classes) in enumerate(images, 1):
        sized, true_sized = (
            jo.box_convert(np.float64(x), "xyxy", "xywh") for x in (boxes, true_boxes)
        )
        found.append(np.column_stack([np.full(len(boxes), image), sized, scores, classes]))
        true += [
            {"image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3]}
            for box, label in zip(true_sized.tolist(), true_classes.tolist(), strict=True)
        ]
    found = np.concatenate(found)
    truth = hotcoco.COCO(
        {
            "images": [{"id": i + 1, "height": 800, "width": 1088} for i in range(len(images))],
            "categories": [{"id": label, "name": str(label)} for label in range(80)],
            "annotations": [{"id": i, "iscrowd": 0, **x} for i, x in enumerate(true, 1)],
        }
    )

    def theirs():
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = hotcoco.COCOeval(truth, truth.load_res(found), "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return np.array(evaluation.stats)

    return Heat(
        lambda: data.evaluate(images),
        {"hotcoco": theirs},
        lambda ours, stats: close(np.array([*ours.values()][:12]), stats, 1e-9),
    )


@on_both("sigmoid_focal (100000, 80), with backward", 6)
def focal(device):
    from torchvision.ops import sigmoid_focal_loss

    logits, targets = tensors(device, *data.focal_inputs(100_000))
    return Heat(
        with_backward(lambda x: jo.losses.sigmoid_focal(x, targets, reduction="sum"), logits),
        {
            "torchvision": with_backward(
                lambda x: sigmoid_focal_loss(x, targets, reduction="sum"), logits
            )
        },
    )
