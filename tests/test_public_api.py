"""The public names and signatures. What has been released must keep working.

After adding to the API, run ``python -m tests.test_public_api`` and commit the new listing. A line
that changes or goes is a break, unless it only gains optional parameters.
"""

import functools
import importlib
import inspect
import re
from pathlib import Path

from tests.cases import all_cases, covered_elsewhere
from tests.support import ROOT

LISTING = Path(__file__).with_name("public_api.txt")
ROOTS = ["jitops", "jitops.dask"]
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


def listing():
    lines = []
    for name, value in sorted(exports().items()):
        lines.append(name + signature(value))
        if inspect.isclass(value):
            for attribute, member in inspect.getmembers(value):
                if attribute == "__call__" or not attribute.startswith("_"):
                    method = inspect.isfunction(member)
                    inherited = any(
                        hasattr(base, attribute) and base in exports().values()
                        for base in value.__bases__
                    )
                    if (method or attribute != "__call__") and not (
                        inherited and attribute not in vars(value)
                    ):
                        lines.append(f"{name}.{attribute}{signature(member) if method else ''}")
    return lines


def test_names_and_signatures_are_as_listed():
    assert listing() == LISTING.read_text().splitlines()


def test_every_export_has_a_row_in_the_table_of_cases():
    elsewhere = covered_elsewhere()
    for name, file in elsewhere.items():
        assert (
            name.rpartition(".")[2] in (ROOT / "tests" / file.removeprefix("tests/")).read_text()
        ), name
    covered = {case.op for case in all_cases()} | elsewhere.keys()
    names = {name.removeprefix("jitops.") for name in exports() if ".compat." not in name}
    assert sorted(names - covered) == []


def test_every_export_is_documented():
    assert [name for name, value in exports().items() if not inspect.getdoc(value)] == []


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n")
