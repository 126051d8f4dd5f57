import numpy as np
import pytest

import jitops as jo


def nested():
    return {"a": np.ones((3, 2)), "b": (np.ones(3, np.int32), [np.ones(3, bool)])}


@pytest.mark.parametrize("rows", [[2, 0], np.array([True, False, True]), 1, None, []])
def test_assign_and_reset(device, rows):
    tree, want = device.put(nested()), nested()
    key = slice(None) if rows is None else rows
    jo.state.assign_rows(tree, {"b": (7, [False]), "a": [2.0, 3.0]}, device.put(rows))
    want["a"][key], want["b"][0][key], want["b"][1][0][key] = [2, 3], 7, False
    np.testing.assert_equal(device.get(tree), want)
    jo.state.reset_rows(tree, device.put(rows))
    want["a"][key], want["b"][0][key] = 0, 0
    np.testing.assert_equal(device.get(tree), want)


@pytest.mark.parametrize("rows", [None, [0, 1]])
def test_leaves_can_swap(device, rows):
    a, b = device.put((np.zeros(2), np.ones(2)))
    jo.state.assign_rows([a, b], [b, a], rows)
    np.testing.assert_equal(device.get([a, b]), [np.ones(2), np.zeros(2)])


@pytest.mark.parametrize(
    ("values", "rows", "error", "message"),
    [
        ([0, 0], [2], IndexError, r"rows\[0\] must be in \[0, 2\), got 2"),
        ([0, [1, 2, 3]], [0], ValueError, r"values\[1\] must broadcast"),
        ([0, 0.5], None, ValueError, r"values\[1\] must be a value that int64"),
        ([0, [0.5]], None, TypeError, r"values\[1\] must hold integers"),
        ([0, None], None, TypeError, r"values\[1\] must be an array"),
        ([0], None, ValueError, "list or tuple of 2"),
        ([0, 0], [True] * 3, ValueError, "mask"),
        ([0, 0], [[0]], ValueError, "at most one dimension"),
    ],
)
def test_a_fault_in_a_later_leaf_changes_no_leaf(device, values, rows, error, message):
    tree = device.put([np.ones(3), np.ones(2, np.int64)])
    with pytest.raises(error, match=message):
        jo.state.assign_rows(tree, values, rows)
    assert all((x == 1).all() for x in device.get(tree))


def test_trees_that_cannot_be_written(cuda):
    x = np.ones(2)
    for other in (1.0, None, np.broadcast_to(x, 2), cuda.put(x), jo.Variable(x), np.array(1.0)):
        with pytest.raises((TypeError, ValueError), match=r"tree\[1\]"):
            jo.state.reset_rows([x, other], [0])
    assert x.all()


def test_torch_leaves():
    torch = pytest.importorskip("torch")
    tree = [torch.ones(2, 2), torch.ones(2, dtype=torch.bfloat16)]
    jo.state.reset_rows(tree, torch.tensor([1]))
    assert [x.tolist() for x in tree] == [[[1, 1], [0, 0]], [1, 0]]


def test_check_finite(device):
    fine = device.put({"x": np.full(2, 6e4, np.float16), "n": np.arange(2), "step": 2**70})
    assert jo.state.check_finite(fine, "state") is fine
    bad = device.put(np.array([[0, 1], [-np.inf, np.nan]]))
    with pytest.raises(ValueError, match=r"loss\[1\]\[1, 0\] must be finite, got -inf"):
        jo.state.check_finite([1.0, jo.Variable(bad)], "loss")
    with pytest.raises(ValueError, match="loss must be finite, got nan"):
        jo.state.check_finite(float("nan"), "loss")
