"""Data whose digits or meaning could be lost at the border, and settings from the environment."""

import math

import numpy as np
import pytest

import jitops as jo
from jitops._core.jit import cache
from jitops.compat import tf
from tests.support import run_python


def test_labels_of_minus_one(device):
    logit, probability, label = device.put((np.array([-2.0]), np.array([0.25]), np.array([-1.0])))
    for loss, x, want, slope in (
        (jo.losses.logistic, logit, math.log1p(math.exp(-2)), 1 / (1 + math.exp(2))),
        (jo.losses.log_loss, probability, -math.log(0.75), 4 / 3),
    ):
        value, gradient = jo.value_and_grad(loss)(x, label)
        assert [value.item(), gradient.item()] == pytest.approx([want, slope], 1e-6)
    formula = tf.nn.sigmoid_cross_entropy_with_logits(label, logit)
    assert formula.item() == pytest.approx(math.log1p(math.exp(-2)) - 2)
    assert tf.compat.v1.losses.log_loss(label, probability).item() == pytest.approx(
        math.log(0.25) - 2 * math.log(0.75), 1e-5
    )


def test_list_mle_beside_a_large_offset(device):
    for scores, want in (([-1e9] * 2, 2), ([0] + [-1e30] * 3, 6)):
        loss = device.call(jo.losses.list_mle, np.float32(scores), -np.arange(len(scores)))
        assert loss == pytest.approx(math.log(want), 1e-6)


def test_an_ignored_row_may_hold_anything(device):
    logits = device.put(np.array([[1, 1], [np.nan, np.nan]]))
    for options in ({"ignore_index": -100}, {"weights": [1, 0]}):
        for x in (logits, logits.T.copy().T):
            gradient = jo.grad(jo.losses.softmax_cross_entropy)(x, [0, -100], **options)
            assert device.get(gradient).tolist() == [[-0.5, 0.5], [0, 0]]


