"""What the rows of the table do not show of JAX's transforms."""

import operator

import numpy as np
import pytest

import jitops as jo
from jitops.compat import tf
from tests.compat.test_tf import RECORDED, revive
from tests.support.transforms import assert_same, with_arrays
from tests.test_cases import arrays_in

jax = pytest.importorskip("jax")
jnp = jax.numpy


def test_errors_surface():
    gather = jax.jit(jo.gather)
    assert gather(jnp.arange(3.0), jnp.array([2])) == 2
    with pytest.raises(Exception, match=r"IndexError: indices.* must be in \[0, 3\)"):
        gather(jnp.arange(3.0), jnp.array([3])).block_until_ready()
    with pytest.raises(Exception, match="the result must fit JAX's int32"):
        jax.jit(lambda x: jo.segment_sum(x, 0 * x, 1))(jnp.array([2**30] * 3)).block_until_ready()
    with pytest.raises(ValueError, match="an argument must fit JAX's int32"):
        jax.jit(lambda x: jo.gather(x, np.array([2**32])))(jnp.ones(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jo.nms(x, x[:, 0], 0.5), "nms cannot run under JAX.*use multiclass_nms"),
        (lambda x: jo.segment_sum(x, jnp.arange(3)), "segment_sum cannot.*give num_segments"),
        (lambda x: jo.region_stats(x.astype(int)), "region_stats cannot.*give index"),
        (lambda x: jo.nn.dropout(x), "dropout cannot.*rng must be a JAX key"),
        (lambda x: jo.scatter_add(x, 0, 1, inplace=True), "scatter_add cannot.*target cannot be"),
        (lambda x: jo.RunningMoments().update(x), "x must be a concrete array"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(TypeError, match=message):
        jax.jit(call)(jnp.ones((3, 4)))


def test_derivatives_of_every_mode(rng):
    x, weight = rng.normal(size=(2, 3, 4)).astype("f4"), rng.normal(size=4).astype("f4")

    def ours(x, w):
        return jo.logsumexp(jo.layer_norm(x, w), None)

    def theirs(x, w):
        return jax.nn.logsumexp(jax.nn.standardize(x, epsilon=1e-5) * w)

    for transform in (
        jax.grad,
        jax.hessian,
        lambda f: jax.jit(jax.vmap(jax.grad(f, 1), (1, None))),
        lambda f: jax.grad(
            lambda x, w: jax.vmap(jax.checkpoint(f), (0, None))(x, w).prod(), (0, 1)
        ),
        lambda f: jax.grad(lambda x, w: jax.lax.scan(lambda w, x: (w * f(x, w), 0), w, x)[0].sum()),
        lambda f: (
            lambda x, w: jax.linear_transpose(
                jax.vmap(jax.linearize(lambda w: f(x, w), w)[1]), x[0]
            )(w[:3])
        ),
    ):
        assert_same(transform(ours)(x, weight), transform(theirs)(x, weight), 1e-3)


def test_keys_give_draws():
    keys, x = jax.random.split(jax.random.key(0)), jnp.ones(200)
    draw = jax.jit(
        jax.vmap(jax.value_and_grad(lambda x, key: jo.nn.dropout(x, rng=key).sum()), (None, 0))
    )
    totals, masks = draw(x, keys)
    assert (masks.sum(1) == totals).all() and (masks[0] != masks[1]).any()
    assert (draw(x, keys)[1] == masks).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype):
    x = jnp.arange(6, dtype=dtype)
    mean, var = jax.jit(jo.moments)(x)
    slope = jax.jit(jax.grad(lambda x: jo.moments(x)[1]))(x)
    assert (mean.dtype, var.dtype, slope.dtype) == (dtype, "float32", dtype)
    np.testing.assert_allclose(slope.astype("f4"), (np.arange(6) - 2.5) / 3, 1e-2)


def test_users_ops():
    cube = jo.elementwise(lambda x: x**3, derivative=lambda x: 3 * x * x)
    total = jo.primitive(lambda x, *, axis: x.sum(axis))
    total.defvjp(lambda g, out, x, axis: np.zeros_like(x) + g)
    total.defshape(lambda x, axis: (x.shape[1:], x.dtype))
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: total(cube(x), axis=0))))
    assert slopes(jnp.array([[1.0, 2], [3, 4]])).tolist() == [[3, 12], [27, 48]]


def test_tensorflows_names_declare_what_tensorflow_gave():
    checked = 0
    for call in RECORDED:
        if call.get("raises") or "steps" in call or "v1.scatter" in call["fn"]:
            continue
        function = operator.attrgetter(call["fn"])(tf)
        args, options = revive(call["args"]), {k: revive(x) for k, x in call["kwargs"].items()}
        want = jax.tree.leaves(revive(call["expected"]))
        with jax.enable_x64(True):
            try:
                got = jax.eval_shape(
                    lambda *x: function(*with_arrays(args, x), **options),  # noqa: B023
                    *arrays_in(args),
                )
            except TypeError as error:
                assert "depends on the data" in str(error), call["fn"]
                continue
        assert [(y.shape, y.dtype) for y in jax.tree.leaves(got)] == [
            (y.shape, y.dtype) for y in want
        ], call["fn"]
        checked += 1
    assert checked > 200
