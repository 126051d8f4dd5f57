import numpy as np

import jitops as jo
from tests.boxes import reference
from tests.boxes.reference import rotated_scene, scene
from tests.cases import Case


def flipped(rng, *shape):
    """Boxes that mostly overlap, some with their corners in the other order."""
    boxes = scene(rng, int(np.prod(shape)), per_object=100)[0]
    boxes[::3] = boxes[::3, [2, 1, 0, 3]]
    boxes[::4] = boxes[::4, [0, 3, 2, 1]]
    boxes[-1] += 70
    return boxes.reshape(*shape, 4)


def nothing(*shapes):
    return lambda rng: tuple(np.zeros(shape) for shape in shapes)


def measure(op, function, a, b, label="", **options):
    return Case(
        op,
        lambda rng: (flipped(rng, *a), flipped(rng, *b)),
        function,
        options,
        grad=(0, 1),
        empty=nothing((0, 4), (0 if options.get("aligned") else 3, 4)),
        wide=(0,) if op == "box_intersection" else (),
        label=label,
    )


def centred(boxes, offset):
    boxes = reference.upright(boxes)
    sides = boxes[..., 2:] - boxes[..., :2] + offset
    return boxes[..., :2] + sides / 2, sides


def encoded(anchors, targets, offset, weights):
    (origin, unit), (centre, sides) = centred(anchors, offset), centred(targets, offset)
    return np.concatenate([(centre - origin) / unit, np.log(sides / unit)], -1) * weights


def decoded(anchors, deltas, offset, weights, max_exponent):
    (origin, unit), deltas = centred(anchors, offset), deltas / weights
    centre = origin + deltas[..., :2] * unit
    sides = unit * np.exp(np.minimum(deltas[..., 2:], max_exponent))
    return np.concatenate([centre - sides / 2, centre + sides / 2 - offset], -1)


def cell_anchors(ratios, scales):
    halves = [(8 * s / r**0.5, 8 * s * r**0.5) for r in ratios.flat for s in scales.flat]
    return np.reshape([(8 - w, 8 - h, 8 + w, 8 + h) for w, h in halves], (-1, 4))


def tiled(base, stride, height, width):
    shifts = [(x * stride[1], y * stride[0]) * 2 for y in range(height) for x in range(width)]
    return np.reshape([box + shift for shift in shifts for box in base], (-1, 4))


def ensemble(rng):
    boxes, scores = scene(rng, 12, per_object=6)
    return tuple(np.split(x, [5, 9]) for x in (boxes, scores, rng.integers(2, size=12)))


def cuboids(rng, n):
    depths = np.sort(rng.uniform(0, 10, (n, 2)), 1) + np.array([0, 15])
    return np.insert(flipped(rng, n), [2, 4], depths, 1)


def soft_masks(rng, n):
    return reference.ellipses(rng, n, 3, 70) * rng.uniform(1, 2, (n, 3, 70))


def regions(rng, n):
    """Boxes on and off a map of 5 x 6, whose corners half precision holds exactly."""
    return rng.integers(-20, 110, (n, 4)) / 16 + [0, 0, 1 / 128, 1 / 128]


def pooling(label, channels, boxes, **options):
    return Case(
        "roi_align",
        lambda rng: (rng.normal(size=(2, channels, 5, 6)), boxes(rng), rng.integers(2, size=3)),
        lambda x, boxes, images, **options: reference.roi_align(
            x, boxes, (2, 3), images, **options
        ),
        options,
        call=lambda x, boxes, images, **options: jo.roi_align(
            x, boxes, (2, 3), batch_index=images, **options
        ),
        grad=(0,),
        empty=lambda rng: (np.ones((2, channels, 5, 6)), boxes(rng)[:0], np.zeros(0, int)),
        waits=True,
        label=label,
    )


