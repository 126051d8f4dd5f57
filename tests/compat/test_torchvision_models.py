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


def swap_ops(model, patch):
    """Returns a list that gets the name of each of our functions as it is called."""
    used = []

    def noting(name):
        return lambda *args, **options: used.append(name) or getattr(ops, name)(*args, **options)

    for name in ("batched_nms", "box_iou", "clip_boxes_to_image", "remove_small_boxes"):
        patch.setattr(torchvision.ops.boxes, name, noting(name))
    patch.setattr(detection.roi_heads, "roi_align", noting("roi_align"))
    patch.setattr(detection.retinanet, "sigmoid_focal_loss", noting("sigmoid_focal_loss"))
    for owner in list(model.modules()):
        for name, old in owner.named_children():
            if isinstance(old, torchvision.ops.MultiScaleRoIAlign):
                new = ops.MultiScaleRoIAlign(old.featmap_names, old.output_size, old.sampling_ratio)
                new.register_forward_hook(lambda *_: used.append("MultiScaleRoIAlign"))
                setattr(owner, name, new)
    return used


def without_rounding_faults(patch):
    """In half precision torchvision's `batched_nms` rounds the boxes, by adding the class to them,
    and shuffles equal scores. Its `box_iou` rounds the sides of the intersection."""
    theirs = torchvision.ops.boxes
    box_iou, by_class = theirs.box_iou, theirs._batched_nms_vanilla

    def batched_nms(boxes, scores, *rest):
        kept = by_class(boxes, scores, *rest).sort()[0]
        return kept[scores[kept].sort(descending=True, stable=True)[1]]

    patch.setattr(theirs, "batched_nms", batched_nms)
    patch.setattr(theirs, "box_iou", lambda a, b: box_iou(a.float(), b.float()))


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
    if autocast:
        without_rounding_faults(monkeypatch)
    want = results(theirs, autocast)
    used = swap_ops(ours, monkeypatch)
    got = results(ours, autocast)
    assert set(used) == EXPECTED[name] | {"batched_nms", "box_iou", "clip_boxes_to_image"}
    assert all(len(image["boxes"]) for image in want[0])
    bound = 2e-2 if autocast else 1e-3
    torch.testing.assert_close(got[:2], want[:2], rtol=bound, atol=bound)
    for mine, other in zip(got[2], want[2], strict=True):
        assert (mine - other).norm() <= 3 * bound * other.norm()
