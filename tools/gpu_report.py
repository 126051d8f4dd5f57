"""Check a GPU with the packages at hand, and write one report to attach to a bug.

It runs the main job, the CUDA tests, compute-sanitizer if that is installed, and the races against
whichever peers are. A step that fails does not stop the others.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
STEPS = ("job", "tests", "sanitizer", "races")
MINUTES = 100  # of one core, after which a step is taken to hang
NOTHING_MATCHED = 5  # pytest's exit status


def has(*modules):
    return all(map(importlib.util.find_spec, modules))


def run(command, minutes, **settings):
    """The exit status, and all that the command printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "MPLBACKEND": "agg", **settings}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, **streams)
        try:
            status, ending = process.wait(60 * minutes), ""
        except subprocess.TimeoutExpired:
            process.terminate()
            status, ending = signal.SIGTERM, f"\nStopped after {minutes:.0f} minutes."
        log.seek(0)
        return status, log.read() + ending


def pytest(*args, matching):
    chosen = " and ".join(f"({each})" for each in matching if each)
    how = "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"
    return [sys.executable, "-m", "pytest", *how, "-m", "cuda and not huge", "-k", chosen, *args]


def steps(options, folder):
    """Each step's name, what it lacks, its command, and its settings."""
    python, pattern, cores = sys.executable, options.pattern, options.jobs
    lacks_gpu = options.simulate and "a GPU"
    lacks_tools = not has("pytest", "hypothesis", "scipy") and "pytest, hypothesis and SciPy"
    lacks_data = not has("matplotlib", "skimage") and "Matplotlib and scikit-image"
    job = [python, "docs/examples/main_job.py", folder / "main_job.png"]
    yield "job", lacks_gpu or lacks_data, job, {}

    workers = ["-n", cores, "--dist", "worksteal"] if has("xdist") and cores > 1 else []
    # Half precision runs float32's kernels, and the bent arguments would take minutes to compile.
    # The docstrings' examples import Dask.
    left_out = [f"--ignore=tests/{x}" for x in ("dask", "test_docstrings.py", "test_hardening.py")]
    tests = pytest(*workers, *left_out, matching=[pattern, "not float16"])
    yield "tests", lacks_tools, tests, {"OMP_NUM_THREADS": "2"}

    sanitizer = shutil.which("compute-sanitizer")
    files = (
        "tests/test_cases.py",
        "tests/boxes/suppression/test_greedy.py",
        "tests/regions/test_labeling.py",
    )
    watched = pytest(*files, matching=[pattern, "not test_cases or (test_values and float32)"])
    checked = [sanitizer, "--error-exitcode=1", "--report-api-errors=no", *watched]
    lacks = lacks_gpu or lacks_tools or (not sanitizer and "compute-sanitizer")
    yield "sanitizer", lacks, checked, {"JITOPS_TEST_CUDA": "unpooled"}

    races = [python, "-m", "benchmarks.race", pattern, "--device=cuda", "--seconds=0.1"]
    yield "races", lacks_gpu, [*races, "--jobs", cores], {}


def main():
    parser = argparse.ArgumentParser(prog="python tasks.py gpu", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a word in tests' and races' names")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu_report.txt")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes")
    parser.add_argument("--simulate", action="store_true", help="test the simulator, with no GPU")
    options = parser.parse_args()
    options.report.parent.mkdir(parents=True, exist_ok=True)
    if options.simulate:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    _, machine = run([sys.executable, "-m", "jitops", "info"], 5)
    ready = options.simulate or "\ncuda:0" in machine
    summary, details = [] if ready else ["FAILED: no GPU can be used"], [f"== machine\n{machine}"]

    def write():
        options.report.write_text("\n".join([*summary, "", *details]))

    print(machine, *summary, sep="\n", flush=True)
    write()
    for name, lacking, command, settings in steps(options, options.report.parent.resolve()):
        if not ready or name not in options.steps:
            continue
        start, outcome = time.perf_counter(), f"skipped: it needs {lacking}"
        if not lacking:
            status, output = run(command, MINUTES / options.jobs, **settings)
            unmatched = status == NOTHING_MATCHED
            outcome = "skipped: nothing matches" if unmatched else "FAILED" if status else "passed"
            details.append(f"== {name}\n{output}")
        summary.append(f"{name:10}{outcome} ({time.perf_counter() - start:.0f} s)")
        print(summary[-1], flush=True)
        write()
    print(f"The report is {options.report}")
    return any("FAILED" in line for line in summary)


if __name__ == "__main__":
    sys.exit(main())
