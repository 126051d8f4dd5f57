"""The rules that every op shares, checked for each row of the table in `tests/cases`."""

import numpy as np
import pytest

import jitops as jo
from jitops._core import tree
from tests.cases import all_cases

pytestmark = pytest.mark.compiled

CASES = all_cases()
TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def rows(keep=lambda case: True):
    return pytest.mark.parametrize("case", [c for c in CASES if keep(c)], ids=lambda c: c.id)


def on_arrays(function, args):
    return tree.map_leaves(lambda x: function(x) if isinstance(x, np.ndarray) else x, args)


def in_dtype(args, dtype):
    return on_arrays(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, args)


def arrays_in(args):
    return [x for x in tree.leaves(args) if isinstance(x, np.ndarray)]


def has_floats(case):
    return any(x.dtype.kind == "f" for x in arrays_in(case.inputs(np.random.default_rng(0))))


def keyed(result):
    if isinstance(result, dict):
        return dict(result)
    return dict(enumerate(tree.leaves(result)))


def assert_matches(case, got, args, dtype, *, check_dtype=True):
    """Compare with the reference, computed in float64 from the same rounded inputs."""
    want, got = keyed(case.reference(*in_dtype(args, np.float64), **case.options)), keyed(got)
    assert got.keys() == want.keys()
    for key, expected in want.items():
        actual = got[key]
        if not isinstance(expected, np.ndarray | np.generic | float):
            assert np.all(actual == expected)
            continue
        expected, actual = np.asarray(expected), np.asarray(actual)
        assert actual.shape == expected.shape, key
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected, err_msg=str(key), strict=check_dtype)
            continue
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        bound = TOLERANCE[dtype]
        np.testing.assert_allclose(
            actual, expected, rtol=bound, atol=bound * scale, err_msg=str(key)
        )
        if check_dtype:
            follows = "float32" if dtype == "float16" and key in case.wide else dtype
            assert actual.dtype == (case.dtype or (follows if has_floats(case) else "float64")), key


@rows()
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_values(case, device, dtype, rng):
    args = in_dtype(case.inputs(rng), dtype)
    placed = device.put(on_arrays(np.copy, args))
    with device.counting() as count:
        result = case(*placed)
    assert_matches(case, device.get(result), args, dtype)
    np.testing.assert_equal(device.get(placed), args, "an input was changed")
    assert case.waits or not count.waits


def strided(x):
    spread = np.zeros([2 * n for n in x.shape], x.dtype)[(slice(None, None, 2),) * x.ndim + (...,)]
    spread[...] = x
    return spread


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


def reversed_in_memory(x):
    return np.flip(np.flip(x).copy()) if x.ndim else x


@rows()
def test_layouts(case, rng, tmp_path):
    def memory_mapped(x):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, x)
        return np.load(path, mmap_mode="r")

    args = in_dtype(case.inputs(rng), "float32")
    for layout in (
        lambda x: x.copy("F"),
        lambda x: x.astype(x.dtype.newbyteorder()),
        strided,
        reversed_in_memory,
        read_only,
        unaligned,
        memory_mapped,
    ):
        assert_matches(case, case(*on_arrays(layout, args)), args, "float32")


@rows()
def test_layouts_on_cuda(case, cuda, rng):
    def fortran(x):
        return cuda.put(x.T.copy()).T

    def backwards(x):
        return (
            cuda.put(np.flip(x).copy())[(slice(None, None, -1),) * x.ndim]
            if x.ndim
            else cuda.put(x)
        )

    args = in_dtype(case.inputs(rng), "float32")
    for layout in (fortran, backwards):
        assert_matches(case, cuda.get(case(*on_arrays(layout, args))), args, "float32")


@rows()
def test_broadcast_view(case, rng):
    first, *rest = in_dtype(case.inputs(rng), "float32")
    args = (on_arrays(lambda x: np.broadcast_to(x[:1], x.shape) if x.ndim else x, first), *rest)
    np.testing.assert_allclose(
        *(
            np.concatenate([np.ravel(x) for x in arrays_in(case(*a))] or [[]])
            for a in (args, on_arrays(np.array, args))
        ),
        rtol=1e-4,
        atol=1e-4,
    )


@rows(lambda case: case.empty)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_empty(case, device, rng):
    args = in_dtype(case.empty(rng), "float32")
    assert_matches(case, device.call(case, *args), args, "float32")


@rows()
def test_lists(case, rng):
    args = case.inputs(rng)
    assert_matches(
        case, case(*on_arrays(np.ndarray.tolist, args)), args, "float64", check_dtype=False
    )


