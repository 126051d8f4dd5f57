"""The table of cases: for each public op, some inputs and an independent reference.

Every module here has a list ``CASES``, and may have a dict ``TESTED_IN`` from each export that is
not an array function (a class, say) to the test file that covers it. `tests/test_cases.py` runs
every row through the rules that all ops share.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import jitops as jo


@dataclass
class Case:
    op: str  # the public name, such as "nms" or "losses.huber"
    inputs: Callable  # rng -> the positional arguments: small arrays, with floats as float64
    reference: Callable  # called like the op, on NumPy arrays
    options: dict = field(default_factory=dict)
    call: Callable | None = None  # in place of the op itself
    grad: tuple = ()  # the positions to differentiate
    empty: Callable | None = None  # rng -> arguments with no elements
    wide: tuple = ()  # the results, by position or key, that stay float32 for half input
    dtype: type | None = None  # of float results, if they do not follow the input
    waits: bool = False  # whether it may wait for the GPU
    covers: Callable = lambda *args: True  # whether the reference can answer for these
    label: str = ""
    long_like: int | None = 0  # the array whose first axis may grow, with all of that length

    @property
    def id(self):
        return f"{self.op}-{self.label}" if self.label else self.op

    @property
    def function(self):
        return functools.reduce(getattr, self.op.split("."), jo)

    def __call__(self, *args):
        return (self.call or self.function)(*args, **self.options)


def _modules():
    return [importlib.import_module(m.name) for m in pkgutil.iter_modules(__path__, f"{__name__}.")]


def all_cases():
    return [case for module in _modules() for case in module.CASES]


def covered_elsewhere():
    return {k: v for module in _modules() for k, v in getattr(module, "TESTED_IN", {}).items()}
