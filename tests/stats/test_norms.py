import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitops as jo
from tests.stats import references
from tests.support import Device, threads

torch = pytest.importorskip("torch")
F = torch.nn.functional


def torch_at(axis, function):
    """`function`, which wants its features at `axis`, for arrays that have them at the other."""
    other = {1: -1, -1: 1}[axis]
    return lambda x, *rest: function(x.movedim(other, axis), *rest).movedim(axis, other)


def torch_batch(x, w, b):
    return F.batch_norm(x, None, None, w, b, True)


def torch_group(x, w, b):
    return F.group_norm(x.contiguous(), 2, w, b)


def torch_instance(x, w, b):
    return F.instance_norm(x.contiguous(), weight=w, bias=b)


def torch_layer(x, w, b):
    return F.layer_norm(x, (w if w is not None else b).shape, w, b)


def group(x, w, b, **options):
    return jo.group_norm(x, 2, w, b, **options)


def last(function):
    return partial(function, channel_axis=-1)


# Ours, torch's, and the shapes of the arguments.
NORMS = {
    "layer": (jo.layer_norm, torch_layer, [(5, 139), (139,), (139,)]),
    "layer-bias": (jo.layer_norm, torch_layer, [(35, 5), None, (5,)]),
    "layer-weight": (partial(jo.layer_norm, axis=(1, 2)), torch_layer, [(2, 3, 7), (3, 7), None]),
    "layer-middle": (
        partial(jo.layer_norm, axis=1),
        torch_at(-1, torch_layer),
        [(2, 3, 5), (3,), (3,)],
    ),
    "rms": (jo.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), [(3, 37), (37,)]),
    "batch": (jo.batch_norm, torch_batch, [(3, 2, 37), (2,), (2,)]),
    "batch-last": (last(jo.batch_norm), torch_at(1, torch_batch), [(3, 23, 3), (3,), (3,)]),
    "group": (group, torch_group, [(2, 4, 33), (4,), (4,)]),
    "group-short": (group, torch_group, [(19, 4, 3), (4,), (4,)]),
    "group-flat": (group, torch_group, [(37, 6), (6,), (6,)]),
    "group-last": (last(group), torch_at(1, torch_group), [(2, 35, 4), (4,), (4,)]),
    "instance": (jo.instance_norm, torch_instance, [(2, 3, 18), (3,), (3,)]),
    "instance-last": (
        last(jo.instance_norm),
        torch_at(1, torch_instance),
        [(2, 18, 3), (3,), (3,)],
    ),
    "weight": (jo.weight_norm, torch._weight_norm, [(3, 2, 9), (3, 1, 1)]),
    "weight-last": (
        partial(jo.weight_norm, axis=1),
        partial(torch._weight_norm, dim=1),
        [(18, 3), (1, 3)],
    ),
}


def arguments(shapes, rng, dtype=np.float32):
    return [shape and rng.normal(1, 2, shape).astype(dtype) for shape in shapes]


def assert_like_torch(ours, theirs, args, device, rng, bound=2e-5):
    given = [i for i, x in enumerate(args) if x is not None]

    def of_given(function):
        return lambda *some: function(
            *map(dict(zip(given, some, strict=True)).get, range(len(args)))
        )

    seed = rng.normal(size=args[0].shape).astype(args[0].dtype)
    value, pullback = jo.vjp(of_given(ours), *device.put([args[i] for i in given]))
    got = device.get([value, *pullback(device.put(seed))])
    tensors = [torch.tensor(args[i], dtype=torch.float64, requires_grad=True) for i in given]
    y = of_given(theirs)(*tensors)
    want = [y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(seed).double())]
    for actual, expected in zip(got, want, strict=True):
        assert actual.dtype == args[0].dtype
        assert_allclose(actual, expected.numpy(), atol=bound * float(expected.abs().max()))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("path", ["small", "fused", "passes"])
def test_values_and_gradients(name, path, device, as_if_large, rng):
    if path != "small":
        as_if_large(fused=path == "fused")
    ours, theirs, shapes = NORMS[name]
    assert_like_torch(ours, theirs, arguments(shapes, rng), device, rng)


