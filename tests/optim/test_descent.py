import numpy as np
import pytest

import jitops as jo
from jitops import nn, optim
from tests.support import threads

torch = pytest.importorskip("torch")
ALL = pytest.mark.parametrize(
    "make",
    [
        lambda params: optim.SGD(params, 0.1, 0.9),
        lambda params: optim.Adam(params, 0.1),
        lambda params: optim.YellowFin(params, 0.1, beta=0.9),
    ],
    ids=["SGD", "Adam", "YellowFin"],
)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "name, options",
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.5, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"betas": (0.3, 0.5), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("clip", [None, 4.0])
def test_equal_to_torch_step_for_step(device, rng, name, options, dtype, clip):
    values = [rng.normal(size=shape).astype(dtype) for shape in [(3, 7), (), (0, 2), (5,)]]
    tensors = [torch.tensor(x, requires_grad=True) for x in values]
    params = [nn.Parameter(x) for x in device.put(values)]
    ours = getattr(optim, name)(
        params, jo.schedules.polynomial_decay(0.1, 10), **options, clip_norm=clip
    )
    theirs = getattr(torch.optim, name)(tensors, **options)
    bound = 2e-6 if dtype == "float32" or clip else 1e-14  # torch clips to a little less
    for step in range(8):
        ours.zero_grads()
        theirs.zero_grad()
        for param, tensor in list(zip(params, tensors, strict=True))[: 3 + step % 2]:
            grad = np.array(rng.normal(size=param.shape), dtype)
            param.grad, tensor.grad = device.put(grad), torch.tensor(grad)
        theirs.param_groups[0]["lr"] = 0.1 * (1 - step / 10)
        if clip:
            torch.nn.utils.clip_grad_norm_(tensors, clip)
        with device.counting() as count:
            ours.step()
        theirs.step()
        assert clip or (count.waits == 0 and count.launches == (2 + step % 2) * device.is_cuda)
        for param, tensor in zip(params, tensors, strict=True):
            np.testing.assert_allclose(device.get(param), tensor.detach(), rtol=bound, atol=bound)
    assert ours.steps == 8 and ours.current_lr == pytest.approx(0.02)


def stepped(make, x, grads):
    optimizer = make({"x": x})
    for grad in grads:
        optimizer.step({"x": grad})
    return x


@ALL
def test_any_layout_and_kind(make, rng):
    x, grads = rng.normal(size=(4, 6)).astype("f"), rng.normal(size=(3, 4, 6)).astype("f")
    want = stepped(make, x.copy(), grads)
    spread = np.repeat(x, 2, axis=1)
    for param in (x.copy("F"), spread[:, ::2], x.astype(">f4"), x[::-1].copy()[::-1]):
        np.testing.assert_array_equal(stepped(make, param, grads.copy("F").astype(float)), want)
    np.testing.assert_array_equal(spread[:, 1::2], x)
    np.testing.assert_allclose(stepped(make, x.astype("e"), grads), want, atol=5e-3)
    tensor = torch.tensor(x, requires_grad=True)
    np.testing.assert_array_equal(stepped(make, tensor, torch.tensor(grads)).detach(), want)


def test_a_strided_parameter_on_cuda(cuda):
    x = cuda.put(np.zeros((2, 4)))
    optim.SGD(x[:, ::2], 1).step(cuda.put(np.array([[1.0, 2], [3, 4]])).T)
    np.testing.assert_equal(cuda.get(x), [[-1, 0, -3, 0], [-2, 0, -4, 0]])


def test_a_torch_model():
    model = torch.nn.Linear(2, 1)
    optimizer, before = optim.SGD(model.parameters(), 0.5), model.bias.item()
    model(torch.ones(2)).backward()
    optimizer.step()
    optimizer.zero_grads()
    assert model.bias.item() == pytest.approx(before - 0.5) and model.bias.grad is None


@ALL
def test_threads_change_no_bit(make, rng):
    x, grads = rng.normal(size=300_001).astype("f"), rng.normal(size=(3, 300_001)).astype("f")
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(stepped(make, x.copy(), grads))
    np.testing.assert_array_equal(*results)


@ALL
def test_state_follows_a_lazy_module_between_devices(make, cuda):
    def train(devices):
        model = nn.Linear(None, 2, rng=0)
        optimizer = make(model)
        for device in devices:
            optimizer.zero_grads()
            (model.to(device)(jo.to_device(np.ones(3, "f"), device)) ** 2).sum().backward()
            optimizer.step()
        return model.to("cpu").weight.array

    np.testing.assert_allclose(train(["cpu", "cuda", "cuda", "cpu"]), train(["cpu"] * 4), atol=1e-6)


