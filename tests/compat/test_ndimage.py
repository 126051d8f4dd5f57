import inspect

import numpy as np
import pytest
from scipy import ndimage as scipy

from jitops.compat import ndimage
from tests.support import run_python

VALUES = "sum sum_labels mean variance standard_deviation minimum maximum median".split()
POSITIONS = ["minimum_position", "maximum_position", "center_of_mass"]
INDICES = [None, 2, np.array([3, 0, 1, 3, -1]), [2, 1]]

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning:scipy")


def call(device, name, *args, **options):
    result = getattr(ndimage, name)(*device.put(args), **options)
    return result if device.name == "cpu" else device.get(result)


def problem(rng, dtype, label_dtype="int32"):
    image = rng.permutation(np.arange(1, 121)).reshape(10, 12).astype(dtype)  # without ties
    return image, np.repeat(rng.permutation(np.arange(40) % 5 - 1), 3).reshape(10, 12).astype(
        label_dtype
    )


@pytest.mark.parametrize("name", [*VALUES, *POSITIONS])
@pytest.mark.parametrize(("dtype", "label_dtype"), [("int8", "int32"), ("float32", "float32")])
def test_measurements(device, name, dtype, label_dtype, rng):
    image, labels = problem(rng, dtype, label_dtype)
    for args in [(image,), *((image, labels, index) for index in INDICES)]:
        got, want = call(device, name, *args), getattr(scipy, name)(*args)
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)
        assert type(got) is type(want) or device.name == "cuda"


@pytest.mark.parametrize("name", VALUES)
def test_index_keeps_its_shape_and_labels_broadcast(device, name, rng):
    image, labels = problem(rng, "float64")
    args = (image, np.arange(12) % 3, np.array([[1, 2], [0, 1]]))
    np.testing.assert_allclose(call(device, name, *args), getattr(scipy, name)(*args), strict=True)
    assert call(device, name, image, labels, []).shape == (0,)


def test_absent_labels(device, rng):
    args = (*problem(rng, "float64"), [7, 1])
    for name in [*VALUES[:-1], *POSITIONS]:
        np.testing.assert_allclose(call(device, name, *args), getattr(scipy, name)(*args))
    np.testing.assert_equal(call(device, "extrema", *args), scipy.extrema(*args))
    with pytest.raises(ValueError, match="at least one element"):
        call(device, "minimum", *args[:2], 7)


@pytest.mark.real_gpu
def test_a_big_endian_photograph_in_fortran_order(device):
    image = pytest.importorskip("skimage").data.coins().astype(">i2", order="F")
    labels, count = call(device, "label", image * (image > 110))
    np.testing.assert_equal((labels, count), scipy.label(image > 110))
    args = (image, labels, np.arange(count + 1))
    for name in [*VALUES, "center_of_mass"]:
        np.testing.assert_allclose(call(device, name, *args), getattr(scipy, name)(*args))
    assert call(device, "find_objects", labels, 9) == scipy.find_objects(labels, 9)


def test_where_scipy_is_wrong(device):
    def answer(name, values, dtype, labels, index):
        return call(device, name, np.array(values, dtype), np.array(labels, np.uint64), index)

    assert answer("maximum_position", [7, 7, 7], int, [1, 1, 1], [1]) == [(0,)]
    assert np.isnan(answer("median", [5, 6, 7], int, [1, 1, 3], [2]))
    assert answer("median", [100, 120], np.int8, [1, 1], [1]) == 110
    assert answer("center_of_mass", [2**30] * 4, np.int32, [1] * 4, 1) == (1.5,)
    assert answer("sum", [1, 2], int, [2**53, 2**53 + 1], [2**53 + 1, 2**63]).tolist() == [2, 0]
    assert answer("sum", [2**62, 1], int, [1, 1], 1) == 2**62 + 1
    assert answer("sum", [60_000, 60_000], np.float16, [1, 1], 1) == 120_000
    for index in (1, [1]):
        for name in ("minimum", "maximum", "median"):
            assert np.isnan(answer(name, [1, np.nan, 3], float, [1, 1, 1], index))
    assert answer("maximum_position", [1, np.nan, 3], float, [1, 1, 1], 1) == (1,)
    assert list(call(device, "value_indices", np.array([0, 2**40]))) == [0, 2**40]


def test_histogram(device, rng):
    image, labels = problem(rng, "float64")
    image[0, 0] = np.nan
    for index in (None, 2, 7, [3, 7, 0, 3]):
        got = ndimage.histogram(device.put(image), 10, 100, 9, device.put(labels), index)
        want = scipy.histogram(image, 10, 100, 9, labels, index)
        if isinstance(index, list):
            assert got.dtype == object
            got, want = list(got), list(want)
        np.testing.assert_equal(device.get(got), want)


def test_labeled_comprehension(device, rng):
    image, labels = problem(rng, "float64")

    def weighted(values, positions):
        return (values * positions).sum()

    for index in (None, 2, 7, [3, 7, 0, 3]):
        args = (image.copy("F"), labels.copy("F"), index, weighted, float, -1, True)
        got = call(device, "labeled_comprehension", *args)
        np.testing.assert_array_equal(got, scipy.labeled_comprehension(*args), strict=True)
    with pytest.raises(ValueError, match="labels must be given"):
        ndimage.labeled_comprehension(image, None, 1, np.sum, float, 0)


@pytest.mark.parametrize("ignore", [None, 0, 3])
def test_value_indices(device, ignore, rng):
    labels = problem(rng, int)[1].reshape(4, 5, 6).copy("F")
    got = call(device, "value_indices", labels, ignore_value=ignore)
    want = scipy.value_indices(labels, ignore_value=ignore)
    assert list(got) == list(want)
    np.testing.assert_equal(got, want)


