"""A version 1 checkpoint of every stateful class, which must open in every later release."""

import numpy as np

import jitops as jo
from tests.support import DATA


def test_the_stored_objects_load(device):
    on = {"device": device.name}
    objects = {
        "episodes": jo.state.EpisodeBuffer({"x": np.zeros(())}, 2, 3, **on),
        "history": jo.state.FrameHistory(1, 2, **on),
        "memory": jo.state.KeyValueMemory(4, 2, 3, neighbors=2, **on),
        "average": jo.state.SparseMovingAverage((2,), **on),
        "top": jo.state.TopN(4, **on),
        "moments": jo.RunningMoments(),
    }
    jo.load(DATA / "checkpoint_v1_state.npz", into=objects)
    assert device.get(objects["episodes"].lengths()).tolist() == [1, 1]
    assert device.get(objects["episodes"].read())[0]["x"][:, 0].tolist() == [5, 6]
    assert device.get(objects["history"].read()).tolist() == [[1, 2]]
    assert device.get(objects["memory"].query([[0.0, 1.0]]))[0].tolist() == [[2, 1]]
    assert device.get(objects["average"].read()).tolist() == [0, 4]
    assert device.get(objects["top"].best(2))[0].tolist() == [3, 1]
    assert (objects["moments"].mean, objects["moments"].var) == (2, 1)
