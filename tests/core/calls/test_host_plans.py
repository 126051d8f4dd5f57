"""A signature that keeps coming on the CPU is replayed from compiled code, with the same bits."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
from jitops._core import tree
from jitops._core.arrays.kinds import kind_of
from jitops._core.calls import host_plans
from jitops._core.calls.op import op
from jitops._core.jit import threads as threading
from jitops.regions.labeling.links import plan_for
from tests.core.calls.test_replay import shifted, three_torch_passes
from tests.support import threads
from tests.test_cases import in_dtype, on_arrays, rows

X = np.float32(np.cos(np.arange(48)).reshape(4, 12))
IDS = np.array([1, 0, 3, 1])


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """A list that grows with each plan that runs. Signatures are recorded at their second call."""
    ran, run = [], host_plans.HostPlan.run
    monkeypatch.setattr(host_plans, "OFTEN", 2)
    monkeypatch.setattr(host_plans.HostPlan, "run", lambda *args: ran.append(1) or run(*args))
    return ran


@rows()
def test_later_calls_give_the_same_bits(case, rng, monkeypatch):
    monkeypatch.setattr(threading, "PLANNED_GRAIN", 1)
    first = in_dtype(case.inputs(rng), "float32")
    with threads(1):  # a signature of its own
        want = case(*first)
    with threads(3):
        for call in (1, 2, 3):
            case(*on_arrays(lambda x, call=call: shifted(x, call), first))
        got = case(*first)
    for mine, ordinary in zip(tree.leaves(got), tree.leaves(want), strict=True):
        assert type(mine) is type(ordinary)
        np.testing.assert_array_equal(mine, ordinary, strict=True)


@rows(lambda case: case.grad)
def test_later_calls_give_torch_the_same_gradients(case, rng):
    torch = pytest.importorskip("torch")
    args = on_arrays(torch.tensor, in_dtype(case.inputs(rng), "float32"))
    found = three_torch_passes(case, args)
    torch.testing.assert_close(found[2], found[0], rtol=0, atol=0, equal_nan=True)


CALLS = {
    "softmax": lambda x, ids: jo.softmax(x),
    "layer_norm": lambda x, ids: jo.layer_norm(x, x[0], x[1]),
    "moments": lambda x, ids: jo.moments(x, 0)[1],
    "huber": lambda x, ids: jo.losses.huber(x, x[0]),
    "cross_entropy": jo.losses.softmax_cross_entropy,
    "segment_sum": lambda x, ids: jo.segment_sum(x, ids, 4),
    "gather": jo.gather,
    "propagate": lambda x, ids: jo.propagate(x, ids, ids, 4),
    "label": lambda x, ids: jo.label(x > 0),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_common_ops_are_replayed(call, replays):
    for _ in range(3):
        call(X, IDS)
    assert len(replays) == 1
    torch = pytest.importorskip("torch")
    kind_of(torch.tensor(X))  # the first tensor of a process takes the long way
    for _ in range(2):
        call(torch.tensor(X), torch.tensor(IDS))
    assert len(replays) == 3  # they share NumPy's plan


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "cross_entropy", "gather"])
def test_both_passes_are_replayed_for_torch(name, replays):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, dtype=torch.float64, requires_grad=True)
    for _ in range(2):
        CALLS[name](x, torch.tensor(IDS)).sum().backward()
    assert len(replays) == 2
    assert torch.autograd.gradgradcheck(lambda x: CALLS[name](x, torch.tensor(IDS)), x)


@pytest.mark.parametrize("name", ["cross_entropy", "segment_sum", "gather", "propagate"])
def test_a_bad_index_is_still_refused(name):
    for _ in range(3):
        CALLS[name](X, IDS)
    with pytest.raises(IndexError, match="got 30"):
        CALLS[name](X, IDS * 10 * (IDS == 3))


def test_what_depends_on_the_data_is_not_frozen():
    for largest in (0, 0, 0, 2, 0, 1):
        assert jo.segment_sum(X[:2], np.array([0, largest])).shape == (largest + 1, 12)


@pytest.mark.parametrize("grain", [500, 10**6], ids=["strips", "alone"])
@pytest.mark.parametrize("rank", [1, 2])
def test_labeling_is_replayed_until_the_runs_outgrow_their_room(
    grain, rank, replays, rng, monkeypatch
):
    monkeypatch.setattr(threading, "GRAIN", grain)
    monkeypatch.setattr(threading, "PLANNED_GRAIN", 1)
    shape = (150 + (grain == 500), 301)  # a signature of its own
    images = [rng.random(shape) < density for density in (0.5, 0.5, 0.5, 0, 1, 0.2, 0.6)]
    stripes = np.indices(shape)[1] % 2 == 0
    with threads(3):
        for image in [*images, stripes, stripes, images[0]]:
            labels, count = jo.label(image, connectivity=rank)
            want, regions = ndimage.label(image, ndimage.generate_binary_structure(2, rank))
            np.testing.assert_array_equal(labels, want, strict=True)
            assert (type(count), count) == (int, regions)
            plan_for.cache_clear()  # the replay must hold on to the table of links
    assert len(replays) == 6  # the last of which gave up


@pytest.mark.parametrize("unique", [False, True])
def test_replayed_labeling_counts_each_image_and_checks_its_dtype(unique, replays, rng):
    for _ in range(4):
        stack = rng.random((3, 20, 30)) < 0.4
        labels, counts = jo.label(stack, axes=(1, 2), unique=unique)
        want, regions = map(np.array, zip(*map(ndimage.label, stack), strict=True))
        earlier = (regions.cumsum() - regions)[:, None, None] * unique
        np.testing.assert_array_equal(labels, want + earlier * stack)
        np.testing.assert_array_equal(counts, regions)
    assert len(replays) == 2
    for _ in range(4):
        assert jo.label(np.ones(600, bool), dtype="uint8", unique=unique)[1] == 1
    with pytest.raises(ValueError, match="too narrow for 300"):
        jo.label(np.arange(600) % 2 == 0, dtype="uint8", unique=unique)


def test_an_option_is_not_kept_alive():
    class Number(float):
        pass

    option = Number(0.5)
    for _ in range(3):
        jo.losses.huber(X, X, delta=option)
    alive = weakref.ref(option)
    del option
    gc.collect()
    assert alive() is None


def test_no_op_goes_on_past_a_kernel_that_has_not_filled_its_real_array():
    seen = []

    @op("x")
    def with_real_scratch(x):
        scratch = np.zeros(3, np.uint8)
        threading.run_ranges(host_plans._fill, 3, 3, scratch, np.uint8(7))
        seen.append(scratch.tolist())
        return x.copy()

    for _ in range(4):
        with_real_scratch(X)
    assert seen == [[7, 7, 7]] * 4


def test_each_option_and_layout_has_its_own_plan():
    for _ in range(3):
        for fill in (0.0, -0.0, 1.0):
            filled = jo.segment_min(X[0, :1], IDS[:1], 2, fill_value=fill)[0]
            assert (filled, np.signbit(filled)) == (fill, np.signbit(fill))
        for index in (0, 1, (0, 1), (1, 1)):
            np.testing.assert_array_equal(jo.gather(X, index), X[index])
        for x in (X[:, :4].copy(), X[:, :4].copy().T, X[:, :4], X[:, :4].astype(">f4")):
            np.testing.assert_allclose(jo.moments(x, 0)[0], x.mean(0), 1e-5, 1e-7)
        jo.softmax(X, 1)
    with pytest.raises(TypeError, match="axis"):
        jo.softmax(X, True)


def test_writes_are_not_replayed():
    total = np.zeros(4, np.float32)
    for _ in range(4):
        assert jo.scatter_add(total, IDS, X[:, 0] * 0 + 1, inplace=True) is total
    assert total.tolist() == [4, 8, 0, 4]


def test_python_threads_share_the_plans_and_the_workers(monkeypatch):
    monkeypatch.setattr(threading, "PLANNED_GRAIN", 1)

    def job(k):
        x = X * np.float32(k)
        want = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True)
        return all(np.allclose(jo.softmax(x), want, 1e-4) for _ in range(300))

    with threads(3), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(job, range(8)))
