"""Each row of the table under each of torch's transforms, on inputs that were not traced."""

import numpy as np
import pytest

from jitops._core import tree
from tests.support.transforms import (
    assert_same,
    energy,
    inputs,
    like,
    of_arrays,
    positions,
    smooth_rows,
    traced_rows,
)
from tests.test_cases import arrays_in, assert_matches

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def place(request):
    torch.compiler.reset()
    return request.param


def tensors(args, place, varied=()):
    arrays = enumerate(arrays_in(args))
    return [torch.tensor(x, device=place, requires_grad=k in varied) for k, x in arrays]


def check(case, result, args):
    on_host = tree.map_leaves(lambda y: y.numpy(force=True) if torch.is_tensor(y) else y, result)
    assert_matches(case, on_host, args, "float32")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arrays):
        return self.function(*arrays)


def gradients(function, arrays):
    varied = [x for x in arrays if x.requires_grad]
    return torch.autograd.grad(
        energy(function(*arrays), torch.where), varied, materialize_grads=True
    )


@traced_rows
def test_compile(case, place):
    args = inputs(case, 0)
    function, other, varied = of_arrays(case, args), like(args, case, 1), positions(case, args)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*tensors(args, place, varied))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(case, compiled(*tensors(other, place, varied)), other)
        if varied:
            got, want = (gradients(f, tensors(other, place, varied)) for f in (compiled, function))
            assert_same(got, want)


@traced_rows
def test_export_and_opcheck(case, place):
    args = inputs(case, 0)
    function, other = of_arrays(case, args), like(args, case, 1)
    program = torch.export.export(Model(function), tuple(tensors(args, place)))
    check(case, program.module()(*tensors(other, place)), other)

    class Checked(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "jitops":
                tests = "test_schema", "test_autograd_registration", "test_faketensor"
                checked.append(torch.library.opcheck(target, args, kwargs, test_utils=tests))
            return super().call_function(target, args, kwargs)

    checked = []
    Checked(make_fx(function)(*tensors(args, place))).run(
        *tensors(other, place, positions(case, other))
    )
    assert checked


@traced_rows
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tracing(case, place):
    args = inputs(case, 0)
    function, other = of_arrays(case, args), like(args, case, 1)
    check(case, make_fx(function)(*tensors(args, place))(*tensors(other, place)), other)
    if hasattr(torch.jit, "trace"):
        traced = torch.jit.trace(function, tensors(args, place), strict=False, check_trace=False)
        check(case, traced(*tensors(other, place)), other)


@traced_rows
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int32"])
def test_declared_dtypes(case, dtype):
    """Of an empty batch, if there is one, which compiles few kernels."""
    args = (case.empty or case.inputs)(np.random.default_rng(0))
    function, arrays = of_arrays(case, args), tensors(args, "cpu")
    arrays = [x.to(getattr(torch, dtype)) if x.is_floating_point() else x for x in arrays]
    try:
        want = function(*arrays)
    except (TypeError, ValueError):
        pytest.skip(f"it takes no such {dtype}")
    got = make_fx(function)(*arrays)(*arrays)
    for actual, expected in zip(tree.leaves(got), tree.leaves(want), strict=True):
        torch.testing.assert_close(actual, torch.as_tensor(expected), equal_nan=True)


@traced_rows
def test_vmap(case, place):
    args = inputs(case, 0)
    function, batch = of_arrays(case, args), [args, like(args, case, 1)]
    stacked = [
        torch.stack(pair, -1) for pair in zip(*[tensors(x, place) for x in batch], strict=True)
    ]
    try:
        result = torch.vmap(function, -1)(*stacked)
    except TypeError as error:
        assert case.waits and "under torch.vmap: the size of its result depends" in str(error)
        return
    for k, each in enumerate(batch):
        check(case, tree.map_leaves(lambda y, k=k: y[k], result), each)
    first, *rest = tensors(args, place)
    shared = torch.vmap(lambda x: function(x, *rest))(torch.stack([first, first]))
    check(case, tree.map_leaves(lambda y: y[1], shared), args)


@smooth_rows
def test_func(case, place):
    args = inputs(case, 0, "float64")
    function, varied, arrays = of_arrays(case, args), positions(case, args), tensors(args, place)

    def total(*point):
        given = dict(enumerate(arrays)) | dict(zip(varied, point, strict=True))
        return energy(function(*given.values()), torch.where)

    point = tuple(arrays[k] for k in varied)
    slopes = torch.func.grad(total, tuple(range(len(point))))
    want = gradients(function, tensors(args, place, varied))
    assert_same(slopes(*point), want, 1e-9)
    along = tuple(
        torch.cos(torch.arange(x.numel()).to(x) + k).reshape(x.shape) for k, x in enumerate(point)
    )
    slope = sum((g * t).sum() for g, t in zip(want, along, strict=True))
    assert_same(torch.func.jvp(total, point, along)[1], slope, 1e-9)
    curvature = torch.autograd.functional.vhp(total, point, along)[1]
    assert_same(torch.func.jvp(slopes, point, along)[1], curvature, 1e-8)
