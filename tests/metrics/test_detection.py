import pickle

import numpy as np
import pytest

import jitops as jo
from tests.boxes.reference import REAL_SETS, detections

MeanAveragePrecision = jo.metrics.MeanAveragePrecision
NAMES = ("boxes", "scores", "classes", "true_boxes", "true_classes", "crowd", "areas")


def scenes(rng, count, grid):
    """Images with crowds, repeats, empty boxes and nothing at all. A `grid` makes ties of IoU."""
    for _ in range(count):
        m, n = rng.integers(9), rng.choice([0, 5, 30, 260], p=[0.1, 0.3, 0.5, 0.1])
        low = rng.uniform(-20, 100, (m + 1, 2))
        true = np.hstack([low, low + rng.choice([0, 16, 32, 32, 64, 96, 96, 150], (m + 1, 2))])
        true[1::4] = true[:-1:4]
        which, labels = rng.integers(m + 1, size=n), rng.choice([3, 3, 10**12], m + 1)
        boxes = true[which] + rng.normal(0, 5, (n, 4))
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2])
        if grid:
            boxes, true = (np.round(x / grid) * grid for x in (boxes, true))
        classes = np.where(rng.random(n) < 0.8, labels[which], rng.choice([-2, 3], n))
        areas = (true[:m, 2:] - true[:m, :2]).prod(1) * rng.choice([1, 1, 0.6], m)
        found = boxes, rng.integers(20, size=n) / 20, classes
        yield dict(
            zip(NAMES, (*found, true[:m], labels[:m], rng.random(m) < 0.2, areas), strict=True)
        )


def evaluated(images, *settings):
    metric = MeanAveragePrecision(*settings)
    for image in images:
        metric.update(**image)
    return metric


