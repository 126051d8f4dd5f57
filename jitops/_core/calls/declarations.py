"""What the bridges to torch and JAX know of an op, and the way from a traced call to them."""

from __future__ import annotations

import importlib
import itertools
import re
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jitops._core import tracers, tree
from jitops._core.untraced import eagerly

Values = dict[str, Any]
"""A call's arguments by name."""

DECLARED: weakref.WeakValueDictionary[str, Declaration] = weakref.WeakValueDictionary()
"""By the names of their operators, which exported programs hold."""


def _free_name(module: str, name: str) -> str:
    package, *path = module.split(".")
    if package != "jitops":
        name = f"user_{module}_{name}"
    elif path[0] == "compat" or name.startswith("_"):
        name = f"{path[path[0] == 'compat']}_{name}"
    name = re.sub(r"[\W_]+", "_", name, flags=re.ASCII).strip("_")
    numbered = (f"{name}_{k}" if k > 1 else name for k in itertools.count(1))
    return next(each for each in numbered if each not in DECLARED)


@dataclass(eq=False)
class Declaration:
    """One op. "Declaring results" in the manual explains the fields from `results` on."""

    function: Any  # as its author wrote it, for its name
    eager: Callable[[Values], Any]
    roles: dict[str, int]
    narrow: Any
    defaults: Values = field(default_factory=dict)
    results: Callable[..., Any] | None = None
    stacks: tuple[str, ...] = ()
    autocast: tuple[str, ...] = ()
    onnx: Callable[..., Any] | None = None
    is_guess: bool = False  # whether `results` is only a default, which a call may belie
    operator: str = ""

    def __post_init__(self) -> None:
        self.name: str = self.function.__name__.lstrip("_")
        if self.results is not None:
            module = getattr(self.function, "__module__", None) or "unknown"
            self.operator = _free_name(module, self.function.__name__)
            DECLARED[self.operator] = self
            if bridge := sys.modules.get("jitops.torch.operators"):
                bridge.register_lasting(self)

    def enter(self, values: Values) -> Any:
        """Call the op on anything but plain NumPy arrays."""
        if "torch._dynamo" not in sys.modules:
            return self._run(values)
        if tracers.is_compiling():
            from jitops.torch.dynamo import compiled  # it runs the import, and reads the rest

            return compiled(self, values)
        return eagerly(self._run, values)

    def _run(self, values: Values) -> Any:
        if tracers.torch_transform() and any(map(tracers.is_tensor, tree.leaves(values))):
            return importlib.import_module("jitops.torch.calls").call(self, values)
        if self.autocast:
            values = self.under_autocast(values)
        try:
            return self.eager(values.copy())
        except Exception:  # looking for these first would slow every call
            given = tree.leaves(values)
            if any(map(tracers.is_jax_tracer, given)):
                bridge = "jitops.jax"
            elif any(map(tracers.is_abstract_tensor, given)):
                bridge = "jitops.torch.calls"
            else:
                raise
        return importlib.import_module(bridge).call(self, values)

    def under_autocast(self, values: Values) -> Values:
        """`values`, with half precision widened where torch's autocast asks for that."""
        torch = sys.modules.get("torch")
        if not (torch and any(map(torch.is_autocast_enabled, self.autocast))):
            return values

        def widened(x: Any) -> Any:
            half = tracers.is_tensor(x) and x.is_floating_point() and x.itemsize == 2
            applies = half and x.device.type in self.autocast
            return x.float() if applies and torch.is_autocast_enabled(x.device.type) else x

        return {name: widened(x) for name, x in values.items()}

    def refusal(self, transform: str, reason: str) -> TypeError:
        return TypeError(f"{self.name} cannot run under {transform}: {reason}")
