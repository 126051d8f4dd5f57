"""The public names and signatures. What has been released must keep working.

After adding to the API, run ``python -m tests.test_public_api`` and commit the new listing. A line
that changes or goes is a break, unless it only gains optional parameters.
"""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

from tests.cases import all_cases, covered_elsewhere
from tests.support import ROOT

LISTING = Path(__file__).with_name("public_api.txt")
ROOTS = ["jitops", "jitops.dask", "jitops.xarray"]
ROOTS += [f"jitops.compat.{name}" for name in ("chainercv", "ndimage", "tf", "torchvision")]


def walk(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from walk(value)
        else:
            yield f"{module.__name__}.{name}", value


@functools.cache
def exports():
    return dict(pair for root in ROOTS for pair in walk(importlib.import_module(root)))


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return re.sub(r"<(function|class) '?([\w.]+).*?>", r"\2", str(bare))


def members(cls):
    """A class's public attributes, less those that it inherits from another export."""
    for name, member in inspect.getmembers(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        public = not name.startswith("_") or (name == "__call__" and inspect.isfunction(member))
        if public and (owner is cls or owner not in exports().values()):
            yield name + (signature(member) if inspect.isfunction(member) else "")


def listing():
    lines = []
    for name, value in sorted(exports().items()):
        lines.append(name + signature(value))
        if inspect.isclass(value):
            lines += [f"{name}.{member}" for member in members(value)]
    return lines


def test_names_and_signatures_are_as_listed():
    assert listing() == LISTING.read_text().splitlines()


def test_every_export_has_a_row_in_the_table_of_cases():
    elsewhere = covered_elsewhere()
    for name, file in elsewhere.items():
        tests = ast.parse((ROOT / "tests" / file.removeprefix("tests/")).read_text())
        used = {getattr(node, "attr", getattr(node, "id", None)) for node in ast.walk(tests)}
        used |= {node.value for node in ast.walk(tests) if isinstance(node, ast.Constant)}
        assert used & {name.rpartition(".")[2], "__all__"}, f"{file} does not use {name}"
    covered = {case.op for case in all_cases()} | elsewhere.keys()
    names = {name.removeprefix("jitops.") for name in exports() if ".compat." not in name}
    assert sorted(names - covered) == []


def test_every_export_is_documented():
    assert [name for name, value in exports().items() if not inspect.getdoc(value)] == []


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n")
