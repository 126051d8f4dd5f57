"""``python -m jitops info`` and ``python -m jitops precompile``."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import sys
import tempfile

import jitops
from jitops._core import devices
from jitops._core.jit import cubins
from jitops._core.jit.cache import cache_dir
from jitops._precompile import FAMILIES

_PACKAGES = (
    "numpy",
    "numba",
    "llvmlite",
    "numba-cuda",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "torch",
    "jax",
    "dask",
)


def _cache() -> str:
    folder = cache_dir()
    if folder is None:
        return "off"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"{folder} (not writable, so new kernels are not kept: {error.strerror})"
    return f"{folder} ({len(list(folder.glob('*.kernel')))} kernels)"


def _gpus() -> list[tuple[str, str]]:
    try:
        count = devices.gpu_count()
        cubins.compiler()
    except (ImportError, RuntimeError) as error:
        return [("cuda", f"off: {error}")]
    found = map(devices.cupy().cuda.runtime.getDeviceProperties, range(count))
    return [
        (f"cuda:{i}", f"{gpu['name'].decode()}, {gpu['totalGlobalMem'] / 2**30:.0f} GiB")
        for i, gpu in enumerate(found)
    ]


def _info() -> None:
    rows = [("jitops", jitops.__version__), ("python", platform.python_version())]
    for name in _PACKAGES:
        rows += [(name, found.version) for found in importlib.metadata.distributions(name=name)][:1]
    rows += [("cpu", platform.machine()), ("threads", str(jitops.get_num_threads())), *_gpus()]
    for name, value in [*rows, ("cache", _cache())]:
        print(f"{name:13} {value}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jitops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, devices, threads and the cache folder")
    fill = commands.add_parser("precompile", help="fill the disk cache of compiled kernels")
    fill.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}; by default all")
    fill.add_argument("--dtypes", nargs="+", default=["float32"], choices=["float32", "float64"])
    fill.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    options = parser.parse_args()
    if options.command == "info":
        _info()
        return
    try:
        jitops.precompile(options.families or None, dtypes=options.dtypes, device=options.device)
    except (ValueError, ImportError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    print(f"cache: {_cache()}")


if __name__ == "__main__":
    main()
