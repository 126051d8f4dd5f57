"""The examples in the docstrings run, with `np` and `jo` imported."""

import doctest
import importlib
import pkgutil

import numpy as np
import pytest

import jitops as jo

MODULES = [module.name for module in pkgutil.walk_packages(jo.__path__, "jitops.")]
EXAMPLES = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(
        importlib.import_module(name), globs={"np": np, "jo": jo}
    )
    if test.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda test: test.name)
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert runner.run(example).failed == 0
