import numpy as np
import pytest
from scipy.special import softmax

import jitops as jo


def make(device, size, key_size=2, **options):
    options = {"rng": 0, "dtype": np.float64, "device": device.name} | options
    return jo.state.KeyValueMemory(size, key_size, 6, **options)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_query_and_loss_against_loops(device, rng):
    memory = make(device, 12, 3, neighbors=7, margin=0.2)
    for _ in range(4):
        memory.update(*device.put((rng.normal(size=(5, 3)), rng.integers(0, 6, 5))))
    state, queries, labels = (
        device.get(memory.state_dict()),
        rng.normal(size=(9, 3)),
        np.arange(9) % 6,
    )
    found, confidence = device.call(memory.query, queries)
    losses = device.call(memory.loss, queries, labels, reduction="none")
    for k, similarity in enumerate(unit(queries) @ state["keys"].T):
        slots = np.argsort(-similarity)[:7]
        assert found[k].tolist() == state["labels"][slots].tolist()
        np.testing.assert_allclose(confidence[k], softmax(similarity[slots] * np.log(1.4) / 0.2))
        slots = [*slots, *{state["recent"][labels[k]]} - {-1}]
        right = [similarity[s] for s in slots if state["labels"][s] == labels[k]]
        wrong = [similarity[s] for s in slots if state["labels"][s] != labels[k]]
        assert losses[k] == pytest.approx(max(0, max(wrong) - max(right) + 0.2) if right else 0)
    assert losses.any() and device.call(memory.loss, queries, labels) == pytest.approx(
        losses.mean()
    )
    if device.name == "cpu":
        jo.check_grads(lambda q: memory.loss(q, labels), [queries], order=2)


def test_blank_slots_match_nothing(device):
    memory = make(device, 3)
    assert [x.tolist() for x in device.get(memory.query([[1.0, 0]]))] == [[[-1] * 3], [[0] * 3]]
    assert device.get(memory.loss([[1.0, 0]], [0])) == 0
    memory.update([[1.0, 0]], [0])
    labels, confidence = device.get(memory.query([[-1.0, 0]]))
    assert labels.tolist() == [[0, -1, -1]] and confidence.tolist() == [[1, 0, 0]]


def test_negative_similarities_and_the_recent_slot_count(device):
    memory = make(device, 4, neighbors=1)
    memory.update([[-1.0, 0], [-3.0, 4]], [1, 2])
    assert device.get(memory.loss([[1e200, 0]], [1])) == pytest.approx(-0.6 + 1 + 0.1)


def test_hits_merge_and_misses_take_the_oldest_free_slots(device):
    memory = make(device, 3, age_noise=0)
    for label, key in enumerate([[1.0, 0], [0, 1.0], [-1.0, 0]]):
        memory.update([key], [label])
    memory.update([[4.0, 3], [0, -1.0], [8.0, 6]], [0, 5, 0])  # slot 0 is the oldest, but is hit
    state = device.get(memory.state_dict())
    np.testing.assert_allclose(state["keys"], [unit(np.array([2.6, 1.2])), [0, -1], [-1, 0]])
    assert state["labels"].tolist() == [0, 5, 2] and state["ages"].tolist() == [0, 0, 1]
    assert state["recent"][[0, 5]].tolist() == [0, 1]


def test_a_full_batch_of_misses_loses_nothing(device):
    memory, keys = make(device, 4), np.array([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    for labels in ([0, 0, 1, 1], [2, 3, 4, 5]):
        memory.update(device.put(keys), labels)
        assert device.call(memory.query, keys)[0][:, 0].tolist() == labels


def test_opposite_and_zero_queries(device):
    memory = make(device, 1)
    memory.update([[1.0, 0]], [0])
    memory.update([[-1.0, 0]], [0])
    assert device.get(memory.state_dict())["keys"].tolist() == [[1, 0]]
    gradient = device.call(jo.grad(lambda q: memory.loss(q, [0])), np.zeros((1, 2)))
    assert not gradient.any()
    memory.update(device.put(np.zeros((0, 2))), [])


def test_torch_gets_the_gradient_after_an_update():
    torch = pytest.importorskip("torch")
    memory, queries = jo.state.KeyValueMemory(4, 2, 2), np.array([[1.0, 2.0]], np.float32)
    memory.update([[1.0, 0], [0, 1.0]], [0, 1])
    want, tensor = jo.grad(memory.loss)(queries, [0]), torch.tensor(queries, requires_grad=True)
    loss = memory.loss(tensor, [0])
    memory.update(tensor, [0])
    loss.backward()
    assert want.any()
    np.testing.assert_allclose(tensor.grad, want)


def test_refused_calls(device, refused):
    memory = make(device, 2)
    with refused(memory, ValueError, "at most size=2"):
        memory.update([[1.0, 0]] * 3, [0] * 3)
    with refused(memory, IndexError, r"labels\[0\]"):
        memory.update([[1.0, 0]], [6])
    with refused(memory, ValueError, r"queries\[0, 1\] must be finite"):
        memory.update([[1.0, np.nan]], [0])
    with refused(memory, ValueError, "queries must have shape"):
        memory.update([1.0, 0], [0])