@pytest.mark.parametrize("name", ["layer", "batch", "batch-last", "group-last"])
def test_a_large_offset_costs_nothing(name, device, as_if_large, rng):
    as_if_large()
    ours, theirs, shapes = NORMS[name]
    x, *rest = arguments(shapes, rng)
    assert_like_torch(ours, theirs, [x + 1e6, *rest], device, rng)


@pytest.mark.parametrize("name", ["layer", "group-last"])
def test_float64_with_an_offset(name, device, as_if_large, rng):
    as_if_large(fused=name == "layer")
    ours, theirs, shapes = NORMS[name]
    x, *rest = arguments(shapes, rng, float)

    def centred(x, *rest):  # torch would lose digits to the offset, and subtracting it is exact
        return theirs(x - 2e4, *rest)

    assert_like_torch(ours, centred, [x + 2e4, *rest], device, rng, 1e-11)


def test_float64_with_an_outlier_first(device, rng):
    x = rng.normal(0, 1, (1, 1500 if device.simulated else 30_000))
    x[0, 0] = 1e9
    assert_allclose(device.call(jo.layer_norm, x), references.layer_norm(x), rtol=1e-13)


@pytest.mark.parametrize("name", ["layer-bias", "layer-middle", "group-last", "weight-last"])
def test_third_order(name, rng):
    ours, _, shapes = NORMS[name]
    x, *rest = arguments(shapes, rng, float)
    jo.check_grads(lambda x: ours(x, *rest), [x], order=3)


def test_given_statistics_are_subtracted_first(device):
    x, one = np.float32([[1e6], [1e6 + 1]]), np.ones(1, np.float32)
    got = device.call(jo.batch_norm, x, None, one / 2, mean=one * 1e6, var=one * 0, eps=1e-3)
    assert_allclose(got.ravel(), [0.5, 32.122776], rtol=1e-6)
    got = device.call(jo.batch_norm, x, mean=np.array([1e6 + 0.01]), var=np.ones(1), eps=0)
    assert_allclose(got.ravel(), [-0.01, 0.99], rtol=1e-6)


def test_batch_moments_may_be_given(as_if_large, rng):
    def in_two_steps(x, w, b):
        mean, var = jo.moments(x, (0, 1))
        return jo.batch_norm(x, w, b, mean=mean, var=var, channel_axis=2)

    as_if_large()
    _, theirs, shapes = NORMS["batch-last"]
    assert_like_torch(in_two_steps, theirs, arguments(shapes, rng), Device("cpu"), rng)


def test_no_spread_gives_zeros(device):
    x = np.float32([[0, 0, 0], [300.1, 300.1, 300.1]])
    assert_array_equal(device.call(jo.standardize, x, 1, eps=0), 0)
    value, pullback = jo.vjp(jo.weight_norm, *device.put((x[:1], np.float32([2]))))
    for result in device.get([value, *pullback(value + 1)]):
        assert_array_equal(result, 0)


def test_squares_neither_overflow_nor_underflow(device):
    x = np.float32([[3e30, -4e30], [3e-30, -4e-30]])
    assert_allclose(device.call(jo.weight_norm, x, np.float32([5, 5])), [[3, -4]] * 2, rtol=1e-6)
    assert_allclose(device.call(jo.layer_norm, x, eps=0), [[1, -1]] * 2, rtol=1e-6)


def test_nan_stays_in_its_group(device):
    got = device.call(jo.standardize, np.float32([[np.nan, 1], [1, np.inf], [1, 3]]), 1, eps=0)
    assert_array_equal(got, [[np.nan] * 2, [np.nan] * 2, [-1, 1]])


def test_whole_array_and_integers():
    assert_allclose(jo.weight_norm([[3, 0], [0, 4]], 10, axis=None), [[6, 0], [0, 8]])
    assert_array_equal(jo.standardize(np.int8([-128, 127]), None, eps=0), [-1.0, 1.0], strict=True)
    assert jo.standardize(np.array(3.0), None) == 0


