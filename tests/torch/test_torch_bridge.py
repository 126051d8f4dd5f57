"""What the rows of the table do not show of torch's transforms."""

import math

import numpy as np
import pytest

import jitops as jo
from jitops._core.calls import host_plans
from jitops._core.calls.op import op
from tests.support import run_python
from tests.torch.test_torch_rows import Model, make_fx, torch

F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def scene(n):
    corners = 20 * torch.rand(n, 2)
    return (
        torch.cat([corners, corners + 5 + torch.rand(n, 2)], 1),
        torch.rand(n),
        torch.arange(n) % 3,
    )


def detect(boxes, scores, classes):
    boxes = jo.clip_boxes(boxes, boxes.shape[0], 22)
    kept = jo.batched_nms(boxes, scores, classes, 0.3)
    totals = jo.segment_sum(scores, classes, scores.shape[0])
    return boxes[kept], jo.box_iou(boxes[kept], boxes).sum(1), jo.softmax(totals)


def test_other_sizes_do_not_recompile():
    run = compiled(detect, dynamic=True)
    run(*scene(30))
    with torch.compiler.set_stance("fail_on_recompile"):
        for args in map(scene, (7, 100)):
            torch.testing.assert_close(run(*args), detect(*args))


@pytest.mark.slow
def test_inductor_trains():
    def loss(x, weight, ids):
        images = jo.group_norm(x.contiguous(memory_format=torch.channels_last), 2, weight)
        return jo.losses.softmax_cross_entropy(images.mean((2, 3)), ids)

    x, weight, ids = torch.randn(3, 4, 5, 5), torch.randn(4, requires_grad=True), torch.arange(3)
    want = F.cross_entropy(F.group_norm(x, 2, weight).mean((2, 3)), ids)
    got = torch.compile(loss, fullgraph=True)(x, weight, ids)
    torch.testing.assert_close(
        (got, *torch.autograd.grad(got, weight)), (want, *torch.autograd.grad(want, weight))
    )


@pytest.mark.slow
def test_a_saved_program_runs_in_a_new_process(tmp_path):
    sizes = ({0: torch.export.Dim.AUTO},) * 3
    program = torch.export.export(Model(detect), scene(30), dynamic_shapes=(sizes,))
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((args := scene(50), detect(*args)), tmp_path / "data.pt")
    code = """
        import sys, torch, jitops.torch
        args, want = torch.load(sys.argv[1] + "/data.pt")
        program = torch.export.load(sys.argv[1] + "/model.pt2")
        torch.testing.assert_close(program.module()(*args), want)
        print(hasattr(torch.ops.jitops, "torchvision_nms"), hasattr(torch.ops.jitops, "tf_moments"))
    """
    assert run_python(code, tmp_path) == "True True"


def test_the_stored_form_of_a_call():
    """Exported programs hold such texts. An option that they lack takes its default."""
    import jitops.torch  # noqa: F401

    text = '{"data": {"array": 0}, "segment_ids": {"array": 1}, "num_segments": {"size": 0}}'
    arrays = [torch.tensor([1.0, 2, 4], requires_grad=True), torch.tensor([1, 0, 1])]
    operator = torch.ops.jitops.segment_sum.default
    assert operator(arrays, [3], text)[0].tolist() == [2, 5, 0]
    assert operator([*arrays, arrays[0]], [3], text + '\n["Vjp", [0], [0]]')[0].tolist() == [
        2,
        1,
        2,
    ]
    torch.library.opcheck(operator, (arrays, [3], text))


def test_writes_are_declared():
    def update(table, ids, mask, labels):
        before = table * 1
        same = jo.scatter_add(table, ids, 1.0, inplace=True)
        return before, same + table, jo.label(mask, out=labels)[1]

    def arguments():
        return torch.ones(3), torch.tensor([2, 2]), torch.tensor([1, 0, 1]), torch.zeros(3).int()

    for run in (compiled(update), torch.export.export(Model(update), arguments()).module()):
        table, _, _, labels = args = arguments()
        assert [y.tolist() for y in run(*args)] == [[1, 1, 1], [2, 2, 6], 2]
        assert (table.tolist(), labels.tolist()) == ([1, 1, 3], [1, 0, 2])
    (node, _) = (n for n in make_fx(update)(*arguments()).graph.nodes if "jitops" in str(n.target))
    torch.library.opcheck(node.target, ([torch.ones(3)], [torch.tensor([2])], *node.args[2:]))
    with pytest.raises(TypeError, match="scatter_add cannot run under torch.func: target"):
        torch.vmap(update)(*[x[None] for x in arguments()])


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_autocast_is_as_for_torchs_own(wrap):
    def both(x, ids):
        return [
            (jo.losses.huber(x, x / 2), F.huber_loss(x, x / 2)),
            (jo.losses.softmax_cross_entropy(x, ids), F.cross_entropy(x, ids)),
            (jo.layer_norm(x), F.layer_norm(x, (5,))),
            (jo.softmax(x), F.softmax(x, -1)),
            (jo.batch_norm(x), F.batch_norm(x, None, None, training=True)),
        ]

    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        x = torch.randn(4, 5, device=device).bfloat16()
        with torch.autocast(device, torch.bfloat16):
            pairs = wrap(both)(x, torch.arange(4, device=device))
        assert pairs[0][0].dtype == torch.float32
        for ours, theirs in pairs:
            torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)


