"""From a kernel's Python to the driver: the cache of cubins, arguments, errors and threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitops as jo
from jitops._core.jit import cubins, signatures
from jitops._core.jit.cuda import BLOCK, cuda_kernel
from jitops._core.rules.warp import thread_index
from tests.support import gpu, run_python

COMPILING = {"JITOPS_TEST_CUDA": "ptx"}


@cuda_kernel
def echo(out, nothing, grid, numbers):
    if thread_index() == 0:
        flag, byte, single, (whole, double), word = numbers
        out[0], out[1], out[2], out[3], out[4], out[5] = flag, byte, single, whole, double, word
        out[6], out[7] = grid[1, 2], nothing is None


def test_every_kind_of_argument_arrives(cuda):
    out, grid = cuda.put((np.zeros(8), np.arange(6, dtype=np.int16).reshape(2, 3)))
    numbers = True, np.int8(-3), np.float32(0.25), (-(2**40), 1e300), np.uint64(2**63)
    echo.launch(1, 32, out, None, grid, numbers)
    assert cuda.get(out).tolist() == [1, -3, 0.25, -(2**40), 1e300, 2**63, 5, 1]


def test_launch_refuses_host_and_strided_arrays(cuda):
    good = cuda.xp.zeros(BLOCK, np.int64)
    for bad in (np.zeros(BLOCK, np.int64), cuda.xp.zeros(2 * BLOCK, np.int64)[::2]):
        with pytest.raises(TypeError, match="argument 1 must be a C-contiguous CuPy array"):
            echo.launch(1, BLOCK, good, bad, good, good)


@pytest.mark.parametrize("parameters", [(8,) * 7, (8,) * 8, (8,) * 7 + (4, 8)])
def test_parameters_other_than_the_compiled_ones_are_refused(parameters):
    signature = (np.dtype(np.float32), 1), np.float32
    assert signatures.packer("k", signature, (8,) * 7 + (4,)).size == 8 * signatures.SLOT
    with pytest.raises(RuntimeError, match="kernel k was compiled for parameters of"):
        signatures.packer("k", signature, parameters)


def test_a_failure_of_cuda_names_the_op(cuda, monkeypatch):
    failure = type("CUDADriverError", (RuntimeError,), {"__module__": "cupy_backends.cuda.api"})

    def fail(*_):
        raise failure("CUDA_ERROR_ILLEGAL_ADDRESS")

    x = cuda.put(np.ones(3))
    _, pull_back = jo.vjp(jo.softmax, x)  # not yet by a plan
    monkeypatch.setattr(gpu.Counted, "__call__", fail)
    for _ in range(3):  # by a plan too
        with pytest.raises(failure, match="^softmax: CUDA_ERROR_ILLEGAL_ADDRESS"):
            jo.softmax(x)
    with pytest.raises(failure, match="^the gradient of _softmax: CUDA_ERROR"):
        pull_back(x)


@pytest.mark.real_gpu
def test_running_out_of_memory_names_the_op(cuda):
    pool, boxes = cuda.xp.get_default_memory_pool(), cuda.xp.ones((30_000, 4), np.float32)
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + 2**20)
    try:
        with pytest.raises(MemoryError, match="^box_iou: Out of memory"):
            jo.box_iou(boxes, boxes)
    finally:
        pool.set_limit(size=0)


@pytest.mark.real_gpu
def test_threads_launch_side_by_side(cuda):
    def work(k):
        with cuda.xp.cuda.Stream(non_blocking=True):
            return {float(jo.losses.squared_error(rows[k], rows[0])) for _ in range(300)}

    rows = cuda.put(np.arange(8.0)[:, None].repeat(100, 1))
    work(0)
    cuda.xp.cuda.Device().synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{k * k} for k in range(8)]


def test_a_misaligned_view_is_refused(cuda):
    x = cuda.xp.zeros(17, np.uint8)[1:].view(np.float32)
    for _ in range(3):
        with pytest.raises(TypeError, match="x must start at a multiple of 4 bytes"):
            jo.softmax(x)


ADD = """
    import sys
    import numpy as np
    from jitops._core.jit.compile import rule
    from jitops._core.loops.elementwise import map_rule
    from tests.support import Device

    amount, cuda = int(sys.argv[1]), Device("cuda")
    result = cuda.call(map_rule, rule(lambda x: x + amount), (1,), np.int64, np.array([1]))
    print(result, "compiled" if "numba.cuda" in sys.modules else "loaded")
"""


@pytest.mark.slow
@pytest.mark.usefixtures("cuda")
def test_a_warm_process_imports_no_compiler(tmp_path):
    def run(amount, **settings):
        return run_python(ADD, amount, JITOPS_CACHE_DIR=tmp_path, **COMPILING, **settings)

    assert run(1, NUMBA_CUDA_DEBUGINFO=1) == "[2] compiled"
    assert [run(1), run(2), run(1)] == ["[2] compiled", "[3] compiled", "[2] loaded"]


def test_the_compilers_versions_are_in_the_key(monkeypatch, tmp_path):
    before = cubins._toolchain.__wrapped__()
    for name in ("nvidia_nvvm", "nvidia_nvjitlink"):
        (tmp_path / name / f"{name}-99.dist-info").mkdir(parents=True)
        (tmp_path / name / f"{name}-99.dist-info" / "METADATA").write_text("Version: 99")
        monkeypatch.syspath_prepend(tmp_path / name)
        assert before != (before := cubins._toolchain.__wrapped__())


@pytest.mark.slow
@pytest.mark.usefixtures("cuda")
def test_users_kernels_compile_with_numpy_2_5():
    program = """
        import numpy as np
        if vars(np).pop("row_stack", None):
            np.__all__.remove("row_stack")
        import jitops as jo
        from numba import cuda
        from tests.support import gpu

        def loss(x):
            x[0] = jo.rules.huber(x[0], x[1], 1.0)

        if gpu.has_real_gpu():
            x = jo.to_device(np.array([3.0, 0.0]), "cuda")
            cuda.jit(loss)[1, 1](x)
            assert x[0] == 2.5
        else:
            gpu.compiler_without_driver()
            assert "st.global" in cuda.compile_ptx(loss, "void(float64[:])", cc=(9, 0))[0]
        print(hasattr(np, "row_stack"))
    """
    assert run_python(program) == "False"


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import numba.cuda"])
def test_numbas_own_compiler_is_never_used_in_silence(first):
    """As when numba-cuda is only on PYTHONPATH, where its .pth file is not read."""
    program = f"""
        import sys
        sys.meta_path.remove(sys.modules.pop("_numba_cuda_redirector").finder)
        {first}
        from jitops._core.jit.cubins import compiler
        try:
            print(compiler().implementation)
        except ImportError as error:
            print(error)
    """
    assert ("got Numba's built-in one" if first else "NVIDIA") in run_python(program)


@pytest.mark.real_gpu
def test_waits_and_launches_are_counted(cuda):
    x = cuda.xp.ones(3)
    with cuda.counting() as count:
        jo.softmax(x).get(), float(x.sum()), x + x
    assert (count.launches, count.waits) == (1, 2)


def test_a_public_rule_compiles_first_thing_in_a_c_callback():
    program = """
        import numba, jitops as jo
        print(numba.cfunc("f8(f8)")(lambda x: jo.rules.huber(x, 0.0, 1.0)).ctypes(3.0))
    """
    assert run_python(program) == "2.5"
