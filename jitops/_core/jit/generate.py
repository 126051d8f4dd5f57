"""Functions written as text, for loops whose number of operands varies."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_TYPES = {kind.__name__: kind for kind in (np.int64, np.uint64, np.float64)}


def generate(source: str, known: Mapping[str, Any], **repeats: Iterable[int]) -> Any:
    """The last function that `source` defines. It sees `known` and NumPy's 64-bit types.

    A line that holds ``$k`` is repeated with each of ``repeats["k"]`` in its place.
    """
    lines = []
    for line in source.splitlines():
        found = re.search(r"\$(\w)", line)
        lines += [line.replace(found[0], str(v)) for v in repeats[found[1]]] if found else [line]
    namespace = {**_TYPES, **known, "__name__": __name__}
    exec("\n".join(lines), namespace)
    return namespace[re.findall(r"^def (\w+)", source, re.MULTILINE)[-1]]
