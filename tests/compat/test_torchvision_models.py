"""torchvision's detectors, with random weights, give the same results on the adapter's ops."""

import copy

import pytest

from jitops.compat import torchvision as ops

torchvision = pytest.importorskip("torchvision")
torch, detection = pytest.importorskip("torch"), torchvision.models.detection
pytestmark = pytest.mark.slow


def detector(name):
    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18",
        weights=None,
        norm_layer=torch.nn.BatchNorm2d,
        returned_layers=[2, 3, 4] if name == "RetinaNet" else None,
        extra_blocks=torchvision.ops.feature_pyramid_network.LastLevelP6P7(256, 256)
        if name == "RetinaNet"
        else None,
    )
    options = {"num_classes": 3, "min_size": 256, "max_size": 320}
    if name == "RetinaNet":
        model = detection.RetinaNet(backbone, score_thresh=0.0, topk_candidates=20, **options)
        torch.nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.02)
        return model
    options |= {"rpn_post_nms_top_n_test": 100, "box_batch_size_per_image": 32}
    return getattr(detection, name)(backbone, box_detections_per_img=10, **options)


def swap_ops(model, patch, used=None):
    """The list `used` gets the name of each of our functions as it is called."""

    def noting(name):
        if used is None:
            return getattr(ops, name)
        return lambda *args, **options: used.append(name) or getattr(ops, name)(*args, **options)

    for name in ("batched_nms", "box_iou", "clip_boxes_to_image", "remove_small_boxes"):
        patch.setattr(torchvision.ops.boxes, name, noting(name))
    patch.setattr(detection.roi_heads, "roi_align", noting("roi_align"))
    patch.setattr(detection.retinanet, "sigmoid_focal_loss", noting("sigmoid_focal_loss"))
    for owner in list(model.modules()):
        for name, old in owner.named_children():
            if isinstance(old, torchvision.ops.MultiScaleRoIAlign):
                new = ops.MultiScaleRoIAlign(old.featmap_names, old.output_size, old.sampling_ratio)
                if used is not None:
                    new.register_forward_hook(lambda *_: used.append("MultiScaleRoIAlign"))
                setattr(owner, name, new)


def with_ties_in_order(patch):
    """torchvision's `batched_nms` shuffles equal scores, and in half precision rounds the boxes by
    adding the class to them."""
    by_class = torchvision.ops.boxes._batched_nms_vanilla

    def batched_nms(boxes, scores, *rest):
        kept = by_class(boxes, scores, *rest).sort()[0]
        return kept[scores[kept].sort(descending=True, stable=True)[1]]

    patch.setattr(torchvision.ops.boxes, "batched_nms", batched_nms)


def without_half_precision(patch):
    """There its `box_iou` rounds the sides of the intersection, and its focal loss rounds
    ``1 - p``, which can double the gradient of an easy example."""
    box_iou, focal = torchvision.ops.box_iou, torchvision.ops.sigmoid_focal_loss
    patch.setattr(torchvision.ops.boxes, "box_iou", lambda a, b: box_iou(a.float(), b.float()))
    patch.setattr(
        detection.retinanet,
        "sigmoid_focal_loss",
        lambda x, y, **options: focal(x.float(), y.float(), **options),
    )


def results(model, autocast):
    torch.manual_seed(1)
    images = [torch.rand(3, 320, 400), torch.rand(3, 320, 320)]
    boxes = torch.tensor([[10.0, 20, 300, 310], [100, 50, 160, 120], [200, 200, 240, 300]])
    targets = [
        {"boxes": boxes, "labels": torch.tensor([1, 2, 1]), "masks": (x > 0.5).byte()}
        for x in images
    ]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        losses = model.train()(images, targets)
    sum(losses.values()).backward()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast), torch.no_grad():
        found = model.eval()(images)
    return found, losses, [p.grad for p in model.parameters() if p.grad is not None]


EXPECTED = {
    "FasterRCNN": {"MultiScaleRoIAlign", "remove_small_boxes"},
    "MaskRCNN": {"MultiScaleRoIAlign", "remove_small_boxes", "roi_align"},
    "RetinaNet": {"sigmoid_focal_loss"},
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", EXPECTED)
def test_the_same_detections_and_gradients(name, autocast, monkeypatch):
    ours = copy.deepcopy(theirs := detector(name))
    with_ties_in_order(monkeypatch)
    if autocast:
        without_half_precision(monkeypatch)
    want = results(theirs, autocast)
    swap_ops(ours, monkeypatch, used := [])
    got = results(ours, autocast)
    assert set(used) == EXPECTED[name] | {"batched_nms", "box_iou", "clip_boxes_to_image"}
    assert all(len(image["boxes"]) for image in want[0])
    bound = 2e-2 if autocast else 1e-3
    torch.testing.assert_close(got[:2], want[:2], rtol=bound, atol=bound)
    for mine, other in zip(got[2], want[2], strict=True):
        assert (mine - other).norm() <= 3 * bound * other.norm()


def compiled(model, example, path):
    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager")
    run([example])
    return lambda image: [*run([image])[0].values()]


def in_onnx(model, example, path):
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(model, ([example],), path, input_names=["image"], dynamo=False)
    session = runtime.InferenceSession(path)
    return lambda image: [*map(torch.tensor, session.run(None, {"image": image.numpy()}))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [compiled, in_onnx])
@pytest.mark.parametrize("name", ["MaskRCNN", "RetinaNet"])
@torch.no_grad()
def test_the_same_detections_under_transforms(name, transform, monkeypatch, tmp_path):
    model, (example, image) = detector(name).eval(), torch.rand(2, 3, 256, 300)
    want = [*model([image])[0].values()]
    swap_ops(model, monkeypatch)
    got = transform(model, example, tmp_path / "model.onnx")(image)
    assert len(want[0])
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
