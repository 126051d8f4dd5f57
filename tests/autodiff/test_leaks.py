"""Gradients that could be lost on the way: to a number, a container, a thread or a dtype."""

import collections
import dataclasses
import math
import operator
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitops as jo
from jitops._core.loops import sums


@pytest.mark.parametrize("name", "iadd isub imul itruediv ifloordiv imod ipow imatmul".split())
def test_augmented_assignment_to_a_parameter_warns(name):
    w, update = jo.nn.Parameter(np.array([1.0, 2.0])), getattr(operator, name)
    other = np.full((2, 2) if name == "imatmul" else 2, 3.0)
    with pytest.warns(UserWarning, match=r"p\.array \S+= ") as caught:
        new = update(w, other)
        with jo.no_grad():
            update(w, other)
    assert [each.filename for each in caught] == [__file__] * 2
    assert w.array.tolist() == [1, 2]
    np.testing.assert_array_equal(jo.stop_gradient(new), update(w.array.copy(), other))
    with warnings.catch_warnings(action="error"):
        update(w * 1, other)
        jo.grad(lambda x: (update(x, other) + update(w, other)).sum())(w.array)


def test_conversion_to_a_number_warns():
    x, array = jo.Variable(np.array(1.0)), np.zeros(1)
    for convert in (float, complex, math.exp, lambda x: array.__setitem__(0, x)):
        with pytest.warns(UserWarning, match=r"\.item\(\)"):
            convert(x)
    assert array[0] == 1
    with warnings.catch_warnings(action="error"):
        assert x.item() == float(jo.Variable(np.array(1))) == float(f"{x:.1f}") == 1
        with jo.no_grad():
            assert float(x) == 1
    with pytest.raises(TypeError, match=r"\.item\(\)"):
        jo.grad(math.exp)(1.0)


def test_an_option_takes_no_gradient():
    with pytest.raises(TypeError, match="would drop the gradient"):
        jo.grad(lambda delta: jo.losses.huber([3.0], [0.0], delta=delta))(1.0)
    with pytest.warns(UserWarning, match="drops its gradient"):
        jo.segment_sum([1.0], [1], fill_value=jo.Variable(np.array(2.0)))


@pytest.mark.parametrize("route", ["dual", "torch.func.jvp", "jax.jvp", "jax.grad"])
@pytest.mark.parametrize("name", ["delta", "eps", "fill_value"])
def test_an_option_takes_no_tangent(route, name):
    library = pytest.importorskip("jax" if "jax" in route else "torch")
    array = library.numpy.array if "jax" in route else library.tensor
    x, one = array([3.0, 1.0]), array(1.0)

    def f(option):
        if name == "fill_value":
            return jo.segment_sum(x, array([0, 2]), 3, fill_value=option).sum()
        return (
            jo.layer_norm(x, eps=option)[0]
            if name == "eps"
            else jo.losses.huber(x, x * 0, delta=option)
        )

    with pytest.raises(TypeError, match=name):
        if route == "dual":
            with library.autograd.forward_ad.dual_level():
                f(library.autograd.forward_ad.make_dual(one, one))
        elif route == "jax.grad":
            library.grad(f)(one)
        else:
            getattr(library, "func", library).jvp(f, (one,), (one,))


@dataclasses.dataclass(frozen=True, slots=True)
class Model:
    w: np.ndarray
    name: str = "model"
    activation: object = np.tanh


def test_a_dataclass(device):
    model = jo.to_device(Model(np.array([1.0, 2.0])), device.name)
    gradient, aux = jo.grad(lambda p: ((p.w**2).sum(), Model(p.w * 3)), has_aux=True)(model)
    assert device.get(gradient).w.tolist() == [2, 4]
    assert gradient.name is gradient.activation is None
    assert type(aux.w) is type(model.w)
    assert jo.grad(lambda p: (jo.stop_gradient(p).w * p.w).sum())(model).w.tolist() == [1, 2]
    jo.optim.SGD(model, 0.25).step(gradient)
    assert model.w.tolist() == [0.5, 1]


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda w: types.SimpleNamespace(w=w), lambda p: p.w),
        (lambda w: collections.UserDict(w=w), lambda p: p["w"]),
        (lambda w: types.MappingProxyType({"w": w}), lambda p: p["w"]),
        (lambda w: collections.deque([w]), lambda p: p[0]),
    ],
)
def test_other_containers(make, read):
    given = make(np.array([1.0, 2.0]))
    gradient = jo.grad(lambda p: (read(p) ** 2).sum())(given)
    assert type(gradient) is type(given)
    assert (read(gradient).tolist(), read(given).tolist()) == ([2, 4], [1, 2])


class Plain:
    def __init__(self, held):
        self.held = held


@pytest.mark.parametrize(
    "hiding", [Plain(np.ones(2)), Plain([Plain(np.ones(2))]), {1.0}, jo.nn.Linear(None, 1)]
)
def test_an_unknown_container_is_refused(hiding):
    with pytest.raises(TypeError, match=r"args\[0\]\['p'\] must be .* would get no gradient"):
        jo.grad(lambda p: 0.0)({"p": hiding})


