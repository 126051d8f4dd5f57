"""The bridge to torch's transforms.

Ops load it when they are traced. Import it yourself only before loading an exported program, whose
operators it registers.
"""

import importlib

from jitops._core.calls.declarations import DECLARED
from jitops.torch import operators

__all__: list[str] = []

for _declaration in list(DECLARED.values()):
    operators.register_lasting(_declaration)
for _kit in ("nn", "compat.chainercv", "compat.ndimage", "compat.tf", "compat.torchvision"):
    importlib.import_module(f"jitops.{_kit}")
