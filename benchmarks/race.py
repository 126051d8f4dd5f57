"""Race each op beside its peers, check the answers and print the ratios.

A ratio is the fastest peer's median time over ours: same process, same data, warm, through the
public call, with the GPU synchronised. The contestants take turns, so that drift affects all alike.
"""

import argparse
import ctypes
import importlib
import multiprocessing
import pkgutil
import re
import statistics
import sys
import time
from concurrent import futures

from benchmarks import races
from benchmarks.common import DEVICES, finish, free_memory, place, release
from jitops._core.calls.host_plans import OFTEN

ROUNDS = 5
# OpenMP peers spin for a while after a call, which would take a core from whoever runs next.
SETTLE_SECONDS = 0.03
BYTES_FOR_A_ROW = 4 << 30

_heat = None


def keep_freed_memory():
    """Stop glibc from returning memory, or page faults would be most of some peers' time."""
    m_trim_threshold, m_mmap_max = -1, -4
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**31 - 1)


def sample(call, device, seconds):
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        finish(device)
        times.append(time.perf_counter() - start)
    return times


def rows_for(device, pattern):
    for module in pkgutil.iter_modules(races.__path__, f"{races.__name__}."):
        importlib.import_module(module.name)
    return [row for row in races.ROWS if row[2] == device and re.search(pattern, row[0])]


def prepare(device, pattern, number):
    """Make a row's data, and check its answers, which compiles its kernels."""
    global _heat
    _heat = None
    release(device)
    keep_freed_memory()
    _heat = rows_for(device, pattern)[number][3]()
    # All are called equally often, as some keep state. A late call replays a plan.
    for call_number in range(OFTEN + 1):
        start, ours = time.perf_counter(), _heat.ours()
        for name, call in _heat.peers.items():
            if not _heat.check(ours, call()):
                raise AssertionError(f"the answer differs from {name}'s")
        if call_number and time.perf_counter() - start > 0.1:
            break


def measure(device, seconds):
    """Median milliseconds for "jitops" and each peer, in the row that was prepared last."""
    calls = {"jitops": _heat.ours, **_heat.peers}
    times = {name: [] for name in calls}
    with races.HELD:
        for name, call in [*calls.items()] * ROUNDS:
            if sum(times[name]) < 4 * seconds:  # one very slow call is enough
                time.sleep(SETTLE_SECONDS if device == "cpu" else 0)
                times[name] += sample(call, device, seconds / ROUNDS)
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def outcome(target, times):
    ours = times.pop("jitops")
    peer = min(times, key=times.get)
    ratio = times[peer] / ours
    line = f"{ours:9.3f}  {peer:18} {times[peer]:9.3f} {ratio:6.2f}x {target:5.3g}x"
    return line + "  missed" * (ratio < target)


def new_process():
    return futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for row names")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--seconds", type=float, default=0.5, help="timing for each contestant")
    parser.add_argument("--jobs", type=int, default=1, help="rows to prepare at once")
    options = parser.parse_args()
    device, chosen = options.device, rows_for(options.device, options.pattern)
    try:
        place([], device)
    except NotImplementedError as error:
        return str(error)
    jobs = max(1, min(options.jobs, free_memory(device) // BYTES_FOR_A_ROW))
    processes, failed = [new_process() for _ in range(jobs)], False

    print(f"{'case':58} {'ms':>9}  {'fastest peer':18} {'its ms':>9} {'ratio':>7} {'target':>6}")
    for first in range(0, len(chosen), jobs):
        numbers = range(first, min(first + jobs, len(chosen)))
        ready = [processes[n % jobs].submit(prepare, device, options.pattern, n) for n in numbers]
        futures.wait(ready)  # nothing else runs while a row is timed
        for number, prepared in zip(numbers, ready, strict=True):
            name, target = chosen[number][:2]
            try:
                prepared.result()
                timing = processes[number % jobs].submit(measure, device, options.seconds)
                line = outcome(target, timing.result())
            except ImportError as error:
                line = f"skipped: {error}"
            except Exception as error:  # the process may have lost its GPU
                line, failed = f"FAILED: {type(error).__name__}: {error}", True
                processes[number % jobs].shutdown()
                processes[number % jobs] = new_process()
            print(f"{name:58} {line}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
