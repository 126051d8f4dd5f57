"""The manual's tracker gives what the manual claims."""

import runpy

import numpy as np
import pytest

from tests.boxes import reference
from tests.support import ROOT


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_each_object_keeps_one_track():
    pytest.importorskip("matplotlib")
    script = runpy.run_path(ROOT / "docs/examples/tracking.py")
    script["plt"].close("all")
    followed = []
    for track in script["tracks"]:
        truth = script["true_boxes"][track.frames]
        overlaps = reference.overlap(np.array(track.boxes)[:, None], truth)[:, 0]
        followed += set(overlaps.argmax(1))
        assert overlaps.max(1).min() > 0.7 and len(track.frames) > 20
    assert sorted(followed) == [*range(6)]
    assert not script["seen"].all() and 0.8 < script["figures"]["map"] < script["seen"].mean()
