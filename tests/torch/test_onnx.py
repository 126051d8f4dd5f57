"""Suppression exports to ONNX's own operators, by both of torch's exporters."""

import numpy as np
import pytest

import jitops as jo
from jitops.compat import torchvision as adapter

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


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda boxes, *_: jo.box_iou(boxes, boxes), "box_iou cannot run under ONNX export"),
        (
            lambda boxes, scores, _: jo.nms(boxes, scores, 0.5, metric="ios"),
            "nms cannot.*only the IoU",
        ),
        (lambda boxes, scores, _: jo.nms(boxes.double(), scores, 0.5), "nms cannot.*float64"),
    ],
)
def test_what_onnx_lacks_is_named(function, message, dynamo, tmp_path):
    with pytest.raises((TypeError, torch.onnx.OnnxExporterError), match=message):
        exported(function, dynamo, tmp_path / "model.onnx")
