"""What the tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import jitops as jo
from jitops._core import tree
from tests.support import gpu

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"


class Device:
    """What the `device` and `cuda` fixtures give."""

    def __init__(self, name):
        self.name = name
        self.xp = np if name == "cpu" else gpu.load_cupy()
        self.is_cuda = name == "cuda"
        self.simulated = self.is_cuda and not gpu.has_real_gpu()

    def put(self, value):
        """NumPy arrays, alone or nested, on this device."""
        return jo.to_device(value, self.name)

    def get(self, value):
        """Results as NumPy arrays, after checking that they are on this device."""

        def fetch(x):
            x = jo.stop_gradient(x)
            if not hasattr(x, "shape"):
                return x
            assert isinstance(x, self.xp.ndarray), f"{type(x)} is not an array on {self.name}"
            return x if self.name == "cpu" else x.get()

        return tree.map_leaves(fetch, value)

    def call(self, function, *args, **options):
        """Call `function` on this device, with NumPy arrays in and out."""
        return self.get(function(*self.put(args), **self.put(options)))

    @contextlib.contextmanager
    def counting(self):
        """Count the `waits` for the GPU and the `launches` of our kernels in a block."""
        counts, launches = Counts(), gpu.launches
        if self.is_cuda and not self.simulated:
            from tests.support.waits import watching

            with watching() as waits:
                yield counts
            counts.found = None if waits is None else len(waits)
        else:
            before = self.simulated and self.xp.waits
            yield counts
            counts.found = self.simulated and self.xp.waits - before
        counts.launches = gpu.launches - launches


class Counts:
    @property
    def waits(self):
        if self.found is None:
            pytest.skip("counting the waits for a real GPU needs CUPTI")
        return self.found


@contextlib.contextmanager
def threads(n):
    before = jo.get_num_threads()
    jo.set_num_threads(n)
    try:
        yield
    finally:
        jo.set_num_threads(before)


def python_process(code, *args, **environment):
    """Start a fresh interpreter that can import this checkout. None unsets a variable."""
    path = os.pathsep.join(filter(None, [str(ROOT), environment.pop("PYTHONPATH", "")]))
    settings = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={name: str(value) for name, value in settings.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process, timeout=600):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip()


def run_python(code, *args, **environment):
    """Run `code` in a fresh interpreter; return what it printed."""
    return output_of(python_process(code, *args, **environment))
