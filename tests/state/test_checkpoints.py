import pickle

import numpy as np
import pytest

import jitops as jo
from tests.support import Device

# name -> the constructor's arguments, one step, and what can be read
BUFFERS = {
    "FrameHistory": ((2, 3), lambda b, x: b.push(x), lambda b: b.read()),
    "EpisodeBuffer": (((0.0,), 2, 9), lambda b, x: b.append((x,)), lambda b: b.read()),
    "SparseMovingAverage": ((3,), lambda b, x: b.update([0, 2], x), lambda b: b.read()),
    "TopN": ((99,), lambda b, x: b.insert([int(x[0] * 99), 1], x), lambda b: b.best(3)),
    "KeyValueMemory": (
        (2, 2, 99),
        lambda b, x: b.update([x], [int(x[0] * 99)]),
        lambda b: b.query([[1.0, 0.0]])[0],
    ),
}


def make(name, device):
    return getattr(jo.state, name)(*BUFFERS[name][0], device=device.name)


@pytest.mark.parametrize("name", BUFFERS)
def test_a_run_resumes_on_the_other_device(name, device, rng):
    other, (_, step, read) = Device("cuda" if device.name == "cpu" else "cpu"), BUFFERS[name]
    original, resumed = make(name, device), make(name, other)
    inputs = rng.random((6, 2)).tolist()
    for x in inputs[:2]:
        step(original, x)
    read(resumed)
    state, clone = original.state_dict(), pickle.loads(pickle.dumps(original))
    for x in inputs[2:]:
        step(original, x)
    resumed.load_state_dict(state)
    for x in inputs[2:]:
        step(resumed, x)
        step(clone, x)
    np.testing.assert_equal(other.get(read(resumed)), device.get(read(original)))
    np.testing.assert_equal(device.get(read(clone)), device.get(read(original)))


@pytest.mark.parametrize("name", BUFFERS)
def test_a_bad_state_changes_nothing(name, device, refused):
    donor, buffer = make(name, Device("cpu")), make(name, device)
    BUFFERS[name][1](donor, [0.5, 0.25])
    good = donor.state_dict()
    last = [key for key in good if key != "rng"][-1]
    faults = [None, good[last][:1], good[last].astype(np.float16)]
    if good[last].dtype == np.int64:
        faults.append(good[last] - 7)
    for state in [*(good | {last: fault} for fault in faults), good | {"extra": 0}, {}]:
        with refused(buffer, ValueError, "state"):
            buffer.load_state_dict(state)
