"""The main job gives the same on both devices."""

import runpy

import numpy as np
import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_both_devices_agree(cuda):
    pytest.importorskip("matplotlib"), pytest.importorskip("skimage")
    script = runpy.run_path(ROOT / "docs/examples/main_job.py")
    sky, boxes, scores = script["load"]()
    if cuda.simulated:
        sky, boxes, scores = sky[:90, :110].copy(), boxes[:300], scores[:300]
    want, got = (script["job"](device, sky, boxes, scores, calls=2) for device in ("cpu", "cuda"))
    for name, value in want.items():
        np.testing.assert_allclose(got[name], value, rtol=1e-5, atol=1e-5, err_msg=name)