def test_errors_are_the_ops_own():
    run = compiled(lambda x, ids: jo.gather(x, ids))
    with pytest.raises(IndexError, match="must be in .0, 3"):
        run(torch.ones(3), torch.tensor([3]))
    with pytest.raises(ValueError, match="axis must be in"):
        make_fx(lambda x: jo.logsumexp(x, 4), tracing_mode="fake")(torch.ones(3))
    with pytest.raises(ValueError, match="a must have shape"):
        torch.vmap(jo.box_iou)(torch.ones(3, 4), torch.ones(3, 4))
    with pytest.raises(TypeError, match="huber has no gradient for its option delta"):
        torch.func.grad(lambda d: jo.losses.huber(torch.ones(2), torch.zeros(2), delta=d))(
            torch.tensor(0.5)
        )


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jo.RunningMoments().update(x),
        lambda x: jo.optim.SGD([x], 0.1).step([x + 1]),
        lambda x: jo.optim.sdca(x, x[:, 0], l2=1.0),
        lambda x: jo.grad(lambda y: (y * y).sum())(x),
        lambda x: jo.Variable(x),
        lambda x: jo.nn.Linear(2, 2)(x),
        lambda x: jo.find_objects(x.int()),
        lambda x: jo.layer_norm(x, jo.Variable(np.ones(2, "f4"))),
        lambda x: jo.nn.dropout(x, rng=np.random.default_rng(0)),
    ],
)
def test_what_a_trace_would_freeze_is_refused(call):
    def function(x):
        call(x)
        return x + 1

    x = torch.ones(3, 2)
    tracers = [make_fx(function), lambda x: torch.jit.trace(function, x)]
    for trace in tracers[: 1 + hasattr(torch.jit, "trace")]:
        with pytest.raises(TypeError, match="under torch"):
            trace(x)
    assert compiled(function, fullgraph=False)(x).shape == x.shape


def test_a_full_graph_names_what_it_cannot_hold():
    with pytest.raises(RuntimeError, match="find_objects cannot run under torch.compile"):
        compiled(lambda x: jo.find_objects(x))(torch.ones(3).int())


def test_a_backward_pass_of_eager_ops_is_not_frozen():
    x = torch.randn(3, 4, requires_grad=True)
    for _ in range(10):  # the last are replayed
        y = jo.softmax(x)
        with pytest.raises(TypeError, match="under torch"):
            make_fx(lambda y, g: torch.autograd.grad(y, x, g))(y, torch.ones(3, 4))


def test_each_run_draws_anew_and_its_gradient_agrees():
    run, x = (
        compiled(lambda x: (jo.nn.dropout(x), jo.nn.dropout(x))),
        torch.ones(200, requires_grad=True),
    )
    (first, second), (third, _) = run(x), run(x)
    assert not first.equal(second) and not first.equal(third)
    assert torch.autograd.grad(first.sum(), x)[0].equal(first)
    rows = torch.vmap(jo.nn.dropout, randomness="different")(torch.ones(2, 200))
    assert not rows[0].equal(rows[1])


def test_options_of_every_spelling():
    def function(x, mask, threshold):
        boxes = jo.box_convert(x.abs(), "xywh", "xyxy")
        return (
            jo.label(mask, np.ones((3, 3), bool), dtype=np.uint8)[0],
            jo.gather(x, ([0, 2], 1)),
            jo.layer_norm(x, np.arange(4, dtype="f4"), [1, 2, 3, 4]),
            jo.nms(boxes, x[:, 0], threshold),
            jo.segment_max(x, torch.tensor([4, 0, 4]), fill_value=-math.inf),
        )

    example = torch.randn(3, 4), torch.eye(3), torch.tensor(0.9)
    args = torch.rand(3, 4) / 4 + 1, 1 - torch.eye(3), torch.tensor(0.1)
    for run in (compiled(function), make_fx(function)(*example)):
        run(*example)
        torch.testing.assert_close(run(*args), function(*args))


