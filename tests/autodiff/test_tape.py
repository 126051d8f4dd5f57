import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitops as jo


def test_any_order():
    f = np.sin
    for want in (np.cos(0.3), -np.sin(0.3), -np.cos(0.3), np.sin(0.3), np.cos(0.3)):
        f = jo.grad(f)
        assert type(f(0.3)) is np.ndarray and f(0.3) == pytest.approx(want)


def test_nested_calls_keep_their_levels_apart():
    assert jo.grad(lambda x: x * jo.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert jo.grad(lambda x: x * jo.grad(lambda y: x * y)(x))(3.0) == 6
    assert jo.grad(lambda x: jo.grad(lambda y: x * y * y)(2.0))(5.0) == 4
    assert jo.grad(lambda x: jo.value_and_grad(lambda y: x * x * y)(2.0)[0])(3.0) == 12
    assert jo.grad(lambda g: jo.vjp(np.square, 3.0)[1](g)[0])(1.0) == 6
    assert type(jo.grad(lambda x: x * jo.grad(lambda y: x * y)(1.0))(3.0)) is np.ndarray


def test_a_gradient_penalty_reaches_variables():
    w = jo.Variable(np.array([1.0, 2.0]))
    slope = jo.grad(lambda x: np.sum(w * x * x))(np.array([3.0, 4.0]))
    assert w.grad is None
    np.sum(slope**2).backward()
    assert w.grad.tolist() == [72, 256]
    with jo.no_grad():
        assert jo.grad(lambda x: np.sum(w * x))(np.ones(2)).tolist() == [1, 2]


def test_trees_integers_and_unused_arguments(device):
    def f(p, n, scale=1):
        return scale * np.sum(p["w"][0] * n) * p["b"], "aux"

    p = device.put({"w": (np.float32([1, 2]), np.ones(3)), "b": 2.0, "k": 7})
    gradient = jo.value_and_grad(f, (0, 1), has_aux=True)
    (value, aux), (dp, dn) = device.get(gradient(p, device.put(np.array([3, 4])), scale=2))
    assert (value, aux, dn) == (44, "aux", None)
    np.testing.assert_equal(dp, {"w": ([12, 16], [0, 0, 0]), "b": 22, "k": None})
    assert dp["w"][0].dtype == np.float32


def test_pullback_takes_trees_and_can_be_reused():
    value, pullback = jo.vjp(lambda x: {"a": x * 2, "b": [x * x, x > 0]}, np.array([3.0]))
    np.testing.assert_equal(value, {"a": [6], "b": [[9], [True]]})
    assert pullback({"b": [np.ones(1), None], "a": np.ones(1)}) == (8,)
    assert pullback({"a": np.ones(1), "b": [None, None]}) == (2,)
    with pytest.raises(ValueError, match=r"g\['a'\] must have the result's shape \(1,\)"):
        pullback({"a": np.ones(2), "b": [None, None]})


def test_backward_accumulates(device):
    x = jo.Variable(device.put(np.array([1.0, 2.0])))
    y = x * x
    y.backward([1, 10], retain_graph=True)
    y.sum().backward()
    assert device.get(x.grad).tolist() == [4, 44] and y.grad is None
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.sum().backward()
    x.grad = None
    (x * jo.stop_gradient(x)).sum().backward()
    assert device.get(x.grad).tolist() == [1, 2]


def test_gradients_are_safe_to_change():
    seed = np.ones(4)
    a, b, c = (jo.Variable(np.zeros(shape)) for shape in (4, (2, 2), 3))
    (a + b.ravel() + c.sum()).backward(seed)
    for gradient in (a.grad, b.grad, c.grad):
        gradient *= 5
    assert (
        (seed == 1).all() and (a.grad == 5).all() and (b.grad == 5).all() and (c.grad == 20).all()
    )


def test_a_long_chain():
    def f(x):
        for _ in range(100_000):
            x = x + 1.0
        return x

    assert jo.grad(f)(0.0) == 1
    assert f(jo.Variable(0.0)).item() == 100_000  # and is freed without being walked


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_finished_graph_frees_its_arrays_at_once(no_collector):
    seen = []

    def f(x):
        hidden = np.exp(x)
        seen.append(weakref.ref(hidden.array))
        return np.sum(hidden * hidden)

    loss = f(jo.Variable(np.ones(3)))
    assert seen[-1]() is not None
    loss.backward()
    jo.grad(f)(np.ones(3))
    jo.grad(lambda x: jo.grad(f)(x).sum())(np.ones(3))
    jo.vjp(f, np.ones(3))
    assert [ref() for ref in seen] == [None] * 4


def test_no_grad_is_per_thread_and_restored():
    x = jo.Variable(1.0)
    with pytest.raises(KeyError), jo.no_grad(), ThreadPoolExecutor(1) as pool:
        assert not isinstance(x * 2, jo.Variable)
        assert isinstance(pool.submit(lambda: x * 2).result(), jo.Variable)
        raise KeyError
    assert isinstance(x * 2, jo.Variable)
    assert not isinstance(jo.no_grad()(np.exp)(x), jo.Variable)


def test_gradients_cross_devices(cuda):
    x = jo.Variable(np.array([1.0, 2.0]))
    (jo.to_device(x, "cuda") ** 2).sum().backward()
    assert x.grad.tolist() == [2, 4]
    with pytest.raises(TypeError, match="same device"):
        x + cuda.put(np.ones(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jo.grad(np.exp)(np.ones(2)), ValueError, r"one number, got shape \(2,\)"),
        (lambda: jo.grad(lambda x: None)(1.0), TypeError, "one number, got NoneType"),
        (lambda: jo.grad(np.exp, 1)(1.0), ValueError, "argnums is 1"),
        (lambda: jo.grad(np.exp)(np.array(1j)), TypeError, "complex"),
        (lambda: jo.grad(np.exp)(1j), TypeError, "complex"),
        (lambda: jo.grad(lambda x: (x * np.array([1j])).sum())(1.0), TypeError, "complex"),
        (lambda: jo.Variable(np.ones(2)).backward(), ValueError, "grad must be given"),
        (lambda: jo.Variable([1, 2]).backward(), TypeError, "floats"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_error_in_an_op_shows_the_line_that_called_it():
    y = jo.softmax(jo.Variable(np.ones(2)))
    y.backward(np.ones(2))
    with pytest.raises(RuntimeError, match=r"y = jo\.softmax"):
        y.backward(np.ones(2))
