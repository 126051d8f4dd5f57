"""Awkward ways to use an op, tried on each row of the table in `tests/cases`."""

import inspect
import itertools
import re

import numpy as np
import pytest

import jitops as jo
from jitops._core import tree
from tests.test_cases import (
    arrays_in,
    assert_matches,
    has_floats,
    in_dtype,
    keyed,
    of_differentiated,
    on_arrays,
    rows,
)

LONG = 3000  # a float16 sum of ones stops at 2048


def wave(like):
    return np.cos(np.arange(like.size)).reshape(like.shape)


def weighs_rows(case):
    """Whether it takes weights, for rows and not for coordinates, models or edges."""
    given = inspect.signature(case.function).parameters.get("weights")
    return (
        given is not None
        and given.annotation == "Array"
        and not re.search("boxes|propagate", case.op)
    )


@rows(weighs_rows)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_weight_0_contributes_nothing(case, device, rng):
    parameters = inspect.signature(case.function).parameters
    required = [p for p in parameters.values() if p.default is p.empty]
    args = in_dtype(case.inputs(rng)[: len(required)], "float32")
    options = case.options | ({"axis": 0} if "axis" in parameters else {})
    ndim = 1 if case.op == "optim.sdca" else args[0].ndim
    if "reduction" in parameters:
        ndim = case.function(*args, **options | {"reduction": "none"}).ndim
        options["reduction"] = "mean"
    weights = np.float32(np.arange(len(args[0]))).reshape(-1, *[1] * (ndim - 1))

    def derivatives(args, weights, put):
        def total(*arrays):
            result = case.function(*arrays, weights=put(weights), **options)
            parts = [y for y in tree.leaves(result) if hasattr(y, "shape")]
            return sum(y.sum(keepdims=True).reshape(1) for y in parts).reshape(())

        args, directions = (
            put(args),
            put([np.flip(wave(x)) if x.dtype.kind == "f" else None for x in args]),
        )
        if not case.grad:
            return [total(*args)], []
        gradient = jo.grad(total, tuple(range(len(args))))
        second = jo.jvp(lambda *arrays: tree.leaves(gradient(*arrays))[0], args, directions)[1]
        return jo.jvp(total, args, directions), [*tree.leaves(gradient(*args)), second]

    numbers, gradients = derivatives([x[1:] for x in args], weights[1:], lambda x: x)
    for poison in (np.nan, np.inf, -np.inf, 3e38):
        poisoned = [x.copy() for x in args]
        for x in poisoned:
            if x.dtype.kind == "f":
                x[0] = poison
        got, by_row = device.get(derivatives(poisoned, weights, device.put))
        np.testing.assert_allclose(got, numbers, rtol=1e-3, atol=1e-5, err_msg=str(poison))
        for gradient, rest in zip(by_row, gradients, strict=True):
            if rest is not None:
                want = np.concatenate([np.zeros_like(rest[:1]), rest])
                np.testing.assert_allclose(gradient, want, 1e-3, 1e-5, err_msg=str(poison))


def lengthened(case, args):
    """`args` with their first axis repeated."""
    arrays = arrays_in(args)
    n = len(arrays[case.long_like])
    return on_arrays(
        lambda x: np.concatenate([x] * (LONG // n)) if x.shape[:1] == (n,) else x, args
    )


@rows(lambda case: has_floats(case) and case.long_like is not None)
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)], indirect=True
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_half_precision_over_a_long_axis(case, device, rng):
    """It loses nothing to float32, which other tests hold against the reference, but rounding."""

    def results(args):
        found = list(keyed(case(*args)).values())
        if case.grad:
            function, point = of_differentiated(case, args)
            value, pullback = jo.vjp(function, *point)
            found += pullback([np.ones_like(y) for y in jo.stop_gradient(value)])
        return arrays_in(device.get(found))

    args = device.put(lengthened(case, in_dtype(case.inputs(rng), "float16")))
    widened = tree.map_leaves(
        lambda x: x.astype(np.float32) if getattr(x, "dtype", None) == np.float16 else x, args
    )
    for got, want in zip(results(args), results(widened), strict=True):
        scale = (
            float(np.abs(want[np.isfinite(want)]).max(initial=0)) if want.dtype.kind == "f" else 0
        )
        np.testing.assert_allclose(got, want.astype(got.dtype), 2e-3, 1e-3 * scale + 1e-7)


