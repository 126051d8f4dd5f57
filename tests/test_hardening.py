"""Every row of the table of cases, with its arguments bent out of shape.

Each call must give the reference's answer or a clear error. Numba's bounds checks are on.
"""

import inspect
import math
import traceback

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jitops as jo
from jitops._core import tree
from tests.test_cases import arrays_in, assert_matches, in_dtype, keyed, on_arrays, rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
REFUSED = object()


def attempt(call, *args, **options):
    """The result, or REFUSED for an error that jitops raised on purpose, in its own words."""
    try:
        return call(*args, **options)
    except (TypeError, ValueError, IndexError) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        if not (last.line.startswith("raise") and last.filename.startswith(jo.__path__[0])):
            raise
        return REFUSED


def replaced(args, position, change):
    leaves = tree.leaves(args)
    target = arrays_in(args)[position]
    return tree.unflatten(args, [change(x) if x is target else x for x in leaves])


RESHAPES = [
    lambda x: x[None],
    lambda x: x[..., None],
    lambda x: x[:-1] if x.ndim else x,
    lambda x: x[..., :-1] if x.ndim else x,
    lambda x: x[:1] if x.ndim else x,
    lambda x: x[:0] if x.ndim else x,
    lambda x: x[..., :0] if x.ndim else x,
    lambda x: x.ravel()[:1].reshape(()),
    np.ravel,
    np.transpose,
]


@rows()
def test_odd_shapes(case, rng):
    args = in_dtype(case.inputs(rng), "float32")
    for reshape in RESHAPES:
        everything = on_arrays(reshape, args)
        for bent in (
            everything,
            *(replaced(args, i, reshape) for i in range(len(arrays_in(args)))),
        ):
            compare(case, bent, "float32")


def compare(case, args, dtype):
    if (got := attempt(case, *args)) is not REFUSED and case.covers(*args):
        assert_matches(case, got, args, dtype, check_dtype=False)


@rows()
def test_odd_dtypes(case, rng):
    args = in_dtype(case.inputs(rng), "float32")
    for position, x in enumerate(arrays_in(args)):
        for dtype in (np.uint8,) if x.dtype.kind == "f" else (np.uint64, np.float32):
            bent = replaced(
                args,
                position,
                lambda x, dtype=dtype: np.asarray(np.ceil(abs(x * 1.0))).astype(dtype),
            )
            got = attempt(case, *bent)
            same_values = replaced(bent, position, lambda y, x=x: y.astype(x.dtype))
            if got is not REFUSED:
                assert_close(got, case(*same_values))


@rows()
def test_true_may_be_any_byte(case, device, rng):
    """Pillow stores it as 255."""
    args = in_dtype(case.inputs(rng), "float32")
    for position, x in enumerate(arrays_in(args)):
        mask = np.asarray(x > np.median(x))
        loud = np.asarray(mask * np.uint8(255)).view(bool)
        want, got = (
            attempt(device.call, case, *replaced(args, position, lambda _, m=m: m))
            for m in (mask, loud)
        )
        assert (want is REFUSED) == (got is REFUSED)
        if want is not REFUSED:
            assert_close(got, want)


def assert_close(got, want):
    for a, b in zip(tree.leaves(got), tree.leaves(want), strict=True):
        if isinstance(b, np.ndarray) and b.dtype.kind == "f":
            scale = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4 * scale + 1e-6)
        else:
            np.testing.assert_equal(a, b)


@rows()
@settings(max_examples=6, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32))
def test_extreme_values(case, cuda, seed):
    rng = np.random.default_rng(seed)
    args = in_dtype(case.inputs(rng), "float32")

    def spoil(x):
        if x.dtype.kind == "b":
            return x
        limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
        values = [limits.min, limits.max] if limits else [np.nan, np.inf, -np.inf, 0]
        x = x.copy()
        x.flat[rng.integers(x.size, size=2)] = np.array(values, x.dtype)[rng.integers(len(values))]
        return x

    bent = replaced(args, rng.integers(len(arrays_in(args))), spoil)
    before = on_arrays(np.copy, bent)
    on_cpu, on_gpu = attempt(case, *bent), attempt(cuda.call, case, *bent)
    np.testing.assert_equal(bent, before)
    assert (on_cpu is REFUSED) == (on_gpu is REFUSED)
    if on_cpu is not REFUSED:
        assert_close(on_gpu, on_cpu)
        if case.covers(*bent):
            compare_where_defined(case, on_cpu, bent)


def compare_where_defined(case, got, args):
    """Where the reference gives NaN, an op may have a convention, which its own tests hold."""
    want = keyed(case.reference(*in_dtype(args, np.float64), **case.options))
    for key, actual in keyed(got).items():
        if isinstance(actual, np.ndarray) and actual.dtype.kind == "f":
            expected = np.where(np.isnan(want[key]), actual, want[key]).astype(actual.dtype)
            assert_close(actual, expected)
        else:
            np.testing.assert_equal(actual, want[key])


JUNK = [None, "junk", -7, 2**70, math.nan, 0.5, [[]], object]


@rows(lambda case: case.call is None)
def test_junk_options(case, rng):
    args = in_dtype(case.inputs(rng), "float32")
    bound = inspect.signature(case.function).bind(*args, **case.options)
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        for junk in JUNK:
            before = on_arrays(np.copy, args)
            result = attempt(case.function, **{**bound.arguments, name: junk})
            if junk == "junk" or junk is object:
                assert result is REFUSED, f"{name}={junk!r} was accepted in place of {value!r}"
            if result is REFUSED:
                np.testing.assert_equal(args, before)