def by_pycocotools(images, thresholds=None, limits=(1, 10, 100)):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{x}") for x in ("coco", "cocoeval"))

    def dataset(prefix):
        rows = []
        for number, image in enumerate(images):
            for k, (x1, y1, x2, y2) in enumerate(image[f"{prefix}boxes"].tolist()):
                row = {"id": len(rows) + 1, "image_id": number, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                row |= {"category_id": int(image[f"{prefix}classes"][k]), "iscrowd": 0}
                row["area"] = (x2 - x1) * (y2 - y1)
                if not prefix:
                    row["score"] = float(image["scores"][k])
                elif "crowd" in image:
                    row |= {"iscrowd": int(image["crowd"][k]), "area": image["areas"][k]}
                rows.append(row)
        made = coco.COCO()
        made.dataset = {"images": [{"id": i} for i in range(len(images))], "annotations": rows}
        made.dataset["categories"] = [{"id": label} for label in labels]
        made.createIndex()
        return made

    labels = sorted({int(x) for i in images for x in (*i["classes"], *i["true_classes"])})
    run = cocoeval.COCOeval(dataset("true_"), dataset(""), "bbox")
    run.params.maxDets = list(limits)
    if thresholds:
        run.params.iouThrs = np.array(thresholds)
    run.evaluate()
    run.accumulate()
    run.summarize()
    by_class = run.eval["precision"][:, :, :, 0, -1].mean((0, 1))
    return [np.where(x < 0, np.nan, x) for x in (run.stats, by_class)], labels


def assert_as_pycocotools(images, *settings):
    *figures, by_class = evaluated(images, *settings).compute().values()
    (want, want_by_class), labels = by_pycocotools(images, *settings)
    np.testing.assert_allclose(figures, want, rtol=0, atol=1e-12)
    np.testing.assert_allclose(list(by_class.values()), want_by_class, rtol=0, atol=1e-12)
    assert list(by_class) == labels


@pytest.mark.parametrize(("count", "grid"), [(1, 0), (3, 8), (25, 0), (25, 8), (25, 16)])
def test_seeded_scenes(rng, count, grid):
    assert_as_pycocotools(list(scenes(rng, count, grid)))


def test_other_settings(rng):
    assert_as_pycocotools(list(scenes(rng, 12, 8)), [0.0, 0.75, 0.2, 1.0], (2, 7, 100))


def test_real_detections():
    images = []
    for boxes, scores, classes in map(detections, REAL_SETS):
        found, true = (boxes[::2], scores[::2], classes[::2]), (boxes[1::40], classes[1::40])
        images.append(dict(zip(NAMES, (*found, *true), strict=False)))
    assert_as_pycocotools(images)


def test_worked_by_hand():
    """A hit, a miss and a hit: precision is 1 up to a recall of 1 / 2, and 2 / 3 from there on."""
    metric, true = MeanAveragePrecision([0.5], [2, 3]), [[0, 0, 9, 9], [20, 0, 29, 9]]
    metric.update([[9, 9, 0, 0], [50, 50, 60, 60], true[1]], [3, 2, 1], [1.0] * 3, true, [1, 1])
    figures = metric.compute()
    assert figures["map"] == figures["map_small"] == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert (figures["mar_2"], figures["mar_3"]) == (0.5, 1.0)
    assert np.isnan([figures["map_75"], figures["mar_large"]]).all()


def test_nothing_at_all():
    metric = MeanAveragePrecision()
    *figures, by_class = metric.compute().values()
    assert len(figures) == 12 and np.isnan(figures).all() and by_class == {}
    metric.update([], [], [], [[0, 0, 1, 1]], [4])
    assert metric.compute()["per_class"] == {4: 0.0}


def test_merged_saved_and_pickled(rng, tmp_path):
    images = list(scenes(rng, 12, 8))
    want, first, second = evaluated(images).compute(), evaluated(images[:5]), evaluated(images[5:9])
    first.compute()
    first.merge(pickle.loads(pickle.dumps(second)))
    jo.save(tmp_path / "run.npz", {"metric": first})
    resumed = evaluated(images[:1])
    jo.load(tmp_path / "run.npz", into={"metric": resumed})
    for image in images[9:]:
        resumed.update(**image)
    np.testing.assert_equal(resumed.compute(), want)


def test_any_kind_of_array_and_no_view_of_it_is_kept(device, rng):
    images = list(scenes(rng, 4, 8))
    want = evaluated(images).compute()
    np.testing.assert_equal(evaluated(device.put(images)).compute(), want)
    torch = pytest.importorskip("torch")
    tensors = [{key: torch.tensor(x) for key, x in image.items()} for image in images]
    metric = evaluated(tensors)
    for x in (x for image in tensors for x in image.values()):
        x.zero_()
    np.testing.assert_equal(metric.compute(), want)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": np.ones((2, 5))}, r"boxes must have shape \(N, 4\)"),
        ({"scores": [1]}, "scores must have one value for each row of boxes"),
        ({"classes": [1, 2, 3]}, "classes must have one value for each row of boxes"),
        ({"true_classes": []}, "true_classes must have one value for each row of true_boxes"),
        ({"crowd": [0]}, "crowd must have one value"),
        ({"areas": [1, np.nan]}, r"areas must be at least 0, got nan at \(1,\)"),
        ({"scores": [1, np.nan]}, r"scores must not be NaN, got nan at \(1,\)"),
        ({"classes": [1, 0.5]}, r"classes must hold whole numbers.* at \(1,\)"),
        ({"boxes": [[0] * 4, [0, 0, np.inf, 1]]}, r"boxes must be finite, got inf at \(1, 2\)"),
        ({"true_boxes": [[np.nan] * 4] * 2}, r"true_boxes must be finite, got nan at \(0, 0\)"),
    ],
)
def test_a_bad_image_changes_nothing(changes, message):
    metric, boxes = MeanAveragePrecision(), np.ones((2, 4))
    with pytest.raises(ValueError, match=message):
        metric.update(
            **dict(zip(NAMES, (boxes, [1, 2], [1, 2], boxes, [1, 2]), strict=False)) | changes
        )
    assert metric.compute()["per_class"] == {}


def test_bad_settings_and_states(rng):
    metric = evaluated(scenes(rng, 3, 0))
    state, want = metric.state_dict(), metric.compute()
    for call, message in [
        (lambda: MeanAveragePrecision([50]), r"iou_thresholds must be in \[0, 1\]"),
        (lambda: MeanAveragePrecision(None, []), "max_detections must hold at least one"),
        (lambda: metric.merge(MeanAveragePrecision([0.5])), "other must have the iou_thresholds"),
        (lambda: MeanAveragePrecision(None, [5]).load_state_dict(state), "the max_detections"),
        (lambda: metric.load_state_dict({}), "state must be a dict with the entries"),
        (lambda: metric.load_state_dict(state | {"ranks": state["ranks"][1:]}), "'ranks'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    np.testing.assert_equal(metric.compute(), want)
