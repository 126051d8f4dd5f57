"""Forward mode: `jvp`, and torch's dual tensors."""

import numpy as np
import pytest

import jitops as jo


def test_trees_and_integers(device):
    def f(p, n):
        return {"y": p["a"] * p["b"] ** n, "count": n, "fixed": np.ones_like(p["a"])}

    primals = device.put(({"a": np.array([1.0, 2.0]), "b": np.array(3.0)}, 2))
    value, tangent = device.get(jo.jvp(f, primals, ({"b": 1.0, "a": [1.0, 0.0]}, None)))
    np.testing.assert_equal(value, {"y": [9, 18], "count": 2, "fixed": [1, 1]})
    np.testing.assert_equal(tangent, {"y": [15, 12], "count": None, "fixed": [0, 0]})


def test_it_nests():
    def slope(f):
        return lambda x: jo.jvp(f, (x,), (1.0,))[1]

    for second in (slope(slope(np.sin)), jo.grad(slope(np.sin)), slope(jo.grad(np.sin))):
        assert second(0.7) == pytest.approx(-np.sin(0.7))
    assert jo.grad(lambda t: jo.jvp(np.sin, (0.7,), (t * t,))[1])(3.0) == pytest.approx(
        6 * np.cos(0.7)
    )
    assert slope(lambda x: x * slope(lambda y: x + y)(1.0))(1.0) == 1  # the levels stay apart


def test_a_tangent_is_not_the_callers_array():
    direction = np.ones(2)
    assert not np.shares_memory(jo.jvp(lambda x: x, (np.zeros(2),), (direction,))[1], direction)


@pytest.mark.parametrize(
    ("primals", "tangents", "error", "message"),
    [
        (np.ones(2), (np.ones(2),), TypeError, "primals must be a tuple"),
        ((1.0,), (1.0, 2.0), ValueError, "tangents must be a list or tuple of 1, got 2"),
        ((np.ones(2),), (np.ones(3),), ValueError, r"tangents\[0\] must have its primal's shape"),
        (({"a": 1.0},), ({"b": 1.0},), ValueError, r"keys \['a'\], got \['b'\]"),
        ((np.arange(2),), (np.ones(2),), TypeError, "None or zero"),
        ((2,), (1,), TypeError, "None or zero"),
    ],
)
def test_refused(primals, tangents, error, message):
    with pytest.raises(error, match=message):
        jo.jvp(lambda x: x, primals, tangents)


def test_tensors(tensor_on):
    x = tensor_on([0.0, 1.0], requires_grad=True)
    _, tangent = jo.jvp(np.exp, (x,), (tensor_on([2.0, 3.0]),))
    tangent.sum().backward()
    np.testing.assert_allclose([tangent.tolist(), x.grad.tolist()], [[2, 3 * np.e]] * 2, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dual_tensors(tensor_on, dtype):
    torch = pytest.importorskip("torch")
    duals = torch.autograd.forward_ad
    x, direction = (tensor_on(v).to(getattr(torch, dtype)) for v in ([0.0, 0.0], [1.0, 0.0]))
    for _ in range(3):  # a GPU's plan must not take the place of the bridge
        jo.softmax(x)
        with duals.dual_level(), torch.no_grad():
            tangent = duals.unpack_dual(jo.softmax(duals.make_dual(x, direction))).tangent
        assert tangent.tolist() == [0.25, -0.25]


def test_a_tangent_that_cannot_be_kept_is_refused():
    torch = pytest.importorskip("torch")
    duals = torch.autograd.forward_ad
    with duals.dual_level():
        x = duals.make_dual(torch.zeros(2), torch.ones(2))
        with pytest.raises(TypeError, match="torch.stack"):
            jo.softmax([x, x])
        with pytest.raises(TypeError, match="in place"):
            jo.scatter_add(torch.zeros(2), [0, 1], x, inplace=True)
