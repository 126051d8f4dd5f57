import tracemalloc

import numpy as np
import pytest

import jitops as jo
from jitops.state import thin_stack_get, thin_stack_set

PROGRAM = np.random.default_rng(0).integers(0, 3, (4, 3, 2))  # two reads and a write, by row


def run(get, put, stack, weight):
    for left, right, where in PROGRAM.tolist():
        a, stack = get(stack, left)
        b, stack = get(stack, right)
        stack = put(stack, where, a * b * weight + a)
    return (stack * stack).sum()


def thin(stack, weight):
    return run(thin_stack_get, thin_stack_set, stack * 1, weight)


def copying(stack, weight):
    def put(stack, index, values):
        mask = (np.arange(3) == np.array(index)[:, None])[..., None]
        return np.where(mask, values[:, None], stack)

    return run(lambda stack, index: (stack[[0, 1], index], stack), put, stack, weight)


@pytest.fixture
def point(rng):
    return rng.normal(size=(2, 3, 2)), rng.normal(size=2)


def test_value_and_gradients(device, point):
    got = device.get(jo.value_and_grad(thin, (0, 1))(*device.put(point)))
    want = jo.value_and_grad(copying, (0, 1))(*point)
    for ours, theirs in zip((got[0], *got[1]), (want[0], *want[1]), strict=True):
        np.testing.assert_allclose(ours, theirs)


def test_second_order(point):
    jo.check_grads(thin, point, order=2)


def test_through_torch(point):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x, requires_grad=True) for x in point]
    thin(*tensors).backward()
    for tensor, want in zip(tensors, jo.grad(copying, (0, 1))(*point), strict=True):
        np.testing.assert_allclose(tensor.grad, want)


def test_neither_direction_copies_for_each_step(monkeypatch):
    def gradient(steps):
        x = jo.Variable(np.ones((2, 50)))
        stack = memory
        for step in range(steps):
            _, stack = thin_stack_get(thin_stack_set(stack, step, x * step), step)
        assert stack.array is memory
        stack.sum().backward()
        return x.grad

    copies, memory, copy = [], np.zeros((2, 2000, 50)), jo.scatter.primitives.fold_copy
    monkeypatch.setattr(
        "jitops.scatter.primitives.fold_copy", lambda *args: copies.append(1) or copy(*args)
    )
    assert (gradient(20) == sum(range(20))).all() and len(copies) == 1
    tracemalloc.start()
    gradient(20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * memory.nbytes


def test_seeds_and_earlier_gradients_are_not_changed():
    def f(stack, x):
        return thin_stack_set(thin_stack_set(stack, 0, x), 1, x)

    _, pullback = jo.vjp(f, np.zeros((1, 3, 1)), np.ones((1, 1)))
    seed = np.ones((1, 3, 1))
    first, of_x = pullback(seed)
    first += 1
    second, _ = pullback(first)
    assert seed.all() and of_x == 2
    assert first.ravel().tolist() == [1, 1, 2] and second.ravel().tolist() == [0, 0, 2]


def test_a_stack_that_another_rule_needs_is_kept():
    gradient = jo.grad(lambda x: thin_stack_set(np.exp(x), 0, 5.0).sum())(np.zeros((1, 2, 1)))
    assert gradient.ravel().tolist() == [0, 1]


def test_a_consumed_handle_is_refused():
    first = jo.Variable(np.zeros((1, 2, 1)))
    second = thin_stack_set(first, 0, 1.0)
    thin_stack_get(second, 0)
    for handle in (first, second):
        with pytest.raises(ValueError, match="consumed"):
            thin_stack_set(handle, 1, 9.0)
    assert first.array.ravel().tolist() == [1, 0]


def test_a_refused_call_consumes_nothing(device):
    stack = jo.Variable(device.put(np.zeros((2, 3, 1))))
    for index, values, error in (
        ([0, 3], 1.0, IndexError),
        ([0, 0, 0], 1.0, ValueError),
        ([0.0, 0.0], 1.0, TypeError),
        (0, [1.0, 2.0], ValueError),
    ):
        with pytest.raises(error, match="index|values"):
            thin_stack_set(stack, index, values)
    assert not device.get(thin_stack_get(stack, 0)[1]).any()


def used_then_written(x, stack):
    stack = thin_stack_set(stack, 0, x)
    loss = (stack * stack).sum()
    return loss + thin_stack_set(thin_stack_get(stack, 1)[1], 0, 9.0).sum()


def constant_then_written(x, stack):
    return (x * stack).sum() + thin_stack_set(thin_stack_get(stack, 1)[1], 0, x).sum()


def viewed_then_written(x, stack):
    stack = thin_stack_set(stack, 0, x)
    top = stack[:, 0]
    return thin_stack_set(stack, 0, 9.0).sum() + (top * top).sum()


def written_then_used(x, stack):
    old = thin_stack_set(stack, 0, x)
    return thin_stack_set(old, 0, 9.0).sum() + (old * old).sum()


def leaf_written_then_used(x, stack):
    return jo.grad(lambda s: thin_stack_set(s, 0, 9.0).sum() + (s * s).sum())(stack).sum()


@pytest.mark.parametrize(
    "f",
    [
        used_then_written,
        constant_then_written,
        viewed_then_written,
        written_then_used,
        leaf_written_then_used,
    ],
)
def test_another_op_on_overwritten_values_is_refused(f, device):
    with pytest.raises(RuntimeError, match="(?s)thin_stack_set has overwritten.*test_thin_stack"):
        jo.grad(f)(*device.put((np.full((1, 1), 3.0), np.ones((1, 2, 1)))))


@pytest.mark.parametrize("f", [used_then_written, constant_then_written])
def test_torch_refuses_it_too(f):
    torch = pytest.importorskip("torch")
    loss = f(torch.ones(1, 1, requires_grad=True), torch.ones(1, 2, 1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_second_order_through_torch(point):
    torch = pytest.importorskip("torch")
    assert torch.autograd.gradgradcheck(thin, [torch.tensor(x, requires_grad=True) for x in point])


def test_memory_may_be_used_again_and_read_after_the_last_write():
    w = jo.Variable(np.zeros((1, 2, 1)))
    for value in (1.0, 2.0):
        x = jo.Variable(np.array([[value]]))
        stack = thin_stack_set(w.array, 0, x)
        loss = (stack * stack).sum() + thin_stack_get(stack, 0)[0].sum() + (w * w).sum()
        loss.backward()
        assert x.grad == 2 * value + 1


def test_values_may_be_part_of_the_stack(device):
    stack = device.put(np.arange(4.0).reshape(2, 2, 1))
    result = thin_stack_set(stack, 0, stack[::-1, 0])
    assert device.get(result).ravel().tolist() == [2, 1, 0, 3]
