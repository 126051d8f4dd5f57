"""DataArrays are paired by name. All sizes are equal, so that a wrong pairing raises nothing."""

import numpy as np
import pytest

import jitops as jo
from jitops._core import tree
from jitops.compat import ndimage

xr = pytest.importorskip("xarray")
RNG = np.random.default_rng(0)
X, Y = RNG.random((2, 3, 3))
CUBE, ROW, IDS = RNG.random((3, 3, 3)), RNG.random(3), RNG.integers(0, 3, (3, 3))
LABELS, BOXES = IDS.astype(np.int32), np.sort(RNG.random((4, 4)))


def named(x, dims, order=None):
    """`x` with the one-letter `dims`, and then transposed into another `order`."""
    return xr.DataArray(x, dims=list(dims)).transpose(*(order or dims))


def running(axis, *batch):
    seen = jo.RunningMoments(axis)
    seen.update(*batch)
    return seen.mean


CALLS = {
    "a transposed image": (
        lambda: jo.region_stats(named(LABELS, "yx"), named(X, "yx", "xy")),
        lambda: jo.region_stats(LABELS, X),
    ),
    "channels first": (
        lambda: jo.region_stats(named(LABELS, "yx"), named(CUBE, "yxc", "cxy"), axes=["x"]),
        lambda: jo.region_stats(LABELS, CUBE, axes=1),
    ),
    "other names": (
        lambda: jo.region_stats(named(LABELS, "yx"), named(X, "xz")),
        lambda: jo.region_stats(LABELS, X),
    ),
    "two label images": (
        lambda: jo.label_overlap(named(LABELS, "yx"), named(LABELS, "yx", "xy")),
        lambda: jo.label_overlap(LABELS, LABELS),
    ),
    "a batch stays first": (
        lambda: jo.decode_boxes(named(BOXES, "nc"), named(np.stack([BOXES] * 4), "bnc", "bcn")),
        lambda: jo.decode_boxes(BOXES, np.stack([BOXES] * 4)),
    ),
    "two lists of masks": (
        lambda: jo.mask_iou(named(CUBE > 0.5, "nyx"), named(CUBE > 0.3, "myx", "mxy")),
        lambda: jo.mask_iou(CUBE > 0.5, CUBE > 0.3),
    ),
    "SciPy's measurements": (
        lambda: ndimage.sum_labels(named(X, "yx"), named(LABELS, "yx", "xy"), 1),
        lambda: X[LABELS == 1].sum(),
    ),
    "an elementwise function": (
        lambda: jo.elementwise(lambda a, b: a - b)(named(X, "yx"), named(ROW, "y")),
        lambda: X - ROW[:, None],
    ),
    "axes keep their order": (
        lambda: jo.expand_labels(named(LABELS, "yx"), 1, spacing=(1, 2), axes=("x", 0)),
        lambda: jo.expand_labels(LABELS, 1, spacing=(2, 1)),
    ),
    "a table of labels is not an image": (
        lambda: jo.remap(
            named(LABELS, "yx"), named(np.arange(9).reshape(3, 3), "xy"), named(X, "xy", "yx")
        ),
        lambda: X.ravel()[LABELS],
    ),
    "weights broadcast": (
        lambda: jo.moments(named(CUBE, "tyx"), "y", weights=named(X, "ty", "yt"))[0],
        lambda: np.average(CUBE, 1, np.broadcast_to(X[..., None], CUBE.shape)),
    ),
    "running moments": (
        lambda: running("y", named(X, "yx"), named(ROW, "y")),
        lambda: np.average(X, 0, ROW),
    ),
    "a shift pairs with the sums": (
        lambda: jo.sufficient_statistics(named(CUBE, "tyx"), "x", shift=named(ROW, "t")),
        lambda: jo.sufficient_statistics(CUBE, 2, shift=ROW[:, None]),
    ),
    "the first array has the fewest": (
        lambda: jo.normalize_moments(named(ROW, "y"), named(X, "yx"), named(Y, "yx"))[0],
        lambda: (X / ROW[:, None]).T,
    ),
    "a loss": (
        lambda: jo.losses.squared_error(
            named(X, "yx"), named(ROW, "y"), weights=named(Y, "yx", "xy")
        ),
        lambda: jo.losses.squared_error(X, ROW[:, None], weights=Y),
    ),
    "beside a plain first array": (
        lambda: jo.losses.squared_error(X, named(Y, "yx"), weights=named(X, "yx", "xy")),
        lambda: jo.losses.squared_error(X, Y, weights=X),
    ),
    "a loss of rows": (
        lambda: jo.losses.softmax_cross_entropy(
            named(CUBE, "btc"), named(IDS, "bt", "tb"), weights=named(ROW, "b")
        ),
        lambda: jo.losses.softmax_cross_entropy(CUBE, IDS, weights=ROW[:, None]),
    ),
    "the parameters of a norm": (
        lambda: jo.layer_norm(named(CUBE, "ntf"), named(X, "nf", "fn"), axis=("f", "n")),
        lambda: jo.layer_norm(CUBE, X, axis=(0, 2)),
    ),
    "channels": (
        lambda: jo.batch_norm(named(CUBE, "nct"), named(ROW, "c"), channel_axis="c"),
        lambda: jo.batch_norm(CUBE, ROW),
    ),
    "segments": (
        lambda: jo.segment_sum(named(CUBE, "tyx"), named(IDS, "yx", "xy"), axis="y"),
        lambda: np.stack([(CUBE * (IDS == k)).sum((1, 2)) for k in range(3)], 1),
    ),
    "indices are not paired": (
        lambda: jo.gather(named(X, "yx"), named(IDS, "xy"), axis="x"),
        lambda: X[:, IDS],
    ),
    "indices that broadcast": (
        lambda: jo.gather(X, (named(IDS, "ab"), named(IDS[0], "a"))),
        lambda: X[IDS, IDS[0][:, None]],
    ),
    "updates": (
        lambda: jo.scatter_add(
            named(X, "fn"), named(IDS, "ab"), named(CUBE, "fab", "bfa"), axis="n"
        ),
        lambda: jo.scatter_add(X, IDS, CUBE, axis=1),
    ),
    "updates that broadcast": (
        lambda: jo.scatter_add(X, named(IDS[0], "e"), named(ROW, "e")),
        lambda: jo.scatter_add(X, IDS[0], ROW[:, None]),
    ),
    "updates of a plain target": (
        lambda: jo.scatter_add(X, named(IDS, "ab"), named(CUBE, "abf", "baf")),
        lambda: jo.scatter_add(X, IDS, CUBE),
    ),
    "default names on edges": (
        lambda: jo.propagate(*map(xr.DataArray, (X, IDS[0], IDS[1])), weights=xr.DataArray(ROW)),
        lambda: jo.propagate(X, IDS[0], IDS[1], weights=ROW),
    ),
}


