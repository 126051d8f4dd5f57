import pickle

import numpy as np
import pytest

import jitops as jo
from jitops import nn


class Block(nn.Module):
    def __init__(self, inputs=3, seed=0):
        self.linear = nn.Linear(inputs, 3, rng=seed)
        self.scale = nn.Parameter(np.full(3, 2 + seed, np.float32))
        self.register_buffer("offset", np.arange(3.0) + seed)
        self.register_buffer("calls", seed)
        self.rng = np.random.default_rng(seed)

    def forward(self, x):
        self.calls += 1
        return self.linear(x) * self.scale


class Net(nn.Module):
    def __init__(self, inputs=3, seed=0):
        self.first = Block(inputs, seed)
        self.rest = nn.ModuleList([nn.Linear(3, 2, bias=False, rng=seed)])

    def forward(self, x):
        return self.rest(self.first(x))


def arrays(module):
    state = jo.to_device(module.state_dict(), "cpu")
    return {path: x for path, x in state.items() if not isinstance(x, np.random.Generator)}


def test_members_are_listed_by_path():
    net = Net()
    assert [path for path, _ in net.named_parameters()] == [
        "first.linear.weight",
        "first.linear.bias",
        "first.scale",
        "rest.0.weight",
    ]
    assert list(dict(net.named_buffers())) == ["first.offset", "first.calls"]
    assert list(dict(net.named_modules())) == ["", "first", "first.linear", "rest", "rest.0"]
    assert net.children() == [net.first, net.rest]
    assert net.count_params() == 9 + 3 + 3 + 6
    del net.first.offset, net.first.scale
    assert net.buffers() == [0] and len(net.parameters()) == 3
    assert repr(net.rest) == "ModuleList(0=Linear(weight=(2, 3)))"


def test_a_shared_parameter_is_listed_once():
    net = Net()
    net.again = net.first
    net.tied = net.first.scale
    assert len(net.parameters()) == 4 and len(net.children()) == 2


def test_module_list():
    a, b, c = (nn.LayerNorm(2) for _ in range(3))
    stack = nn.ModuleList(iter([a]))
    stack.append(c)
    stack.insert(1, b)
    assert list(stack) == [a, b, c] and list(stack[1:]) == [b, c] and stack[-1] is c
    stack[0] = c
    del stack[1]
    assert list(stack) == [c, c] and len(stack.parameters()) == 2
    with pytest.raises(TypeError, match="must hold modules"):
        stack.extend([a, np.tanh])
    assert len(stack) == 2


def test_mistakes_in_registering():
    net = Net()
    with pytest.raises(TypeError, match="ModuleList"):
        net.layers = [nn.Linear(2, 2)]
    net.aliases = [net.first]
    with pytest.raises(TypeError, match="must stay a Parameter"):
        net.first.scale -= 1
    with pytest.raises(ValueError, match="must not contain"):
        net.first.parent = net
    with pytest.raises(ValueError, match="not yet in use"):
        net.register_buffer("first", 0)
    with pytest.raises(TypeError, match="names"):
        net.register_buffer("names", "abc")
    with pytest.raises(NotImplementedError, match="forward"):
        nn.Module()(1)
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'nothing'"):
        _ = net.nothing


def test_modes_and_gradients():
    net = Net()
    assert net.eval() is net and not any(m.training for m in net.modules())
    assert all(m.training for m in net.train().modules())
    net(np.ones((2, 3))).sum().backward()
    assert all(p.grad.dtype == np.float32 for p in net.parameters())
    net.zero_grads()
    assert all(p.grad is None for p in net.parameters())


def test_moving(cuda):
    net = Net()
    net(np.ones((2, 3), np.float32)).sum().backward()
    before, grads, parameters = arrays(net), [p.grad for p in net.parameters()], net.parameters()
    assert net.to("cuda") is net and net.device == net.first.scale.device == "cuda:0"
    assert all(a is b for a, b in zip(parameters, net.parameters(), strict=True))
    np.testing.assert_equal(cuda.get([p.grad for p in parameters]), grads)
    np.testing.assert_equal(cuda.get(net.first.offset), before["first.offset"])
    net(cuda.put(np.ones((2, 3), np.float32))).sum().backward()
    np.testing.assert_allclose(cuda.get(parameters[0].grad), 2 * grads[0], rtol=1e-5)
    net.to("cpu")
    assert all(type(x) is np.ndarray for p in parameters for x in (p.array, p.grad))
    np.testing.assert_equal(arrays(net), {**before, "first.calls": 2})


