"""The blocks of the CUDA suppression wait for each other, so they must also be run side by side."""

import itertools
import random

import numpy as np
import pytest
from greenlet import getcurrent, greenlet

import jitops as jo
from benchmarks.boxes import chained
from jitops._core import devices
from tests.boxes import reference
from tests.support.simulator import Dim3, Simulator


@pytest.fixture(autouse=True)
def _blocks_take_turns(monkeypatch):
    launch, release, choose = Simulator.launch, Simulator._release, random.Random(0).choices

    def interleaved(self, function, grid, block, args):
        if function.__name__ != "greedy":
            return launch(self, function, grid, block, args)
        self.gridDim, self.blockDim = Dim3(*grid, 1), Dim3(block, 1, 1)

        def run(x, y):
            self.blockIdx = Dim3(x, y, 0)
            with np.errstate(all="ignore"):
                self._run_block(function, args)

        def pause(self, threads):
            own = self.blockIdx, self._shared
            getcurrent().parent.switch()
            self.blockIdx, self._shared = own
            return release(self, threads)

        blocks = [greenlet(lambda at=at: run(*at)) for at in itertools.product(*map(range, grid))]
        assert len(blocks) > 2
        with monkeypatch.context() as patch:
            patch.setattr(Simulator, "_release", pause)
            while blocks := [each for each in blocks if not each.dead]:
                choose(blocks, range(1, len(blocks) + 1))[0].switch()

    monkeypatch.setattr(Simulator, "launch", interleaved)
    monkeypatch.setattr(devices, "multiprocessors", lambda: 4)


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
