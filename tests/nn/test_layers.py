"""Each layer's values and gradients against torch's, and the input that it refuses."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jitops as jo
from jitops import nn
from jitops._core import tree
from jitops._core.jit.threads import GRAIN
from tests.support import Device, threads

torch = pytest.importorskip("torch")
DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


def assert_close(got, want, dtype):
    want = want.detach().numpy()
    assert got.dtype == dtype and got.shape == want.shape
    bound = 2e-5 if dtype == "float32" else 1e-11
    np.testing.assert_allclose(got, want, rtol=bound, atol=bound * np.abs(want).max(initial=1e-2))


def compare(device, ours, theirs, inputs, dtype, *, call=None, their_call=None):
    """Give both random parameters, then compare the results and every gradient."""
    rng, theirs = np.random.default_rng(1), theirs.double()
    for parameter in theirs.parameters():
        parameter.data = torch.tensor(rng.normal(0, 0.5, parameter.shape).astype(dtype)).double()
    ours.to(device.name).load_state_dict(theirs.state_dict())
    inputs = [x.astype(dtype) if x.dtype.kind == "f" else x for x in inputs]
    variables = [jo.Variable(x) for x in device.put(inputs)]
    tensors = [
        torch.tensor(x, dtype=torch.float64, requires_grad=True)
        if x.dtype.kind == "f"
        else torch.tensor(x)
        for x in inputs
    ]
    got, want = (
        tree.leaves((call or ours)(*variables)),
        tree.leaves((their_call or theirs)(*tensors)),
    )
    seeds = [rng.normal(size=y.shape).astype(dtype) for y in want]
    sum((y * seed).sum() for y, seed in zip(got, device.put(seeds), strict=True)).backward()
    torch.autograd.backward(want, [torch.tensor(seed).double() for seed in seeds])
    for y, expected in zip(got, want, strict=True):
        assert_close(device.get(y), expected, dtype)
    named = dict(theirs.named_parameters())
    pairs = [(parameter, named[path]) for path, parameter in ours.named_parameters()]
    for variable, tensor in [*pairs, *zip(variables, tensors, strict=True)]:
        if tensor.requires_grad:
            assert_close(device.get(variable.grad), tensor.grad, dtype)


@DTYPES
@pytest.mark.parametrize(
    "shape, bias", [((5, 3), True), ((3,), False), ((2, 4, 3), True), ((0, 3), True)]
)
def test_linear(device, rng, dtype, shape, bias):
    ours = nn.Linear(None, 2, bias=bias, dtype=dtype)
    compare(device, ours, torch.nn.Linear(3, 2, bias), [rng.normal(size=shape)], dtype)


@pytest.mark.parametrize("padding", [None, 0, -1])
def test_embedding(device, rng, padding):
    ours, theirs = (lib.Embedding(4, 3, padding_idx=padding) for lib in (nn, torch.nn))
    assert padding is None or not ours.weight.array[padding].any()
    compare(device, ours, theirs, [rng.integers(4, size=(3, 5))], "float32")
    for wrong in (4, -1):
        with pytest.raises(IndexError):
            ours(device.put(np.array([wrong])))


def test_embedding_takes_a_tuple_of_ids_and_refuses_floats():
    assert nn.Embedding(4, 3)((1, 2)).shape == (2, 3)
    with pytest.raises(TypeError, match="ids must hold integers"):
        nn.Embedding(4, 3)([1.0])


SLIDINGS = [
    {"kernel_size": 3},
    {"kernel_size": 1, "bias": False},
    {"kernel_size": (2, 3), "stride": (2, 3), "padding": (1, 2)},
    {"kernel_size": 2, "stride": 2, "dilation": (3, 2), "padding": 1, "groups": 2},
    {"kernel_size": (1, 2), "stride": 4, "padding": 3},
]


@pytest.mark.parametrize("dtype, weight_norm", [("float32", False), ("float64", True)])
@pytest.mark.parametrize(
    "options", [*SLIDINGS, {"kernel_size": (2, 3), "dilation": (3, 1), "padding": "same"}], ids=str
)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Using padding='same'")
def test_conv(device, rng, options, dtype, weight_norm):
    ours = nn.Conv2d(None, 4, **options, weight_norm=weight_norm, dtype=dtype)
    theirs = torch.nn.Conv2d(2, 4, **options)
    theirs = torch.nn.utils.weight_norm(theirs) if weight_norm else theirs
    compare(device, ours, theirs, [rng.normal(size=(2, 2, 5, 6))], dtype)


@pytest.mark.parametrize("dtype, weight_norm", [("float32", False), ("float64", True)])
@pytest.mark.parametrize(
    "options", [*SLIDINGS, {"kernel_size": 3, "stride": 3, "output_padding": (2, 1)}], ids=str
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_transposed_conv(device, rng, options, dtype, weight_norm):
    weight_norm &= "groups" not in options  # torch would join the groups in one norm
    ours = nn.ConvTranspose2d(4, 2, **options, weight_norm=weight_norm, dtype=dtype)
    theirs = torch.nn.ConvTranspose2d(4, 2, **options)
    theirs = torch.nn.utils.weight_norm(theirs, dim=1) if weight_norm else theirs
    compare(device, ours, theirs, [rng.normal(size=(2, 4, 3, 4))], dtype)


def pairs(low, high):
    return st.tuples(*[st.integers(low, high)] * 2)


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
@given(size=pairs(1, 7), taps=pairs(1, 4), stride=pairs(1, 4), pad=pairs(0, 4), gap=pairs(1, 3))
def test_any_geometry(name, size, taps, stride, pad, gap):
    ours = getattr(nn, name)(2, 3, taps, stride, pad, dilation=gap, dtype=float)
    theirs = getattr(torch.nn, name)(2, 3, taps, stride, pad, dilation=gap)
    x = np.random.default_rng(0).normal(size=(2, 2, *size))
    try:
        assume(theirs(torch.tensor(x).float()).numel())
    except RuntimeError:
        with pytest.raises(ValueError, match="x.* must be"):
            ours(x)
    else:
        compare(Device("cpu"), ours, theirs, [x], "float64")


def test_each_output_of_a_grouped_transposed_conv_has_its_own_length():
    layer = nn.ConvTranspose2d(4, 6, 2, groups=2, weight_norm=True)
    layer.weight_g.array[...] = np.arange(1, 7).reshape(1, 6, 1, 1)
    responses = layer(np.eye(4).reshape(4, 4, 1, 1)).array
    np.testing.assert_allclose(np.sqrt((responses**2).sum((0, 2, 3))), np.arange(1, 7), rtol=1e-6)


def test_same_padding_with_a_stride(rng):
    layer, x = nn.Conv2d(1, 1, 3, 2, "same", bias=False, dtype=float), rng.normal(size=(1, 1, 6, 7))
    padded = torch.nn.functional.pad(torch.tensor(x), (1, 1, 0, 1))
    want = torch.conv2d(padded, torch.tensor(layer.weight.array), stride=2)
    assert_close(layer(x).array, want, "float64")


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_conv_in_threads(device, rng, name):
    x = rng.normal(size=(8, 6, 30, 30))
    assert x.size * 9 > 2 * GRAIN
    ours, theirs = getattr(nn, name)(6, 6, 3, dtype=float), getattr(torch.nn, name)(6, 6, 3)
    with threads(3):
        compare(device, ours, theirs, [x], "float64")


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_conv_of_an_empty_batch(device, name):
    layer = getattr(nn, name)(2, 4, 1, groups=2).to(device.name)
    y = layer(device.put(np.zeros((0, 2, 3, 3), np.float32)))
    y.sum().backward()
    assert y.shape == (0, 4, 3, 3) and not device.get(layer.weight.grad).any()


@pytest.mark.parametrize(
    "shape, options",
    [((6, 3), {}), ((2, 3, 4), {"momentum": None}), ((2, 3, 2, 2), {"affine": False, "eps": 0.1})],
)
def test_batch_norm(device, rng, shape, options):
    ours = nn.BatchNorm(3, **options)
    theirs = (torch.nn.BatchNorm2d if len(shape) == 4 else torch.nn.BatchNorm1d)(3, **options)
    for training in (True, True, False):
        ours.train(training).zero_grads()
        theirs.train(training).zero_grad()
        compare(device, ours, theirs, [rng.normal(2, 3, shape)], "float32")
        assert_close(device.get(ours.running_mean), theirs.running_mean, "float32")
        assert_close(device.get(ours.running_var), theirs.running_var, "float32")
        assert ours.num_batches_tracked == theirs.num_batches_tracked


def test_batch_norm_with_channels_last(rng):
    first, last, x = nn.BatchNorm(3), nn.BatchNorm(3, channel_axis=-1), rng.normal(size=(4, 3, 5))
    np.testing.assert_allclose(last(x.mT).array.mT, first(x).array)
    np.testing.assert_allclose(last.running_var, first.running_var)


@pytest.mark.parametrize("shape, bias", [(4, True), ((3, 4), False)])
def test_layer_norm(device, rng, shape, bias):
    ours, theirs = (lib.LayerNorm(shape, bias=bias) for lib in (nn, torch.nn))
    compare(device, ours, theirs, [rng.normal(size=(2, 3, 4))], "float32")


@DTYPES
@pytest.mark.parametrize("lengths", [None, [2, 4, 1]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 2, "bidirectional": True},
        {"num_layers": 3, "bias": False, "batch_first": True},
    ],
    ids=str,
)
def test_lstm(device, rng, options, lengths, dtype):
    ours, theirs = nn.LSTM(None, 9, **options, dtype=dtype), torch.nn.LSTM(2, 9, **options)
    first, rnn = theirs.batch_first, torch.nn.utils.rnn

    def packed(x, h, c):
        y, state = theirs(rnn.pack_padded_sequence(x, lengths or [5] * 3, first, False), (h, c))
        return rnn.pad_packed_sequence(y, first, total_length=5)[0], state

    def call(x, h, c):
        return ours(x, (h, c), lengths=lengths)

    state = rng.normal(size=(2, theirs.num_layers * (1 + theirs.bidirectional), 3, 9))
    x = rng.normal(size=(3, 5, 2) if first else (5, 3, 2))
    compare(device, ours, theirs, [x, *state], dtype, call=call, their_call=packed)


@pytest.mark.parametrize("scale", [1e-6, 0.1, 1e30])
def test_lstm_keeps_its_accuracy_at_any_scale(device, rng, scale):
    theirs, ours = torch.nn.LSTM(1, 16, bias=False), nn.LSTM(1, 16, bias=False).to(device.name)
    ours.load_state_dict(theirs.state_dict())
    x = (scale * rng.normal(size=(1, 4, 1))).astype(np.float32)
    want = theirs.double()(torch.tensor(x).double())[0].detach()
    np.testing.assert_allclose(device.call(ours, x)[0], want, rtol=2e-6)


def test_lstm_never_reads_the_padding(device, rng):
    lstm, x = nn.LSTM(2, 3, bidirectional=True).to(device.name), rng.normal(size=(3, 2, 2))
    x[:, 0] = x[2:, 1] = np.nan
    h, c = device.put(list(rng.normal(size=(2, 2, 2, 3))))
    y, state = lstm(device.put(x), (h, c), lengths=device.put(np.array([0, 2], np.uint8)))
    y.sum().backward()
    assert all(np.isfinite(device.get(p.grad)).all() for p in lstm.parameters())
    assert not device.get(y)[np.isnan(x[..., 0])].any()
    np.testing.assert_equal(device.get([s[:, 0] for s in state]), device.get([h[:, 0], c[:, 0]]))


@pytest.mark.parametrize(
    "shape, lengths", [((0, 2, 2), None), ((3, 0, 2), []), ((3, 2, 2), [0, 0])]
)
def test_lstm_with_no_steps(device, shape, lengths):
    lstm = nn.LSTM(2, 3).to(device.name)
    y, (h, _) = lstm(device.put(np.ones(shape, np.float32)), lengths=lengths)
    (y.sum() + h.sum()).backward()
    assert y.shape == (*shape[:2], 3) and not device.get(y).any()
    assert not device.get(lstm.weight_hh_l0.grad).any()


def test_lstm_is_one_launch_a_step_and_never_waits(cuda):
    lstm, x = nn.LSTM(2, 3).to("cuda"), cuda.put(np.ones((4, 2, 2), np.float32))
    with cuda.counting() as count:
        lstm(x)[0].sum().backward()
    assert (count.launches, count.waits) == (2 * 4 + 2, 0)  # with the sums of the loss and the bias
    with cuda.counting() as count:
        lstm(x, lengths=[1, 3])[0].sum().backward()
    assert count.waits == 0


def test_lstm_dropout_acts_between_layers_in_training(device, rng):
    x = device.put(rng.normal(size=(3, 2, 2)).astype(np.float32))
    plain, half, all_ = (nn.LSTM(2, 4, 2, dropout=p, rng=0).to(device.name) for p in (0, 0.5, 1))
    want = device.get(plain(x))
    assert len({device.get(y).tobytes() for y in (half(x)[0], half(x)[0], plain(x)[0])}) == 3
    np.testing.assert_equal(device.get(half.eval()(x)), want)
    y, (h, _) = device.get(all_(x))
    np.testing.assert_equal(h[0], want[1][0][0])
    assert y.any() and np.array_equal(y, device.get(all_(x * 2)[0]))


@pytest.mark.parametrize(
    "name, options, shape",
    [
        ("Conv2d", {"stride": 2, "padding": 1}, (2, 2, 3, 3)),
        ("ConvTranspose2d", {"stride": 2, "groups": 2}, (2, 2, 2, 2)),
        ("LSTM", {"bidirectional": True}, (3, 3, 2)),
    ],
)
def test_the_gradients_of_a_gradient(device, rng, name, options, shape):
    ours = getattr(nn, name)(2, 4, 2, **options, dtype=float)
    theirs = getattr(torch.nn, name)(2, 4, 2, **options)

    def energy(layer, x):
        return sum((y**3).sum() for y in tree.leaves(layer(x)))

    def their_slope(x):
        return torch.autograd.grad(energy(theirs, x), x, create_graph=True)

    slope = jo.grad(lambda x: energy(ours, x))
    x = rng.normal(size=shape)
    compare(device, ours, theirs, [x], "float64", call=slope, their_call=their_slope)


def test_second_derivatives_with_lengths(rng):
    lstm = nn.LSTM(2, 3, 2, bidirectional=True, dtype=float, rng=0)
    point = [rng.normal(size=shape) for shape in [(3, 3, 2), (4, 3, 3), (4, 3, 3)]]
    jo.check_grads(lambda x, h, c: lstm(x, (h, c), lengths=[2, 0, 3]), point)


def test_dropout(device):
    x = jo.Variable(device.put(np.full(4000, 3, np.float32)))
    y = nn.dropout(x, 0.25, rng=1)
    y.sum().backward()
    y, grad = device.get([y, x.grad])
    assert y.dtype == np.float32 and set(y) == {0, 4} and abs(np.mean(y == 0) - 0.25) < 0.03
    np.testing.assert_allclose(grad, y / 3)
    np.testing.assert_equal(y, nn.dropout(np.full(4000, 3, np.float32), 0.25, rng=1))
    assert not device.get(nn.dropout(x[:5], 1)).any()
    kept = nn.dropout(x.array, training=False)
    assert kept is not x.array and (kept == 3).all()


@pytest.mark.parametrize(
    "dtype, result", [("float16", "float16"), ("int8", "float32"), (float, float)]
)
def test_result_dtypes(dtype, result):
    x = np.ones((1, 2, 2, 2), dtype)
    for layer in (nn.Linear(2, 2), nn.Conv2d(2, 2, 1), nn.ConvTranspose2d(2, 2, 1)):
        assert layer(x).dtype == result
    assert nn.LSTM(2, 2)(x[0])[0].dtype == result


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: nn.Linear(0, 2), ValueError, "in_features"),
        (lambda: nn.Linear(2, 2, dtype=int), TypeError, "dtype"),
        (lambda: nn.Linear(2, 2)(np.ones((2, 3))), ValueError, r"\(\.\.\., 2\)"),
        (lambda: nn.Linear(None, 2)(1.0), ValueError, "x must have shape"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), ValueError, "padding_idx"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), ValueError, "in_channels .* groups=2"),
        (lambda: nn.Conv2d(2, 4, (1, 2, 3)), ValueError, "kernel_size"),
        (lambda: nn.Conv2d(2, 4, 3, 0), ValueError, "stride"),
        (lambda: nn.Conv2d(2, 4, 3, padding="full"), ValueError, "padding"),
        (lambda: nn.Conv2d(2, 4, 3)(np.ones((2, 5, 5))), ValueError, "n, channels"),
        (lambda: nn.Conv2d(2, 4, 3)(np.ones((1, 3, 5, 5))), ValueError, "channels"),
        (lambda: nn.Conv2d(2, 4, 3)(np.ones((1, 2, 5, 2))), ValueError, "as wide as"),
        (lambda: nn.Conv2d(1, 1, 1, padding=2**30)(np.ones((1, 1, 1, 1))), MemoryError, "GiB"),
        (lambda: nn.ConvTranspose2d(1, 1, 3, output_padding=1), ValueError, "output_padding"),
        (lambda: nn.ConvTranspose2d(1, 1, 1, padding=1)(np.ones((1, 1, 2, 2))), ValueError, "high"),
        (lambda: nn.BatchNorm(3)(np.ones((1, 3))), ValueError, "over one value"),
        (lambda: nn.BatchNorm(3)(np.ones((4, 2))), ValueError, "3 channels"),
        (lambda: nn.BatchNorm(3)(np.ones(3)), ValueError, "channel_axis"),
        (lambda: nn.LayerNorm(3, affine=False)(np.ones((3, 2))), ValueError, r"end in \(3,\)"),
        (lambda: nn.LSTM(2, 3, dropout=2), ValueError, "dropout"),
        (lambda: nn.LSTM(2, 3)(np.ones((4, 1, 3))), ValueError, r"\(time, batch, 2\)"),
        (lambda: nn.LSTM(2, 3)(np.ones((4, 1, 2)), np.ones((2, 1, 1, 3))), TypeError, "pair"),
        (lambda: nn.LSTM(2, 3)(np.ones((4, 1, 2)), [np.ones((1, 3))] * 2), ValueError, "h must"),
        (lambda: nn.LSTM(2, 3)(np.ones((4, 1, 2)), lengths=[5]), ValueError, r"\[0, 4\]"),
        (lambda: nn.LSTM(2, 3)(np.ones((4, 1, 2)), lengths=[1, 1]), ValueError, "lengths"),
        (lambda: nn.LSTM(2, 3)(np.ones((4, 1, 2)), lengths=[1.5]), TypeError, "lengths"),
        (lambda: nn.dropout(np.ones(2), -0.1), ValueError, "p must"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "layer, name, shape",
    [
        (nn.LSTM(2, 3), "weight_ih_l0", (4, 1, 2)),
        (nn.LSTM(2, 3), "weight_hh_l0", (4, 1, 2)),
        (nn.ConvTranspose2d(2, 2, 1), "weight", (1, 2, 2, 2)),
    ],
)
def test_a_parameter_of_the_wrong_shape_never_reaches_a_kernel(layer, name, shape):
    setattr(layer, name, nn.Parameter(np.ones((1,) * getattr(layer, name).ndim, np.float32)))
    with pytest.raises(ValueError, match="shape"):
        layer(np.ones(shape))