CODING = {"offset": 1, "weights": (10, 10, 5, 5)}
CASES = [
    Case(
        "nms",
        lambda rng: (*scene(rng, 24), 0.4),
        reference.nms,
        empty=lambda rng: (*scene(rng, 0), 0.4),
        waits=True,
    ),
    Case(
        "batched_nms",
        lambda rng: (*scene(rng, 24), rng.integers(-1, 2, 24), 0.4),
        lambda boxes, scores, groups, t, **options: reference.nms(
            boxes, scores, t, groups, **options
        ),
        {"score_threshold": 0.25, "max_output": 9, "offset": 1},
        empty=lambda rng: (*scene(rng, 0), np.zeros(0, int), 0.4),
        waits=True,
    ),
    Case(
        "rotated_nms",
        lambda rng: (*rotated_scene(rng, 12), 0.4),
        reference.nms,
        empty=lambda rng: (*rotated_scene(rng, 0), 0.4),
        waits=True,
    ),
    Case(
        "multiclass_nms",
        lambda rng: (flipped(rng, 2, 8), rng.random((2, 8, 3)), 0.5),
        reference.multiclass_nms,
        {"score_threshold": 0.5, "max_output": 10, "check": False},
        empty=lambda rng: (np.zeros((2, 0, 4)), np.zeros((2, 0, 3)), 0.5),
    ),
    Case(
        "soft_nms",
        lambda rng: scene(rng, 12),
        reference.soft_nms,
        empty=lambda rng: scene(rng, 0),
        waits=True,
    ),
    Case(
        "fuse_boxes",
        ensemble,
        reference.fuse_boxes,
        {"weights": (2, 1, 1)},
        empty=lambda rng: ([np.zeros((0, 4))] * 3, [np.zeros(0)] * 3, [np.zeros(0, int)] * 3),
        waits=True,
    ),
    Case(
        "merge_boxes",
        lambda rng: (flipped(rng, 12), rng.random(12), 0.6),
        reference.merge_boxes,
        empty=lambda rng: (*scene(rng, 0), 0.6),
        waits=True,
    ),
    Case(
        "match_boxes",
        lambda rng: (*np.split(scene(rng, 16)[0], [12]), 0.7, 0.4),
        reference.match_boxes,
        {"keep_best": True},
        empty=lambda rng: (scene(rng, 3)[0], np.zeros((0, 4)), 0.7, 0.4),
        waits=True,
    ),
    Case(
        "linear_assignment",
        lambda rng: (rng.random((5, 4)),),
        reference.linear_assignment,
        empty=nothing((0, 3)),
        waits=True,
    ),
    Case(
        "linear_assignment",
        lambda rng: (rng.random((2, 3, 4)),),
        reference.linear_assignment,
        {"max_cost": 0.25},
        empty=nothing((2, 3, 0)),
        waits=True,
        label="batch",
    ),
    Case(
        "mask_iou",
        lambda rng: (soft_masks(rng, 3), soft_masks(rng, 2)),
        reference.mask_iou,
        empty=nothing((0, 3, 4), (2, 3, 4)),
    ),
    Case(
        "mask_nms",
        lambda rng: (soft_masks(rng, 6), rng.random(6), 0.1),
        reference.mask_nms,
        empty=lambda rng: (np.zeros((0, 3, 4)), np.zeros(0), 0.1),
        waits=True,
    ),
    pooling("", 9, lambda rng: regions(rng, 3)),
    pooling(
        "rotated",
        2,
        lambda rng: np.column_stack([regions(rng, 3), rng.normal(size=3)]),
        rotated=True,
        sampling_ratio=2,
        deterministic=True,
    ),
    Case(
        "pyramid_roi_align",
        lambda rng: (rng.normal(size=(1, 2, 6, 6)), rng.normal(size=(1, 2, 3, 3)), regions(rng, 4)),
        lambda a, b, boxes, **options: reference.pyramid_roi_align([a, b], boxes, 2, **options),
        {"spatial_scales": (1, 0.5), "canonical_size": 2, "canonical_level": 1},
        call=lambda a, b, boxes, **options: jo.pyramid_roi_align([a, b], boxes, 2, **options),
        grad=(0, 1),
        empty=nothing((1, 2, 6, 6), (1, 2, 3, 3), (0, 4)),
        waits=True,
        long_like=2,
    ),
    Case(
        "box_iou",
        lambda rng: (cuboids(rng, 3), cuboids(rng, 4)),
        reference.overlap,
        {"ndim": 3},
        grad=(0, 1),
        empty=nothing((0, 6), (3, 6)),
        label="3-D",
    ),
    measure("box_iou", reference.overlap, (2, 3), (5,)),
    measure(
        "box_iou", reference.overlap, (6,), (6,), "ciou", metric="ciou", aligned=True, offset=1
    ),
    measure("box_intersection", lambda a, b: reference.overlap(a, b, "intersection"), (3,), (5,)),
    Case(
        "rotated_box_iou",
        lambda rng: tuple(np.split(rotated_scene(rng, 7)[0], [3])),
        reference.rotated_overlap,
        grad=(0, 1),
        empty=nothing((2, 5), (0, 5)),
    ),
    Case(
        "box_area",
        lambda rng: (flipped(rng, 2, 3),),
        reference.area,
        {"offset": 1},
        grad=(0,),
        empty=nothing((0, 4)),
        wide=(0,),
    ),
    Case(
        "box_convert",
        lambda rng: (flipped(rng, 2, 3), "yxyx", "cxcywh"),
        lambda boxes, *_: np.concatenate(centred(boxes[..., [1, 0, 3, 2]], 0), -1),
        grad=(0,),
        empty=lambda rng: (np.zeros((0, 4)), "yxyx", "cxcywh"),
    ),
    Case(
        "clip_boxes",
        lambda rng: (flipped(rng, 6) - 20, 30, 40),
        lambda boxes, height, width: np.clip(boxes, 0, [width, height] * 2),
        grad=(0,),
        empty=lambda rng: (np.zeros((0, 4)), 30, 40),
    ),
    Case(
        "encode_boxes",
        lambda rng: (flipped(rng, 4), flipped(rng, 2, 4)),
        encoded,
        CODING,
        grad=(0, 1),
        empty=nothing((0, 4), (0, 4)),
        long_like=1,
    ),
    Case(
        "decode_boxes",
        lambda rng: (flipped(rng, 4, 1), rng.normal(0, 3, (4, 3, 4))),
        decoded,
        {**CODING, "max_exponent": 0.5},
        grad=(0, 1),
        empty=nothing((0, 4), (0, 4)),
    ),
    Case(
        "base_anchors",
        lambda rng: (np.array([0.5, 1, 2]), np.array([8.0, 16])),
        cell_anchors,
        call=lambda ratios, scales: jo.base_anchors(16, ratios, scales),
        grad=(0, 1),
        empty=nothing(0, 0),
        waits=True,
    ),
    Case(
        "grid_anchors",
        lambda rng: (flipped(rng, 3), (8, 16), 2, 3),
        tiled,
        grad=(0,),
        empty=lambda rng: (np.ones((3, 4)), (8, 16), 0, 3),
    ),
]
TESTED_IN = {"rules.iou": "boxes/test_overlap.py"}
