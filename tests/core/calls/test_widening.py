"""Plans read and write half precision directly, and give what a widened copy would."""

import tracemalloc

import numpy as np
import pytest

import jitops as jo
from jitops._core.arrays import unwidened
from jitops._core.calls import host_plans, sketch, widening
from jitops._core.calls.op import op
from jitops._core.jit.compile import rule
from jitops._core.loops.elementwise import map_rule

torch = pytest.importorskip("torch")
F, checkpoint = torch.nn.functional, pytest.importorskip("torch.utils.checkpoint")
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])


@pytest.fixture
def scratch(monkeypatch):
    """The bytes of each buffer that a plan's steps use, other than the arguments."""
    sizes, settled = [], widening.settled

    def noted(recording, *rest):
        passes = settled(recording, *rest)
        sizes.extend(recording.sizes[k] for steps in passes for k in sketch.buffers_in(steps))
        return passes

    monkeypatch.setattr(unwidened, "LARGE", 64)
    monkeypatch.setattr(widening, "settled", noted)
    return sizes


_times = rule(lambda a, b: a * b)


@op("a", "b")
def product(a, b):
    return map_rule(_times, a.shape, a.dtype, a, b)


@HALVES
def test_every_value_is_read_and_rounded_as_torch_does(dtype, device, tensor_on, scratch):
    bits = np.arange(1 << 16).astype(np.int16)
    if device.simulated:
        bits = bits[(bits % 509 == 0) | ((bits + 1) % 1024 < 3) | (bits & 0x7FFF == 0x7F80)]
    x = tensor_on(bits).view(dtype)
    for factor in (1.0, 1.5, 1 + 2**-8, 1 + 2**-11, 0.3):
        by = torch.full_like(x, factor, dtype=torch.float32)
        got, want = product(x, by), (x * by).to(dtype)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        assert (got.signbit() == want.signbit())[~want.isnan()].all()
    assert max(scratch) == x.nbytes


# Ours, torch's, the shapes, and whether the backward pass also needs no float32 copy.
MATRIX, ROW, IMAGES = (6, 35), (35,), (2, 3, 5, 7)
CALLS = {
    "layer_norm": (jo.layer_norm, lambda x, *p: F.layer_norm(x, ROW, *p), [MATRIX, ROW, ROW], True),
    "softmax": (jo.softmax, lambda x: x.softmax(-1), [MATRIX], True),
    "log_softmax": (lambda x: jo.log_softmax(x, 1), lambda x: x.log_softmax(1), [(2, 9, 8)], True),
    "cross-entropy": (
        lambda x: jo.losses.softmax_cross_entropy(x, *_edges(x, [3, 0, 34] * 2)),
        lambda x: F.cross_entropy(x, *_edges(x, [3, 0, 34] * 2)),
        [MATRIX],
        True,
    ),
    "logsumexp": (lambda x: jo.logsumexp(x, 1), lambda x: x.logsumexp(1), [IMAGES], True),
    "huber": (jo.losses.huber, F.huber_loss, [MATRIX, MATRIX], False),
}


@pytest.mark.parametrize("name", CALLS)
def test_both_passes(name, device, tensor_on, scratch, rng):
    ours, theirs, shapes, is_direct = CALLS[name]
    dtype = torch.float16 if name == "softmax" else torch.bfloat16
    args = [tensor_on(rng.normal(size=(1 + np.prod(s)))).to(dtype)[1:].view(s) for s in shapes]
    exact = [x.double().requires_grad_() for x in args]
    want = theirs(*exact)
    torch.testing.assert_close(ours(*args), want.to(dtype))
    assert 0 < max(scratch) <= args[0].nbytes

    got, seed = ours(*[x.requires_grad_() for x in args]), torch.rand_like(want).to(dtype)
    got.mul_(1)  # as a result that is a view would forbid
    slopes = [x.to(dtype) for x in torch.autograd.grad(want, exact, seed.double())]
    assert "JitopsPlan" in str(got.grad_fn.next_functions)
    torch.testing.assert_close(torch.autograd.grad(got, args, seed), slopes, rtol=0.02, atol=1e-4)
    assert not is_direct or max(scratch) <= args[0].nbytes


def _edges(x, *rows):
    return [torch.tensor(row, device=x.device) for row in rows]


def _boxes(x):
    return torch.tensor([[0.5, 1, 7, 8]] * 2, device=x.device)


# A call, the shapes, and the most bytes that a buffer of either pass may have.
INDEXED = {
    "gather": (lambda x: jo.gather(x, *_edges(x, [1, 0] * 20)), [(2, 35)], 40 * 35 * 2),
    "segment_sum": (lambda x: jo.segment_sum(x, *_edges(x, [1, 0] * 20), 2), [(40, 9)], 720),
    "propagate": (
        lambda x, w: jo.propagate(x, *_edges(x, [7, 0, 3], [1, 0, 1]), 2, weights=w),
        [(8, 41), (3,)],
        8 * 41 * 4,  # its gradient is summed in float32
    ),
    "box_iou": (jo.box_iou, [(20, 4), (24, 4)], 20 * 24 * 2),
    "aligned": (lambda a, b: jo.box_iou(a, b, aligned=True), [(20, 4), (20, 4)], 20 * 4 * 2),
    "roi_align": (lambda x: jo.roi_align(x, _boxes(x), 6), [(1, 9, 4, 4)], None),
}