def shuffled(x):
    """Other values, as valid as those of `x`."""
    return np.roll(x, 1, 0) * 2 if x.dtype.kind == "f" and x.ndim else np.flip(x).copy()


@rows(lambda case: case.grad)
def test_an_input_that_the_library_overwrites(case, device, rng):
    original, want = in_dtype(case.inputs(rng), "float32"), None
    for position in [None, None, *range(len(arrays_in(original)))]:  # a GPU's plan is made first
        args = device.put(on_arrays(np.copy, original))
        function, point = of_differentiated(case, args)
        point = list(map(jo.Variable, point))
        loss = sum((y * device.put(wave(y))).sum() for y in function(*point))
        if position is not None:
            target = [x for x in tree.leaves(args) if hasattr(x, "shape")][position]
            jo.state.assign_rows(target, device.put(shuffled(arrays_in(original)[position])))
        try:
            loss.backward()
        except RuntimeError as error:
            assert position is not None and "changed in place" in str(error)
            continue
        got = device.get([x.grad for x in point])
        for mine, first in zip(got, want := want or got, strict=True):
            np.testing.assert_allclose(mine, first, 1e-4, 1e-5, err_msg=str(position))


@rows(lambda case: case.grad)
def test_a_result_that_the_caller_changes(case, rng):
    function, point = of_differentiated(case, args := case.inputs(rng))
    value, pullback = jo.vjp(function, *point)
    want = pullback(seeds := list(map(wave, value)))
    for y in value:
        if not any(np.may_share_memory(x, y) for x in arrays_in(args)):
            y[...] = 7
    np.testing.assert_equal(pullback(seeds), want)


@rows(lambda case: case.grad)
def test_a_numpy_buffer_that_is_refilled_under_torch(case, rng):
    torch = pytest.importorskip("torch")
    original, gradients = case.inputs(rng), []
    for refill in (False, True):
        args = on_arrays(np.copy, original)
        function, (first, *rest) = of_differentiated(case, args)
        first = torch.tensor(first, requires_grad=True)
        results = function(first, *rest)
        for x in arrays_in(args) if refill else ():
            x[...] = shuffled(x)
        sum((y * torch.tensor(wave(y.detach().numpy()))).sum() for y in results).backward()
        gradients.append(first.grad.numpy())
    np.testing.assert_array_equal(*gradients)


def first_masked(x):
    return np.ma.masked_array(x, np.arange(x.size).reshape(x.shape) == 0)


@pytest.fixture
def wrappers():
    """Functions that wrap a masked array so that ``np.asarray`` gives its bare data."""
    masked = pytest.importorskip("astropy.utils.masked")
    netcdf, names = pytest.importorskip("netCDF4"), map(str, itertools.count())

    def in_a_file(x):
        axes = [file.createDimension(next(names), n) for n in x.shape]
        dtype, fill = ("u1", 255) if x.dtype == bool else (x.dtype, None)  # bytes have no default
        variable = file.createVariable(next(names), dtype, axes, fill_value=fill)
        variable[...] = x
        return variable

    def by_astropy(x):
        return masked.Masked(x.data, np.ma.getmaskarray(x))

    with netcdf.Dataset("unwritten.nc", "w", diskless=True) as file:
        yield in_a_file, by_astropy, lambda x: list(by_astropy(x) if x.ndim == 1 else x)


@rows()
def test_wrapped_masks(case, wrappers, rng):
    args = case.inputs(rng)
    for wrap in wrappers:
        clear = on_arrays(lambda x, wrap=wrap: wrap(np.ma.masked_array(x)) if x.ndim else x, args)
        assert_matches(case, case(*clear), args, "float64", check_dtype=False)
        for chosen in filter(np.ndim, arrays_in(args)):
            hidden = {id(chosen): wrap(first_masked(chosen))}
            with pytest.raises(TypeError, match="masked"):
                case(*on_arrays(lambda x, hidden=hidden: hidden.get(id(x), x), args))


@rows()
def test_nullable_columns(case, rng):
    pandas = pytest.importorskip("pandas")

    def table(x):
        if x.ndim not in (1, 2):
            return x
        held = pandas.Series(x) if x.ndim == 1 else pandas.DataFrame(x)
        return held.astype(pandas.array(x.ravel()).dtype)

    args = case.inputs(rng)
    assert_matches(case, case(*on_arrays(table, args)), args, "float64", check_dtype=False)
