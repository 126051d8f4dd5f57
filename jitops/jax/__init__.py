"""The bridge to JAX's transforms: one primitive, whose parameter is a staged call.

XLA hands its buffers to a callback on their device, which runs the op on them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jitops._core import devices, tree
from jitops._core.arrays.adoption import to_numpy
from jitops._core.arrays.gpu_interop import as_cupy_stream
from jitops._core.arrays.kinds import Array, device_of, in_jax_dtype
from jitops._core.calls.declarations import Declaration, Values
from jitops._core.calls.results import BFLOAT16, Spec
from jitops._core.calls.staging import Framework, require_declared, stage, staged_op
from jitops.autodiff.staged import Jvp, Staged, Vjp, batched, derive, require_fixed_sizes, smooth

__all__: list[str] = []


class _Jax(Framework):
    transform = "JAX's transforms"

    def is_array(self, x: Any) -> bool:
        return isinstance(x, jax.Array)

    def adopt(self, x: Any) -> Array:
        if device_of(x) != devices.CPU:
            return jnp.from_dlpack(in_jax_dtype(x, "an argument").copy())
        if isinstance(x, list | tuple) and any(map(self.is_array, tree.leaves(x))):
            return jnp.asarray(x)
        return jnp.asarray(in_jax_dtype(to_numpy(x), "an argument"))


def _seed(op: Declaration, rng: Any) -> Any:
    if type(rng) is int or isinstance(rng, np.integer):
        return rng
    if not isinstance(rng, jax.Array):
        reason = f"rng must be a JAX key or an integer, or the draw would be frozen, got {rng!r}"
        raise op.refusal(_Jax.transform, reason)
    is_key = rng.ndim or not jnp.issubdtype(rng.dtype, jnp.integer)
    return jax.random.bits(rng, dtype=jnp.uint32) if is_key else rng


def call(op: Declaration, values: Values) -> Any:
    if "rng" in values:
        values = values | {"rng": _seed(op, values["rng"])}
    text, arrays, _ = stage(op, values, _Jax())
    staged = staged_op(op, text)
    if staged.written:
        raise op.refusal(_Jax.transform, f"{staged.owners[staged.written[0]]} cannot be changed")
    declared = staged.declared(_specs(arrays), ())
    results = iter(_call.bind(*arrays, staged=staged))
    return tree.map_leaves(lambda spec: spec and next(results), declared)


def _specs(arrays: Sequence[Any]) -> list[Spec]:
    return [Spec(x.shape, BFLOAT16 if x.dtype == jnp.bfloat16 else x.dtype) for x in arrays]


def _abstract(*arrays: Any, staged: Staged) -> list[Any]:
    results = staged.results(_specs(arrays), ())
    require_fixed_sizes(staged, results, _Jax.transform)
    dtypes = [jnp.bfloat16 if y.dtype == BFLOAT16 else y.dtype for y in results]
    canonical = map(jax.dtypes.canonicalize_dtype, dtypes)
    return [*map(jax.core.ShapedArray, [y.shape for y in results], canonical)]


def _fill(staged: Staged, outs: Sequence[Array], arrays: Sequence[Array]) -> None:
    results = staged.run(arrays, ())
    for out, y in zip(outs, results, strict=False):
        if type(y) is not type(out) or y.dtype != out.dtype or y.shape != out.shape:
            y = in_jax_dtype(np.asarray(y) if np.isscalar(y) else y, "the result")
            y = y.astype(out.dtype) if y.dtype.kind == out.dtype.kind == "f" else y
            require_declared(staged.op.name, [y], [(out.shape, out.dtype)])
        out[...] = y if y.ndim or not isinstance(y, np.ndarray) else y.item()
    if len(results) != len(outs):
        require_declared(staged.op.name, results, [(y.shape, y.dtype) for y in outs])


def _on_cpu(staged: Staged, context: Any, outs: Any, *buffers: Any) -> None:
    _fill(staged, [*map(np.asarray, outs)], [*map(np.asarray, buffers)])


def _on_cuda(staged: Staged, context: Any, outs: Any, *buffers: Any) -> None:
    cupy, device = devices.cupy(), outs[0].__dlpack_device__()[1]
    with cupy.cuda.Device(device), as_cupy_stream(context.stream, device):
        _fill(staged, [*map(cupy.asarray, outs)], [*map(cupy.asarray, buffers)])


def _lowered(callback: Any, *arrays: Array, staged: Staged) -> list[Array]:
    def readable(dtype: Any) -> Any:
        return jnp.float32 if dtype == jnp.bfloat16 else dtype

    results = _abstract(*arrays, staged=staged)
    buffers = [jax.ShapeDtypeStruct(y.shape, readable(y.dtype)) for y in results]
    run = buffer_callback(functools.partial(callback, staged), buffers)
    filled = run(*[x.astype(readable(x.dtype)) for x in arrays])
    return [y.astype(result.dtype) for y, result in zip(filled, results, strict=True)]


def _concrete(*arrays: Array, staged: Staged) -> list[Array]:
    """Outside ``jit`` the op runs as ever, and raises its own errors."""
    results, declared = (
        staged.run([*map(jnp.asarray, arrays)], ()),
        _abstract(*arrays, staged=staged),
    )
    results = [jnp.asarray(y, to.dtype) for y, to in zip(results, declared, strict=False)]
    require_declared(staged.op.name, results, [(y.shape, y.dtype) for y in declared])
    return results


def _push_forward(primals: Any, tangents: Any, *, staged: Staged) -> tuple[Any, Any]:
    results = _call.bind(*primals, staged=staged)
    moving = [type(t) is not ad.Zero and t.dtype != jax.dtypes.float0 for t in tangents]
    wrt, outputs = smooth(staged, moving, staged.results(_specs(primals), ()))
    pushed = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    if wrt:
        along = derive(staged, Jvp, wrt, outputs)
        found = _call.bind(*primals, *[tangents[k] for k in wrt], staged=along)
        for k, tangent in zip(outputs, found, strict=True):
            pushed[k] = tangent
    return results, pushed


def _transpose(seeds: Any, *arrays: Any, staged: Staged) -> list[Any]:
    """The call is linear in the arrays that are unknown, so any value will do for them."""
    unknown = [k for k, x in enumerate(arrays) if ad.is_undefined_primal(x)]
    outputs = [k for k, g in enumerate(seeds) if type(g) is not ad.Zero]
    if not outputs:
        return [None] * len(arrays)
    if type(staged) is Jvp:
        inner, point = staged.inner, arrays[: staged.inner.count]
        wrt = [staged.wrt[k - inner.count] for k in unknown]
        back = derive(inner, Vjp, wrt, [staged.outputs[k] for k in outputs])
    else:
        point = tuple(
            jnp.zeros(x.aval.shape, x.aval.dtype) if k in unknown else x
            for k, x in enumerate(arrays)
        )
        back = derive(staged, Vjp, unknown, outputs)
    found = _call.bind(*point, *[seeds[k] for k in outputs], staged=back)
    return [*map(dict(zip(unknown, found, strict=True)).get, range(len(arrays)))]


def _batch(arrays: Any, axes: Any, *, staged: Staged) -> tuple[Any, Any]:
    mapped = [k for k, axis in enumerate(axes) if axis is not None]
    arrays = [jnp.moveaxis(x, axes[k], 0) if k in mapped else x for k, x in enumerate(arrays)]
    whole, repeated = batched(staged, _specs(arrays), (), mapped, "jax.vmap")
    for k in repeated:
        arrays[k] = jax.lax.broadcast(arrays[k], arrays[mapped[0]].shape[:1])
    results = _call.bind(*arrays, staged=whole)
    return results, [0] * len(results)


_call = Primitive("jitops")
_call.multiple_results = True
_call.def_impl(_concrete)
_call.def_abstract_eval(_abstract)
ad.primitive_jvps[_call], ad.primitive_transposes[_call] = _push_forward, _transpose
batching.primitive_batchers[_call] = _batch
for _platform, _callback in (("cpu", _on_cpu), ("cuda", _on_cuda)):
    mlir.register_lowering(_call, mlir.lower_fun(functools.partial(_lowered, _callback)), _platform)
