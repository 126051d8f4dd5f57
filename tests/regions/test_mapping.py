import numpy as np
import pytest

import jitops as jo


@pytest.mark.parametrize("default", [None, 2**64 - 1])
def test_sparse_ids(device, default, rng):
    ids = np.append(rng.integers(1, 2**64, 60, np.uint64), np.uint64(0))
    labels, old, new = np.repeat(rng.choice(ids, (9, 10)), 2, 1), ids[:40], ids[20:60]
    table = dict(zip(old.tolist(), new.tolist(), strict=True))
    want = [[table.get(x, default or x) for x in row] for row in labels.tolist()]
    there = device.put(labels.T.copy()).T
    got = device.get(jo.remap(there, old.tolist(), new.tolist(), default=default))
    assert got.tolist() == want and got.dtype == np.uint64
    for invert in (False, True):
        got = device.call(jo.keep_labels, labels, np.tile(old, 2), invert=invert)
        np.testing.assert_array_equal(got, labels * (np.isin(labels, old) != invert), strict=True)


@pytest.mark.usefixtures("many_threads")
def test_a_large_table(rng):
    labels, new = rng.integers(0, 5000, 30_000, np.int32), rng.permutation(5000)
    np.testing.assert_array_equal(jo.remap(labels, np.arange(5000), new), new[labels])


def test_keys_are_compared_exactly(device):
    labels = np.array([-1, 5, 0], np.int32)
    assert device.call(jo.remap, labels, [2**64 - 1, 2**32 + 5, 0], 9).tolist() == [-1, 5, 9]
    assert device.call(jo.remap, labels, [-1], [-7]).tolist() == [-7, 5, 0]
    assert device.call(jo.keep_labels, labels, [2**32 + 5, -1]).tolist() == [-1, 0, 0]
    np.testing.assert_array_equal(device.call(jo.remap, labels, [], []), labels, strict=True)
    assert not device.call(jo.keep_labels, labels, []).any()


def test_floats():
    labels, new = np.array([2**30 + 1, 5], np.int32), np.array([0.5], np.float32)
    assert jo.remap(labels, [5], new).tolist() == [2**30 + 1, 0.5]
    got = jo.remap(labels, [5], new, default=np.nan)
    np.testing.assert_array_equal(got, np.float32([np.nan, 0.5]), strict=True)


@pytest.mark.parametrize(
    ("labels", "old", "new", "default", "message"),
    [
        (np.int32([1]), [3, 1, 3], [1, 2, 1], None, "old must not repeat a label, got 3"),
        (np.uint8([1]), [1], [256], None, "new must fit the labels' dtype uint8 .* got 256"),
        (np.uint64([1]), [1], [-1], None, "new must fit the labels' dtype uint64"),
        (np.int64([1]), [1], [2**63], None, "new must fit the labels' dtype int64"),
        (np.uint8([1]), [1], [2], -1, "default must be at least 0"),
        (np.int32([1]), [1, 2], [2], None, "new must have the shape of old"),
        (np.int64([2**53 + 1]), [1], [0.5], None, r"labels must be below 2\*\*53"),
    ],
)
def test_refusals(device, labels, old, new, default, message):
    with pytest.raises(ValueError, match=message):
        device.call(jo.remap, labels, old, new, default=default)