@pytest.mark.parametrize("norm", [jo.batch_norm, jo.instance_norm, group])
def test_torch_channels_last_is_kept(norm, rng):
    x, w, b = map(torch.tensor, arguments([(2, 4, 3, 5), (4,), (4,)], rng))
    y = norm(x.contiguous(memory_format=torch.channels_last), w, b)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_allclose(y, norm(x, w, b), atol=1e-5)


@pytest.mark.parametrize("name", ["layer", "batch", "batch-last", "group", "group-last"])
def test_threads_do_not_change_the_bits(name, rng):
    ours, _, (shape, *rest) = NORMS[name]
    args = arguments([(2000, *shape[1:]), *rest], rng)
    results = []
    for count in (1, 5):
        with threads(count):
            value, pullback = jo.vjp(ours, *args)
            results.append([value, *pullback(args[0])])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("function", "results"),
    [
        (lambda x: jo.moments(x, (0, 2)), 0),
        (lambda x: jo.moments(x, 1, weights=x[:1, :, :1] ** 2, skip_nan=True), 0),
        (lambda x: jo.sufficient_statistics(x, 0), 0),
        (jo.logsumexp, 0),
        (jo.softmax, 1),
        (lambda x: jo.layer_norm(x, x[0, 0]), 1),
        (jo.batch_norm, 1),
        (lambda x: jo.group_norm(x, 4), 1),
        (lambda x: jo.vjp(jo.layer_norm, x, x[0, 0])[1](x), 2),
        (lambda x: jo.vjp(jo.logsumexp, x)[1](x[..., 0]), 1),
    ],
)
def test_no_temporary_the_size_of_the_input(function, results, order, rng):
    x = np.asarray(rng.standard_normal((96, 100, 104), np.float32), order=order)
    function(x)
    tracemalloc.start()
    try:
        function(x)
        assert tracemalloc.get_traced_memory()[1] < (results + 0.35) * x.nbytes
    finally:
        tracemalloc.stop()


X, THREE = np.ones((2, 4, 3)), np.ones(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jo.standardize(X, (0, 0)), ValueError, "axis must not repeat"),
        (lambda: jo.standardize(X, 0, eps=-1), ValueError, "eps must be"),
        (lambda: jo.layer_norm(X, eps=None), TypeError, "eps must be a real number"),
        (lambda: jo.layer_norm(X, THREE, axis=1), ValueError, r"weight must have shape \(4,\)"),
        (lambda: jo.layer_norm(X, THREE, THREE[:2]), ValueError, r"bias must .* got shape \(2,\)"),
        (lambda: jo.rms_norm(X, axis=3), ValueError, r"axis must be in \[-3, 3\)"),
        (lambda: jo.batch_norm(THREE), ValueError, "channel_axis must be in"),
        (lambda: jo.batch_norm(X, mean=np.ones(4)), ValueError, "together, got only mean"),
        (lambda: jo.batch_norm(X, mean=np.ones(4), var=THREE), ValueError, "var must have shape"),
        (lambda: jo.group_norm(X, 3), ValueError, "groups must divide the 4 channels, got 3"),
        (lambda: jo.group_norm(X, 0), ValueError, "groups must be at least 1"),
        (lambda: jo.group_norm(X, 2.0), TypeError, "groups must be an integer"),
        (lambda: jo.group_norm(THREE, 1), ValueError, "x must have a batch axis"),
        (lambda: jo.group_norm(X, 2, channel_axis=0), ValueError, "not be the batch axis"),
        (lambda: jo.instance_norm(X[0]), ValueError, "spatial axes"),
        (lambda: jo.weight_norm(X, THREE), ValueError, r"g must have shape \(2,\)"),
        (lambda: jo.weight_norm(X, None), TypeError, "g must be an array"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("order", "CF")
def test_an_infinite_element_takes_the_whole_length(device, order):
    x = np.ones((40, 40), order=order)
    x[0, 1] = np.inf
    want = np.where(np.arange(40) == 1, np.nan, 0)
    np.testing.assert_array_equal(device.call(jo.rms_norm, x)[0], want)
    np.testing.assert_array_equal(device.call(jo.weight_norm, x, np.ones(40))[0], want)
