import numpy as np
import pytest

import jitops as jo


def scaler(*rules):
    @jo.primitive
    def scale(x, factor, *, power=1):
        return x * factor**power

    if rules:
        scale.defvjp(*rules)
    return scale


def test_options_and_arguments_without_a_gradient():
    scale = scaler(lambda g, out, x, factor, power=1: scale(g, factor, power=power), None)
    dx, dfactor = jo.grad(lambda x, k: scale(x, k, power=2), (0, 1))(1.0, 3.0)
    assert (dx, dfactor) == (9, 0)
    assert scale([1, 2], 2).tolist() == [2, 4]


def test_a_tuple_of_results_and_a_cuda_variant(device):
    @jo.primitive
    def parts(x):
        assert isinstance(x, np.ndarray)
        return np.sin(x), np.cos(x), np.argsort(x)

    @parts.defcuda
    def _(x):
        assert isinstance(x, device.xp.ndarray) and device.name == "cuda"
        return device.xp.sin(x), device.xp.cos(x), device.xp.argsort(x)

    parts.defvjp(lambda g, out, x: g[0] * out[1] - g[1] * out[0])
    x = device.put(np.array([0.3, 0.1]))
    jo.check_grads(parts, (x,), order=3)
    got = device.get(jo.grad(lambda x: parts(x)[1].sum())(x))
    np.testing.assert_allclose(got, -np.sin([0.3, 0.1]))


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda g, *_: g.astype(np.float32), TypeError, "dtype float64, got dtype float32"),
        (lambda g, *_: g[:1], ValueError, r"shape \(2,\), got shape \(1,\)"),
        (lambda g, *_: g.tolist(), TypeError, "an array on cpu, got list"),
        (lambda g, *_: None, TypeError, "an array on cpu, got NoneType"),
        (lambda g, *_: jo.to_device(g, "cuda"), TypeError, "on cpu, got an array on cuda:0"),
    ],
)
def test_a_wrong_gradient_names_the_op_the_argument_and_the_line(rule, error, message, cuda):
    x = jo.Variable(np.ones(2))
    y = scaler(rule)(x, 2.0)  # the forward call
    with pytest.raises(error, match=message) as caught:
        y.sum().backward()
    for part in ("scale for argument 0 (x)", __file__, "# the forward call"):
        assert part in str(caught.value)
    assert x.grad is None


def test_a_missing_rule_is_never_silent():
    with pytest.raises(TypeError, match=r"scale has no gradient rule for argument 0 \(x\)"):
        jo.grad(scaler())(1.0, 2.0)
    with pytest.raises(TypeError, match=r"no gradient rule for argument 1 \(factor\)"):
        jo.grad(scaler(lambda g, *_: g), 1)(1.0, 2.0)
    with pytest.raises(TypeError, match="by position, got factor="):
        jo.grad(lambda k: scaler()(k, factor=k))(2.0)


def test_check_grads_finds_a_wrong_order():
    square = jo.primitive(np.square)
    square.defvjp(lambda g, out, x: 2 * g * jo.stop_gradient(x))
    jo.check_grads(square, (np.arange(3.0),), order=1)
    with pytest.raises(AssertionError, match=r"order 2 with respect to args\[0\]"):
        jo.check_grads(square, (np.arange(3.0),))
    square.defvjp(lambda g, out, x: 2.01 * g * x)
    with pytest.raises(AssertionError, match=r"order 1 with respect to args\[0\]\['w'\]"):
        jo.check_grads(lambda p: square(p["w"]), ({"w": np.arange(3.0)},))
