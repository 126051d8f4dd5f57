"""An op's ONNX form, for both of torch's exporters: by ``torch.export`` and by tracing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jitops._core import tree
from jitops._core.calls.declarations import Declaration, Values
from jitops._core.calls.staging import with_named
from jitops._core.tracers import torch_transform
from jitops.torch.calls import through_operator

_SUFFIXES = {int: "i", bool: "i", float: "f", str: "s"}


def _by_tracing() -> bool:
    return torch_transform() == "torch.jit.trace"


class _Node(torch.autograd.Function):
    """For the tracing exporter. The values do not matter: `_Valued` gives the op's."""

    @staticmethod
    def forward(ctx: Any, how: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return inputs[0].new_zeros(how[2], dtype=how[1])

    @staticmethod
    def symbolic(graph: Any, how: Any, *inputs: Any) -> Any:
        kind, _, _, attributes = how
        named = {f"{key}_{_SUFFIXES[type(value)]}": value for key, value in attributes.items()}
        return graph.op(kind, *inputs, **named)


class _Valued(torch.autograd.Function):
    """A result of `_Node`s, with the values that the rest of the trace should see."""

    @staticmethod
    def forward(ctx: Any, compute: Any, *tensors: torch.Tensor) -> torch.Tensor:
        return compute()

    @staticmethod
    def symbolic(graph: Any, compute: Any, result: Any, *inputs: Any) -> Any:
        return graph.op("Identity", result)


class Graph:
    """What an op's ``onnx`` function builds with."""

    torch = torch

    def __init__(self, op: Declaration) -> None:
        self._op = op

    def require(self, condition: bool, reason: str) -> None:
        if not condition:
            raise self._op.refusal("ONNX export", reason)

    def node(
        self, kind: str, *inputs: Any, dtype: torch.dtype, shape: Sequence[Any], **attributes: Any
    ) -> torch.Tensor:
        tensors = [torch.as_tensor(x, device=inputs[0].device) for x in inputs]
        if _by_tracing():
            known = [0 if n is None else int(n) for n in shape]
            return _Node.apply((kind, dtype, known, attributes), *tensors)
        # A new symbol for a size. What computes it is unused, so it does not reach the file.
        sizes = [tensors[0].nonzero().shape[0] if n is None else n for n in shape]
        return torch.onnx.ops.symbolic(kind, tensors, attributes, dtype=dtype, shape=sizes)

    def order(self, x: torch.Tensor, *, largest: bool) -> torch.Tensor:
        """The indices that sort a vector. ONNX puts the first of equals first."""
        return torch.sort(x, descending=largest)[1]


def call(op: Declaration, values: Values) -> Any:
    if op.onnx is None:
        raise op.refusal("ONNX export", "ONNX has no operator for it")
    result = with_named(functools.partial(op.onnx, Graph(op)), values, ())
    if _by_tracing():
        inputs = filter(torch.is_tensor, tree.leaves(values))
        return _Valued.apply(lambda: through_operator(op, values), result, *inputs)
    return result
