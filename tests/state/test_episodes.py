import numpy as np
import pytest

import jitops as jo


def make(device):
    template = {"seen": np.zeros(2, np.float32), "did": (0, False)}
    return jo.state.EpisodeBuffer(template, 3, 4, device=device.name)


def steps(rng, *shape):
    seen = rng.random((*shape, 2), np.float32)
    return {"seen": seen, "did": (rng.integers(1, 9, shape), np.ones(shape, bool))}


def test_against_lists(device, rng):
    buffer, want = make(device), [[], [], []]
    for rows in ([0, 1, 2], [2, 0], [], [2], [1, 2]):
        new = steps(rng, len(rows))
        buffer.append(device.put(new), rows)
        for row, seen in zip(rows, new["seen"], strict=True):
            want[row].append(seen)
    whole = steps(rng, 1, 3)
    buffer.replace(device.put(whole), [2], [2])
    want[2] = list(whole["seen"][0, :2])
    buffer.clear(0)
    want[0] = []
    episodes, lengths = device.get(buffer.read())
    assert lengths.tolist() == device.get(buffer.lengths()).tolist() == [0, 2, 2]
    for row, episode in enumerate(want):
        padded = episode + [[0, 0]] * (4 - len(episode))
        np.testing.assert_array_equal(episodes["seen"][row], padded)
    np.testing.assert_array_equal(episodes["did"][1], np.arange(4) < lengths[:, None], strict=True)


def test_an_episode_moves_between_buffers(device, rng):
    first, second = make(device), make(device)
    first.append(device.put(steps(rng)), 1)
    second.replace(*first.read(1), 2)
    np.testing.assert_equal(device.get(second.read([2])), device.get(first.read([1])))


def test_refused_calls(device, refused, rng):
    buffer = make(device)
    buffer.replace(device.put(steps(rng, 3, 4)), [1, 4, 0])
    one, two, long = device.put((steps(rng, 1), steps(rng, 2), steps(rng, 1, 5)))
    with refused(buffer, ValueError, "max length exceeded"):
        buffer.append(two, [0, 1])
    with refused(buffer, ValueError, "max length exceeded"):
        buffer.replace(long, [5], [0])
    with refused(buffer, IndexError, "capacity exceeded.*got 3"):
        buffer.append(two, [0, 3])
    with refused(buffer, IndexError, "^rows.*got -1"):
        buffer.clear([0, -1])
    with refused(buffer, ValueError, "repeat"):
        buffer.append(two, [0, 0])
    with refused(buffer, ValueError, r"steps\['did'\]\[0\] must have shape \(1,\)"):
        buffer.append({"seen": one["seen"], "did": two["did"]}, [0])
    with refused(buffer, ValueError, "keys"):
        buffer.append({"seen": one["seen"]}, [0])
    for length in (-1, 3):
        with refused(buffer, ValueError, rf"lengths must be in \[0, 2\].*got {length}"):
            buffer.replace(device.put(steps(rng, 1, 2)), [length], [0])


@pytest.mark.parametrize("rows", [1, [1]])
def test_replacing_one_row_from_a_longer_padded_episode(device, rows):
    buffer = jo.state.EpisodeBuffer((np.zeros(2), False), 2, 3, device=device.name)
    steps = np.where(np.arange(5)[:, None] < 2, 7.0, [np.nan] * 2), np.ones(5, bool)
    steps = tuple(x.reshape(np.shape(rows) + x.shape) for x in steps)
    buffer.replace(device.put(steps), 2, rows)
    (values, flags), lengths = device.get(buffer.read())
    assert values[..., 0].tolist() == [[0, 0, 0], [7, 7, 0]] and lengths.tolist() == [0, 2]
    assert flags.tolist() == [[False] * 3, [True, True, False]]