WRITES = {
    "update": lambda x, values: jo.scatter_update(x, [0], values),
    "max": lambda x, values: jo.scatter_max(x, [0], values, inplace=True),
    "tf": lambda x, values: tf.compat.v1.scatter_update(x, [0], values),
    "assign_rows": lambda x, values: jo.state.assign_rows(x, values) or x,
    "thin_stack": lambda x, values: jo.state.thin_stack_set(x.reshape(1, 1, 1), 0, values),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_listed_integers_must_fit(write, device):
    target = device.put(np.zeros(1, np.uint8))
    for values in ([300], (-1,), range(256, 257), [2**63]):
        with pytest.raises(ValueError, match=f"uint8 can hold, got {values[0]}"):
            write(target, values)
    assert not target.any()
    assert write(target, device.put(np.array([300]))).item() == 44
    assert write(target, [255]).item() == 255


def test_listed_integers_in_buffers_and_sums(device):
    target = device.put(np.array([5], np.uint8))
    assert jo.scatter_add(target, [0], [-1]).item() == 4
    history = jo.state.FrameHistory(1, 2, dtype=np.uint8, device=device.name)
    episodes = jo.state.EpisodeBuffer(np.uint8(0), 1, 2, device=device.name)
    for write in (
        history.push,
        history.reset,
        episodes.append,
        lambda x: jo.scatter_add(target, [0], x),
    ):
        with pytest.raises(ValueError, match="uint8 can hold, got 300"):
            write([300])


def test_integers_that_jax_cannot_hold():
    jnp = pytest.importorskip("jax.numpy")
    for big in (jnp.array([2**30] * 3), jnp.array([2**31] * 3, jnp.uint32)):
        with pytest.raises(ValueError, match=f"got {3 * int(big[0])}: set jax_enable_x64"):
            jo.segment_sum(big, [0, 0, 0])
    assert jo.segment_sum(jnp.array([2**30, 2**30, -1]), [0, 0, 0]).tolist() == [2**31 - 1]


OFFSETS = [np.int64(17 * 10**17), np.int64(-(2**63)), np.uint64(2**64 - 4)]


@pytest.mark.parametrize("offset", OFFSETS)
def test_long_integers_are_centred_before_they_are_rounded(offset, device):
    x = device.put(offset + np.arange(4).astype(offset.dtype))
    variances = [
        jo.segment_var(x, [0] * 4),
        jo.moments(x, weights=[2] * 4)[1],
        jo.moments(x, skip_nan=True)[1],
        jo.normalize_moments(*jo.sufficient_statistics(x, 0, shift=int(offset)))[1],
    ]
    assert [each.item() for each in variances] == pytest.approx([1.25] * 4)
    for y in (jo.layer_norm(x, eps=0), jo.group_norm(x.reshape(1, 2, 2), 1, eps=0)):
        np.testing.assert_allclose(device.get(y).ravel(), (np.arange(4) - 1.5) / 1.25**0.5)


@pytest.mark.parametrize("offset", OFFSETS)
def test_long_integers_are_subtracted_before_they_are_rounded(offset, device):
    steps = np.arange(4)
    logs = steps - np.log(np.exp(steps).sum())
    for call, want in (
        (jo.softmax, np.exp(logs)),
        (jo.log_softmax, logs),
        (lambda x: jo.segment_softmax(x, [1] * 4), np.exp(logs)),
        (jo.metrics.entropy, -(np.exp(logs) * logs).sum()),
        (lambda x: jo.losses.softmax_cross_entropy(x[None], [1]), -logs[1]),
        (
            lambda x: jo.losses.list_mle(x, [0, 1, 2, 3]),
            (np.log(np.exp(steps).cumsum()) - steps).sum(),
        ),
        (lambda x: jo.losses.squared_error(x, x[::-1], reduction="none"), [9, 1, 1, 9]),
        (lambda x: jo.losses.huber(x, x[:1], reduction="none"), [0, 0.5, 1.5, 2.5]),
        (lambda x: jo.losses.squared_error(x, x[0], reduction="none"), [0, 1, 4, 9]),
        (lambda x: jo.losses.squared_error(x[3], x[0]), 9),
    ):
        # A plan made for small values must not serve the large.
        for shift in [0] * (1 if device.simulated else 10) + [offset]:
            got = call(device.put(shift + steps.astype(offset.dtype)))
            np.testing.assert_allclose(device.get(got), want)


def test_missing_values_in_nullable_columns():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"a": [1, 2, None], "b": [3, 4, 5]}, dtype="Int64")
    assert jo.moments(table, axis=0, skip_nan=True)[0].tolist() == [1.5, 4]
    column = pandas.Series([2**53 + 1, None], dtype="Int64")
    assert jo.segment_sum(column[:1], [0]).tolist() == [2**53 + 1]
    for data in (column, column.array, column.to_frame(), [column], column > 0):
        with pytest.raises(TypeError, match="x must have no missing values"):
            jo.moments(data)


@pytest.mark.filterwarnings("ignore:.*masked element")
def test_masks_deep_in_lists():
    masked = np.ma.masked_array([1, 99], [False, True])
    for x in ([masked, masked], ([[1, 2], masked],), [1.0, np.ma.masked]):
        with pytest.raises(TypeError, match="x must not be a masked array"):
            jo.moments(x)


@pytest.mark.parametrize("name", ["JITOPS_CACHE_DIR", "NUMBA_CACHE_DIR"])
def test_a_tilde_means_the_home_folder(name, monkeypatch, tmp_path):
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(tmp_path))
    monkeypatch.delenv("JITOPS_CACHE_DIR", raising=False)
    monkeypatch.setenv(name, "~/k")
    assert cache.cache_dir().is_relative_to(tmp_path / "k")
    jo.save("~/run.npz", 1)
    assert jo.load(tmp_path / "run.npz") == 1


@pytest.mark.slow
def test_with_numbas_jit_switched_off():
    code = """
        import numba, numpy as np, jitops as jo
        twice = numba.njit(lambda x: 2 * x)
        print(jo.softmax(np.ones((4, 8)))[0, 0], jo.nms([[0, 0, 1, 1]] * 2, [1.0, 2.0], 0.5))
        print(jo.label(np.eye(2, dtype=bool))[1], jo.elementwise(lambda x: twice(x))(np.ones(1)))
        print(type(numba.njit(lambda: 0)).__name__)
    """
    printed = run_python(code, NUMBA_DISABLE_JIT=1, JITOPS_CACHE_DIR="")
    assert printed.split() == ["0.125", "[1]", "2", "[2.]", "function"]