def test_settings_get_none():
    settings = [
        Plain(0.5),
        "relu",
        abs,
        np.random.default_rng(0),
        jo.schedules.cosine_decay(1.0, 9),
    ]
    assert jo.grad(lambda p: p[0] * 2)([1.0, *settings]) == [2, *[None] * len(settings)]


def test_backward_from_threads():
    w = jo.Variable(np.zeros(100_000))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: w.sum().backward(), range(800)))
    assert (w.grad == 800).all()


def test_pandas_on_the_left():
    pandas = pytest.importorskip("pandas")
    w = jo.Variable(np.array([3.0, 4.0]))
    (pandas.Series([1.0, 2.0]) * w + (pandas.DataFrame([[1.0, 1.0]]) - w)).sum().backward()
    assert w.grad.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("rows", "dtype", "reduce", "want"),
    [(5000, np.float16, np.sum, 5000), (3_000_000, np.float32, np.mean, 0.5)],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_broadcast_gradient_is_summed_widely(rows, dtype, reduce, want, weighted):
    zeros = np.zeros((rows, 2), dtype)
    gradient = jo.grad(lambda b: reduce((zeros + b) * 1 if weighted else zeros + b))(zeros[0])
    np.testing.assert_allclose(gradient, np.full(2, want, dtype), 2e-7, strict=True)


@pytest.mark.parametrize("axis", [0, 1, (0, 2), None])
def test_sums_of_any_layout(device, axis, rng, monkeypatch):
    monkeypatch.setattr(sums, "FEW", 8)
    x = rng.normal(size=(40, 3, 5)).astype(np.float32)
    for view in (lambda x: x, lambda x: x.T, lambda x: np.broadcast_to(x[:, :1], (40, 6, 5))):
        for reduce in (np.sum, np.mean, np.var):
            got = device.get(reduce(jo.Variable(view(device.put(x))), axis))
            want = reduce(view(x).astype(float), axis).astype(np.float32)
            np.testing.assert_allclose(got, want, 1e-5, 1e-6, strict=True)


def test_long_sums_in_half_precision():
    ones = np.ones((5000, 2), np.float16)
    for total in (lambda x: x.sum(0), lambda x: x.cumsum(0)[-1], lambda x: x.mean(0) * 5000):
        assert total(jo.Variable(ones)).array.tolist() == [5000, 5000]
    assert jo.grad(lambda x: x.cumsum(0).sum())(ones)[0].tolist() == [5000, 5000]
    assert jo.grad(lambda x: x[np.zeros(5000, int)].sum())(ones[0]).tolist() == [5000, 0]
    uses = jo.grad(lambda x: np.stack([-x for _ in range(3000)]).sum())(ones[0])
    np.testing.assert_array_equal(uses, np.float16([-3000, -3000]), strict=True)
    ties = jo.grad(lambda x: x.max() * 1000)(np.ones(100_000, np.float16))
    np.testing.assert_allclose(ties, 0.01, 1e-3)


def test_squares_in_half_precision(device):
    x = device.put(np.full(4, 200, np.float16))
    value, gradient = device.get(jo.value_and_grad(np.linalg.norm)(x))
    assert (value.dtype, value, gradient.tolist()) == (np.float16, 400, [0.5] * 4)
    assert device.get(jo.grad(lambda y: np.arctan2(y, x).sum())(x)) == pytest.approx(1 / 400, 1e-3)
    signs = np.resize(np.float16([0.1, -0.1]), 100_000)
    assert np.var(jo.Variable(signs)).item() == pytest.approx(0.01, 2e-3)


@pytest.mark.parametrize(
    ("f", "x", "want"),
    [
        (np.std, [2.0, 2, 2], [0, 0, 0]),
        (np.std, [0.1, 0.1, 0.1], [0, 0, 0]),
        (np.linalg.norm, [3e30, 4e30], [0.6, 0.8]),
        (lambda x: np.arctan2(*x), [0.0, 0], [0, 0]),
        (lambda x: np.logaddexp(*x), [-1e9, -1e9], [0.5, 0.5]),
        (lambda x: jo.logcumsumexp(x).sum(), [-1e9, -1e9, -1e9], [11 / 6, 5 / 6, 1 / 3]),
        (lambda x: jo.logcumsumexp(x, reverse=True)[1], [0, -1e30, -1e30], [0, 0.5, 0.5]),
        (lambda x: jo.losses.list_mle(x, [1, 0]), [-1e9, -1e9], [-0.5, 0.5]),
        (
            lambda x: jo.losses.logistic(x, [1, 0], reduction="sum"),
            [18, -18],
            [-1.523e-8, 1.523e-8],
        ),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_singular_points_offsets_and_tails(f, x, want, dtype, device):
    np.testing.assert_allclose(device.call(jo.grad(f), np.array(x, dtype)), want, 1e-4)
