"""Ordinary NumPy code on Variables: values equal NumPy's, gradients equal finite differences."""

import numpy as np
import pytest

import jitops as jo

UNARY = """positive negative abs reciprocal square sqrt exp exp2 expm1 log log2 log10 log1p sin cos
tan arctan sinh cosh tanh sum mean max min var std cumsum ravel transpose flip copy""".split()
BINARY = """add subtract multiply divide remainder power maximum minimum logaddexp hypot arctan2
outer""".split()

FUNCTIONS = {
    **{name: lambda a, b, name=name: getattr(np, name)(a) for name in UNARY},
    **{name: getattr(np, name) for name in BINARY},
    "operators": lambda a, b: (2 - a) * -b / (1 + abs(a)) + 3 / b - a**2 + 2**b + a**0 + a % 0.3,
    "clip": lambda a, b: np.clip(a, 0.4, b) + a.clip(max=0.5),
    "where": lambda a, b: np.where(a > 0.5, a, b) + np.where(b < a, 1.0, a),
    "reductions": lambda a, b: a.sum(0) * a.mean((0, 1)) + a.max(-1, keepdims=True) - a.min(0),
    "var_options": lambda a, b: np.var(a, axis=1, ddof=1, keepdims=True) + np.linalg.norm(b),
    "cumsum_axis": lambda a, b: np.cumsum(a, axis=1),
    "matrix_vector": lambda a, b: a @ b,
    "vector_matrix": lambda a, b: b @ a.swapaxes(1, 2),
    "vector_vector": lambda a, b: np.dot(b, b),
    "batched_matmul": lambda a, b: a @ a[0].T + a[:1] @ np.moveaxis(a, 1, -1),
    "reshape": lambda a, b: a.reshape(4, -1).T + np.expand_dims(b, 0) + a[:1, :1].squeeze(),
    "slices": lambda a, b: a[1, ::-1, None, 1:3] * b[0] + a[..., -1].sum(),
    "concatenate": lambda a, b: np.concatenate([a[0], b[None], a[1]], axis=-2),
    "stack": lambda a, b: np.stack([b, a[0, 0], b * b], axis=1),
    "split": lambda a, b: np.split(a, 2, axis=2)[1] * np.split(a, [1, 3], -1)[1],
    "rows": lambda a, b: sum(row * row for row in a),
    "repeat": lambda a, b: np.repeat(a, 2, axis=1) * np.tile(b, (6, 1)),
    "pad": lambda a, b: np.pad(a, ((0, 0), (1, 2), (0, 1))),
    "broadcast_to": lambda a, b: np.broadcast_to(b, (3, 4)) * a,
    "astype": lambda a, b: a.astype(np.float64) * (a * 3).astype(int),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_rule(function, device, rng):
    args = rng.uniform(0.2, 0.9, (2, 3, 4)), rng.uniform(0.5, 1.0, 4)
    got = function(*map(jo.Variable, device.put(args)))
    np.testing.assert_allclose(device.get(got), function(*args), rtol=1e-12)
    jo.check_grads(function, device.put(args), order=3 if device.name == "cpu" else 2)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_gradients_keep_their_arguments_dtypes(function, rng):
    a, b = rng.uniform(0.2, 0.9, (2, 3, 4)).astype(np.float32), rng.uniform(0.5, 1.0, 4)
    da, db = jo.grad(lambda a, b: function(a, b).sum(), (0, 1))(a, b)
    assert (da.dtype, da.shape, db.dtype, db.shape) == (a.dtype, a.shape, b.dtype, b.shape)


def test_ties_share_and_bounds_keep_the_gradient():
    x = np.array([1.0, 3.0, 3.0])
    assert jo.grad(np.max)(x).tolist() == [0, 0.5, 0.5]
    assert jo.grad(lambda x: np.maximum(x, 1).sum())(x).tolist() == [0.5, 1, 1]
    assert jo.grad(lambda x: np.clip(x, 1, 2).sum())(x).tolist() == [1, 0, 0]


def test_powers_at_zero():
    assert jo.grad(lambda x: (x ** np.arange(3)).sum())(0.0) == 1
    assert jo.grad(lambda p: 0.0**p)(2.0) == 0


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (np.arcsinh, "numpy.arcsinh"),
        (np.sort, "numpy.sort"),
        (np.fft.fft, "fft"),
        (np.asarray, "np.asarray"),
        (np.add.accumulate, "numpy.add.accumulate"),
        (lambda x: np.add(x, 1, out=np.empty(3)), "numpy.add with out="),
        (lambda x: np.sum(x, where=x > 0), "numpy.sum with where="),
        (lambda x: float(x[0]), "float"),
    ],
)
def test_a_function_without_a_rule_names_itself(function, name):
    with pytest.raises(TypeError, match=name):
        jo.grad(lambda x: function(x).sum())(np.ones(3))
