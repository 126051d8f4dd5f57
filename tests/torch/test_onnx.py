"""Suppression and pooling export to ONNX's own operators, by both of torch's exporters."""

import numpy as np
import pytest

import jitops as jo
from jitops.compat import torchvision as adapter
from tests.boxes import reference

torch = pytest.importorskip("torch")
runtime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.parametrize("dynamo", [True, False]),
]
NAMES = ["boxes", "scores", "groups"]


def scene(n, seed):
    """Whole coordinates and few scores, so there are ties, flipped boxes and some of no area."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 12, (n, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-1, 7, (n, 2))], 1)
    return (
        boxes.astype("f4"),
        rng.integers(-3, 9, n).astype("f4") / 8,
        rng.integers(3, size=n) * 10**12,
    )


def exported(function, dynamo, path):
    class Model(torch.nn.Module):
        def forward(self, boxes, scores, groups):
            return function(boxes, scores, groups)

    shapes = {"dynamic_shapes": [{0: torch.export.Dim.AUTO}] * 3}
    how = shapes if dynamo else {"dynamic_axes": {name: [0] for name in NAMES}}
    example = tuple(map(torch.tensor, scene(9, 0)))
    torch.onnx.export(Model().eval(), example, path, input_names=NAMES, dynamo=dynamo, **how)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = runtime.InferenceSession(path)
    used = [each.name for each in session.get_inputs()]
    return lambda *args: session.run(None, {k: args[NAMES.index(k)] for k in used})


def test_suppression(dynamo, tmp_path):
    def several(boxes, scores, groups):
        kept = jo.batched_nms(boxes, scores, groups, 0.25)
        return (
            jo.nms(boxes, scores, 0.25),
            kept,
            jo.nms(boxes, None, 0.25, inclusive=True, max_output=7),
            jo.batched_nms(boxes, scores, groups, 0.4, score_threshold=0.125, offset=1),
            adapter.nms(boxes, scores, 0.2),
            adapter.batched_nms(boxes, scores, groups, 0.5),
            boxes[kept] * 2,
        )

    run = exported(several, dynamo, tmp_path / "model.onnx")
    for n in (200, 40, 1, 0):
        args = scene(n, n)
        for got, want in zip(run(*args), several(*args), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


MAPS = [np.random.default_rng(n).standard_normal((3, 2, n, n + 1), "f4") for n in (14, 7, 3)]


def test_pooling(dynamo, tmp_path):
    pyramid = {"spatial_scales": (1, 0.5, 0.25), "canonical_size": 2, "canonical_level": 1}
    settings = [{}, {"aligned": False, "spatial_scale": 0.75}, {"sampling_ratio": 3}]

    def several(boxes, _, groups):
        maps, images = [*map(torch.tensor, MAPS)], groups // 10**12
        return (
            *[jo.roi_align(maps[0], boxes, (2, 3), batch_index=images, **x) for x in settings],
            jo.roi_align(maps[1][:1].double(), boxes, 2),
            jo.pyramid_roi_align(maps, boxes, 2, batch_index=images, **pyramid),
        )

    run = exported(several, dynamo, tmp_path / "model.onnx")
    for n in (40, 1, 0):
        boxes, _, groups = args = scene(n, n)
        images = groups // 10**12
        wanted = [
            *[reference.roi_align(MAPS[0], boxes, (2, 3), images, **x) for x in settings],
            reference.roi_align(MAPS[1][:1], boxes, 2),
            reference.pyramid_roi_align(MAPS, boxes, 2, batch_index=images, **pyramid),
        ]
        for got, want in zip(run(*args), wanted, strict=True):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, atol=1e-5)


def test_what_torchvisions_detectors_call(dynamo, tmp_path):
    def several(boxes, scores, groups):
        maps = dict(zip("abc", map(torch.tensor, MAPS), strict=True))
        layer = adapter.MultiScaleRoIAlign(
            ["a", "b", "c"], 2, 2, canonical_scale=2, canonical_level=1
        )
        grown = boxes * (scores.shape[0] - 9) / 8  # in the example, two levels get no box
        return (
            layer(maps, [grown, grown + 1, grown * 2], [(14, 15)]),
            adapter.roi_align(maps["b"], [boxes, boxes + 1], 2, 0.5),
            adapter.roi_align(maps["a"], torch.cat([groups[:, None] // 10**12, boxes], 1), 1, 1, 2),
            adapter.clip_boxes_to_image(boxes - 2, (7, scores.shape[0])),
            adapter.remove_small_boxes(boxes, 2),
        )

    run = exported(several, dynamo, tmp_path / "model.onnx")
    for n in (20, 1):
        args = scene(n, n)
        for got, want in zip(run(*args), several(*map(torch.tensor, args)), strict=True):
            np.testing.assert_allclose(got, want.numpy(), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda boxes, *_: jo.box_iou(boxes, boxes), "box_iou cannot run under ONNX export"),
        (
            lambda boxes, scores, _: jo.nms(boxes, scores, 0.5, metric="ios"),
            "nms cannot.*only the IoU",
        ),
        (lambda boxes, scores, _: jo.nms(boxes.double(), scores, 0.5), "nms cannot.*float64"),
        (
            lambda boxes, *_: jo.roi_align(
                boxes[None, None], boxes[:, [0, 1, 2, 3, 3]], 2, rotated=True
            ),
            "roi_align cannot.*no rotated boxes",
        ),
    ],
)
def test_what_onnx_lacks_is_named(function, message, dynamo, tmp_path):
    with pytest.raises((TypeError, torch.onnx.OnnxExporterError), match=message):
        exported(function, dynamo, tmp_path / "model.onnx")
