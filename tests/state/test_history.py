import numpy as np
import pytest

import jitops as jo


def test_against_lists(device, rng):
    history = jo.state.FrameHistory(4, 3, (2,), dtype=np.uint8, device=device.name)
    want = np.zeros((4, 3, 2), np.uint8)
    for step in range(14):
        rows = None if step % 5 == 0 else rng.permutation(4)[: rng.integers(4)]
        key = np.arange(4) if rows is None else rows
        frames = rng.integers(0, 256, (len(key), 3, 2), np.uint8)
        if step == 4:
            history.reset(*device.put((frames, rows)))
            want[key] = frames
        elif step in (7, 10):
            history.reset(*device.put((frames[:, 0], rows)))
            want[key] = frames[:, :1]
        else:
            history.push(*device.put((frames[:, 0], rows)))
            want[key] = np.concatenate([want[key, 1:], frames[:, :1]], axis=1)
        np.testing.assert_array_equal(device.get(history.read()), want, strict=True)
    np.testing.assert_array_equal(device.get(history.read(2)), want[2])


def test_one_row_and_a_mask(device):
    history = jo.state.FrameHistory(2, 2, device=device.name)
    history.reset(5.0, 1)
    history.push([7.0], [False, True])
    history.push(1.0, 0)
    assert device.get(history.read()).tolist() == [[0, 1], [5, 7]]


def test_all_rows_never_wait(cuda):
    history, frames = jo.state.FrameHistory(2, 2, device="cuda"), cuda.put(np.ones(2))
    with cuda.counting() as count:
        history.reset(frames)
        history.push(frames)
        history.read()
    assert not count.waits


def test_refused_calls(device, refused):
    history = jo.state.FrameHistory(2, 3, 2, dtype=np.int64, device=device.name)
    history.push([[1, 2], [3, 4]])
    with refused(history, ValueError, "rows must not repeat, got 1 twice"):
        history.push([[1, 2], [3, 4]], [1, 1])
    with refused(history, IndexError, "got 2"):
        history.reset([[1, 2], [3, 4]], [0, 2])
    with refused(history, ValueError, r"frames must have shape \(1, 3, 2\)"):
        history.reset([[[1, 2], [3, 4]]], [0])
    with refused(history, TypeError, "frames must hold integers"):
        history.push([[0.5, 1]], [0])


def test_frames_on_another_device(cuda):
    with pytest.raises(TypeError, match="FrameHistory and frames must be on the same device"):
        jo.state.FrameHistory(1, 2).push(cuda.put(np.ones(1)))
