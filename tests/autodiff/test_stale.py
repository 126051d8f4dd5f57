"""Arrays that change between the forward and the backward pass."""

import gc

import numpy as np
import pytest

import jitops as jo
from jitops._core.arrays import writes
from jitops.compat.tf.compat import v1


def loaded(layer, path):
    jo.save(path / "w.npz", jo.nn.Linear(1, 1))
    jo.load(path / "w.npz", into=layer)


WRITERS = {
    "SGD": lambda m, _: jo.optim.SGD([m.weight], 1.0).step([m.weight.array + 1]),
    "Adam": lambda m, _: jo.optim.Adam([m.weight.array.T]).step([m.weight.array + 1]),
    "YellowFin": lambda m, _: jo.optim.YellowFin([m.weight]).step([m.weight.array + 1]),
    "elastic": lambda m, _: jo.optim.elastic_average(m.weight.array + 1, m.weight),
    "copy_params_from": lambda m, _: m.copy_params_from(jo.nn.Linear(1, 1)),
    "load_state_dict": lambda m, _: m.load_state_dict(jo.nn.Linear(1, 1).state_dict()),
    "reset_parameters": lambda m, _: m.reset_parameters(),
    "load": loaded,
    "scatter": lambda m, _: jo.scatter_add(m.weight.array, 0, 1.0, inplace=True),
    "scatter of arrays": lambda m, _: jo.scatter_add(
        m.weight.array, m.weight.array[0].astype(int) * 0, m.weight.array + 1, inplace=True
    ),
    "tf": lambda m, _: v1.scatter_add(m.weight.array, [0], [[1.0]]),
    "state": lambda m, _: jo.state.reset_rows(m.weight.array),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_writer(write, device, tmp_path):
    layer = jo.nn.Linear(1, 1).to(device.name)
    needs_it, needs_its_shape = (layer.weight * layer.weight).sum(), (layer.weight * 3).sum()
    write(layer, tmp_path)
    with pytest.raises(RuntimeError, match=r"(?s)multiply needs .* changed in place.*test_stale"):
        needs_it.backward()
    needs_its_shape.backward()
    assert layer.weight.grad.item() == 3
    (layer.weight * layer.weight).sum().backward()
    assert layer.weight.grad.item() == pytest.approx(3 + 2 * layer.weight.item())


@pytest.mark.parametrize(
    ("f", "slopes"),
    [
        (lambda w: np.ones((3, 2)) @ w, [3, 3]),
        (lambda w: w @ np.ones((2, 3)), [3, 3]),
        (lambda w: jo.gather(w, [0, 0, 1]), [2, 1]),
        (lambda w: np.concatenate([w[::-1], w.reshape(2, 1).mean(1)]) + 1, [2, 2]),
        (lambda w: np.exp(w), [1, 1]),
        (lambda w: jo.segment_sum(w, [0, 0]), [1, 1]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_gradient_that_does_not_read_the_values_is_still_given(f, slopes, dtype):
    w = jo.Variable(np.zeros(2, dtype))
    loss = f(w).sum()
    jo.state.assign_rows(w.array, 5)
    loss.backward()
    assert w.grad.tolist() == slopes


def test_only_overlapping_views_of_a_buffer_go_stale(device):
    flat = device.put(np.ones(6))
    parts = [jo.Variable(flat[i : i + 2]) for i in (0, 2, 4)]
    first, second, third = ((x * x).sum() for x in parts)
    jo.state.reset_rows(flat[1:3])
    third.backward()
    assert parts[2].grad.tolist() == [2, 2]
    for loss in (first, second):
        with pytest.raises(RuntimeError, match="changed in place"):
            loss.backward()


def test_memory_that_torch_shares(device, tensor_on):
    tensor = tensor_on([1.0, 2.0, 3.0])
    w = jo.Variable(tensor[1:])
    loss = (w * w).sum()
    jo.scatter_add(tensor, 2, 1.0, inplace=True)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_results_running_statistics_and_labels_go_stale():
    x, norm, labels = jo.Variable(np.ones(2)), jo.nn.BatchNorm(2), np.zeros(2, np.int32)
    losses = [y := np.exp(x), x * norm.running_mean, x * labels]
    jo.state.reset_rows(y.array)
    norm(np.eye(2, dtype=np.float32))
    jo.label(np.ones(2, bool), out=labels)
    for loss in losses:
        with pytest.raises(RuntimeError, match="changed in place"):
            loss.backward(np.ones(2))


def test_writes_are_noted_only_while_a_recording_lasts():
    gc.collect()
    loss = (jo.Variable(np.ones(2)) * 2).sum()
    assert writes.open_log()
    loss.backward()
    assert writes.open_log() is None


def test_the_value_of_a_vjp_may_be_changed(device):
    x = device.put(np.array([0.0, 1.0]))
    (y, z), pullback = jo.vjp(lambda x: (np.exp(x).reshape(2), x * x), x)
    for array in (y, z):
        array *= 5
    np.testing.assert_allclose(
        device.get(pullback(device.put(list(np.ones((2, 2)))))[0]), [1, np.e + 2]
    )


@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: np.broadcast_to(y[:1], 2), memoryview])
def test_a_buffer_is_refilled_under_torch(wrap):
    torch = pytest.importorskip("torch")
    x, y = torch.tensor([1.0, 2.0], requires_grad=True), np.zeros(2, np.float32)
    loss = jo.losses.squared_error(x, wrap(y))
    y[:] = 5
    loss.backward()
    assert x.grad.tolist() == [1, 2]
