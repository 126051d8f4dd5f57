import numpy as np
import pytest

import jitops as jo
from tests.regions import reference


def assert_same_table(got, want):
    assert list(got) == list(want)
    for name, column in want.items():
        if column.dtype.kind == "f":
            np.testing.assert_allclose(got[name], column, 1e-13, strict=True)
        else:
            np.testing.assert_array_equal(got[name], column, strict=True)


@pytest.mark.parametrize("shape", [(), (200,), (5, 6, 7)])
def test_label_overlap(device, shape, rng):
    a, b = (np.asarray(reference.patches(rng, shape) - k, np.int32) for k in (0, 2))
    got = jo.label_overlap(device.put(a.T.copy()).T, device.put(b))
    assert_same_table(device.get(got), reference.label_overlap(a, b))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((200,), {}),
        ((4, 131), {"connectivity": 2}),
        ((5, 1, 7), {}),
        ((4, 5, 6), {"connectivity": 3}),
        ((4, 5, 6), {"spacing": (3, 0.5, 7)}),
    ],
)
def test_contacts(device, shape, options, rng):
    labels = reference.patches(rng, shape) - 2
    for there in (device.put(labels), device.put(labels.T.copy()).T):
        assert_same_table(
            device.get(jo.contacts(there, **options)), reference.contacts(labels, **options)
        )


def test_contacts_of_a_batch(device, rng):
    labels = reference.patches(rng, (6, 3, 7))
    tables = [reference.contacts(labels[:, k].T, spacing=(2, 5)) for k in range(3)]
    want = {"batch-0": np.repeat(np.arange(3), [len(table["a"]) for table in tables])}
    want |= {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    assert_same_table(device.call(jo.contacts, labels, spacing=(2, 5), axes=(2, 0)), want)


@pytest.mark.usefixtures("many_threads")
def test_many_sparse_ids(rng):
    ids = rng.integers(1, 2**64, 300, np.uint64)
    a, b = rng.choice(ids, (2, 150, 200))
    assert_same_table(jo.contacts(a), reference.contacts(a))
    pairs, counts = np.unique(np.stack([a.ravel(), b.ravel()]), axis=1, return_counts=True)
    got = jo.label_overlap(a, b)
    np.testing.assert_equal([got["a"], got["b"], got["area"]], [*pairs, counts])


def test_contacts_against_cc3d(rng):
    cc3d = pytest.importorskip("cc3d")
    labels = np.asfortranarray(reference.patches(rng, (20, 21, 22), 9).astype(np.uint64) << 40)
    for ours, theirs in [
        ({"spacing": (4, 5, 40)}, {"connectivity": 6, "anisotropy": (4, 5, 40)}),
        ({}, {"connectivity": 6, "surface_area": False}),
    ]:
        a, b, area = (column.tolist() for column in jo.contacts(labels, **ours).values())
        assert dict(zip(zip(a, b, strict=True), area, strict=True)) == cc3d.contacts(
            labels, **theirs
        )


@pytest.mark.parametrize("threshold", [0, 0.05, 0.15, 0.5])
def test_match_labels(device, threshold, rng):
    for count in (4, 9) if device.simulated else range(2, 40):
        a, b = (np.int32(rng.integers(0, 4, (3, 40)).cumsum(1) * count // 60) for _ in range(2))
        b = np.where(rng.random(b.shape) < 0.1, np.int32(rng.integers(count)), b)
        got, want = (
            device.call(jo.match_labels, a, b, threshold),
            reference.match_labels(a, b, threshold),
        )
        assert len(set(got["a"])) == len(set(got["b"])) == len(got["a"]) == len(want["a"])
        assert got["iou"].sum() == pytest.approx(want["iou"].sum(), abs=1e-9)
        assert (got["iou"] >= threshold).all()
        assert_same_table(got, jo.match_labels(a, b, threshold))


def test_more_pairs_outweigh_better_ones(device):
    a, b = np.int32([1] * 10 + [2]), np.int32([7] + [8] * 10)
    assert device.call(jo.match_labels, a, b, 0.1)["b"].tolist() == [7, 8]
    assert device.call(jo.match_labels, a, b, 0.11)["b"].tolist() == [8]


def test_a_long_chain_of_rivals_needs_no_matrix():
    a = np.arange(1, 200_001, dtype=np.int32).repeat(4)
    got = jo.match_labels(a[2:], a[:-2], 0.3)
    np.testing.assert_equal([got["a"], got["b"]], [a[::4]] * 2)


def test_refusals():
    labels = np.ones((2, 2), np.int32)
    with pytest.raises(ValueError, match=r"b must have the shape of a, \(2, 2\), got \(2,\)"):
        jo.label_overlap(labels, labels[0])
    with pytest.raises(TypeError, match="b must hold integers"):
        jo.label_overlap(labels, labels / 2)
    with pytest.raises(ValueError, match=r"iou_threshold must be in \[0, 1\], got 50"):
        jo.match_labels(labels, labels, 50)
    with pytest.raises(ValueError, match="connectivity must be 1 with a spacing"):
        jo.contacts(labels, connectivity=2, spacing=1)