@rows()
def test_refused_arrays(case, cuda, rng):
    first, *rest = case.inputs(rng)
    with pytest.raises(TypeError, match="complex"):
        case(on_arrays(lambda x: x.astype(complex), first), *rest)
    with pytest.raises(TypeError, match="masked"):
        case(on_arrays(np.ma.masked_array, first), *rest)
    if arrays_in(rest):
        with pytest.raises(TypeError, match=r"\w+.* and \w+.* must be on the same device"):
            case(cuda.put(first), *rest)


@rows()
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch(case, tensor_on, dtype, rng):
    torch = pytest.importorskip("torch")

    def tensor(x):
        x = tensor_on(x)
        return x.to(getattr(torch, dtype)) if x.is_floating_point() else x

    def array(x):
        if not hasattr(x, "shape"):
            return x
        assert isinstance(x, torch.Tensor) and x.device == tensor_on(0).device
        return (x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy()

    tensors = on_arrays(tensor, case.inputs(rng))
    result = case(*tensors)
    assert_matches(
        case,
        tree.map_leaves(array, result),
        tree.map_leaves(array, tensors),
        dtype,
        check_dtype=dtype == "float32",
    )
    if dtype == "bfloat16" and has_floats(case) and not case.dtype:
        for key, x in keyed(result).items():
            if torch.is_tensor(x) and x.is_floating_point():
                assert x.dtype == (torch.float32 if key in case.wide else torch.bfloat16), key


@rows()
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)], indirect=True
)
def test_jax(case, device, rng):
    jax = pytest.importorskip("jax")
    if device.is_cuda and jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    args, place = in_dtype(case.inputs(rng), "float32"), jax.devices(device.name)[0]
    result = case(*on_arrays(lambda x: jax.device_put(x, place), args))
    for x in tree.leaves(result):
        assert not hasattr(x, "shape") or x.device == place
        assert not hasattr(x, "shape") or (isinstance(x, jax.Array) and x.dtype.itemsize <= 4)
    assert_matches(case, result, args, "float32", check_dtype=False)


def of_differentiated(case, args):
    """The op as a function of its differentiable arguments alone, and those arguments."""

    def function(*chosen):
        replaced = dict(zip(case.grad, chosen, strict=True))
        result = case(*(replaced.get(i, x) for i, x in enumerate(args)))
        return tuple(x for x in tree.leaves(result) if "float" in str(getattr(x, "dtype", "")))

    return function, [args[i] for i in case.grad]


@rows(lambda case: case.grad)
def test_gradients(case, rng):
    jo.check_grads(*of_differentiated(case, case.inputs(rng)), order=2)


@rows(lambda case: case.grad)
def test_float32_gradients(case, device, rng):
    def gradients(args, put):
        function, point = of_differentiated(case, put(args))
        value, pullback = jo.vjp(function, *point)
        return pullback([put(np.cos(np.arange(y.size)).reshape(y.shape)) for y in value])

    args = in_dtype(case.inputs(rng), "float32")
    want = gradients(in_dtype(args, "float64"), lambda x: x)
    for got, expected in zip(device.get(gradients(args, device.put)), want, strict=True):
        assert got.dtype == np.float32
        np.testing.assert_allclose(
            got, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max() + 1e-6
        )


@rows(lambda case: case.grad)
def test_tangents(case, device, rng):
    """The tangent is the transpose of the gradient, which `test_gradients` has checked."""
    args = case.inputs(rng)
    function, point = of_differentiated(case, args)
    value, pullback = jo.vjp(function, *point)
    seeds = [np.isfinite(y) * rng.normal(size=y.shape) for y in value]
    directions = [rng.normal(size=x.shape) for x in point]
    placed = of_differentiated(case, device.put(in_dtype(args, "float32")))
    tangents = device.get(jo.jvp(*placed, device.put(directions))[1])
    forwards = [
        np.vdot(t[seed != 0], seed[seed != 0]) for t, seed in zip(tangents, seeds, strict=True)
    ]
    backwards = map(np.vdot, pullback(seeds), directions)
    assert sum(forwards) == pytest.approx(sum(backwards), rel=1e-3, abs=1e-3)


@rows(lambda case: case.grad)
def test_torch_gradients(case, rng):
    torch = pytest.importorskip("torch")
    function, point = of_differentiated(case, on_arrays(torch.tensor, case.inputs(rng)))
    point = [x.requires_grad_() for x in point]

    def finite(*args):
        return tuple(y.nan_to_num(0, 0, 0) for y in function(*args))

    torch.manual_seed(0)
    assert torch.autograd.gradcheck(finite, point, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(finite, point, fast_mode=True, check_fwd_over_rev=True)