@pytest.mark.compiled
@pytest.mark.parametrize("name", INDEXED)
def test_ops_that_index(name, device, tensor_on, scratch, rng):
    call, shapes, most = INDEXED[name]
    args = [tensor_on(rng.normal(size=s)).bfloat16().requires_grad_() for s in shapes]
    got = call(*args)
    assert "JitopsPlan" in str(got.grad_fn)
    seed = torch.rand_like(got)
    slopes = torch.autograd.grad(got, args, seed)
    assert max(scratch) <= most if most else 2 * got.nbytes not in scratch

    wide = [x.detach().float().requires_grad_() for x in args]
    want = call(*wide)
    wanted = [want, *torch.autograd.grad(want, wide, seed.float())]
    torch.testing.assert_close([got, *slopes], [x.bfloat16() for x in wanted])


def test_variances_stay_float32_and_arrays_are_replayed(device, scratch, rng):
    x = (300 * rng.normal(size=(40, 3))).astype(np.float16)
    mean, var = device.call(jo.moments, x, 0)
    assert (mean.dtype, var.dtype) == (np.float16, np.float32) and 0 < max(scratch) < x.nbytes
    np.testing.assert_allclose([mean, var], [x.mean(0, float), x.var(0, float)], 1e-3)


@HALVES
def test_small_calls_keep_their_bits(dtype, rng):
    x, ids = torch.tensor(rng.normal(size=(5, 7))).to(dtype), torch.tensor([0, 2, 2, 1, 0])
    for call in (jo.softmax, lambda x: jo.segment_sum(x, ids, 3), lambda x: jo.gather(x, ids)):
        first, *_, last = [call(x) for _ in range(host_plans.OFTEN + 1)]
        assert first.dtype == last.dtype == dtype and torch.equal(first, last)


def test_a_first_large_call_makes_no_widened_copy(rng):
    x = rng.normal(size=(1024, 512)).astype(np.float16)
    jo.softmax(x[1:])
    tracemalloc.start()
    try:
        jo.softmax(x)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * x.nbytes
    finally:
        tracemalloc.stop()


def test_every_kind_and_layout_is_replayed(device, scratch, rng):
    x = rng.normal(size=(6, 70)).astype(np.float16)
    for view in (lambda x: x[:, ::2]), (lambda x: x[:, :35].T):
        want = torch.tensor(view(x).astype(float)).softmax(-1)
        np.testing.assert_allclose(device.call(lambda x: jo.softmax(view(x)), x), want, 1e-3)  # noqa: B023
        assert 0 < max(scratch) <= x.nbytes / 2
        scratch.clear()


def test_boxes_by_column_are_replayed(device, scratch, rng):
    columns = rng.integers(0, 40, (4, 20)).astype(np.float16)
    got = device.call(lambda x: jo.clip_boxes(x.T, 30, 30), columns)
    np.testing.assert_array_equal(got, columns.T.clip(0, 30), strict=True)
    assert max(scratch) == columns.nbytes


def test_jax_and_its_numpy_arrays_are_replayed(scratch, rng):
    jnp = pytest.importorskip("jax.numpy")
    x, weight = rng.integers(-9, 9, (6, 35)), [0.5] * 35
    want = F.layer_norm(torch.tensor(x).double(), ROW) / 2
    for given in (
        jnp.asarray(x, jnp.bfloat16),
        np.asarray(jnp.asarray(x[::-1], jnp.bfloat16))[::-1],
    ):
        got = jo.layer_norm(given, weight)
        assert type(got) is type(given) and got.dtype == given.dtype
        np.testing.assert_allclose(np.asarray(got, float), want, 2**-8, 1e-6)
    assert max(scratch) == 2 * x.size


@pytest.mark.parametrize("part", [np.s_[:], np.s_[..., 1:]], ids=["channels last", "sliced"])
def test_a_checkpoint_replays_from_the_first_call(part, scratch, rng):
    def step(norm, x):
        return norm(x[part], 2).sin()

    x = torch.tensor(rng.normal(size=(2, 20, 21, 8))).bfloat16().permute(0, 3, 1, 2)
    exact = x.double().requires_grad_()
    y = checkpoint.checkpoint(step, jo.group_norm, x.requires_grad_(), use_reentrant=False)
    (want,) = torch.autograd.grad(step(F.group_norm, exact).sum(), exact)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0].double(), want, rtol=0, atol=0.03)
    assert max(scratch) == y.nbytes and "JitopsPlan" in str(y.grad_fn.next_functions)


def test_losses_in_fortran_order(device, scratch, rng):
    x, ids = rng.normal(size=(35, 6)).astype(np.float16), np.array([3, 0, 34] * 2)
    exact = torch.tensor(x.T.astype(float))
    for call, want in (
        (lambda x, _: jo.losses.huber(x.T, 0 * x[0, :1]), F.huber_loss(exact, 0 * exact)),
        (
            lambda x, ids: jo.losses.softmax_cross_entropy(x.T, ids),
            F.cross_entropy(exact, torch.tensor(ids)),
        ),
    ):
        np.testing.assert_allclose(device.call(call, x, ids), want, 1e-3)
        assert 0 < max(scratch) < x.nbytes
        scratch.clear()
