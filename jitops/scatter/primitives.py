"""The primitives of the family and their gradients, which are written in each other."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitops._core.arrays.allocation import empty, require_memory
from jitops._core.arrays.dtypes import cast
from jitops._core.arrays.kinds import Array, array_module, detach, is_recorded
from jitops._core.arrays.layout import dense
from jitops._core.arrays.unwidened import bits_of, is_half, result_like
from jitops._core.jit.compile import rule
from jitops.autodiff.primitive import primitive
from jitops.autodiff.shapes import unbroadcast
from jitops.autodiff.tape import Part
from jitops.scatter.kernels import summary_cpu, summary_cuda
from jitops.scatter.kernels.accumulate import counts, fold_copy, fold_in_place, last_items, reduce
from jitops.scatter.kernels.combine import ADD, ASSIGN, DIV, MAX, MUL, SUB, Combine
from jitops.scatter.kernels.summaries import LOGSUMEXP, MEAN, VARIANCE, Summary, exponential_below
from jitops.scatter.kernels.take import take
from jitops.scatter.slots import Slots
from jitops.scatter.values import rounded

_FLOAT64 = np.dtype(np.float64)


@primitive
def gather(x: Array, *, slots: Slots, fill: Any = 0) -> Array:
    if is_half(x):
        return x.on(take(x.bits, slots, bits_of(fill, x.stored)))
    return take(x, slots, x.dtype.type(fill))


@primitive
def segment(data: Array, *, slots: Slots, combine: Combine, dtype: Any) -> Array:
    return reduce(data, slots, combine, dtype, new=result_like)


@primitive
def scatter(target: Array, updates: Array, *, slots: Slots, combine: Combine) -> Array:
    return fold_copy(target, updates, slots, combine)


def total(items: Array, slots: Slots) -> Array:
    """The sum of each slot's items, in their float dtype: the transpose of `gather`."""
    if items.dtype == np.float16:
        return rounded(total(cast(items, np.float32), slots), np.float16)
    return segment(items, slots=slots, combine=ADD, dtype=items.dtype)


def gradient_of_table(g: Array, slots: Slots) -> Any:
    """Their `total`, as the tape's `Part` if the items `g` are few."""
    if is_recorded(g) or slots.ids.size >= slots.n:
        return total(g, slots)
    return Part(
        lambda: total(g, slots),
        lambda table: fold_in_place(table, cast(g, table.dtype), slots, ADD),
    )


def _product_of_others(items: Array, slots: Slots) -> Array:
    """For each item the product of the others in its slot, in float64, with no division by 0.

    Where exactly one of the others is 0 the product is 0 but its derivative is not, so that one
    stays in the expression, as the sum of the other zeros.
    """
    items = cast(items, _FLOAT64)
    is_zero = (detach(items) == 0) & slots.per_item(slots.valid())
    factors = np.where(is_zero | ~slots.per_item(slots.valid()), 1.0, items)
    product = segment(factors, slots=slots, combine=MUL, dtype=_FLOAT64)
    zeros = np.where(is_zero, items, 0.0)
    other_zeros = gather(total(zeros, slots), slots=slots) - zeros
    how_many = gather(reduce(is_zero, slots, ADD, np.int64), slots=slots) - is_zero
    scale = np.where(how_many == 0, 1.0, np.where(how_many == 1, other_zeros, 0.0))
    return gather(product, slots=slots) / factors * scale


def _is_extremum(items: Array, extrema: Array, slots: Slots) -> Array:
    """Whether each item is its slot's extremum. A NaN always is, because it spreads."""
    items = detach(items)
    return (items == gather(detach(extrema), slots=slots)) | (items != items)


def _shared(g: Array, ties: Array) -> Array:
    return g / np.maximum(ties, 1).astype(g.dtype)


def _segment_rule(
    g: Array, out: Array, data: Array, *, slots: Slots, combine: Combine, dtype: Any
) -> Array:
    if combine is ADD:
        return gather(rounded(g, data.dtype), slots=slots)
    if combine is MUL:
        return rounded(gather(g, slots=slots) * _product_of_others(data, slots), data.dtype)
    hit = _is_extremum(data, out, slots)
    return np.where(hit, gather(_shared(g, reduce(hit, slots, ADD, np.int64)), slots=slots), 0)


gather._reads = lambda args, out: ()
gather.defvjp(lambda g, out, x, slots, fill=0: gradient_of_table(g, slots))
segment.defvjp(_segment_rule)