@jo.primitive
def outer(a, b, *, scale=1.0):
    return a[:, None] * b * scale, (a > 0).sum()


outer.defvjp(
    lambda g, out, a, b, scale=1.0: g[0] @ b * scale,
    lambda g, out, a, b, scale=1.0: a @ g[0] * scale,
)
outer.defshape(lambda a, b, scale=1.0: [((*a.shape, *b.shape), a.dtype), ((), np.int64)])
cube = jo.elementwise(lambda x, k: k * x**3, derivative=[lambda x, k: 3 * k * x * x, None])


def test_users_ops():
    def ours(a, b):
        table, positive = outer(cube(a, 2.0), b, scale=0.5)
        return table.sum() * positive

    def theirs(a, b):
        return torch.outer(a**3, b).sum() * (a > 0).sum()

    a, b = torch.randn(5, 3).unbind(1)[:2]
    run = compiled(ours, dynamic=True)
    run(b, a)
    for transform in (lambda f: f, torch.func.grad, torch.func.hessian):
        torch.testing.assert_close(transform(ours)(a, b), transform(theirs)(a, b))
    torch.testing.assert_close(run(a, b), theirs(a, b))
    torch.testing.assert_close(torch.vmap(ours)(a[None], b[None])[0], theirs(a, b))


def test_a_primitive_of_another_shape_asks_for_a_rule():
    total = jo.primitive(lambda x: x.sum(0))
    with pytest.raises(TypeError, match="must give results of the shapes.*defshape"):
        compiled(total)(torch.ones(3, 2))
    torch.compiler.reset()
    assert compiled(lambda x: total(x + 1), fullgraph=False)(torch.ones(3, 2)).tolist() == [6, 6]


def test_without_a_full_graph_everything_still_runs():
    def function(boxes, scores, classes):
        table = jo.region_stats(classes + 1)
        return detect(boxes, scores, classes), table["area"], jo.softmax(np.ones(2)).tolist()

    args = scene(20)
    torch.testing.assert_close(compiled(function, fullgraph=False)(*args), function(*args))


def test_compile_does_not_read_an_op_that_is_given_numpy_arrays():
    @op("x")
    def is_read(x):
        return torch.compiler.is_compiling()

    assert compiled(lambda x: x + is_read(np.ones(2)), fullgraph=False)(torch.zeros(1)) == 0


def test_both_passes_of_a_graph_are_replayed(monkeypatch):
    ran, run = [], host_plans.HostPlan.run
    monkeypatch.setattr(host_plans.HostPlan, "run", lambda *args: ran.append(1) or run(*args))
    norm = compiled(lambda x, weight: jo.layer_norm(x, weight))
    for _ in range(host_plans.OFTEN + 1):
        ran.clear()
        x, weight = torch.randn(3, 5, requires_grad=True), torch.randn(5, requires_grad=True)
        seed, theirs = torch.randn(3, 5), F.layer_norm(x, (5,), weight)
        got, want = (torch.autograd.grad(y, (x, weight), seed) for y in (norm(x, weight), theirs))
        torch.testing.assert_close(got, want)
    assert len(ran) == 2


def test_batches_of_batches_and_of_gradients():
    x, weight, ids = torch.randn(2, 3, 4, 5), torch.randn(5), torch.randint(5, (3, 4))

    def each(norm, loss):
        slope = torch.func.grad(lambda w, x, ids: loss(norm(x, w), ids), (0, 1))
        return torch.vmap(torch.vmap(slope, (None, 0, 0)), (None, 0, None))(weight, x, ids)

    want = each(lambda x, w: F.layer_norm(x, (5,), w), F.cross_entropy)
    torch.testing.assert_close(each(jo.layer_norm, jo.losses.softmax_cross_entropy), want)
    jacobians = [
        torch.func.jacrev(torch.vmap(lambda x, f=f: f(x, 0)))(x[0]) for f in (jo.softmax, F.softmax)
    ]
    torch.testing.assert_close(*jacobians)
    assert torch.vmap(jo.batch_norm)(x[:0]).shape == (0, 3, 4, 5)


def test_meta_tensors_give_shapes():
    labels, count = jo.label(torch.empty(4, 5, 6, device="meta"), axes=(1, 2))
    assert (labels.shape, labels.dtype, count.shape) == ((4, 5, 6), torch.int32, (4,))


def test_other_modes_leave_calls_eager():
    with torch.utils.flop_counter.FlopCounterMode(display=False), torch.device("cpu"):
        assert jo.find_objects(torch.ones(2).int()) == [(slice(0, 2),)]
