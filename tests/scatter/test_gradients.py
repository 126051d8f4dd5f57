import numpy as np
import pytest

import jitops as jo
from tests.scatter import reference


def gradients(device, function, *args):
    positions = tuple(range(len(args)))
    return device.call(jo.grad(lambda *xs: function(*xs).sum(), positions), *map(np.array, args))


def test_only_the_winning_duplicate_gets_gradient(device):
    got = gradients(device, lambda t, u: jo.scatter_update(t, [1, 1, 1], u), [0.0, 0], [5.0, 6, 7])
    assert [x.tolist() for x in got] == [[1, 0], [0, 0, 1]]


def test_tied_extrema_share(device):
    (got,) = gradients(device, lambda x: jo.segment_max(x, [0, 0, 0, 1]), [3.0, 1, 3, -np.inf])
    assert got.tolist() == [0.5, 0, 0.5, 1]
    got = gradients(
        device, lambda t, u: jo.scatter_min(t, [0, 0, 0, 1], u), [1.0, 1], [1.0, 1, 1, 2]
    )
    assert [x.tolist() for x in got] == [[0.25, 1], [0.25, 0.25, 0.25, 0]]


def test_product_with_zeros(device):
    ids = [0, 0, 0, 1, 1, 1]
    (got,) = gradients(device, lambda x: jo.segment_prod(x, ids), [0.0, 3, 2, 0, 0, 2])
    assert got.tolist() == [6, 0, 0, 0, 0, 0]


def test_second_derivatives_of_products_with_zeros():
    ids, x = np.repeat(np.arange(3), 3), np.array([0.0, 3, 2, 0, 0, 2, 0, 0, 0])
    jo.check_grads(lambda x: jo.segment_prod(x, ids), [x], order=2)
    jo.check_grads(lambda t, x: jo.scatter_mul(t, ids, x), [np.array([0.0, 2, 3]), x], order=2)


@pytest.mark.parametrize("bad", [0.0, np.nan, np.inf])
def test_dropped_items_get_no_gradient(bad):
    ids, x = [0, 0, -1], np.array([1.5, 2.0, bad])
    functions = [
        *(
            lambda x, name=name: getattr(jo, f"scatter_{name}")([1.0], ids, x, mode="drop")
            for name in reference.SCATTERS
        ),
        *(
            lambda x, name=name: getattr(jo, f"segment_{name}")(x, ids, 1, mode="drop")
            for name in reference.SEGMENTS
            if "arg" not in name
        ),
    ]
    for function in functions:
        got = jo.grad(lambda x, function=function: (function(x) ** 2).sum())(x)
        assert np.isfinite(got).all() and got[2] == 0


def test_masked_items_do_not_poison_gradients(device):
    x, ids = [-np.inf, 1.0, -np.inf], [0, 0, 1]
    assert gradients(device, lambda x: jo.segment_logsumexp(x, ids), x)[0].tolist() == [0, 1, 0]
    assert gradients(device, lambda x: jo.segment_softmax(x, ids), x)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("name", reference.SCATTERS)
def test_broadcast_updates_at_coordinates(name, rng):
    def function(target, updates):
        return getattr(jo, f"scatter_{name}")(target, ([0, 1, 0], [2, 2, 2]), updates, axis=1)

    target, updates = rng.uniform(1, 2, (2, 2, 3, 2)), rng.uniform(1, 2, (3, 1))
    jo.check_grads(function, [target, updates], order=2)
    jo.check_grads(lambda u: function(target, u), [np.array(1.5)], order=2)


def test_half_precision_gradients_are_summed_wider():
    x = np.ones(2, np.float16)
    for function in (lambda x: jo.gather(x, [0] * 3000), lambda x: x[[0] * 3000]):
        got = jo.vjp(function, x)[1](np.ones(3000, np.float16))[0]
        assert got.dtype == np.float16 and got.tolist() == [3000, 0]


MASK = np.arange(12).reshape(3, 4) % 3 == 0
KEYS = [
    np.s_[[2, -1, 0, 2],],
    np.s_[:, [[0, -4], [1, 1]]],
    np.s_[[0, 0], [-1, 3], ...],
    np.s_[..., [1, 1, 0]],
    np.s_[[0, 0], :, [1, 1]],
    np.s_[1, ::-2, [1, -1]],
    np.s_[None, [1, 1], 1:3],
    np.s_[np.array(1), np.array(2), np.array(-1)],
    np.s_[np.array(1), 2, 0],
    np.s_[MASK,],
    np.s_[:, MASK[0], [1]],
    np.s_[[],],
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_indexing_a_variable(device, key, rng):
    x = rng.normal(size=(3, 4, 2))
    g, want = np.asarray(rng.normal(size=x[key].shape)), np.zeros_like(x)
    np.add.at(want, key, g)
    _, pullback = jo.vjp(lambda x: x[device.put(key)], device.put(x))
    np.testing.assert_allclose(device.get(pullback(device.put(g)))[0], want)


def test_indexing_to_third_order(rng):
    jo.check_grads(lambda x: x[[0, 0, -1]] ** 3 * x[::2, [1, 1]].sum(), [rng.random((3, 2))], 3)
