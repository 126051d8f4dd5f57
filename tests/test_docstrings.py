"""The examples in the docstrings run, with `np` and `jo` imported."""

import doctest
import functools
import importlib
import pkgutil

import numpy as np
import pytest

import jitops as jo
from tests.support import ROOT
from tests.test_public_api import exports

MODULES = [importlib.import_module(m.name) for m in pkgutil.walk_packages(jo.__path__, "jitops.")]
find = functools.partial(doctest.DocTestFinder().find, globs={"np": np, "jo": jo})
# A public class names its public module, and its methods the one that defines them.
FOUND = [find(module) for module in MODULES] + [find(x, module=False) for x in exports().values()]
EXAMPLES = {test.docstring: test for tests in FOUND for test in tests if test.examples}.values()


def test_no_example_is_overlooked():
    sources = "".join(path.read_text() for path in ROOT.glob("jitops/**/*.py"))
    assert sum(len(test.examples) for test in EXAMPLES) == sources.count(" >>> ")


@pytest.mark.parametrize("example", [*EXAMPLES], ids=lambda test: test.name)
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert runner.run(example).failed == 0