def test_moving_to_the_same_device_keeps_the_arrays(device):
    net = Net().to(device.name)
    net(device.put(np.ones((2, 3), np.float32))).sum().backward()

    def held():
        return [net.first.offset, *(x for p in net.parameters() for x in (p.array, p.grad))]

    before = held()
    net.to(device.name)
    assert all(a is b for a, b in zip(before, held(), strict=True))


def test_a_second_gpu(cuda):
    if cuda.xp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    net = Net(None).to("cuda:1")
    twin = net.copy()
    for each in (net, twin):
        each(jo.to_device(np.ones((2, 3), np.float32), "cuda:1")).sum().backward()
    for each in (net, twin, net.copy(), net.repeat(1)[0]):
        assert (
            {p.array.device.id for p in each.parameters()} == {each.first.offset.device.id} == {1}
        )
    net.to("cuda:0")
    assert {x.device.id for p in net.parameters() for x in (p.array, p.grad)} == {0}


def test_an_override_of_to_is_called_at_any_depth(cuda):
    class Table(nn.Module):
        table = np.ones(2)

        def to(self, device):
            self.table = jo.to_device(self.table, device)
            return super().to(device)

    stack = nn.ModuleList([nn.ModuleList([Table()])]).to("cuda")
    assert isinstance(stack[0][0].table, cuda.xp.ndarray)


def test_late_members_appear_on_the_module_s_device(device):
    net = Net(None).to(device.name)
    weight = net.first.linear.weight
    assert not weight.initialized
    with pytest.warns(UserWarning, match="first.linear.weight"):
        assert net.count_params() == 12
    with pytest.raises(ValueError, match="not initialized"):
        weight * 2
    net(device.put(np.ones((2, 5), np.float32)))
    np.testing.assert_equal(device.get(weight), nn.Linear(5, 3, rng=0).weight.array)
    net.extra = nn.Parameter(np.ones(2))
    net.rest.append(nn.Linear(2, 2))
    net.register_buffer("seen", np.zeros(2))
    device.get([net.extra, net.rest[1].bias, net.seen])


def test_a_failed_first_call_initializes_nothing(cuda):
    layer = nn.Linear(None, 2, rng=0).to("cuda")
    with pytest.raises(TypeError, match="same device"):
        layer(np.ones((1, 7)))
    layer(cuda.put(np.ones((1, 3))))
    np.testing.assert_equal(cuda.get(layer.weight), nn.Linear(3, 2, rng=0).weight.array)


def test_a_bad_device_moves_nothing():
    with pytest.raises(ValueError, match="device"):
        Net().to("gpu")


@pytest.mark.parametrize(
    "options, error",
    [
        ({}, TypeError),
        ({"array": [1.0], "initializer": 0}, TypeError),
        ({"array": [1, 2]}, TypeError),
        ({"shape": -1, "initializer": 0}, ValueError),
        ({"shape": 2, "initializer": "zeros"}, TypeError),
        ({"shape": 2, "initializer": lambda rng, shape: np.ones(3)}, ValueError),
        ({"shape": (2**30, 2**30), "initializer": 0}, MemoryError),
    ],
)
def test_bad_parameters(options, error):
    with pytest.raises(error):
        nn.Parameter(**options)


def test_initialize_checks_the_known_lengths():
    with pytest.raises(ValueError, match=r"\(2, None\)"):
        nn.Parameter(shape=(2, None), initializer=0).initialize((3, 3))


