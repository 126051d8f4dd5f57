"""Kernels whose blocks depend on each other are right with their fences, and wrong without one."""

import sys

import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
from benchmarks.boxes import chained
from jitops._core import devices
from jitops.boxes.suppression.kernels import nms_cuda
from jitops.regions.bits import pack
from tests.boxes import reference
from tests.support import gpu

pytestmark = pytest.mark.skipif(
    gpu.has_real_gpu() or gpu.MODE == "native", reason="needs the simulator's schedule"
)
SEEDS = range(4)


@pytest.fixture(autouse=True)
def _many_small_blocks(monkeypatch):
    monkeypatch.setattr(devices, "multiprocessors", lambda: 4)
    monkeypatch.setattr(nms_cuda, "CHUNK", 32)
    monkeypatch.setattr(pack, "BLOCK_SHIFT", 5)


def suppresses_rightly(cuda, rng):
    data = reference.scene(rng, 160, 4, np.float32)
    return np.array_equal(cuda.call(jo.nms, *data, 0.5), reference.nms(*data, 0.5))


def labels_rightly(cuda, rng):
    image = rng.random((120, 70)) < 0.6
    (labels, count), want = cuda.call(jo.label, image), ndimage.label(image)
    return count == want[1] and np.array_equal(labels, want[0])


def right_schedules(check, cuda, monkeypatch):
    for seed in SEEDS:
        monkeypatch.setattr(gpu.simulator(), "seed", seed)
        try:
            yield check(cuda, np.random.default_rng(seed))
        except IndexError:  # an index was read before it had been published
            yield False


@pytest.mark.parametrize("check", [suppresses_rightly, labels_rightly])
def test_every_schedule_is_right(cuda, check, monkeypatch):
    assert all(right_schedules(check, cuda, monkeypatch))


@pytest.mark.parametrize(
    ("check", "function"),
    [
        (suppresses_rightly, "_await_progress"),
        (suppresses_rightly, "greedy"),
        (labels_rightly, "_flatten"),
    ],
)
def test_a_missing_fence_is_caught(cuda, check, function, monkeypatch):
    fence = gpu.simulator().threadfence

    def elsewhere_only():
        if sys._getframe(1).f_code.co_name != function:
            fence()

    monkeypatch.setattr(gpu.simulator(), "threadfence", elsewhere_only)
    assert not all(right_schedules(check, cuda, monkeypatch))


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 70])
@pytest.mark.parametrize("scene", ["chain", "clusters"])
def test_one_list(cuda, scene, limit, rng):
    data = chained(330) if scene == "chain" else reference.scene(rng, 330, dtype=np.float32)
    got = cuda.call(jo.nms, *data, 0.5, max_output=limit)
    np.testing.assert_array_equal(got, reference.nms(*data, 0.5, max_output=limit))


def test_two_images(cuda, rng):
    boxes = reference.scene(rng, 100, 20, np.float32)[0].reshape(2, 50, 4)
    args = boxes, rng.random((2, 50, 4), np.float32), 0.3
    options = {"score_threshold": 0.1, "max_output": 90}
    got = cuda.call(jo.multiclass_nms, *args, **options)
    np.testing.assert_equal(got, reference.multiclass_nms(*args, **options))
