"""From a call of an op on traced tensors to its operator, and back."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
import torch

from jitops._core import tree
from jitops._core.arrays.adoption import to_numpy
from jitops._core.arrays.kinds import Array, device_of
from jitops._core.calls.declarations import Declaration, Values
from jitops._core.calls.staging import Framework, stage, staged_op
from jitops._core.devices import CPU
from jitops._core.tracers import torch_transform
from jitops.torch.operators import apply, operator_of, specs_of, torch_dtype


class _Torch(Framework):
    def __init__(self, device: torch.device) -> None:
        otherwise = "torch's meta device" if device.type == "meta" else "torch.compile"
        self.device, self.transform = device, torch_transform() or otherwise

    def is_array(self, x: Any) -> bool:
        return torch.is_tensor(x)

    def is_size(self, x: Any) -> bool:
        return isinstance(x, torch.SymInt)

    def literal(self, x: Any) -> Any:
        """torch compiles again for another value of one of these."""
        return float(x) if type(x) is torch.SymFloat else bool(x) if type(x) is torch.SymBool else x

    def adopt(self, x: Any) -> Array:
        if isinstance(x, list | tuple) and any(map(torch.is_tensor, tree.leaves(x))):
            return torch.stack([item if torch.is_tensor(item) else self.adopt(item) for item in x])
        values = _native(to_numpy(x)) if device_of(x) == CPU else x
        return torch.as_tensor(values, device=self.device)


def _native(x: np.ndarray) -> np.ndarray:
    return x.astype(x.dtype.newbyteorder("="), order="C")


def _seed(op: Declaration, rng: Any, framework: _Torch) -> Any:
    """A draw that is part of the graph, which the backward pass can repeat."""
    if rng is None:
        return torch.randint(2**62, (), device=framework.device)
    if not isinstance(rng, int | np.integer | torch.SymInt | torch.Tensor):
        reason = f"rng must be None or an integer, or the draw would be frozen, got {rng!r}"
        raise op.refusal(framework.transform, reason)
    return rng


def call(op: Declaration, values: Values) -> Any:
    if torch.onnx.is_in_onnx_export():
        return importlib.import_module("jitops.torch.onnx_export").call(op, values)
    return through_operator(op, values)


def through_operator(op: Declaration, values: Values) -> Any:
    ordered = tree.leaves([*map(values.get, op.roles), values])
    framework = _Torch(next(filter(torch.is_tensor, ordered)).device)
    values = op.under_autocast(values)
    if "rng" in values:
        values = values | {"rng": _seed(op, values["rng"], framework)}
    text, arrays, sizes = stage(op, values, framework)
    staged = staged_op(op, text)
    for k, name in staged.owners.items():
        if name not in op.roles:
            arrays[k] = arrays[k].to(framework.device)
    declared = staged.declared(specs := specs_of(arrays), sizes)
    if not staged.written:
        results = iter(apply(staged, arrays, sizes))
        return tree.map_leaves(lambda spec: spec and next(results), declared)

    name, written = staged.owners[staged.written[0]], [arrays[k] for k in staged.written]
    if framework.transform in ("torch.func", "torch.jit.trace"):
        raise op.refusal(framework.transform, f"{name} cannot be changed in place there")
    if torch.is_grad_enabled() and any(x.requires_grad for x in arrays):
        raise TypeError(f"{name} cannot be changed in place while an argument requires grad")
    for y in staged.results(specs, sizes)[len(written) :]:
        written.append(written[0].new_empty(y.shape, dtype=torch_dtype(y)))
    operator_of(op)
    others = [x for k, x in enumerate(arrays) if k not in staged.written]
    getattr(torch.ops.jitops, op.operator).write(written, others, sizes, text)
    return tree.unflatten(declared, written)
