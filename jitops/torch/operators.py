"""An operator ``torch.ops.jitops.<name>`` for each op, which runs any staged call of it.

Its overload ``write`` returns nothing. It gets the arrays to change, then room for other results.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from jitops._core.calls.boundary import Role
from jitops._core.calls.declarations import Declaration
from jitops._core.calls.results import BFLOAT16, Count, Spec
from jitops._core.calls.staging import require_declared
from jitops._core.tracers import below_autograd, has_tangent, in_dual_level, torch_transform
from jitops.autodiff.staged import Jvp, Staged, Vjp, batched, derive, parse, smooth

Tensors = Sequence[torch.Tensor]
_PARAMETERS = "Tensor[] arrays, SymInt[] sizes, str call"
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)  # many ops wait for the GPU
_library = torch.library.Library("jitops", "FRAGMENT")


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def torch_dtype(spec: Spec) -> torch.dtype:
    return torch.bfloat16 if spec.dtype == BFLOAT16 else getattr(torch, spec.dtype.name)


def specs_of(arrays: Tensors) -> list[Spec]:
    # torch.jit.trace makes a tensor of each size.
    shapes = [[int(n) if torch.is_tensor(n) else n for n in x.shape] for x in arrays]
    return [Spec(shape, _numpy_dtype(x.dtype)) for shape, x in zip(shapes, arrays, strict=True)]


def _layouts(staged: Staged, specs: Sequence[Spec], sizes: Sequence[Any]) -> list[Any]:
    """Each result's shape and dtype, and the input whose order in memory it has, if any."""
    places = {id(x.shape): k for k, x in enumerate(specs) if x.ndim > 1}
    return [
        (y.shape, torch_dtype(y), places.get(id(y.shape))) for y in staged.results(specs, sizes)
    ]


@functools.lru_cache(maxsize=4096)
def _expected(op: Declaration, text: str, sizes: tuple[int, ...], *arrays: Any) -> Any:
    staged = parse(op, text)
    return staged, _layouts(staged, [Spec(n, _numpy_dtype(dtype)) for n, dtype in arrays], sizes)


def _run(op: Declaration, arrays: Tensors, sizes: Sequence[int], text: str) -> list[torch.Tensor]:
    staged, layouts = _expected(op, text, tuple(sizes), *[(x.shape, x.dtype) for x in arrays])
    results = staged.run([x.detach() if x.requires_grad else x for x in arrays], sizes)
    taken = {x.untyped_storage().data_ptr() for x in arrays}
    if len(results) != len(layouts):
        require_declared(op.name, results, [each[:2] for each in layouts])
    for k, (shape, dtype, like) in enumerate(layouts):
        if type(y := results[k]) is int:
            y = torch.full((), y, dtype=dtype, device=arrays[0].device)
        if y.dtype != dtype or y.shape != shape:
            y = y.to(dtype) if y.dtype == torch.float32 and dtype.itemsize == 2 else y
            require_declared(op.name, [y], [(shape, dtype)])
        if like is not None and not arrays[like].is_contiguous():
            strides = torch.empty_like(arrays[like], device="meta").stride()
            fits = y.stride() == strides
        else:
            like, fits = None, y.is_contiguous()
        # A graph takes each result for new memory, of which it may reuse all.
        memory = y.untyped_storage()
        if not fits or memory.nbytes() != y.nbytes or memory.data_ptr() in taken:
            y = _new(arrays, y.shape, dtype, like).copy_(y)
        taken.add(memory.data_ptr())
        results[k] = y
    return results


def _new(arrays: Tensors, shape: Any, dtype: torch.dtype, like: int | None) -> torch.Tensor:
    if like is None:
        return arrays[0].new_empty(shape, dtype=dtype)
    return torch.empty_like(arrays[like], dtype=dtype)


def _fake(op: Declaration, arrays: Tensors, sizes: Sequence[Any], text: str) -> list[torch.Tensor]:
    staged = parse(op, text)

    @functools.cache
    def unknown(count: Count) -> Any:
        return torch.library.get_ctx().new_dynamic_size()

    layouts = _layouts(staged, specs_of(arrays), sizes)
    if type(staged) is Jvp and any(type(n) is Count for each in layouts for n in each[0]):
        raise op.refusal("torch.compile", "it has no tangent for a size that depends on the data")
    return [
        _new(arrays, [unknown(n) if type(n) is Count else n for n in shape], dtype, like)
        for shape, dtype, like in layouts
    ]


def _write(op: Declaration, written: Tensors, arrays: Tensors, sizes: Any, text: str) -> None:
    staged, given = parse(op, text), list(arrays)
    for k, x in zip(staged.written, written, strict=False):
        given.insert(k, x)
    results = staged.run([x.detach() for x in given], sizes)[len(staged.written) :]
    for out, y in zip(written[len(staged.written) :], results, strict=True):
        out[...] = y


