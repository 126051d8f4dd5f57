import numpy as np

import jitops as jo
from benchmarks.boxes import SCENES, detections, objects, yolo_batch
from benchmarks.common import place
from benchmarks.races import Heat, close, row, to_numpy

THRESHOLD = 0.5
REAL = ("detr_motorcycle", "haar_astronaut", "template_coins")


def tensors(device, *arrays):
    import torch

    return [torch.from_numpy(x).to(device) for x in arrays]


def same_boxes(ours, theirs):
    """Peers break ties, and judge an IoU of exactly the threshold, in their own ways."""
    ours, theirs = set(to_numpy(ours).tolist()), set(to_numpy(theirs).tolist())
    return len(ours ^ theirs) <= 0.05 * len(ours)


def onnx_nms(boxes, scores):
    import onnx
    import onnxruntime

    feed = {
        "boxes": boxes[None],
        "scores": scores[None, None],
        "most": np.array([len(boxes)]),
        "threshold": np.float32([THRESHOLD]),
    }
    describe, kind = onnx.helper.make_tensor_value_info, onnx.helper.np_dtype_to_tensor_dtype
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("NonMaxSuppression", list(feed), ["kept"])],
        "nms",
        [describe(name, kind(x.dtype), x.shape) for name, x in feed.items()],
        [describe("kept", onnx.TensorProto.INT64, None)],
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda: session.run(None, feed)[0][:, 2]


@row("nms, 300", 1.5)
def small():
    import powerboxes

    boxes, scores = objects(300)
    wide = scores.astype(np.float64)
    peers = {
        "ONNX Runtime": onnx_nms(boxes, scores),
        "powerboxes": lambda: powerboxes.nms(boxes, wide, THRESHOLD, 0.0),
    }
    return Heat(lambda: jo.nms(boxes, scores, THRESHOLD), peers)


def against_lsnms(make, *args):
    import lsnms

    boxes, scores = make(*args)[:2]
    # lsnms takes only positive scores and coordinates. Ranks also leave it no ties to break.
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    boxes, scores = boxes - min(boxes.min(), 0), (1 - ranks / len(ranks)).astype(np.float32)
    peers = {"lsnms": lambda: lsnms.nms(boxes, scores, THRESHOLD)}
    return Heat(lambda: jo.nms(boxes, scores, THRESHOLD, inclusive=True), peers, same_boxes)


def against_torchvision(make, *args):
    data = make(*args)[:2]
    ours = place(data, "cuda")
    import torchvision

    theirs = tensors("cuda", *data)
    peers = {"torchvision": lambda: torchvision.ops.nms(*theirs, THRESHOLD)}
    return Heat(lambda: jo.nms(*ours, THRESHOLD), peers, same_boxes)


for n in (3_000, 30_000):
    row(f"nms, {n:,}", 8 if n < 10_000 else 12, args=(objects, n))(against_lsnms)
for n, target in ((1_000, 2), (10_000, 3), (100_000, 20)):
    row(f"nms, {n:,}", target, "cuda", (objects, n))(against_torchvision)
for name in REAL:
    row(f"nms, {name}", 10, args=(detections, name))(against_lsnms)
    row(f"nms, {name}", 3, "cuda", (detections, name))(against_torchvision)
for name, make in SCENES.items():
    on_cpu, on_cuda = (10, 3) if name == "one far away" else (1, 1)
    row(f"nms, 30,000, {name}", on_cpu, args=(make, 30_000))(against_lsnms)
    row(f"nms, 30,000, {name}", on_cuda, "cuda", (make, 30_000))(against_torchvision)


@row("batched_nms, 30,000 in 80 classes", 20, args=("cpu",))
@row("batched_nms, 30,000 in 80 classes", 20, "cuda", ("cuda",))
def batched(device):
    import torchvision

    data = (*objects(30_000), np.random.default_rng(1).integers(80, size=30_000))
    ours, theirs = place(data, device), tensors(device, *data)
    return Heat(
        lambda: jo.batched_nms(*ours, THRESHOLD),
        {"torchvision": lambda: torchvision.ops.batched_nms(*theirs, THRESHOLD)},
        lambda a, b: np.array_equal(np.sort(to_numpy(a)), np.sort(to_numpy(b))),
    )


@row("multiclass_nms, 16 x 8,400 x 80", 5, args=("cpu",))
@row("multiclass_nms, 16 x 8,400 x 80", 5, "cuda", ("cuda",))
def yolo(device):
    import torchvision

    data = yolo_batch(16)
    ours, theirs = place(data, device), tensors(device, *data)

    def loop():
        found = []
        for boxes, scores in zip(*theirs, strict=True):
            likely = scores.amax(1) > 0.25
            boxes, scores = boxes[likely], scores[likely]
            rows, classes = (scores > 0.25).nonzero(as_tuple=True)
            boxes, scores = boxes[rows], scores[rows, classes]
            kept = torchvision.ops.batched_nms(boxes, scores, classes, THRESHOLD)[:300]
            found.append((boxes[kept], scores[kept], classes[kept]))
        return found

    def check(padded, found):
        scores, counts = padded[1], to_numpy(padded[4])
        return all(close(scores[i, : counts[i]], each[1]) for i, each in enumerate(found))

    return Heat(
        lambda: jo.multiclass_nms(*ours, THRESHOLD, score_threshold=0.25, max_output=300),
        {"torchvision loop": loop},
        check,
    )


@row("box_iou, 2,000 x 2,000", 8)
def pairwise():
    import powerboxes

    a, b = objects(2_000)[0], objects(2_000, seed=1)[0]
    peers = {"powerboxes": lambda: powerboxes.parallel_iou_distance(a, b)}
    return Heat(lambda: jo.box_iou(a, b), peers, lambda iou, distance: close(iou, 1 - distance))


@row("box_iou, 8,000 x 8,000", 10, "cuda")
def pairwise_cuda():
    import torchvision

    data = objects(8_000)[0], objects(8_000, seed=1)[0]
    ours, theirs = place(data, "cuda"), tensors("cuda", *data)
    return Heat(
        lambda: jo.box_iou(*ours), {"torchvision": lambda: torchvision.ops.box_iou(*theirs)}
    )
