"""Living with torch, JAX and CuPy on one GPU: memory, streams and graphs."""

import contextlib
import gc

import numpy as np
import pytest

import jitops as jo
from jitops._core import tree
from tests.support import run_python
from tests.test_cases import assert_matches, in_dtype, on_arrays, rows

NEGATIVE_NAN = -np.float64("nan")
DELAY = 300_000_000  # cycles


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def on_jax_gpu():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    return jax


@pytest.fixture
def delay(cuda):
    """Keeps CuPy's current stream busy for a while."""
    source = (
        'extern "C" __global__ void spin(long long n) { for (n += clock64(); clock64() < n;); }'
    )
    spin = cuda.xp.RawKernel(source, "spin")
    spin((1,), (1,), (0,))
    return lambda: spin((1,), (1,), (DELAY,))


def test_overlapping_views_are_read_before_they_are_written(device, tensor_on):
    n = 600 if device.simulated else 1 << 20
    x, ids = tensor_on(np.arange(n + 1.0)), tensor_on(np.arange(n))
    jo.scatter_update(x[1:], ids, x[:-1], inplace=True)
    assert x.tolist() == [0, *range(n)]


@pytest.mark.parametrize("nan", [np.nan, NEGATIVE_NAN])
def test_a_nan_score_ranks_last_whatever_its_sign(device, nan):
    scores, grades = np.array([1, nan, 3, 2]), np.array([1.0, 0, 3, 2])
    by_hand = np.log(np.exp([3, 2, 1, 0]).sum() * np.exp([2, 1, 0]).sum() * (np.e + 1)) - 6
    assert device.call(jo.losses.list_mle, grades, scores) == pytest.approx(by_hand)
    assert device.call(jo.metrics.ndcg, scores, grades) == pytest.approx(1)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (([0, 2],), "index 2 is out of bounds for axis 0 with size 2"),
        ((..., [-5]), "index -5 is out of bounds for axis 2 with size 4"),
        ((None, 1, [[3]]), "index 3 is out of bounds for axis 1 with size 3"),
        ((np.eye(2, 3, dtype=bool), [1, 4]), "index 4 is out of bounds for axis 2 with size 4"),
    ],
)
def test_a_variable_wraps_no_index(device, key, message):
    x = jo.Variable(device.put(np.arange(24.0).reshape(2, 3, 4)))
    with pytest.raises(IndexError, match=message):
        x[key]
    assert device.get(x[..., [-4, 3]]).tolist() == device.get(x)[..., [0, 3]].tolist()


@pytest.mark.real_gpu
def test_torchs_allocator_gives_results_and_scratch(cuda, torch):
    boxes, mask = torch.rand(2000, 4, device="cuda"), torch.rand(500, 500, device="cuda") > 0.5
    pool = cuda.xp.get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    held, before = pool.total_bytes(), torch.cuda.memory_allocated()
    for _ in range(3):
        results = jo.box_iou(boxes, boxes), jo.label(mask)[0], jo.nms(boxes, boxes[:, 0], 0.5)
        assert torch.cuda.memory_allocated() - before >= 4 * (2000**2 + 500**2)
        assert all(y.untyped_storage().resizable() for y in results)
        del results
        assert torch.cuda.memory_allocated() == before and pool.total_bytes() == held


@rows(lambda case: not case.waits)
@pytest.mark.real_gpu
def test_an_op_that_does_not_wait_is_captured_in_a_graph(case, torch, rng):
    args = in_dtype(case.inputs(rng), "float32")
    tensors = on_arrays(lambda x: torch.tensor(x, device="cuda"), args)
    case(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case(*tensors)
    arrays = [y for y in tree.leaves(result) if torch.is_tensor(y)]
    for y in arrays:
        y.fill_(1)
    _ = [case(*tensors) for _ in range(3)]  # which would take the graph's memory if it were free
    graph.replay()
    on_host = tree.map_leaves(lambda y: y.cpu().numpy() if torch.is_tensor(y) else y, result)
    assert_matches(case, on_host, args, "float32")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jo.nn.dropout(x, rng=np.random.default_rng(0)),
        lambda x: jo.random.add_noise(x, 1.0),
        lambda x: jo.random.categorical(x, check=False),
        lambda x: jo.optim.Adam([x], 0.1).step([x + 1]),
        lambda x: jo.RunningMoments().update(x),
    ],
)
def test_what_a_graph_would_freeze_is_refused(cuda, call, monkeypatch):
    x = cuda.put(np.ones(4))
    call(x), x + 1
    if cuda.simulated:
        monkeypatch.setattr(cuda.xp.cuda.runtime, "streamIsCapturing", lambda stream: True)
    with contextlib.ExitStack() as stack:
        if not cuda.simulated:
            stream = stack.enter_context(cuda.xp.cuda.Stream(non_blocking=True))
            stream.begin_capture(), stack.callback(stream.end_capture)
        with pytest.raises(RuntimeError, match="a CUDA graph would replay"):
            call(x)