@pytest.mark.parametrize("clone", [nn.Module.copy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_independent(device, clone):
    net, x = Net().to(device.name), device.put(np.ones((2, 3), np.float32))
    net.tied = net.first.scale
    net(x).sum().backward()
    twin, before = clone(net), arrays(net)
    np.testing.assert_equal(arrays(twin), before)
    assert twin.tied is twin.first.scale and twin.tied.grad is None and twin.device == net.device
    net.zero_grads()
    twin(x).sum().backward()
    twin.tied.array += 1
    twin.first.offset += 1
    assert net.tied.grad is None and twin.tied.grad is not None
    np.testing.assert_equal(arrays(net), before)


@pytest.mark.parametrize("inputs", [3, None])
@pytest.mark.parametrize("mode", ["share", "copy", "init"])
def test_repeat(device, mode, inputs):
    block, x = Block(inputs).to(device.name), device.put(np.ones((2, 3), np.float32))
    repeats = block.repeat(2, mode=mode)
    repeats(x), block(x)
    a, b = repeats
    assert len({id(a), id(b), id(block)}) == 3 and repeats.device == block.device
    assert (a.linear.weight is b.linear.weight is block.linear.weight) == (mode == "share")
    assert (a.offset is b.offset) == (mode == "share")
    weights = {device.get(each.linear.weight).tobytes() for each in (a, b, block)}
    assert len(weights) == (3 if mode == "init" else 1)
    assert repeats.count_params() == (15 if mode == "share" else 30)
    assert a.rng.random() != b.rng.random()


def test_shared_repeats_add_their_gradients_and_move_together(cuda):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.array[...] = 2
    layer.register_buffer("seen", np.zeros(1))
    repeats = layer.repeat(3, "share").to("cuda")
    repeats(cuda.put(np.ones(1))).backward()
    assert cuda.get(layer.weight.grad) == 3 * 2**2 and repeats[0].seen is repeats[2].seen


def test_repeat_resets_running_statistics():
    norm = nn.BatchNorm(1)
    norm(np.array([[1.0], [5.0]]))
    np.testing.assert_equal(arrays(norm.repeat(1)[0]), arrays(nn.BatchNorm(1)))
    assert len(norm.repeat(0)) == 0
    with pytest.raises(ValueError, match="mode"):
        norm.repeat(2, "clone")


@pytest.mark.parametrize("inputs", [3, None])
@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_copy_params_from(device, cuda, source, inputs):
    net, other = Net(inputs).to(device.name), Net(seed=1).to(source)
    held = net.first.scale.array
    net.copy_params_from(other, buffers=False)
    unchanged = {"first.offset": np.arange(3.0), "first.calls": 0}
    np.testing.assert_equal(arrays(net), {**arrays(other), **unchanged})
    net.copy_params_from(other)
    np.testing.assert_equal(arrays(net), arrays(Net(seed=1)))
    assert net.first.scale.array is held
    device.get(net.parameters())
    net.first.linear.weight.array += 1
    np.testing.assert_equal(arrays(other), arrays(Net(seed=1)))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda s: s.pop("rest.0.weight"), "no entry for 'rest.0.weight'"),
        (lambda s: s.update(more=1), "unexpected entries: 'more'"),
        (lambda s: s.update({"rest.0.weight": np.ones((3, 2))}), r"rest.0.weight .* \(2, 3\)"),
        (lambda s: s.update({"rest.0.weight": None}), "must be an array"),
        (lambda s: s.update({"rest.0.weight": np.ones((2, 3), complex)}), "complex"),
        (lambda s: s.update({"first.calls": "three"}), "must be a number"),
        (lambda s: s.update({"first.rng": 3}), "Generator"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    net, state = Net(), Net(seed=1).state_dict()
    change(state)
    with pytest.raises(ValueError, match=message):
        net.load_state_dict(state)
    np.testing.assert_equal(arrays(net), arrays(Net()))


def test_a_state_dict_is_a_snapshot():
    net = Net()
    state = net.state_dict()
    net.first.scale.array += 1
    draw = net.first.rng.random()
    net.load_state_dict(state)
    np.testing.assert_equal(arrays(net), arrays(Net()))
    assert net.first.rng.random() == draw
    with pytest.raises(ValueError, match="first.linear.weight"):
        net.copy_params_from(Net(4))


def test_members_with_a_state_of_their_own():
    def make(*seen):
        net = Net(seed=len(seen))
        net.first.inputs, net.log = jo.RunningMoments(), jo.Summary()
        for x in seen:
            net.first.inputs.update(np.array([x]))
            net.log.add({"x": x})
        return net

    net, state = make(9.0), make(1.0, 3.0).state_dict()
    with pytest.raises(ValueError, match="does not fit log"):
        net.load_state_dict({**state, "log": 3})
    np.testing.assert_equal(arrays(net), arrays(make(9.0)))
    net.copy_params_from(make(1.0, 3.0))
    assert net.first.inputs.mean == 2 and net.log.means() == {"x": 2}
    del state["log"]
    with pytest.warns(UserWarning, match="Summary log"):
        net.load_state_dict(state)
    assert net.log.means() == {}
