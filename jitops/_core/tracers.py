"""Whether torch or JAX is tracing. A tracer that missed an op would keep its result for ever.

torch has no public way to ask that is quick enough for every call, so its private ones are here.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any


def is_compiling() -> bool:
    """Whether ``torch.compile`` is reading this code, rather than Python running it."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def torch_transform() -> str | None:
    """The name of what records or transforms torch's ops in this thread."""
    if (state := getattr(sys.modules.get("torch"), "_C", None)) is None:
        return None
    if state._is_tracing():
        return "torch.jit.trace"
    if state._are_functorch_transforms_active():
        return "torch.func"
    if state._len_torch_dispatch_stack() or state._is_torch_function_mode_enabled():
        if importlib.import_module("torch.fx.experimental.proxy_tensor").get_proxy_mode():
            return "torch.export or make_fx"
        if state._get_dispatch_mode(state._TorchDispatchModeKey.FAKE):
            return "torch's fake tensors"
    return None


def in_dual_level() -> bool:
    """Whether torch's tensors may have tangents. Asking a tensor takes ten times as long."""
    return getattr(sys.modules["torch"].autograd.forward_ad, "_current_level", 0) >= 0


def has_tangent(x: Any) -> bool:
    """Whether `x`, a tensor or None, is one of torch's dual tensors."""
    if not in_dual_level() or x is None or x.is_inference():
        return False
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(x).tangent is not None


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_abstract_tensor(x: Any) -> bool:
    """Whether `x` is a tensor that has no values."""
    return is_tensor(x) and (x.is_meta or x.__class__.__name__ == "FakeTensor")


def is_jax_tracer(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def below_autograd() -> Any:
    """A context in which an operator of torch's passes over its autograd kernel."""
    return sys.modules["torch"]._C._AutoDispatchBelowAutograd()


def needs_one_graph() -> bool:
    """Whether the ``torch.compile`` now at work may not break its graph."""
    reader = importlib.import_module("torch._dynamo.symbolic_convert").InstructionTranslator
    return bool(reader.current_tx().one_graph)
