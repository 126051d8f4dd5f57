"""The layers of the package, what importing it costs, and its command line."""

import ast
import graphlib
import os
import subprocess
import sys

import pytest

import jitops as jo
import jitops.state
from tests.support import ROOT, run_python

LAYERS = [
    {"_core", "_pickling"},
    {"autodiff"},
    {"torch", "jax"},
    {"boxes", "regions", "scatter", "stats", "schedules", "losses", "metrics", "random"},
    {"compat", "dask", "xarray", "nn", "optim", "state", "checkpoint", "rules", "_precompile"},
    {"__init__", "__main__"},
]
FAMILIES = LAYERS[3]
# torch.compile runs an import statement, and no other way of loading a module.
UPWARDS = {"jitops.torch.dynamo.compiled"}
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
SOURCES = {
    path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.glob("jitops/**/*.py")
}


def imports(path):
    for node in ast.walk(SOURCES[path]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_or_sideways_with_no_cycle():
    graph = {name: set() for name in LEVEL}
    for path in SOURCES:
        part = path.parts[1].removesuffix(".py")
        for package, *rest in (name.split(".") for name in set(imports(path)) - UPWARDS):
            if package == "jitops":
                used = rest[0] if rest and rest[0] in LEVEL else "__init__"
                assert LEVEL[used] <= LEVEL[part], f"{path} imports {used}"
                graph[part] |= {used} - {part}
    graphlib.TopologicalSorter(graph).prepare()


def test_the_folders_of_the_core_import_downwards():
    order = ["jit", "rules", "arrays", "loops", "calls"]
    level = {name: 1 + place for place, name in enumerate(order)}
    for path in SOURCES:
        for name in imports(path):
            if path.parts[1] == "_core" and name.startswith("jitops._core."):
                used = level.get(name.split(".")[2], 0)
                assert used <= level.get(path.parts[2], 0), f"{path} imports {name}"


def test_a_family_imports_only_the_public_names_of_another():
    for path in SOURCES:
        others = FAMILIES - {path.parts[1]} if path.parts[1] in FAMILIES else ()
        for package, *rest in (name.split(".") for name in imports(path)):
            if package == "jitops" and rest and rest[0] in others:
                assert rest[1] in getattr(jo, rest[0]).__all__, f"{path} imports {rest}"


def test_the_tape_and_the_bridges_name_no_op():
    named = {name for name in jo.__all__ + jo.state.__all__ if "_" in name}
    ops = {name for name in named if name not in jo.autodiff.__all__}
    files = [
        f"autodiff/{name}.py" for name in ("tape", "primitive", "torch_bridge", "plans", "staged")
    ]
    for path in [*map(ROOT.joinpath("jitops").joinpath, files), *ROOT.glob("jitops/[tj]*/*.py")]:
        text = path.read_text()
        assert {name for name in ops - {"to_device"} if name in text} == set()


@pytest.mark.parametrize(
    ("library", "allowed"),
    [
        ("numba.cuda", ["jitops/_core/jit/cubins.py"]),
        ("numba.core", []),  # `numba_internals` looks up its names, and copes if one is gone
        ("dask._task_spec", []),
        ("cupy", ["jitops/_core/devices.py"]),
        ("torch", [path.as_posix() for path in SOURCES if path.match("torch/[a-z]*.py")]),
        ("jax", ["jitops/jax/__init__.py"]),
        ("scipy", []),
    ],
)
def test_who_imports_a_library(library, allowed):
    users = [
        path.as_posix()
        for path in SOURCES
        if any(f"{name}.".startswith(f"{library}.") for name in imports(path))
    ]
    assert users == allowed


def test_only_the_core_branches_on_the_kind_of_array():
    kinds = {"np", "np.ndarray", "ndarray", "NUMPY", "CUPY", "TORCH", "JAX"}
    found = [
        f"{path}:{node.lineno}"
        for path, source in SOURCES.items()
        if path.parts[1] != "_core"
        for node in ast.walk(source)
        if (isinstance(node, ast.Compare) and kinds & set(map(ast.unparse, node.comparators)))
        or (isinstance(node, ast.Name) and node.id == "is_cupy")
    ]
    assert not found


@pytest.mark.slow
def test_importing_compiles_nothing_and_loads_no_framework():
    program = """
        import sys
        from numba.core import event
        with event.install_recorder("numba:compile") as compiles:
            import jitops
            import jitops.compat.tf, jitops.compat.ndimage, jitops.nn, jitops.optim, jitops.state
        heavy = {"torch", "cupy", "dask", "jax", "numba.cuda", "scipy.ndimage", "scipy.sparse"}
        heavy |= {"xarray", "zarr", "h5py"}
        print(len(compiles.buffer), heavy & set(sys.modules))
    """
    assert run_python(program) == "0 set()"


COMMAND = "import runpy; runpy.run_module('jitops', run_name='__main__')"


@pytest.mark.slow
def test_info(tmp_path):
    lines = run_python(COMMAND, "info", JITOPS_CACHE_DIR=tmp_path, CUDA_VISIBLE_DEVICES="")
    report = dict(line.split(None, 1) for line in lines.splitlines())
    assert report["jitops"] == jo.__version__ and report["cache"] == f"{tmp_path} (0 kernels)"
    assert report["cuda"].startswith("off: no CUDA device") and int(report["threads"]) >= 1


@pytest.mark.slow
def test_after_precompile_first_calls_compile_nothing():
    assert "kernels" in run_python(COMMAND, "precompile")
    # Loading takes the compiler's lock too, so what other tests have cached cannot hide a gap.
    program = """
        from numba.core import event
        from benchmarks.startup import FIRST_CALLS
        import numpy as np, jitops as jo
        x = np.random.default_rng(0).random((3000, 64), np.float32)
        with event.install_recorder("numba:compile") as compiles:
            jo.precompile()
        print([e.data["dispatcher"].py_func.__name__ for _, e in compiles.buffer])
        jo.set_num_threads(1)  # the workers' entry to a kernel takes the lock as well
        for name, call in FIRST_CALLS.items():
            with event.install_recorder("numba:compiler_lock") as locks:
                eval(call)
            if locks.buffer:
                print(name)
    """
    assert run_python(program) == "[]"


@pytest.mark.parametrize("options", [{"families": "nms"}, {"dtypes": ["int8"]}, {"device": "tpu"}])
def test_precompile_refuses(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        jo.precompile(**options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "lines"),
    [
        (["--simulate", "test_loops and bit_counts"], 0, ["tests     passed", "2 passed"]),
        (["--simulate", "and and"], 1, ["tests     FAILED", "races     skipped: it needs a GPU"]),
        ([], 1, ["FAILED: no GPU can be used", "off: no CUDA device"]),
    ],
)
def test_the_gpu_report(arguments, status, lines, tmp_path):
    command = [sys.executable, ROOT / "tasks.py", "gpu", *arguments, "--jobs=1", "--report=out.txt"]
    settings = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "JITOPS_TEST_CUDA": "python"}
    assert subprocess.run(command, cwd=tmp_path, env=settings, check=False).returncode == status
    report = (tmp_path / "out.txt").read_text()
    assert all(line in report for line in [jo.__version__, *lines]), report