def test_a_shared_parameter_steps_once():
    w = nn.Parameter(np.zeros(1))
    w.grad = np.ones(1)
    optim.SGD([w, {"again": w}], 1).step()
    assert w.array == -1


def test_an_infinite_weight_stays_without_decay():
    assert stepped(lambda p: optim.SGD(p, 1), np.array([np.inf]), np.ones((1, 1))) == np.inf


def read_only():
    x = np.zeros(2)
    x.flags.writeable = False
    return x


@ALL
@pytest.mark.parametrize(
    "last, grad, error, message",
    [
        (np.zeros(2), np.ones(3), ValueError, r"gradient of parameter '1' must have shape \(2,\)"),
        (np.zeros(2, int), np.ones(2), TypeError, "must hold floats"),
        (read_only(), np.ones(2), ValueError, "writable"),
        (np.zeros(2), {"w": np.ones(2)}, ValueError, "grads has no entry for '1'"),
        (np.zeros(2), "cuda", TypeError, "same device"),
    ],
)
def test_a_failed_step_changes_nothing(make, cuda, last, grad, error, message):
    first = np.zeros(2)
    optimizer = make([first, last])
    with pytest.raises(error, match=message):
        optimizer.step([np.ones(2), cuda.put(np.ones(2)) if isinstance(grad, str) else grad])
    assert not first.any()
    np.testing.assert_equal(optimizer.state_dict(), make([first, last]).state_dict())


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda w: optim.SGD([], 0.1), ValueError, "at least one"),
        (lambda w: optim.SGD([1.0], 0.1), TypeError, "float at '0'"),
        (lambda w: optim.SGD(w, -1), ValueError, "lr"),
        (lambda w: optim.SGD(w, "fast"), TypeError, "lr"),
        (lambda w: optim.SGD(w, lambda step: np.nan).step(w), ValueError, r"lr\(0\)"),
        (lambda w: optim.SGD(w, 0.1).step(), TypeError, "grads must be given"),
        (lambda w: optim.SGD(w, nesterov=True), ValueError, "nesterov"),
        (lambda w: optim.SGD(w, clip_norm=1).step(w * np.nan), ValueError, "finite norm"),
        (lambda w: optim.Adam(w, betas=(0.9, 1)), ValueError, r"betas\[1\]"),
        (lambda w: optim.Adam(w, betas=0.9), TypeError, "pair"),
        (lambda w: optim.YellowFin(w, window=0), ValueError, "window"),
        (lambda w: optim.YellowFin(w).step(w * np.inf), ValueError, "finite norm"),
    ],
)
def test_bad_input(call, error, message):
    w = np.ones(2)
    with pytest.raises(error, match=message):
        call(w)
    assert (w == 1).all()


@ALL
def test_a_state_that_does_not_fit_changes_nothing(make):
    small, large = make([np.zeros(2)]), make([np.zeros(3)])
    small.step([np.ones(2)])
    for _ in range(2):
        large.step([np.ones(3)])
    before = small.state_dict()
    for state in (large.state_dict(), {}, {**before, "steps": -1}, {**before, "lr": "0.1"}):
        with pytest.raises(ValueError):
            small.load_state_dict(state)
    np.testing.assert_equal(small.state_dict(), before)


def test_a_rate_set_by_hand_is_part_of_the_state():
    saved, fixed, scheduled = (optim.SGD(np.zeros(1), lr) for lr in (1, 1, lambda step: 2.0))
    saved.lr /= 4
    for optimizer in (fixed, scheduled):
        optimizer.load_state_dict(saved.state_dict())
    assert (fixed.current_lr, scheduled.current_lr) == (0.25, 2)


@ALL
@pytest.mark.parametrize("kind", [np.array, torch.tensor, lambda x: x.astype("e")])
def test_threads_share_out_many_arrays(make, kind, rng):
    sizes = [70_001, 0, 3, 150_000, 90_000, 0]
    values, grads = ([rng.normal(size=n).astype("f") for n in sizes] for _ in range(2))
    results = []
    for count in (1, 3):
        results.append([kind(x) for x in values])
        optimizer = make(results[-1])
        with threads(count):
            for _ in range(2):
                optimizer.step(grads)
    for one, many, before in zip(*results, values, strict=True):
        np.testing.assert_array_equal(one, many)
        assert (np.asarray(many) != before).all() or kind is not np.array


@pytest.mark.parametrize("view", [np.transpose, np.ndarray.view])
def test_parameters_on_the_same_memory_both_step(view):
    tied = np.zeros((600, 500), "f")
    params = [tied, view(tied)]
    with threads(4):
        for _ in range(5):
            optim.SGD(params, 1).step([np.ones(x.shape, "f") for x in params])
    assert (tied == -10).all()
