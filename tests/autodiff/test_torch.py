import functools
import tracemalloc
import weakref

import numpy as np
import pytest

import jitops as jo
from jitops._core.calls.op import op
from tests.autodiff.test_elementwise import softplus
from tests.support import run_python

torch = pytest.importorskip("torch")


@op("x", "w")
def layer(x, w):
    hidden = np.exp(x @ w)
    return hidden.reshape(-1), hidden.sum(), np.argmax(hidden, 1)


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), (3, 2))
    ]


def test_gradcheck(inputs):
    for function, args in ((lambda *a: layer(*a)[:2], inputs), (softplus, inputs[:1])):
        assert torch.autograd.gradcheck(function, args)
        assert torch.autograd.gradgradcheck(function, args)


def test_third_order():
    x = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    ours, theirs = softplus(x), torch.nn.functional.softplus(x)
    for _ in range(3):
        ours, theirs = (torch.autograd.grad(y, x, create_graph=True)[0] for y in (ours, theirs))
        torch.testing.assert_close(ours, theirs)


def test_a_result_may_be_changed_in_place(inputs):
    x, w = inputs
    ours = torch.autograd.grad(layer(x, w)[0].mul_(3).sum(), x)
    torch.testing.assert_close(ours, torch.autograd.grad((x @ w).exp().sum() * 3, x))


def test_an_input_may_not(inputs):
    x, w = inputs[0], inputs[1].detach()
    total = layer(x, w)[1]
    w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_the_recording_lives_as_long_as_torchs_graph(inputs):
    seen = []

    @op("x")
    def f(x):
        hidden = np.exp(x)
        seen.append(weakref.ref(hidden.array))
        return hidden.sum()

    total = f(inputs[0])
    total.backward(retain_graph=True)
    total.backward()
    torch.testing.assert_close(inputs[0].grad, 2 * inputs[0].exp())
    assert seen[0]() is None
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()


def test_no_grad_modes_and_half_precision(inputs):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not layer(*inputs)[0].requires_grad
    assert not layer(*jo.stop_gradient(inputs))[0].requires_grad
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.zeros(2, dtype=dtype, requires_grad=True)
        y = softplus(x)
        y.sum().backward()
        assert y.dtype == dtype and x.grad.tolist() == [0.5, 0.5]


def test_transforms_take_tensors():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    weights = torch.tensor([3.0, 4.0])
    slope = jo.grad(lambda x: (weights * x**3).sum())(x)
    assert slope.tolist() == [9, 48]
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [18, 48]
    value, pullback = jo.vjp(np.square, x)
    assert value.requires_grad and torch.autograd.grad(pullback(weights)[0].sum(), x)[
        0
    ].tolist() == [6, 8]
    with pytest.raises(TypeError, match="differentiate with one of the two"):
        jo.Variable(np.ones(2)) * x


def test_checkpointing(inputs):
    from torch.utils.checkpoint import checkpoint

    total = checkpoint(lambda *a: layer(*a)[1], *inputs, use_reentrant=False)
    want = torch.autograd.grad((inputs[0] @ inputs[1]).exp().sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(total, inputs), want)


@pytest.mark.slow
def test_forked_data_loader_and_torch_compile():
    program = """
        import numpy as np, torch
        import jitops as jo

        jo.set_num_threads(2)
        rate = jo.schedules.polynomial_decay(1.0, 10**6)
        cube = jo.elementwise(lambda x: x**3, derivative=lambda x: 3 * x * x)
        rate(np.arange(10**6))
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, multiprocessing_context="fork",
            collate_fn=lambda batch: rate(torch.arange(10**6))[batch[0] * 250_000],
        )
        print([float(x) for x in loader])

        def loss(x):
            return (cube(x * 2) * rate(torch.tensor([0, 500_000]))).sum()

        x = torch.ones(2, requires_grad=True)
        compiled = torch.compile(loss, backend="aot_eager")
        for _ in range(2):
            compiled(x).backward()
        print(x.grad.tolist())
    """
    assert run_python(program).splitlines() == ["[1.0, 0.75, 0.5, 0.25]", "[48.0, 24.0]"]


@pytest.mark.parametrize("f", [jo.layer_norm, jo.softmax, lambda x: x - jo.logcumsumexp(x)])
def test_checkpointing_frees_the_activations(f):
    """NumPy allocates them, so `tracemalloc` sees them."""
    from torch.utils.checkpoint import checkpoint

    x = torch.randn(300, 1000, requires_grad=True)

    def layers(x):
        return functools.reduce(lambda x, _: f(x).mul_(1.5), range(10), x)

    (want,) = torch.autograd.grad(layers(x).square().sum(), x)
    checkpoint(layers, x[:2], use_reentrant=False)  # which imports much
    tracemalloc.start()
    try:
        y = checkpoint(layers, x, use_reentrant=False)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 1.5 * x.nbytes
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x)[0], want)


@pytest.mark.parametrize("asks_privately", [True, False])
@pytest.mark.parametrize("f", [jo.layer_norm, jo.softmax])
def test_a_plan_made_inside_a_checkpoint(f, asks_privately, tensor_on, rng, monkeypatch):
    from torch.utils.checkpoint import checkpoint

    if not asks_privately:
        monkeypatch.setattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None, False)
    x = tensor_on(rng.normal(size=(3, 200)), requires_grad=True)

    def layers(x):
        return functools.reduce(lambda x, _: f(x) * 2 + x, range(10), x).square().sum()

    got = torch.autograd.grad(checkpoint(layers, x, use_reentrant=False), x)
    torch.testing.assert_close(got, torch.autograd.grad(layers(x), x))


def test_saved_tensors_may_come_back_in_another_layout(tensor_on, rng):
    x = tensor_on(rng.normal(size=(30, 20)), requires_grad=True)
    (want,) = torch.autograd.grad(x.softmax(-1).square().sum(), x)
    for _ in range(3):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.t().clone().contiguous(), torch.t
        ):
            y = jo.softmax(x)
        torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x)[0], want)
