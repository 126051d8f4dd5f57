"""Training that could silently not happen, or happen by half."""

import io
import signal

import numpy as np
import pytest

import jitops as jo
from jitops._core.calls import updates
from jitops.checkpoint import protocol
from jitops.compat import tf

OPTIMIZERS = [jo.optim.SGD, jo.optim.Adam, jo.optim.YellowFin]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_parameters_that_cannot_be_trained(make):
    w = jo.Variable(np.ones(2))
    with pytest.raises(ValueError, match="'0' was computed from another"):
        make([w * 2], 0.1)
    with pytest.raises(TypeError, match="at least one array of floats"):
        make([np.arange(2), jo.Variable(np.arange(2))], 0.1)
    params = {"w": w, "ids": jo.Variable(np.arange(2))}
    optimizer = make(params, 0.1)
    w.sum().backward()
    optimizer.step()
    assert w.array == pytest.approx(0.9)
    params["w"] = w * 2
    with pytest.raises(ValueError, match="'w' was computed from another"):
        optimizer.step()


def test_a_tensor_that_is_no_leaf():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="computed from another"):
        jo.optim.SGD([torch.ones(2, requires_grad=True) * 2])


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_tied_arrays_get_the_sum_of_their_gradients(make, device):
    w, alone = device.put([np.array([1.0, 2.0]), np.array([1.0, 2.0])])
    params = {"a": w, "b": [w]}
    make(params, 0.1).step(jo.grad(lambda p: (2 * p["a"] + 3 * p["b"][0]).sum())(params))
    make(alone, 0.1).step(device.put(np.full(2, 5.0)))
    assert w.tolist() == alone.tolist() != [1, 2]


def test_a_tied_variables_grad_counts_once():
    w = jo.Variable(np.array([1.0, 2.0]))
    (5 * w).sum().backward()
    optimizer = jo.optim.SGD([w, w], 0.1)
    optimizer.step([w.grad, w.grad])
    with pytest.raises(ValueError, match="'1' must have shape"):
        optimizer.step([w.grad, np.ones(1)])
    assert w.array.tolist() == [0.5, 1.5]


def test_zero_grad(device):
    layer = jo.nn.Linear(2, 1).to(device.name)
    optimizer = jo.optim.Adam(layer)
    for clear in (optimizer.zero_grad, layer.zero_grad):
        layer.weight.sum().backward()
        optimizer.zero_grad(set_to_none=False)
        assert layer.weight.grad.tolist() == [[0, 0]] and layer.bias.grad is None
        clear()
        assert layer.weight.grad is None


def ctrl_c_after_each(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *args: (original(*args), signal.raise_signal(signal.SIGINT))[0]
    )


@pytest.fixture
def interruptible():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_ctrl_c_waits_for_the_whole_step(make, monkeypatch, interruptible):
    (params, twins), grads = np.ones((2, 200, 3)), list(np.ones((200, 3)))
    optimizer, undisturbed = make(list(params), 0.1), make(list(twins), 0.1)
    undisturbed.step(grads)
    ctrl_c_after_each(monkeypatch, updates.Pair, "apply")
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(grads)
    np.testing.assert_equal((params, optimizer.state_dict()), (twins, undisturbed.state_dict()))


def test_ctrl_c_waits_for_the_whole_load(monkeypatch, tmp_path, interruptible):
    jo.save(tmp_path / "run.npz", list(np.ones((3, 2))))
    arrays = np.zeros((3, 2))
    ctrl_c_after_each(monkeypatch, protocol, "overwrite")
    with pytest.raises(KeyboardInterrupt):
        jo.load(tmp_path / "run.npz", into=list(arrays))
    assert arrays.all()


def test_loading_into_torchs_objects(tmp_path):
    torch = pytest.importorskip("torch")
    path, runs = tmp_path / "run.npz", []
    for _ in range(2):
        model = torch.nn.Linear(2, 1)
        runs.append({"model": model, "o": torch.optim.Adam(model.parameters())})

    def step(run):
        run["o"].zero_grad()
        run["model"](torch.ones(2)).square().sum().backward()
        run["o"].step()
        return run["model"].weight.tolist()

    step(runs[0])
    jo.save(path, runs[0])
    with pytest.raises(ValueError, match="torch optimizer's state.*the optimizer itself"):
        jo.load(path, into={"o": runs[1]["o"].state_dict()})
    with pytest.raises(ValueError, match="nothing would be restored"):
        jo.load(path, into={})
    wider = torch.nn.Linear(3, 1)
    bias = wider.bias.item()
    with pytest.raises(ValueError, match="(?s)torch says.*size mismatch"):
        jo.load(path, into={"model": wider})
    assert wider.bias.item() == bias
    jo.load(path, into=runs[1])
    assert step(runs[1]) == step(runs[0])


@pytest.mark.parametrize(
    "make",
    [
        jo.schedules.cosine_restarts,
        lambda *args: jo.schedules.warmup(jo.schedules.cosine_decay(*args), 2),
        tf.keras.optimizers.schedules.CosineDecay,
    ],
)
def test_a_schedule_in_torchs_checkpoint(make):
    torch = pytest.importorskip("torch")
    optimizer, schedule = torch.optim.SGD([torch.zeros(1)], 1.0), make(1.0, 10)
    old, new = (
        torch.optim.lr_scheduler.LambdaLR(optimizer, f) for f in (make(1.0, 1000), schedule)
    )
    optimizer.step()
    old.step()
    state = old.state_dict()
    state["_last_lr"] = list(map(float, state["_last_lr"]))  # TensorFlow's rates are np.float32
    torch.save(state, file := io.BytesIO())
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert new.last_epoch == 1 and schedule(7) == make(1.0, 10)(7)
