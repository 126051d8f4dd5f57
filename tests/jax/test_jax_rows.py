"""Each row of the table under each of JAX's transforms, on inputs that were not traced."""

import numpy as np
import pytest

import jitops as jo
from jitops._core import tree
from tests.support.transforms import (
    assert_same,
    energy,
    inputs,
    like,
    of_arrays,
    positions,
    smooth_rows,
    traced_rows,
)
from tests.test_cases import arrays_in, assert_matches

jax = pytest.importorskip("jax")
REFUSAL = "under JAX's transforms: the size of its result depends on the data; "


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)], autouse=True)
def place(request):
    if request.param == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    with jax.default_device(jax.devices(request.param)[0]):
        yield


def is_refused(case, function, arrays):
    try:
        jax.eval_shape(function, *arrays)
    except TypeError as error:
        assert case.waits and REFUSAL in str(error), error
        return True
    return False


@traced_rows
def test_jit_vmap_and_scan(case):
    args = inputs(case, 0)
    function, batch = of_arrays(case, args), [args, like(args, case, 1)]
    if is_refused(case, function, arrays_in(args)):
        return

    @jax.jit
    def transformed(*stacked):
        scanned = jax.lax.scan(lambda _, row: (None, function(*row)), None, stacked)[1]
        return function(*[x[1] for x in stacked]), jax.vmap(function)(*stacked), scanned

    stacked = [np.stack(pair) for pair in zip(*map(arrays_in, batch), strict=True)]
    transformed(*[x[::-1] for x in stacked])
    single, *batches = transformed(*stacked)
    assert_matches(case, single, batch[1], "float32", check_dtype=False)
    for result in batches:
        for k, each in enumerate(batch):
            one = tree.map_leaves(lambda y, k=k: np.asarray(y)[k], result)
            assert_matches(case, one, each, "float32", check_dtype=False)


@smooth_rows
def test_gradients(case):
    args = inputs(case, 0, "float64")
    function, varied, arrays = of_arrays(case, args), positions(case, args), arrays_in(args)

    def derivatives(grad, where):
        def total(point):
            given = dict(enumerate(arrays)) | dict(zip(varied, point, strict=True))
            return energy(function(*given.values()), where)

        return lambda point: (
            grad(total)(point),
            grad(lambda p: energy(grad(total)(p), where))(point),
        )

    point = [arrays[k] for k in varied]
    with jax.enable_x64(True):
        if not is_refused(case, function, arrays):
            got = jax.jit(derivatives(jax.grad, jax.numpy.where))(point)
            assert_same(got, derivatives(jo.grad, np.where)(point), 1e-8)
