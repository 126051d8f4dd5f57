"""Run each asv benchmark once, on its first parameters and on each device, to show that it works.

``asv run --quick`` starts a process for every combination of parameters, which is too slow for CI.
The benchmarks that start a cluster are left to it all the same, as they can fail there alone.
"""

import importlib
import inspect
import itertools
import pkgutil
import subprocess
import sys

import benchmarks
from benchmarks.common import DEVICES

PREFIXES = ("time_", "timeraw_", "peakmem_", "track_")
THROUGH_ASV = "benchmarks.dask_out_of_core"


def combinations(owner):
    params = list(getattr(owner, "params", []))
    axes = params if all(isinstance(axis, list | tuple) for axis in params) else [params]
    return itertools.product(*(axis if axis == DEVICES else axis[:1] for axis in axes))


def run(owner):
    """Run the benchmarks of a module or of a class's instance; return how many ran."""
    names = [name for name in dir(owner) if name.startswith(PREFIXES)]
    count = 0
    cached = [owner.setup_cache()] if hasattr(owner, "setup_cache") else []
    for params in combinations(owner) if names else ():
        args = (*cached, *params)
        try:
            getattr(owner, "setup", lambda *_: None)(*args)
        except NotImplementedError:  # no GPU
            continue
        for name in names:
            result = getattr(owner, name)(*args)
            if name.startswith("timeraw_"):
                parts = [result] if isinstance(result, str) else result[::-1]
                subprocess.run([sys.executable, "-c", "\n".join(parts)], check=True)
        getattr(owner, "teardown", lambda *_: None)(*args)
        count += len(names)
    return count


def main():
    for found in pkgutil.iter_modules(benchmarks.__path__, "benchmarks."):
        if found.name == THROUGH_ASV:
            continue
        module = importlib.import_module(found.name)
        classes = [
            each
            for name, each in inspect.getmembers(module, inspect.isclass)
            if each.__module__ == module.__name__
            and not (name.startswith("_") or inspect.isabstract(each))
            and any(attribute.startswith(PREFIXES) for attribute in dir(each))
        ]
        if count := run(module) + sum(run(each()) for each in classes):
            print(f"{module.__name__}: ran {count}", flush=True)


if __name__ == "__main__":
    main()
