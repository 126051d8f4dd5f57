"""Race each op beside its peers, check the answers and print the ratios.

A ratio is the fastest peer's median time over ours: same process, same data, warm, through the
public call, with the GPU synchronised. The contestants take turns, so that drift affects all alike.
"""

import argparse
import ctypes
import importlib
import pkgutil
import re
import statistics
import sys
import time

from benchmarks import races
from benchmarks.common import DEVICES, finish, place

ROUNDS = 5
# OpenMP peers spin for a while after a call, which would take a core from whoever runs next.
SETTLE_SECONDS = 0.03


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


def measure(heat, device, seconds):
    """Median milliseconds for "jitops" and each peer."""
    ours = heat.ours()
    for name, call in heat.peers.items():
        if not heat.check(ours, call()):
            raise AssertionError(f"the answer differs from {name}'s")
    calls = {"jitops": heat.ours, **heat.peers}
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            if sum(times[name]) < 4 * seconds:  # one very slow call is enough
                time.sleep(SETTLE_SECONDS)
                times[name] += sample(call, device, seconds / ROUNDS)
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for row names")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--seconds", type=float, default=0.5, help="timing for each contestant")
    options = parser.parse_args()
    try:
        place([], options.device)
    except NotImplementedError as error:
        return str(error)
    keep_freed_memory()
    for module in pkgutil.iter_modules(races.__path__, f"{races.__name__}."):
        importlib.import_module(module.name)

    print(f"{'case':58} {'ms':>9}  {'fastest peer':18} {'its ms':>9} {'ratio':>7} {'target':>6}")
    wrong = 0
    for name, target, device, prepare in races.ROWS:
        if device != options.device or not re.search(options.pattern, name):
            continue
        try:
            times = measure(prepare(), device, options.seconds)
        except ImportError as error:
            print(f"{name:58} skipped: {error}")
            continue
        except AssertionError as error:
            print(f"{name:58} WRONG: {error}")
            wrong += 1
            continue
        ours = times.pop("jitops")
        peer = min(times, key=times.get)
        ratio = times[peer] / ours
        print(
            f"{name:58} {ours:9.3f}  {peer:18} {times[peer]:9.3f} {ratio:6.2f}x {target:5.3g}x"
            f"{'' if ratio >= target else '  missed'}",
            flush=True,
        )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