@pytest.mark.parametrize(("by_name", "by_position"), CALLS.values(), ids=CALLS)
def test_pairing(by_name, by_position):
    for got, want in zip(tree.leaves(by_name()), tree.leaves(by_position()), strict=True):
        assert not isinstance(got, xr.DataArray) and np.shape(got) == np.shape(want)
        if want is not None:
            np.testing.assert_allclose(got, want, 1e-12)


def test_a_transposed_dataarray_follows_to_the_device(device):
    got = jo.losses.squared_error(device.put(X), named(Y, "yx"), weights=named(X, "yx", "xy"))
    np.testing.assert_allclose(device.get(got), jo.losses.squared_error(X, Y, weights=X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: jo.label(named(X, "yx"), axes=("y", "z")),
            r"axes .* image, .*\('y', 'x'\), got 'z'",
        ),
        (lambda: jo.segment_sum(named(X, "yx"), named(IDS[0], "x")), "pass axis='x'"),
        (lambda: jo.layer_norm(named(X, "yx"), named(ROW, "y")), r"weight .*\('x',\) of"),
        (lambda: jo.losses.softmax_cross_entropy(named(X, "cn"), named(IDS[0], "n")), "transpose"),
    ],
)
def test_names_that_contradict_the_call(call, message):
    with pytest.raises(ValueError, match=message):
        call()