def winners(slots: Slots) -> Slots:
    """`slots` with every item dropped that a later one overwrites."""
    last = gather(last_items(slots), slots=slots.alone(), fill=-1)
    return slots.redirected(np.where(last == array_module(last).arange(last.size), slots.ids, -1))


def _target_gradient(g: Array, updates: Array, slots: Slots, combine: Combine) -> Array:
    if combine.among is ADD:
        return g
    if combine is ASSIGN:
        updates = array_module(g).zeros((), g.dtype)
    return scatter(g, updates, slots=slots, combine=combine)


def _updates_gradient(
    g: Array, out: Array, target: Array, items: Array, slots: Slots, combine: Combine
) -> Array:
    if combine is MUL:
        return gather(g * target, slots=slots) * _product_of_others(items, slots)
    if combine is DIV:
        return -gather(g * out, slots=slots) / np.where(slots.per_item(slots.valid()), items, 1)
    gradient = gather(g, slots=winners(slots) if combine is ASSIGN else slots)
    return -gradient if combine is SUB else gradient


@scatter.defvjp_joint
def _scatter_rule(
    needed: Any, g: Array, out: Array, target: Array, updates: Array, **options: Any
) -> tuple[Array, Array]:
    slots, combine = options["slots"], options["combine"]
    items = np.broadcast_to(updates, slots.items_shape)
    if combine is ASSIGN or combine.among in (ADD, MUL):
        return (
            needed[0] and _target_gradient(g, updates, slots, combine),
            needed[1]
            and unbroadcast(_updates_gradient(g, out, target, items, slots, combine), updates),
        )
    hit, kept = _is_extremum(items, out, slots), (target == out) | np.isnan(target)
    share = _shared(g, reduce(hit, slots, ADD, np.int64) + kept)
    won = np.where(hit, gather(share, slots=slots), 0)
    return np.where(kept, share, 0), unbroadcast(won, updates)


@primitive
def summarize(data: Array, *, slots: Slots, summary: Summary, ending: tuple[float, Any]) -> Array:
    """`ending` is the correction to each count, and what is left where that is not above 0.

    The result has the dtype of the latter.
    """
    new = empty if summary is VARIANCE else result_like
    out = new(data, slots.table_shape, ending[1].dtype)
    if out.size:
        summary_cpu.summarize(out.ravel(), dense(data).ravel(), slots, summary, *ending)
    slots.check()
    return out


@summarize.defcuda
def _summarize_cuda(data: Array, *, slots: Slots, summary: Summary, ending: Any) -> Array:
    require_memory("the result", slots.table_shape, ending[1].dtype, data)
    return summary_cuda.COMPOSED[summary](data, slots, *ending)


def _centred(data: Array, slots: Slots) -> Array:
    """Each item less its segment's mean; 0 for a dropped one, whose NaN must not spread."""
    data = np.where(slots.per_item(slots.valid()), data, 0)
    for _ in range(2):  # the second time for what rounding the mean has left
        mean = summarize(data, slots=slots, summary=MEAN, ending=(0.0, data.dtype.type(0)))
        data = data - gather(mean, slots=slots)
    return data


def _summary_rule(
    g: Array, out: Array, data: Array, *, slots: Slots, summary: Summary, ending: Any
) -> Array:
    if summary is LOGSUMEXP:
        return gather(g, slots=slots) * softmax(data, slots=slots)
    divisors = counts(slots) - ending[0]
    shares = np.where(divisors > 0, g, 0) / np.where(divisors > 0, divisors, 1).astype(g.dtype)
    if summary is MEAN:
        return gather(shares, slots=slots)
    with np.errstate(invalid="ignore", over="ignore"):
        return gather(2 * shares, slots=slots) * _centred(data, slots)


summarize.defvjp(_summary_rule)


@rule
def _share_of(whole: Any, part: Any) -> Any:
    return part / whole if whole != 0 else whole


@primitive
def softmax(data: Array, *, slots: Slots) -> Array:
    zero, top = data.dtype.type(0), reduce(data, slots, MAX, data.dtype)
    terms = take(top, slots, zero, data, exponential_below)
    return take(reduce(terms, slots, ADD, data.dtype), slots, zero, terms, _share_of)


def _softmax_rule(g: Array, out: Array, data: Array, *, slots: Slots) -> Array:
    weighted = g * out
    return weighted - out * gather(total(weighted, slots), slots=slots)


softmax.defvjp(_softmax_rule)
