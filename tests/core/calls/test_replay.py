"""An op's second call with one signature records a plan, and later ones replay it."""

import numpy as np
import pytest

import jitops as jo
from jitops._core import tree
from jitops._core.calls import replay
from jitops._core.calls.op import op
from tests.test_cases import assert_matches, in_dtype, of_differentiated, on_arrays, rows


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each plan that runs."""
    ran, run = [], replay.Plan.run
    monkeypatch.setattr(replay.Plan, "run", lambda *args: ran.append(1) or run(*args))
    return ran


def shifted(x, by):
    """Other floats, in the same order and with the same signs."""
    return np.asarray(x * np.float32(1 - by / 64)) if x.dtype.kind == "f" else x


def three_torch_passes(case, args):
    """The values and gradients of each of three calls of a case on the same tensors."""
    torch = pytest.importorskip("torch")
    function, point = of_differentiated(case, args)
    point, found = [x.requires_grad_() for x in point], []
    for _ in range(3):
        values = [y for y in function(*point) if y.requires_grad]
        seeds = [torch.arange(y.numel()).to(y).cos().reshape(y.shape) for y in values]
        found.append([*values, *torch.autograd.grad(values, point, seeds, allow_unused=True)])
    return found


@rows()
def test_later_calls_are_right(case, cuda, rng):
    first = in_dtype(case.inputs(rng), "float32")
    for call in range(3):
        args = on_arrays(lambda x, call=call: shifted(x, call), first)
        assert_matches(case, cuda.call(case, *args), args, "float32")


@rows(lambda case: case.grad)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_later_calls_give_torch_the_same_gradients(case, tensor_on, rng):
    torch = pytest.importorskip("torch")
    args = on_arrays(tensor_on, in_dtype(case.inputs(rng), "float32"))
    found = three_torch_passes(case, args)
    for later in found[1:]:
        torch.testing.assert_close(later, found[0], equal_nan=True)


@rows(lambda case: case.grad)
def test_later_calls_give_variables_the_same_gradients(case, cuda, rng):
    function, point = of_differentiated(case, cuda.put(in_dtype(case.inputs(rng), "float32")))
    found = []
    for _ in range(3):
        values, pull_back = jo.vjp(function, *point)
        seeds = [np.cos(np.arange(y.size)).reshape(y.shape[::-1]).T for y in values]
        found.append(cuda.get([*values, *pull_back(cuda.put(seeds))]))
    for got, want in zip(found[1] + found[2], found[0] * 2, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


def test_a_replayed_gradient_of_variables_is_differentiated_again(cuda, replays, rng):
    def slope(x):
        return (jo.grad(lambda x: jo.losses.squared_error(x, jo.softmax(x) * 2))(x) ** 2).sum()

    x = rng.normal(size=(3, 4))
    for _ in range(3):
        np.testing.assert_allclose(cuda.call(jo.grad(slope), x), jo.grad(slope)(x))
    assert replays


@pytest.mark.parametrize("function", [jo.softmax, jo.layer_norm])
def test_the_value_of_a_replayed_vjp_may_be_changed(function, cuda, rng):
    x, seed = rng.normal(size=(2, 3, 4))
    for _ in range(3):
        value, pull_back = jo.vjp(function, cuda.put(x))
        value *= 5
        np.testing.assert_allclose(cuda.call(pull_back, seed), jo.vjp(function, x)[1](seed))


def test_results_whose_size_or_count_is_read_are_replayed(cuda, replays):
    for shift in range(4):
        boxes = BOXES + np.float32(np.minimum(np.arange(6), shift)[:, None] * 9)
        assert cuda.call(jo.nms, boxes, W[:6], 0.5).tolist() == [*range(shift + 1)]
        assert cuda.call(jo.label, (np.arange(8) % 2) * (np.arange(8) < 2 * shift))[1] == shift
    assert len(replays) == 6
    with pytest.raises(ValueError, match="NaN.*row 0"):
        cuda.call(jo.nms, BOXES, W[:6] * np.nan, 0.5)


X, W, IDS = np.ones((6, 8), np.float32), np.ones(8, np.float32), np.arange(6) % 3
IMAGES, BOXES = np.ones((2, 8, 6, 6), np.float32), np.float32([[0, 0, 2, 3]] * 6)
# The op, its arguments, and the launches of its forward and its backward pass.
FEW_LAUNCHES = {
    "softmax": (jo.softmax, (X,), 1, 1),
    "layer_norm": (jo.layer_norm, (X, W, W), 1, 2),
    "group_norm": (lambda x, w: jo.group_norm(x, 2, w, w), (IMAGES, W), 1, 3),
    "box_iou": (jo.box_iou, (BOXES, BOXES), 1, 1),
    "rotated": (jo.rotated_box_iou, (X[:, :5].copy(),) * 2, 1, 1),
    "decode_boxes": (jo.decode_boxes, (BOXES, BOXES), 1, 1),
    "box_area": (jo.box_area, (BOXES,), 1, 1),
    "ciou": (lambda a, b: jo.losses.box_iou_loss(a, b, metric="ciou"), (BOXES, BOXES), 2, 2),
    "segment_sum": (lambda x, ids: jo.segment_sum(x, ids, 3, mode="drop"), (X, IDS), 1, 1),
    "huber": (jo.losses.huber, (X, X), 1, 2),
    "cross entropy": (jo.losses.softmax_cross_entropy, (X, IDS), 2, 3),
}


@pytest.mark.parametrize("name", FEW_LAUNCHES)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_both_passes_are_replayed_in_few_launches(name, device, tensor_on, replays):
    torch = pytest.importorskip("torch")
    function, args, forward, backward = FEW_LAUNCHES[name]
    tensors = [tensor_on(x, requires_grad=x.dtype.kind == "f") for x in args]
    function(*tensors), function(*tensors)
    replays.clear()
    with device.counting() as there:
        y = function(*tensors)
    with device.counting() as back:
        y.backward(torch.ones_like(y))
    assert len(replays) == 2
    assert there.launches == forward and back.launches <= backward


def test_only_a_signature_that_comes_again_is_replayed(cuda, replays):
    for n in (3, 4, 5, 4, 4):
        assert cuda.call(jo.softmax, np.zeros(n)).tolist() == [1 / n] * n
    assert len(replays) == 2


@op("x")
def times(x, factor):
    return x * factor


def test_options_that_are_equal_but_differ_have_their_own_plans(cuda, replays):
    for factor in [0.0, -0.0, 0, 1, 1.0, True] * 3:
        got, want = cuda.call(times, np.int8([1]), factor), np.int8([1]) * factor
        assert (got.dtype, got.tobytes()) == (want.dtype, want.tobytes())
    assert len(replays) == 12


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * float(x[0]),
        lambda x: x * 2 if x[0] > 1 else x * 3,
        lambda x: np.tanh(x) * 2,
        lambda x: x[::-1].cumsum(),
        lambda x: x * jo.to_device(np.arange(2.0), "cuda"),
        lambda x: x[1:],
    ],
)
def test_what_cannot_be_recorded_goes_the_ordinary_way(cuda, body, replays):
    function = op("x")(lambda x: body(x))
    for start in range(4):
        x = cuda.put(np.arange(start, start + 2.0))
        assert function(x).tolist() == body(x).tolist()
    assert not replays


def test_a_plan_freezes_no_draw(cuda):
    x = cuda.put(np.ones(64))
    assert len({jo.nn.dropout(x, 0.5).get().tobytes() for _ in range(4)}) == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: jo.segment_sum(x, ids, 3),
        lambda x, ids: jo.gather(x[:3], ids),
        lambda x, ids: jo.losses.softmax_cross_entropy(x[:, :3].copy(), ids),
    ],
)
def test_a_plan_checks_its_indices(cuda, function, replays):
    for _ in range(3):
        cuda.call(function, X, IDS)
    assert replays
    with pytest.raises(IndexError, match=r"\[2\] must be in \[0, 3\), got 3"):
        cuda.call(function, X, IDS + 1)


def test_results_keep_the_memory_order_and_share_nothing(cuda, rng):
    x = cuda.put(rng.normal(size=(5, 3))).T
    results = [jo.moments(x, 1, keepdims=True) + (jo.softmax(x),) for _ in range(3)]  # noqa: RUF005
    assert len({y.data.ptr for y in tree.leaves(results)}) == 9
    assert all(y[2].strides == x.strides for y in results)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
class TestWithTorch:
    """What a replayed backward pass leaves to the ordinary one."""

    @pytest.fixture
    def x(self, tensor_on, replays, rng):
        x = tensor_on(rng.normal(size=(3, 4)), requires_grad=True)
        jo.softmax(x), jo.losses.squared_error(x, x * 2)
        return x

    def compare(self, x, replays, loss):
        import torch

        got = loss(lambda x: jo.softmax(x), jo.losses.squared_error, x)
        assert replays
        want = loss(lambda x: torch.softmax(x, -1), torch.nn.functional.mse_loss, x)
        torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (got, want)))

    def test_second_order(self, x, replays):
        import torch

        def loss(softmax, error, x):
            (slope,) = torch.autograd.grad(error(x, softmax(x) * 2), x, create_graph=True)
            return slope.square().sum()

        self.compare(x, replays, loss)

    def test_a_result_changed_in_place(self, x, replays):
        def loss(softmax, error, x):
            y = softmax(x)
            return (y.add_(1) if error is jo.losses.squared_error else y + 1).square().sum()

        self.compare(x, replays, loss)

    def test_a_broadcast_gradient(self, x, replays):
        self.compare(x, replays, lambda softmax, _, x: softmax(x).sum(0).square().sum())

    def test_activation_checkpointing(self, x, replays):
        from torch.utils.checkpoint import checkpoint

        def loss(softmax, error, x):
            y = softmax(x)  # which makes the plan that the checkpoint must pass over
            return checkpoint(lambda y: softmax(y * 2).square().sum(), y, use_reentrant=False)

        self.compare(x, replays, loss)

    def test_an_input_changed_in_place_is_refused(self, x, replays):
        scaled = x * 2
        loss = jo.losses.squared_error(x, scaled)
        scaled += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        assert replays
