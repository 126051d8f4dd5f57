import math
import pickle
import types

import numba
import numpy as np
import pytest

import jitops as jo
from tests.support import run_python


@jo.elementwise(derivative=lambda x: 1 / (1 + math.exp(-x)))
def softplus(x):
    return max(x, 0) + math.log1p(math.exp(-abs(x)))


@jo.elementwise(derivative=lambda x, y=2.0: (2 * x * y, x * x))
def weighted_square(x, y=2.0):
    return x * x * y


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_values_keep_their_dtype(device, dtype):
    x = np.linspace(-20, 20, 12, dtype=dtype).reshape(3, 4)
    got = device.call(softplus, x)
    assert got.dtype == dtype
    np.testing.assert_allclose(
        got, np.logaddexp(0, x.astype(float)), rtol=4 * np.finfo(dtype).eps, atol=1e-7
    )


def test_broadcasting_defaults_and_keywords(device):
    x, y = np.float32([[1], [2]]), np.float32([1, 10])
    assert device.call(weighted_square, x, y=y).tolist() == [[1, 10], [4, 40]]
    assert device.call(weighted_square, x).dtype == np.float32
    assert device.call(weighted_square, x.astype(np.float16), y).dtype == np.float32
    assert device.call(weighted_square, x[:0], y).shape == (0, 2)
    with pytest.raises(ValueError, match=r"x of shape \(3,\), y of shape \(2,\)"):
        weighted_square(np.ones(3), y)


def test_integers():
    assert weighted_square(np.array([2**40]), 1.0) == 2.0**80
    assert jo.elementwise(lambda n: n & 6)(np.array([7], np.int32)).dtype.kind == "i"
    assert jo.elementwise(lambda x: x > 0)([1.0, -1.0]).tolist() == [True, False]


def test_closed_over_arrays_are_constants(device):
    table = np.array([1.5, 2.5])
    lookup = jo.elementwise(lambda i: table[i])
    assert device.call(lookup, np.array([1, 0])).tolist() == [2.5, 1.5]
    table[:] = 0
    assert device.call(lookup, np.array([1], np.int32)) == 2.5
    assert jo.elementwise(lambda i: table[i])(np.array([1])) == 0


@pytest.mark.slow
def test_an_index_past_a_closed_over_array_is_an_error():
    program = """
        import numpy as np, pytest, jitops as jo
        table = np.array([1.5, 2.5])
        print(pytest.raises(IndexError, jo.elementwise(lambda i: table[i]), [10**9]).typename)
    """
    assert run_python(program, NUMBA_BOUNDSCHECK=None) == "IndexError"


def test_module_attributes_are_constants_too():
    settings = types.ModuleType("settings")
    settings.scale = 2
    scaled = jo.elementwise(lambda x: x * settings.scale)
    assert scaled(np.ones(1)) == 2
    settings.scale = 3
    assert scaled(np.ones(1, np.float32)) == 2
    assert jo.elementwise(lambda x: x * settings.scale)(np.ones(1)) == 3


def test_calls_to_other_functions(device):
    def plain(x):
        return x + 1

    jitted = numba.njit(lambda x: 2 * x)

    @jo.elementwise
    def mixed(x):
        return plain(x) + jitted(x) + softplus(x) + jo.rules.polynomial_decay(5, 1.0, 10)

    np.testing.assert_allclose(
        device.call(mixed, np.array([0.0, 1.0])), [1.5 + math.log(2), 4.5 + math.log1p(math.e)]
    )


def test_derivatives_of_any_order(device, rng):
    jo.check_grads(softplus, device.put((rng.normal(size=4),)), order=3)
    jo.check_grads(weighted_square, device.put((rng.normal(size=(2, 1)), rng.normal(size=3))))


def test_derivatives_with_branches():
    def slope(x):
        return 2 * x if x > 0 else 0.0

    def ramp(x):
        return x * x if x > 0 else 0.0

    x = np.array([-1.0, 2.0])
    once = jo.elementwise(ramp, derivative=slope)
    assert jo.grad(lambda x: once(x).sum())(x).tolist() == [0, 4]
    with pytest.raises(TypeError, match="slope cannot be differentiated again"):
        jo.check_grads(once, (x,))
    twice = jo.elementwise(
        ramp, derivative=jo.elementwise(slope, derivative=lambda x: 2.0 * (x > 0))
    )
    jo.check_grads(twice, (x,))
    with pytest.raises(TypeError, match="ramp has no gradient rule"):
        jo.grad(jo.elementwise(ramp))(1.0)


def test_it_pickles_by_name():
    assert pickle.loads(pickle.dumps(softplus)) is softplus


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: open(x), "Numba cannot compile <lambda>.float64.*open"),
        (lambda x: x & 1, "Numba cannot compile.*and_"),
        (lambda x: (x, x), "must return one real number"),
        (lambda *x: 1, "plain positional parameters"),
        (np.sin, "must be a Python function"),
    ],
)
def test_bad_functions_get_one_line(function, message):
    with pytest.raises(TypeError, match=message) as caught:
        jo.elementwise(function)(np.ones(2))
    assert "\n" not in str(caught.value)
