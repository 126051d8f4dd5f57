#!/usr/bin/env python3
"""Project tasks. All but `gpu` make the virtual environment they need, so Python is enough.

  demo      run the main job on real data and save a picture
  test      run the test suite
  quick     run it without the slow tests and without compiling to PTX
  native    run the CUDA tests of every op with its generated code compiled for the host
  lowest    run a quick subset on the lowest versions that pyproject.toml allows
  lint      run ruff on all code and mypy on the package
  docs      build the manual into build/docs, running its examples and doctests
  race      race each op beside its peers: race [PATTERN] [--device cuda]
  gpu       check a GPU with this Python's own packages, and write a report: gpu [PATTERN]
  budgets   measure start-up, tiny calls, memory and growth against their limits
  asv       run an asv command: asv continuous main HEAD
  smoke     run each asv benchmark once, to show that it works
  package   install a wheel and a git URL outside the checkout, and try them read-only

Further arguments go to the task's command.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PROJECT = (ROOT / "pyproject.toml").read_text()
GROUPS = tomllib.loads(PROJECT)["dependency-groups"]
# Too slow for the manual to run as it builds, or they start processes.
UNPLOTTED_EXAMPLES = (
    "export_detector",
    "graph_network_in_jax",
    "main_job",
    "train_digits --epochs 3",
    "train_words --steps 100",
    "zarr_volume",
)
TEST_TORCH = "torch==2.13.0"
HEAVY_TEST_TOOLS = ("astropy", "h5py", "jax", "netCDF4", "nibabel", "onnxruntime", "onnxscript")
LIGHT_TEST_TOOLS = [name for name in GROUPS["test"] if name not in HEAVY_TEST_TOOLS]
WORKERS = ["-n", min(os.cpu_count() or 1, 8), "--dist", "worksteal"]
EVERY_OP = ["tests/test_cases.py", "tests/core/loops"]
NOBODY = 65534


def run(*command, cwd=ROOT, user=None, **environment):
    arguments, settings = list(map(str, command)), {**os.environ, **environment}
    if status := subprocess.call(arguments, cwd=cwd, user=user, env=settings):
        sys.exit(status)


def driver_extra():
    """The extra that suits this machine's GPU driver, or None without one."""
    if shutil.which("nvidia-smi"):
        report = subprocess.run(["nvidia-smi"], capture_output=True, text=True, check=False).stdout
        if match := re.search(r"CUDA Version: (\d+)", report):
            return "cuda13" if int(match[1]) >= 13 else "cuda12"
    return None


def editable(*extras):
    return ["--editable", f".[{','.join(filter(None, extras))}]"]


def environment(folder, *installs):
    """The Python of a virtual environment in which each `pip install` of `installs` has run."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = folder / "installed"
    wanted = hashlib.sha256(repr((installs, PROJECT, ROOT)).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Setting up {folder.name} ...", flush=True)
        venv.create(folder, with_pip=True, clear=True)
        for arguments in installs:
            run(python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *arguments)
        stamp.write_text(wanted)
    return python


def development():
    # torch goes first and alone: its CUDA 13 build pins packages that the cuda12 extra replaces.
    project = editable("docs", "bench", driver_extra() or "cuda12")
    return environment(ROOT / ".venv", [TEST_TORCH], [*project, *GROUPS["test"], *GROUPS["lint"]])


def demo(*args):
    python = environment(ROOT / ".venv-demo", editable("examples", driver_extra()))
    run(python, "docs/examples/main_job.py", *args)


def test(*args):
    run(development(), "-m", "pytest", "-q", *WORKERS, *args)


def quick(*args):
    os.environ["JITOPS_TEST_CUDA"] = "python"
    test("-m", "not slow and not huge", *args)


def native(*args):
    os.environ["JITOPS_TEST_CUDA"] = "native"
    test(*(args or [*EVERY_OP, "-k", "cuda and (float32 or test_loops)"]))


def lowest(*args):
    project = tomllib.loads(PROJECT)["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["dask"]]
    pinned = [each.replace(">=", "==") for each in declared]
    python = environment(ROOT / ".venv-lowest", [*editable("dask"), *pinned, *LIGHT_TEST_TOOLS])
    files = [*EVERY_OP, "tests/core/jit/test_numba_internals.py", "tests/dask/test_graphs.py"]
    files.append("tests/core/jit/test_threads.py")
    chosen = "(test_values and float32) or internals or test_graphs or compiled_workers"
    run(python, "-m", "pytest", "-q", *WORKERS, *(args or [*files, "-m", "not cuda", "-k", chosen]))


def lint():
    for command in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
        run(development(), "-m", *command)


def docs():
    for builder, folder in (("html", "build/docs"), ("doctest", "build/doctest")):
        run(
            development(),
            "-m",
            "sphinx",
            "-W",
            "-q",
            "-d",
            "build/doctrees",
            "-b",
            builder,
            "docs",
            folder,
        )
    for script, *options in map(str.split, UNPLOTTED_EXAMPLES):
        run(development(), f"docs/examples/{script}.py", *options, MPLBACKEND="agg")


def race(*args):
    project = editable("bench", "docs", driver_extra())
    python = environment(ROOT / ".venv-race", GROUPS["peers"], project, ["--no-deps", "lsnms"])
    run(python, "-m", "benchmarks.race", *args)


def gpu(*args):
    run(sys.executable, ROOT / "tools" / "gpu_report.py", *args, cwd=None)


def budgets(*args):
    run(development(), "-m", "benchmarks.budgets", *args)


def asv(*args):
    python = development()
    if not (Path.home() / ".asv-machine.json").exists():
        run(python, "-m", "asv", "machine", "--yes")
    run(python, "-m", "asv", *args)


def smoke():
    asv("check", "--python=same")
    run(development(), "-m", "benchmarks.smoke")
    asv("run", "--python=same", "--quick", "--show-stderr", "--bench", "OutOfCoreSmall.track_time")


def run_read_only(python, script, folder):
    """Run `script` where nothing in `folder` can be written, and with that as the home."""
    script = shutil.copy(script, folder)
    run("chmod", "-R", "a+rX,a-w", folder)
    unset = dict.fromkeys(["XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], "")
    try:
        user = NOBODY if os.getuid() == 0 else None  # permissions do not bind root
        run(python, "-I", script, cwd=folder, user=user, HOME=str(folder), **unset)
    finally:
        run("chmod", "-R", "u+w", folder)


def package():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run(development(), "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", scratch, ROOT)
        wheel = next(scratch.glob("*.whl"))
        repository = ROOT.as_uri().replace("file://", "git+file://localhost")  # pip wants a host
        for i, source in enumerate([wheel.as_uri(), repository]):
            python = environment(scratch / f"env{i}", [f"jitops @ {source}"])
            run_read_only(python, ROOT / "tests" / "installed.py", scratch)
            run(python, "-m", "pip", "install", "--quiet", f"jitops[examples] @ {source}")
            run(python, "-I", ROOT / "docs/examples/main_job.py", scratch / "job.png", cwd=scratch)


if __name__ == "__main__":
    tasks = {name: globals()[name] for name in re.findall(r"^  (\w+)  ", __doc__, re.MULTILINE)}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    tasks[sys.argv[1]](*sys.argv[2:])
