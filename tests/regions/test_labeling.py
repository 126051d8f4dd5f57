import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
from jitops._core.jit import threads as pool
from jitops.regions.bits import pack
from jitops.regions.labeling import label_cpu, label_cuda
from tests.regions import reference
from tests.support import gpu, threads


def assert_same(got, want):
    np.testing.assert_array_equal(got[0], want[0])
    np.testing.assert_array_equal(got[1], want[1])


def random_problem(rng, most):
    ndim = rng.integers(1, 5)
    while np.prod(shape := rng.choice([1, 2, 3, 5, 8, 21, 63, 64, 65, 130], ndim)) > most:
        pass
    image = rng.integers(1, 4, shape, np.uint8) * (rng.random(shape) < rng.choice([0.3, 0.6, 0.95]))
    if rng.random() < 0.5:
        structure = ndimage.generate_binary_structure(ndim, rng.choice([1, 2, ndim]))
    else:
        structure = rng.random((3,) * ndim) < rng.choice([0.15, 0.5])
        structure |= np.flip(structure)
    wrap = tuple(rng.random(ndim) < rng.choice([0, 0.6]))
    return image, structure, {"by_value": rng.random() < 0.4, "wrap": wrap}


@pytest.mark.parametrize("seed", range(4))
def test_random_structures_wraps_and_values(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(12 if device.simulated else 80):
        image, structure, options = random_problem(rng, 600)
        want = reference.flood(image, structure, **options)
        assert_same(device.call(jo.label, image, structure, **options), want)
        if not device.simulated:
            assert_same(device.call(jo.label, image.copy("F"), structure, **options), want)


@pytest.mark.parametrize("strips", [2, 3, 16])
def test_strips_do_not_change_the_result(strips, rng, monkeypatch):
    monkeypatch.setattr(pool, "GRAIN", 16)
    for _ in range(80):
        image, structure, options = random_problem(rng, 20_000)
        image = image.copy(rng.choice(["C", "F"]))
        with threads(1):
            want = jo.label(image, structure, **options)
        with threads(strips):
            assert_same(jo.label(image, structure, **options), want)
            assert_same(jo.label(image, structure), ndimage.label(image, structure))


def patterns(n):
    y, x = np.indices((n, n + 3))
    rings = np.maximum(abs(y - n // 2), abs(x - n // 2)) % 2 == 0
    teeth = x % 2 == 0
    yield from (teeth, teeth | (y == 0), teeth | (y == n - 1))
    yield from ((x + y) % 2 == 0, rings, x == y, x >= 0, x < 0)
    yield reference.serpentine(n + 3, n).T.copy()


@pytest.mark.parametrize("rank", [1, 2])
def test_regular_patterns(device, rank):
    for image in patterns(21 if device.simulated else 701):
        want = ndimage.label(image, ndimage.generate_binary_structure(2, rank))
        assert_same(device.call(jo.label, image, connectivity=rank), want)


@pytest.mark.parametrize("name", ["coins", "page", "gravel"])
@pytest.mark.real_gpu
def test_photographs(device, name):
    skimage = pytest.importorskip("skimage")
    image = getattr(skimage.data, name)()
    assert_same(device.call(jo.label, image > 110), ndimage.label(image > 110))
    want = skimage.measure.label(image // 32, return_num=True, connectivity=2)
    assert_same(device.call(jo.label, image // 32, connectivity=8, by_value=True), want)


def test_several_blocks_on_cuda(cuda, rng, monkeypatch):
    monkeypatch.setattr(pack, "BLOCK_SHIFT", 5)
    image = rng.random((3, 37, 50)) < 0.45
    assert_same(cuda.call(jo.label, image, connectivity=2), reference.label(image, 2))
    labels, counts = cuda.call(jo.label, image, axes=(1, 2))
    for k in range(3):
        assert_same((labels[k], counts[k]), ndimage.label(image[k]))


@pytest.mark.slow
def test_more_blocks_than_threads_on_cuda(cuda, rng, monkeypatch):
    monkeypatch.setattr(pack, "BLOCK_SHIFT", 5)
    image = rng.random((270, 256)) < 0.02
    assert_same(cuda.call(jo.label, image), ndimage.label(image))


def test_wide_forests(device, rng, monkeypatch):
    monkeypatch.setattr(label_cpu, "NARROW_LIMIT", 0)
    monkeypatch.setattr(label_cuda, "NARROW_LIMIT", 0)
    image = rng.random((19, 23)) < 0.5
    for order in "CF":
        for dtype in None, np.int32:
            got = device.call(jo.label, image.copy(order), dtype=dtype)
            assert_same(got, ndimage.label(image))
            assert got[0].dtype == np.int32


@pytest.mark.parametrize(
    ("ndim", "count", "rank"), [(2, 4, 1), (2, 8, 2), (3, 6, 1), (3, 18, 2), (3, 26, 3)]
)
def test_neighbour_counts(ndim, count, rank, rng):
    image = rng.random((12,) * ndim) < 0.25
    want = ndimage.label(image, ndimage.generate_binary_structure(ndim, rank))
    assert_same(jo.label(image, connectivity=count), want)
    assert_same(jo.label(image, connectivity=rank), want)


@pytest.mark.parametrize("axes", [(1, 2), (0, 1), (2, 0), 1, (), (0, 1, 2)])
@pytest.mark.parametrize("order", "CF")
def test_batches(device, axes, order, rng):
    image = (rng.random((4, 5, 7)) < 0.6).copy(order)
    spatial = np.atleast_1d(axes).astype(int)
    structure = rng.random((3,) * spatial.size) < 0.4
    structure = np.asarray(structure | np.flip(structure))
    wrap = [True, False, False][: spatial.size]
    labels, counts = device.call(jo.label, image, structure, axes=axes, wrap=wrap)
    rising, last = np.argsort(spatial), range(-spatial.size, 0)
    stack, labels = (np.moveaxis(x, sorted(spatial), last) for x in (image, labels))
    assert counts.shape == stack.shape[: 3 - spatial.size] and counts.dtype == np.int64
    for k in np.ndindex(counts.shape):
        want = reference.flood(
            stack[(*k, ...)], structure.transpose(rising), wrap=np.array(wrap, bool)[rising]
        )
        assert_same((labels[k], counts[k]), want)


def test_positions_stay_integers_on_cuda(cuda):
    """Numba makes a float of an int64 mixed with a uint64, which the simulator would not show."""
    cuda.call(jo.label, np.ones((2, 3, 3), bool), axes=(1, 2))
    if gpu.MODE == "python":
        pytest.skip("nothing is compiled")
    for name in ("join_tiles", "join_seams", "_flatten", "_count_images", "_paint"):
        assert ".f64" not in gpu.ptx_of(name), name


def test_a_batch_does_not_wait(cuda):
    image = cuda.put(np.ones((2, 4, 4), bool))
    with cuda.counting() as count:
        jo.label(image, axes=(1, 2))
    assert count.waits == 0
    with cuda.counting() as count:
        jo.label(image)
    assert count.waits <= 1 and count.launches <= 4


@pytest.mark.parametrize(
    ("values", "dtype", "options", "want"),
    [
        ([np.nan, np.nan, -0.0, 0.5, -1], "f4", {}, [1, 1, 0, 2, 2]),
        ([np.nan, np.nan, 0, 2, 2], "f4", {"by_value": True}, [1, 2, 0, 3, 3]),
        ([np.nan, 0, 1, np.nan, 2], "f4", {"background": np.nan}, [0, 1, 1, 0, 2]),
        ([0.1, 0, 0.1, 1, 1], "f2", {"background": 0.1}, [0, 1, 0, 2, 2]),
        ([np.inf, 0, 0, 0, 0], "f4", {"background": 1e300}, [1, 1, 1, 1, 1]),
        ([np.inf, 0, 0, 0, 0], "f4", {"background": 10**400}, [1, 1, 1, 1, 1]),
        ([0, 0, 5, 5, 0], "u1", {"background": None, "by_value": True}, [1, 1, 2, 2, 3]),
        ([-1, 0, -1, 3, 4], "i1", {"background": -1}, [0, 1, 0, 2, 2]),
        ([255, 0, 255, 3, 4], "u1", {"background": -1}, [1, 1, 1, 1, 1]),
        ([1, 0, 1, 3, 4], "u1", {"background": 0.5}, [1, 1, 1, 1, 1]),
        ([1, 0, 0, 1, 0], "?", {"background": True}, [0, 1, 1, 0, 2]),
        ([1, 0, 0, 1, 0], "?", {"background": None, "by_value": True}, [1, 2, 2, 3, 4]),
        ([1, 0, 0, 1, 0], "?", {"background": 2, "by_value": True}, [1, 2, 2, 3, 4]),
        ([2**63, 2**63 + 1, 7, 7, 0], "u8", {"background": 2**63, "by_value": 1}, [0, 1, 2, 2, 3]),
    ],
)
def test_what_is_foreground(device, values, dtype, options, want):
    image = np.tile(np.array(values, dtype), (30, 1))  # long enough for the vector loads
    labels, _ = device.call(jo.label, image, axes=1, **options)
    np.testing.assert_array_equal(labels, np.tile(want, (30, 1)))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint64"])
def test_dtype_and_out(device, dtype, rng):
    image = rng.random((9, 20)) < 0.5
    want = ndimage.label(image)
    got = device.call(jo.label, image, dtype=dtype)
    assert_same(got, want)
    assert got[0].dtype == dtype
    for out in (device.xp.ones((20, 9), dtype).T, device.xp.ones((9, 40), dtype)[:, ::2]):
        assert jo.label(device.put(image), out=out)[0] is out
        np.testing.assert_array_equal(device.get(out), want[0])
    both = device.put(image.astype(dtype))
    assert_same(device.get(jo.label(both, by_value=True, out=both)), want)


@pytest.mark.parametrize("dtype", ["<i4", ">u2"])
@pytest.mark.parametrize("order", "CF")
def test_memory_mapped_out(dtype, order, rng, tmp_path):
    image = rng.random((30, 40)) < 0.5
    out = np.memmap(tmp_path / "labels", dtype, "w+", shape=image.shape, order=order)
    assert jo.label(image, out=out)[0] is out
    out.flush()
    saved = np.fromfile(tmp_path / "labels", dtype).reshape(image.shape, order=order)
    np.testing.assert_array_equal(saved, ndimage.label(image)[0])


@pytest.mark.parametrize(("dtype", "regions"), [("bool", 2), ("int8", 128), ("uint16", 65_536)])
def test_too_narrow(device, dtype, regions):
    if device.simulated and regions > 1000:
        pytest.skip("too large for the simulator")
    image = device.put(np.arange(2 * regions) % 2 == 0)
    out = device.xp.ones(image.shape, dtype)
    for options in ({"dtype": dtype}, {"out": out}):
        with pytest.raises(ValueError, match=f"too narrow for {regions:,} regions"):
            jo.label(image, **options)
    assert device.get(out).all()
    assert device.get(jo.label(image[2:], dtype=dtype)[0]).max() == regions - 1


def test_small_faults(device, monkeypatch):
    assert device.call(jo.label, np.array([[1, 0, 1, 0, 1, 0, 1]], bool))[1] == 4
    assert device.call(jo.label, reference.serpentine(41, 17))[1] == 1
    assert_same(device.call(jo.label, np.array(True)), (1, 1))
    monkeypatch.setattr(pool, "GRAIN", 16)
    with threads(4):
        for n in (4, 32):
            assert device.call(jo.label, np.eye(n, dtype=bool), connectivity=2)[1] == 1


def test_many_dimensions():
    image = np.zeros((2,) * 12 + (1,) * 20, bool)
    image.flat[[0, 1, -1]] = True
    assert jo.label(image)[1] == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"structure": np.triu(np.ones((3, 3)))}, ValueError, "structure must be symmetric"),
        ({"structure": np.ones((3, 5))}, ValueError, r"structure must have shape \(3, 3\)"),
        ({"structure": np.ones((3, 3)), "connectivity": 1}, ValueError, "not both"),
        ({"connectivity": 6}, ValueError, r"rank from 1 to 2 or a neighbour count \(4, 8\)"),
        ({"connectivity": 4, "axes": 0}, ValueError, "1 spatial dimensions, got 4"),
        ({"connectivity": 0}, ValueError, "connectivity"),
        ({"connectivity": 1.0}, TypeError, "connectivity"),
        ({"wrap": [True]}, ValueError, "wrap"),
        ({"wrap": "yes"}, TypeError, "wrap"),
        ({"axes": (0, 0)}, ValueError, "axes"),
        ({"axes": 2}, ValueError, "axes"),
        ({"background": "0"}, TypeError, "background"),
        ({"background": np.zeros(2)}, TypeError, "background"),
        ({"by_value": "no"}, TypeError, "by_value"),
        ({"dtype": float}, TypeError, "dtype must be integer"),
        ({"dtype": "label"}, TypeError, "dtype"),
        ({"out": np.zeros((4, 4))}, TypeError, "out must be integer"),
        ({"out": np.zeros((4, 5), int)}, ValueError, "out must have the image's shape"),
        ({"out": np.zeros((4, 4), int), "dtype": "i2"}, TypeError, "out must have the given dtype"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        jo.label(np.ones((4, 4)), **options)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("connectivity", [4, 8])
def test_memory_on_noise(order, connectivity, rng):
    image = (rng.random((1000, 1000)) < 0.5).copy(order)
    jo.label(image, connectivity=connectivity)
    tracemalloc.start()
    labels, _ = jo.label(image, connectivity=connectivity)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= 1.5 * labels.nbytes


@pytest.mark.huge
@pytest.mark.real_gpu
def test_past_32_bit_offsets(device):
    image = device.xp.zeros((2049, 1024, 1024), bool)
    image[0, 0, 0] = image[-1, -1, -1] = True
    labels, count = jo.label(image)
    assert (count, int(labels[0, 0, 0]), int(labels[-1, -1, -1])) == (2, 1, 2)
    assert labels.dtype == np.int32
    table = device.get(jo.region_stats(labels))
    assert table["area"].tolist() == [1, 1] and table["bbox-0"].tolist() == [0, 2048]
    image[:, -1, -1] = image[-1, 0, :] = True
    assert jo.label(image, connectivity=26, wrap=(False, True, True), out=labels)[1] == 1
