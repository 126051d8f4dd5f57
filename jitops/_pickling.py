"""A pickle names a function or a class by its module, so that name has to outlive any move."""

from __future__ import annotations

import sys
from types import ModuleType

# Modules that released pickles name. They are gone, or have become packages without those names.
_OLD_PATHS = (
    "_core.dispatch",
    "_core.threads",
    "boxes.fusion",
    "boxes.multiclass",
    "boxes.soft",
    "boxes.suppression",
    "regions.labeling",
    "regions.table",
    "stats.norms",
)
_published: set[object] = set()


def keep_old_paths() -> None:
    """Let each of those modules give the names that ``jitops`` exports."""
    package = sys.modules["jitops"]

    def exported(name: str) -> object:
        if name not in package.__all__:
            raise AttributeError(f"{name!r} is not a public name of jitops")
        return getattr(package, name)

    for path in _OLD_PATHS:
        module = sys.modules.setdefault(f"jitops.{path}", ModuleType(f"jitops.{path}"))
        vars(module)["__getattr__"] = exported


def publish(module: str, public: str | None = None) -> None:
    """Have the exports of a module pickle under its name, or a `public` one that also has them."""
    for name in sys.modules[module].__all__:
        value = vars(sys.modules[module]).get(name)
        if callable(value) and value.__qualname__ == name and value not in _published:
            value.__module__ = public or module
            _published.add(value)
