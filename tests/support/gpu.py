"""The `cuda` device of the tests: a real GPU if there is one, else the simulator.

Without a GPU a launch can still take the real path as far as the driver: it is compiled, through
the disk cache, to a cubin, and its arguments are packed. That takes a second, so by default it is
done for the first signature of each kernel's source, and for every launch of a test that is marked
``compiled``. The simulator then rebuilds the arguments from the numbers.
"""

import functools
import os
import pickle
from types import SimpleNamespace
from unittest import mock

import numpy as np

from jitops._core import devices
from jitops._core.arrays import kinds
from jitops._core.jit import cache, cubins, cuda, signatures
from jitops._core.jit.compile import key_of

ARCHITECTURE = 90
# "ptx" compiles every launch and "python" none; "native" runs the compiled code (see native.py).
# On a real GPU, "unpooled" gives each array its own allocation, whose ends a sanitizer can see.
MODE = os.environ.get("JITOPS_TEST_CUDA", "sample")
sampled = {}  # the code of a kernel function -> the first program that ran it
launched = {}  # kernel name -> the kernel and the signature of its latest launch
launches = 0


@functools.cache
def has_real_gpu():
    try:
        return devices.gpu_count() > 0
    except (ImportError, RuntimeError):
        return False


@functools.cache
def simulator():
    from tests.support.simulator import Simulator  # which needs greenlet

    return Simulator()


@functools.cache
def _native():
    from tests.support.native import Native

    return Native(simulator())


def ptx_of(name):
    """The PTX that was assembled for the latest launch of the kernel function called `name`."""
    return code_of(*launched[name])[0]


@functools.cache
def compiler_without_driver():
    """``numba.cuda``, with the question that it asks the driver about each rule answered for it."""
    module = cubins.compiler()
    gpu = SimpleNamespace(compute_capability=divmod(ARCHITECTURE, 10))
    module.dispatcher.get_current_device = lambda: gpu
    return module


_build = cubins.build


def _ir_identity(function, signature, bounds):
    return "NVVM IR", key_of(function), signature, bounds, cubins._toolchain()


def _build_and_keep_ir(function, signature, bounds, arch):
    nvvm = (cubins.compiler() if has_real_gpu() else compiler_without_driver()).cudadrv.nvvm
    with mock.patch.object(nvvm, "compile_ir", wraps=nvvm.compile_ir) as compile_ir:
        ptx, cubin = _build(function, signature, bounds, arch)
    modules = compile_ir.call_args[0][0]
    if key_of(function):
        cache.store(_ir_identity(function, signature, bounds), pickle.dumps((ptx, cubin, modules)))
    return ptx, cubin, modules


def code_of(kernel, signature):
    """A kernel's PTX, cubin and modules of NVVM IR, which an earlier run may have left on disk."""
    build = kernel.function, signature, kernel.bounds
    return cache.load(_ir_identity(*build)) or _build_and_keep_ir(*build, ARCHITECTURE)


class Simulated:
    """Stands in for a `driver.Program`."""

    def __init__(self, kernel, signature):
        self.kernel, self.signature = kernel, signature

    @functools.cached_property
    def packer(self):
        function = self.kernel.function
        cubin = cubins.cubin_of(function, self.signature, self.kernel.bounds, ARCHITECTURE)
        return signatures.packer(function.__name__, self.signature, cubin.parameters)

    def is_compiled(self):
        if MODE == "sample":
            return sampled.setdefault(self.kernel.function.__code__, self) is self
        return MODE != "python"

    def resident_blocks(self, threads):
        return 8 * devices.multiprocessors()

    def __call__(self, dimensions, stream, flat):
        grid, block = dimensions[:3], dimensions[3:]
        packed = self.is_compiled() and self.packer.pack(*flat)
        assert np.prod(block) <= self.kernel.bounds[0], "the kernel needs max_threads"
        thread = MODE == "native" and _native().thread(self.kernel, self.signature, packed)
        with simulator().standing_in_for(cuda.cuda):
            if thread:
                simulator().launch(thread, grid, block, (), together=1)
            else:
                args = _rebuilt(self.signature, iter(flat))
                simulator().launch(self.kernel.function, grid, block, args)


def _rebuilt(signature, numbers):
    from tests.support.fake_cupy import at_address

    def value(entry):
        if not isinstance(entry, tuple):
            return entry and {int: np.int64, float: np.float64}.get(entry, entry)(next(numbers))
        if len(entry) == 1:
            return _rebuilt(*entry, numbers)
        _, _, address, *sizes = (next(numbers) for _ in range(3 + 2 * entry[1]))
        return at_address(address, sizes[: entry[1]], entry[0])

    return tuple(map(value, signature))


class Counted:
    """A program whose launches are noted."""

    def __init__(self, program, kernel, signature):
        self.program, self.build = program, (kernel, signature)
        self.resident_blocks = program.resident_blocks

    def __call__(self, *args):
        global launches
        launches += 1
        launched[self.build[0].function.__name__] = self.build
        self.program(*args)


@functools.cache
def load_cupy():
    """CuPy, or its stand-in, which is then installed for the rest of the process."""
    load = cuda.CudaKernel._load if has_real_gpu() else Simulated
    cuda.CudaKernel._load = lambda *build: Counted(load(*build), *build)
    if MODE == "unpooled":
        devices.cupy().cuda.set_allocator(None)
    if not has_real_gpu():
        from tests.support import fake_cupy

        cubins.build = lambda *args: _build_and_keep_ir(*args)[:2]
        devices._cupy = fake_cupy
        kinds.PLANNED_KINDS[kinds.like_cupy(fake_cupy.ndarray)] = kinds.CUPY
    return devices.cupy()