def test_label_outputs(device, rng):
    image, structure = rng.random((9, 20)) < 0.4, np.ones((3, 3))
    want = scipy.label(image, structure)
    for dtype in (None, np.uint8, np.int64, np.float32):
        got = call(device, "label", image, structure, dtype)
        np.testing.assert_equal(got, want)
        output = device.xp.zeros((20, 9), got[0].dtype).T
        assert ndimage.label(device.put(image), structure, output) == want[1]
        np.testing.assert_array_equal(device.get(output), want[0])
        assert got[0].dtype == (dtype or np.int32)
    with pytest.raises(RuntimeError, match="insufficient bit-depth"):
        call(device, "label", image, None, bool)
    with pytest.raises(RuntimeError, match="equal rank"):
        call(device, "label", image, [1, 1, 1])


def test_generate_binary_structure():
    for rank, connectivity in np.ndindex(5, 6):
        np.testing.assert_array_equal(
            ndimage.generate_binary_structure(rank, connectivity),
            scipy.generate_binary_structure(rank, connectivity),
            strict=True,
        )


def test_bad_input(cuda):
    with pytest.raises(ValueError, match="input of shape .* labels of shape"):
        ndimage.mean(np.ones(3), np.ones(4))
    with pytest.raises(TypeError, match="same device"):
        ndimage.mean(np.ones(3), cuda.put(np.ones(3)))
    with pytest.raises(TypeError, match="input and index must be on the same device"):
        ndimage.mean(np.ones(3), np.ones(3), cuda.put(np.ones(3)))
    with pytest.raises(TypeError, match="complex"):
        ndimage.mean(np.ones(3, complex))
    with pytest.raises(ValueError, match="max"):
        ndimage.histogram(np.ones(3), 2, 1, 4)


def test_scipy_is_not_imported():
    code = """
        import sys
        import numba
        before = set(sys.modules)
        import jitops.compat.ndimage
        print([name for name in set(sys.modules) - before if name.startswith("scipy")])
    """
    assert run_python(code) == "[]"


BINARY = [f"binary_{name}" for name in ("erosion", "dilation", "opening", "closing")]
LOPSIDED = np.array([[1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 1, 1]])


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("border_value", [0, 1])
def test_binary_morphology(name, border_value, rng):
    x = rng.random((4, 11, 13)) < (0.85 if name in BINARY[::2] else 0.1)
    mask = rng.random(x.shape) < 0.7
    for options in [
        {},
        {"iterations": 2, "mask": mask},
        {"iterations": 0, "mask": mask},
        {"iterations": -1, "structure": np.eye(3), "axes": (1, 2)},
        {"structure": LOPSIDED, "axes": (1, 2), "origin": (1, -1)},
        {"structure": LOPSIDED[:, 1:], "axes": (2, 1), "origin": (-1, 1)},
        {"structure": LOPSIDED, "axes": (0, 2), "iterations": 0, "mask": mask},
    ]:
        options["border_value"] = border_value
        want = getattr(scipy, name)(x, brute_force=True, **options)
        np.testing.assert_array_equal(getattr(ndimage, name)(x, **options), want, strict=True)


def test_floods(device, rng):
    mask, seeds = rng.random((12, 14)) < 0.6, rng.random((12, 14)) < 0.03
    for name, *args in [
        ("binary_propagation", seeds, None, mask),
        ("binary_propagation", seeds, LOPSIDED, mask, None, 1),
        ("binary_fill_holes", mask),
        ("binary_fill_holes", mask, np.ones((3, 3))),
        ("binary_closing", seeds, LOPSIDED),
    ]:
        np.testing.assert_array_equal(
            call(device, name, *args), getattr(scipy, name)(*args), strict=True
        )
    there = device.put(mask.copy())
    assert ndimage.binary_erosion(there, output=there) is there
    np.testing.assert_array_equal(device.get(there), scipy.binary_erosion(mask))
    with pytest.raises(RuntimeError, match="never settles"):
        call(device, "binary_dilation", np.array([True, False]), np.array([1, 0, 1]), 0)


def test_distance_transform_edt(device, rng):
    mask = rng.random((9, 12)) < 0.9
    want = scipy.distance_transform_edt(mask, (2, 3), return_indices=True)
    np.testing.assert_array_equal(
        call(device, "distance_transform_edt", mask, (2, 3)), want[0], strict=True
    )
    got = call(device, "distance_transform_edt", mask, (2, 3), False, True)
    np.testing.assert_array_equal(got, want[1], strict=True)
    outs = device.put(tuple(map(np.zeros_like, want)))
    assert ndimage.distance_transform_edt(device.put(mask), (2, 3), True, True, *outs) is None
    np.testing.assert_equal(device.get(outs), want)
    with pytest.raises(RuntimeError, match="indices must have shape .* and dtype int32"):
        ndimage.distance_transform_edt(device.put(mask), return_indices=True, indices=outs[0])


@pytest.mark.parametrize(
    "name", [*BINARY, "binary_propagation", "binary_fill_holes", "distance_transform_edt"]
)
def test_signatures(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters.values() for m in (ndimage, scipy)
    )
    assert [(p.name, p.kind, p.default) for p in ours] == [
        (p.name, p.kind, p.default) for p in theirs
    ]


def test_a_lacking_name():
    with pytest.raises(AttributeError, match="lacks 'gaussian_filter'.*scipy.ndimage"):
        _ = ndimage.gaussian_filter
