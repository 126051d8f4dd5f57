"""The loop templates, the warp and block rules, and the scalar rules on both devices."""

import numpy as np
import pytest

from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import BLOCK, WARP, cuda_kernel
from jitops._core.loops.elementwise import map_rule, sum_rule
from jitops._core.rules import scalar
from jitops._core.rules.warp import team_reducer, thread_index, warp_prefix_sum
from tests.support import gpu

pytestmark = pytest.mark.compiled

warp_sum, block_sum = team_reducer(scalar.plus, within_warp=True), team_reducer(scalar.plus)


@cuda_kernel
def sums(x, by_warp, by_block, running):
    i = thread_index()
    by_warp[i] = warp_sum(x[i], WARP)
    by_block[i] = block_sum(x[i], BLOCK)
    running[i] = warp_prefix_sum(x[i])


def test_warp_and_block_sums(cuda, rng):
    x = rng.integers(-9, 9, 2 * BLOCK)
    outs = [cuda.xp.empty(x.size, np.int64) for _ in range(3)]
    sums.launch(2, BLOCK, cuda.put(x), *outs)
    by_warp, by_block, running = cuda.get(outs)
    np.testing.assert_array_equal(by_warp, x.reshape(-1, WARP).sum(1).repeat(WARP))
    np.testing.assert_array_equal(by_block, x.reshape(-1, BLOCK).sum(1).repeat(BLOCK))
    np.testing.assert_array_equal(running, x.reshape(-1, WARP).cumsum(1).ravel())


@rule
def product_minus(a, b, c):
    return scalar.rounded_product(a, b) - c


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounded_product_is_not_fused(device, dtype, rng):
    a, b = rng.random((2, 64)).astype(dtype)
    assert not device.call(map_rule, product_minus, a.shape, dtype, a, b, a * b).any()
    if device.is_cuda and gpu.MODE != "python":
        assert "fma." not in gpu.ptx_of("loop")


@pytest.mark.parametrize("name", ["exp", "log", "log1p"])
def test_float32_series_are_within_two_ulp(name, rng):
    x = np.concatenate(
        [
            rng.integers(0, 2**32, 500_000).astype(np.uint32).view(np.float32),
            rng.uniform(-110, 95, 200_000).astype(np.float32),
            rng.uniform(-1, 2, 200_000).astype(np.float32),
            np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 88.72, 88.73]),
        ]
    )
    got = map_rule(getattr(scalar, name), x.shape, np.float32, x)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.float64))
        want = exact.astype(np.float32)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(want[finite]))).max() <= 2.5


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh"])
def test_scalar_functions(device, name):
    x = np.float32([0.5, 2, 7])
    got = device.call(map_rule, getattr(scalar, name), x.shape, np.float32, x)
    np.testing.assert_allclose(got, getattr(np, name)(x), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_bit_counts(device, dtype):
    x = np.array([1, 12, np.iinfo(dtype).max, 2**31], dtype)
    assert device.call(map_rule, scalar.popcount, x.shape, int, x).tolist() == [
        1,
        2,
        8 * x.itemsize,
        1,
    ]
    assert device.call(map_rule, scalar.lowest_bit, x.shape, int, x).tolist() == [0, 2, 0, 31]


@rule
def affine(a, b, c):
    return a * b + c


@pytest.mark.parametrize(
    "shapes",
    [
        [(), ()],
        [(5,), ()],
        [(3, 4), (4,)],
        [(3, 1), (1, 4)],
        [(2, 3, 4), (2, 1, 4)],
        [(0, 3), (3,)],
        [(601, 3), (3,)],
        [(601, 3), (601, 1)],
        [(201, 3, 2), (3, 1)],
        [(21, 30, 2), (30, 1)],
        [(2, 11, 30, 2), (2, 1, 30, 1)],
        [(601, 1), (2,)],
    ],
)
def test_loops_broadcast(device, shapes, rng):
    a, b = (np.asarray(rng.random(shape)) for shape in shapes)
    want = a * b + 2.0
    for order in "CF":
        args = affine, want.shape, np.float64, a.copy(order), b.copy(order), 2.0
        np.testing.assert_allclose(device.call(map_rule, *args), want)
        np.testing.assert_allclose(device.call(sum_rule, *args), want.sum())