@pytest.mark.real_gpu
def test_a_training_step_is_captured_in_a_graph(torch):
    def gradients(norm, loss):
        return torch.autograd.grad(loss(norm(x, w, w), x.detach()), (x, w))

    x, w = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((64, 96), 96))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(jo.layer_norm, jo.losses.huber)
    with torch.cuda.graph(graph, stream=stream):
        got = gradients(jo.layer_norm, jo.losses.huber)
    x.data.normal_()
    graph.replay()
    theirs = torch.nn.functional
    want = gradients(lambda x, w, b: theirs.layer_norm(x, (96,), w, b), theirs.huber_loss)
    torch.testing.assert_close(got, want)


@pytest.mark.real_gpu
def test_torchs_current_stream_is_used(torch):
    stream, x = torch.cuda.Stream(), torch.zeros(1 << 20, device="cuda", requires_grad=True)
    for value in range(1, 5):  # the later calls are replayed
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY)  # any other stream would read x before it is filled
            x.data.fill_(value)
            y = jo.losses.squared_error(x, torch.zeros_like(x), reduction="none")
            (slope,) = torch.autograd.grad(y.sum(), x)
        stream.synchronize()
        assert (y == value**2).all() and (slope == 2 * value).all()


@pytest.mark.real_gpu
def test_cupy_arrays_beside_tensors_keep_their_own_order(cuda, torch, delay):
    x, zeros = cuda.xp.zeros(1 << 20, np.float32), torch.zeros(1 << 20, device="cuda")
    jo.losses.squared_error(zeros, x), x.fill(1), torch.cuda.synchronize()
    with cuda.xp.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        delay(), x.fill(3)
        assert jo.losses.squared_error(zeros, x).item() == 9
        torch.cuda._sleep(DELAY)
        loss = jo.losses.squared_error(zeros, x)
        x.fill(5)
        assert loss.item() == 9


@pytest.mark.slow
@pytest.mark.real_gpu
@pytest.mark.usefixtures("torch")
def test_cupys_per_thread_default_stream():
    program = """
        import cupy, torch, jitops as jo
        from jitops._core.jit.driver import current_stream

        with cupy.cuda.Stream.null:
            print(current_stream() == cupy.cuda.runtime.streamPerThread)
        x = torch.zeros(1 << 20, device="cuda")
        for value in range(3):
            torch.cuda._sleep(300_000_000)
            print(jo.moments(x.fill_(value), skip_nan=True)[0].item())
    """
    lines = run_python(program, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=1).split()
    assert lines == ["True", "0.0", "1.0", "2.0"]


@pytest.mark.real_gpu
def test_jax_can_compute_with_columns_at_any_offset(on_jax_gpu):
    labels = on_jax_gpu.numpy.array([[1, 1, 0], [2, 0, 3]])
    table = jo.region_stats(labels, labels * 2.0)
    doubled = on_jax_gpu.jit(lambda table: {key: 2 * x for key, x in table.items()})(table)
    assert doubled["mean"].tolist() == [4, 8, 12] and doubled["max"].tolist() == [4, 8, 12]


@pytest.mark.real_gpu
def test_a_jax_input_lives_until_the_kernel_has_read_it(cuda, on_jax_gpu, delay):
    def ones():
        return on_jax_gpu.numpy.ones(1 << 22).block_until_ready()

    jo.moments(ones()), (ones() * 7).block_until_ready()
    with cuda.xp.cuda.Stream(non_blocking=True):
        delay()
        mean, _ = jo.moments(ones())
        _ = [(ones() * 7).block_until_ready() for _ in range(8)]
    assert mean == 1


@pytest.mark.real_gpu
def test_a_result_lives_until_jax_has_read_it(on_jax_gpu):
    jax, n = on_jax_gpu, 1 << 20

    @jax.jit
    def late_sum(y, m):
        m = jax.lax.fori_loop(0, 200, lambda _, m: jax.numpy.tanh(m @ m), m)
        return (y + m[0, 0]).sum()

    m, ones, zeros = jax.numpy.zeros((2048, 2048)), jax.numpy.ones(n), jax.numpy.zeros(n)
    for _ in range(2):
        total = late_sum(jo.losses.squared_error(ones, zeros, reduction="none"), m)
        _ = [jo.losses.squared_error(zeros, zeros, reduction="none") for _ in range(4)]
        assert total == n


@pytest.mark.real_gpu
def test_matrices_can_be_multiplied(cuda):
    layer, x = jo.nn.Linear(3, 2, rng=0), np.ones((4, 3), np.float32)
    want = jo.stop_gradient(layer(x))
    layer.to("cuda")
    np.testing.assert_allclose(cuda.get(layer(cuda.put(x))), want, rtol=1e-5)
