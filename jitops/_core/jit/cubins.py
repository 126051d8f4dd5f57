"""From a kernel's Python to its cubin: the one module that imports the CUDA compiler.

It is imported when a kernel is missing from the disk cache, and not before.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import os
import pickle
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jitops._core import devices
from jitops._core.jit import cache
from jitops._core.jit.coded import type_of
from jitops._core.jit.compile import announce_rules, bind, jit_enabled, key_of
from jitops._core.jit.fingerprint import Deferred
from jitops._core.jit.signatures import Signature, example

_PACKAGES = (
    "numba-cuda",
    "nvidia-nvvm",
    "nvidia-cuda-nvcc-cu12",  # which holds NVVM for CUDA 12
    "nvidia-nvjitlink",
    "nvidia-nvjitlink-cu12",
)


class _RowStack(importlib.machinery.SourceFileLoader):
    """Lends numba-cuda 0.30 the ``np.row_stack`` that NumPy 2.5 removed, while it loads its tables.

    It does so at its first compile, which may be of a user's own kernel.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self.name or hasattr(np, "row_stack"):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader, self.path = self, spec.origin
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            super().exec_module(module)
        finally:
            del vars(np)["row_stack"]


sys.meta_path.insert(0, _RowStack("numba.cuda.np.arrayobj", ""))


@functools.cache
def compiler() -> Any:
    """The ``numba.cuda`` module of the numba-cuda package."""
    try:
        # A .pth file imports this, but only in site-packages. Numba's own module is the default.
        importlib.import_module("_numba_cuda_redirector")
    except ImportError:
        raise ImportError(f"CUDA arrays need numba-cuda: {devices.INSTALL_HINT}") from None
    from numba import cuda as module

    if module.implementation != "NVIDIA":
        raise ImportError(
            "numba.cuda must be the numba-cuda package's, got Numba's built-in one: install "
            "numba-cuda into site-packages, or import numba.cuda after the first CUDA op"
        )
    return module


class _Compiler(Deferred):
    def resolve(self) -> ModuleType:
        return compiler()


cuda: Any = _Compiler()
"""What kernels use in place of ``numba.cuda``."""


@functools.cache
def _toolchain() -> tuple[object, ...]:
    """What changes a cubin besides its source. Asking the libraries would mean loading them."""
    from importlib.metadata import distributions

    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return (
        [[found.version for found in distributions(name=name)][:1] for name in _PACKAGES],
        os.path.realpath(toolkit),
        sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_CUDA_")),
    )


class Cubin(NamedTuple):
    code: bytes
    entry: str
    parameters: tuple[int, ...]  # the bytes in each, as the compiled code declares them


Bounds = tuple[int, int]
"""The most threads in a block, and how many such blocks a multiprocessor must have room for."""


@jit_enabled()
def build(
    function: Callable[..., None], signature: Signature, bounds: Bounds, arch: int
) -> tuple[str, bytes]:
    """The PTX and the cubin for a compute capability, such as 90.

    Both come from optimizing at link time. Linked as PTX, a kernel gets fewer registers to use.
    """
    module = compiler()
    announce_rules()
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba.cuda.typing.typeof import typeof

    types = tuple(type_of(x, typeof) for x in example(signature))
    how = {"device": False, "abi": "numba", "cc": divmod(arch, 10), "launch_bounds": bounds}
    code, _ = module.compile(bind(function).function, types, debug=False, output="ltoir", **how)

    def link(kind: str) -> bytes:
        options = LinkerOptions(arch=f"sm_{arch}", link_time_optimization=True, ptx=kind == "ptx")
        return bytes(Linker(ObjectCode.from_ltoir(code), options=options).link(kind).code)

    return link("ptx").decode(), link("cubin")


def cubin_of(
    function: Callable[..., None], signature: Signature, bounds: Bounds, arch: int
) -> Cubin:
    """The compiled kernel, from the disk cache if it is there."""
    key = key_of(function)
    identity = key, signature, bounds, arch, _toolchain()
    if key and (stored := cache.load(identity)):
        return Cubin(*stored)
    ptx, code = build(function, signature, bounds, arch)
    ((entry, declared),) = re.findall(r"\.entry (\w+)\(([^)]*)\)", ptx)
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared)]
    cubin = Cubin(code, entry, tuple(sizes))
    if key:
        cache.store(identity, pickle.dumps(tuple(cubin)))
    return cubin
