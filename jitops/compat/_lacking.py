"""What an adapter says of the names and options that only its original has."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NoReturn


def lacking_names(module: str, original: str) -> Callable[[str], NoReturn]:
    """The ``__getattr__`` of a `module` that has only some names of the `original`."""

    def refuse(name: str) -> NoReturn:
        covered = ", ".join(sys.modules[module].__all__)
        raise AttributeError(
            f"{module} lacks {name!r}: if {original} has it, import it from there. This adapter "
            f"has only {covered}"
        )

    return refuse


def refuse_options(function: str, **given: bool) -> None:
    """Raise for the first option that is `given`."""
    for name in filter(given.get, given):
        raise NotImplementedError(f"this adapter lacks the option {name}: call {function} for it")
