"""The `cuda` device of the tests: a real GPU if there is one, else the simulator.

Without a GPU each launch is also compiled for real, through the library's own dispatcher and disk
cache, to PTX and on to a cubin. So every kernel is compiled for every dtype that a test gives it.
"""

import functools
import os
from types import SimpleNamespace

import numpy as np

from jitops._core import cuda, devices, kinds
from tests.support.simulator import Memory, Simulator

CAPABILITY = (9, 0)
compiled = {}  # kernel name -> its latest build


@functools.cache
def has_real_gpu():
    try:
        return devices.gpu_count() > 0
    except (ImportError, RuntimeError):
        return False


@functools.cache
def compiler_without_driver():
    """``numba.cuda``, with the few places that ask the driver answered for it."""
    module = cuda.compiler()
    from numba.cuda import codegen, dispatcher

    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=CAPABILITY)
    dispatcher._Kernel.bind = lambda build: build._codelibrary.get_cubin()
    codegen.CUDACodeLibrary._ensure_cc = lambda _, cc: cc or (*CAPABILITY, "a")
    codegen.JITCUDACodegen.magic_tuple = lambda _: ("no driver", CAPABILITY)
    return module


def ptx_of(name):
    """The PTX of the latest launch of the kernel function called `name`, without a GPU."""
    return compiled[name].inspect_asm(None)


def _as_numba_passes(value):
    if isinstance(value, tuple):
        return tuple(map(_as_numba_passes, value))
    if isinstance(value, np.ndarray):
        return value.view(Memory)
    return {int: np.int64, float: np.float64}.get(type(value), lambda x: x)(value)


@functools.cache
def load_cupy():
    """CuPy, or its stand-in, which is then installed for the rest of the process."""
    if has_real_gpu():
        return devices.cupy()
    from tests.support import fake_cupy

    simulator = Simulator()

    def run(kernel, grid, block, args):
        assert np.prod(block) <= (kernel.max_threads or cuda.BLOCK), "the kernel needs max_threads"
        args = [x._host if isinstance(x, fake_cupy.ndarray) else x for x in args]
        if os.environ.get("JITOPS_TEST_PTX") != "0":
            compiler_without_driver()
            signature = tuple(map(kernel.dispatcher.typeof_pyval, map(_writable, args)))
            compiled[kernel.function.__name__] = kernel.dispatcher.compile(signature)
        with simulator.standing_in_for(cuda.cuda):
            simulator.launch(kernel.function, grid, block, [_as_numba_passes(x) for x in args])
        run.launches += 1

    run.launches = 0
    devices._cupy = fake_cupy
    kinds._BY_TYPE[fake_cupy.ndarray] = kinds.CUPY
    cuda.CudaKernel._run = run
    return fake_cupy


def _writable(x):
    """CuPy has no read-only arrays."""
    return np.empty((0,) * x.ndim, x.dtype) if isinstance(x, np.ndarray) else x
