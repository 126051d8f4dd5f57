"""The `cuda` device of the tests: a real GPU if there is one, else the simulator.

Without a GPU each launch also takes the real path as far as the driver: it is compiled, through the
disk cache, to PTX and on to a cubin, and numba-cuda packs its arguments. So every kernel is
compiled for every dtype that a test gives it.
"""

import functools
import os
import re
from types import SimpleNamespace

import numpy as np

from jitops._core import cuda, devices, kinds

CAPABILITY = (9, 0)
# "python" simulates and compiles nothing; "native" runs the compiled code (see native.py).
MODE = os.environ.get("JITOPS_TEST_CUDA", "ptx")
compiled = {}  # kernel name -> the code of its latest launch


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
    from cuda.core._kernel_arg_handler import ParamHolder
    from numba.cuda import codegen, dispatcher

    def launch(stream, config, kernel, *arguments):
        ParamHolder(arguments)  # packs them as the driver would get them
        if MODE == "native":
            _simulate(_native().thread(kernel, arguments), config.grid, config.block, ())

    def bind(build):
        build._codelibrary.get_cubin()

    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=CAPABILITY)
    dispatcher.launch, dispatcher._Kernel.bind = launch, bind
    codegen.CUDACodeLibrary._ensure_cc = lambda _, cc: cc or (*CAPABILITY, "a")
    codegen.CUDACodeLibrary.get_cufunc = _note
    codegen.JITCUDACodegen.magic_tuple = lambda _: ("no driver", CAPABILITY)
    return module


@functools.cache
def simulator():
    from tests.support.simulator import Simulator  # which needs greenlet

    return Simulator()


@functools.cache
def _native():
    from tests.support.native import Native

    return Native(simulator())


def _simulate(function, grid, block, args):
    with simulator().standing_in_for(cuda.cuda):
        simulator().launch(function, grid, block, args)


def _note(library):
    compiled[re.fullmatch(r"(.*)_[0-9a-f]+", library.name)[1]] = library
    return SimpleNamespace(kernel=library)


def ptx_of(name):
    """The PTX of the latest launch of the kernel function called `name`, without a GPU."""
    return compiled[name].get_asm_str()


def _as_numba_passes(value):
    from tests.support.simulator import Memory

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

    up_to_the_driver = cuda.CudaKernel._run

    def run(kernel, grid, block, args):
        assert np.prod(block) <= (kernel.max_threads or cuda.BLOCK), "the kernel needs max_threads"
        if MODE != "python":
            compiler_without_driver()
            up_to_the_driver(kernel, grid, block, args)
        if MODE != "native":
            args = [x._host if isinstance(x, fake_cupy.ndarray) else x for x in args]
            _simulate(kernel.function, grid, block, [_as_numba_passes(x) for x in args])
        run.launches += 1

    run.launches = 0
    devices._cupy = fake_cupy
    kinds._BY_TYPE[fake_cupy.ndarray] = kinds.CUPY
    cuda.CudaKernel._run = run
    return fake_cupy