class _Differentiable(torch.autograd.Function):
    """Its derivatives run the op again, so it saves only the inputs."""

    @staticmethod
    def forward(how: Any, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with below_autograd():
            return tuple(operator_of(how.staged.op)(arrays, how.sizes, how.staged.text))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        how, *arrays = inputs
        ctx.how, ctx.results = how, how.staged.results(specs_of(arrays), how.sizes)
        _, outputs = smooth(how.staged, [x.is_floating_point() for x in arrays], ctx.results)
        ctx.mark_non_differentiable(*[y for k, y in enumerate(output) if k not in outputs])
        ctx.save_for_backward(*arrays)
        ctx.save_for_forward(*arrays)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        wrt, outputs = smooth(ctx.how.staged, ctx.needs_input_grad[1:], ctx.results)
        found = {}
        if outputs := [k for k in outputs if seeds[k] is not None]:
            arrays = [*ctx.saved_tensors, *[seeds[k] for k in outputs]]
            back = derive(ctx.how.staged, Vjp, wrt, outputs)
            found = dict(zip(wrt, apply(back, arrays, ctx.how.sizes), strict=True))
        return None, *map(found.get, range(ctx.how.staged.count))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        wrt, outputs = smooth(ctx.how.staged, [t is not None for t in tangents], ctx.results)
        found = {}
        if wrt:
            arrays = [*ctx.saved_tensors, *[tangents[k] for k in wrt]]
            along = derive(ctx.how.staged, Jvp, wrt, outputs)
            found = dict(zip(outputs, apply(along, arrays, ctx.how.sizes), strict=True))
        return tuple(map(found.get, range(len(ctx.results))))

    @staticmethod
    def vmap(info: Any, dims: Any, how: Any, *arrays: torch.Tensor) -> tuple[Any, Any]:
        results, axes = _batch(how.staged.op, info, [dims[1:]], arrays, how.sizes, how.staged.text)
        return tuple(results), tuple(axes)


class _How:
    """What `_Differentiable` needs besides tensors, in a form that torch does not look into."""

    def __init__(self, staged: Staged, sizes: Sequence[Any]) -> None:
        self.staged, self.sizes = staged, sizes


def apply(staged: Staged, arrays: Tensors, sizes: Sequence[Any]) -> Sequence[torch.Tensor]:
    if torch_transform() == "torch.func":  # it can only differentiate from outside an operator
        return _Differentiable.apply(_How(staged, sizes), *arrays)
    return operator_of(staged.op)(arrays, sizes, staged.text)


def _autograd(op: Declaration, arrays: Tensors, sizes: Sequence[Any], text: str) -> Tensors:
    if (torch.is_grad_enabled() and any(x.requires_grad for x in arrays)) or (
        in_dual_level() and any(map(has_tangent, arrays))
    ):
        return list(_Differentiable.apply(_How(parse(op, text), sizes), *arrays))
    with below_autograd():
        return operator_of(op)(arrays, sizes, text)


def _batch(op: Declaration, info: Any, dims: Any, arrays: Tensors, sizes: Any, text: str) -> Any:
    mapped = [k for k, axis in enumerate(dims[0]) if axis is not None]
    moved = [x.movedim(dims[0][k], 0) if k in mapped else x for k, x in enumerate(arrays)]
    whole, repeated = batched(parse(op, text), specs_of(moved), sizes, mapped, "torch.vmap")
    for k in repeated:
        moved[k] = moved[k].expand(info.batch_size, *moved[k].shape)
    results = list(apply(whole, moved, sizes))
    return results, [0] * len(results)


@functools.cache
def operator_of(op: Declaration) -> Any:
    name, qualified = op.operator, f"jitops::{op.operator}"
    _library.define(f"{name}({_PARAMETERS}) -> Tensor[]", tags=_TAGS)
    _library.impl(name, functools.partial(_run, op), "CompositeExplicitAutograd")
    _library.impl(name, functools.partial(_autograd, op), "Autograd")
    torch.library.register_fake(qualified, functools.partial(_fake, op), lib=_library)
    torch.library.register_vmap(qualified, functools.partial(_batch, op), lib=_library)
    for device in op.autocast:
        torch.library.register_autocast(qualified, device, torch.float32, lib=_library)
    if any(role >= Role.OUT for role in op.roles.values()):
        _library.define(f"{name}.write(Tensor(a!)[] written, {_PARAMETERS}) -> ()", tags=_TAGS)
        _library.impl(f"{name}.write", functools.partial(_write, op), "CompositeExplicitAutograd")
        torch.library.register_fake(f"{qualified}.write", lambda *args: None, lib=_library)
    return getattr(torch.ops.jitops, name).default


def register_lasting(op: Declaration) -> None:
    """Register an op that another process could name. An operator is never freed."""
    if "<" not in getattr(op.function, "__qualname__", "<") or not op.operator.startswith("user_"):
        operator_of(op)
