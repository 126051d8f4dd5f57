"""Up to 64 elements as the bits of a word, and back: in vectors on the CPU, in loops on CUDA."""

from __future__ import annotations

from typing import Any

from jitops._core.jit.compile import rule, variant
from jitops._core.rules.prefetch import prefetch_row
from jitops.regions.bits.planes import ONE, ZERO, U, low_bits
from jitops.regions.bits.simd_cpu import differ, differ_from, store_bits

_AHEAD, _STRETCH = 512, 16


@rule
def _other_than(values: Any, at: int, count: int, value: Any) -> Any:
    bits = ZERO
    for k in range(count):
        bits |= U(values[U(at + k)] != value) << U(k)
    return bits


@rule
def other_than(values: Any, at: int, count: int, value: Any) -> Any:
    """The bits ``values[at + k] != value``, for `k` below `count`."""
    return _other_than(values, at, count, value)


@variant(other_than, "cpu")
def _other_than_cpu(*_: Any) -> Any:
    def vectorized(values: Any, at: int, count: int, value: Any) -> Any:
        if at + 64 <= values.size:
            return differ_from(values, at, value) & low_bits(count)
        return _other_than(values, at, count, value)

    return vectorized


@rule
def _unequal(values: Any, at: int, count: int, other: int) -> Any:
    bits = ZERO
    for k in range(count):
        bits |= U(values[U(at + k)] != values[U(other + k)]) << U(k)
    return bits


@rule
def unequal(values: Any, at: int, count: int, other: int) -> Any:
    """The bits ``values[at + k] != values[other + k]``, for `k` below `count`."""
    return _unequal(values, at, count, other)


@variant(unequal, "cpu")
def _unequal_cpu(*_: Any) -> Any:
    def vectorized(values: Any, at: int, count: int, other: int) -> Any:
        if max(at, other) + 64 <= values.size:
            return differ(values, at, other) & low_bits(count)
        return _unequal(values, at, count, other)

    return vectorized


@rule
def _unpack(out: Any, at: int, count: int, word: Any) -> None:
    for k in range(count):
        out[U(at + k)] = word >> U(k) & ONE


@rule
def unpack(out: Any, at: int, count: int, word: Any) -> None:
    """Store the lowest `count` bits of `word` as bytes, from ``out[at]`` on."""
    _unpack(out, at, count, word)


@variant(unpack, "cpu")
def _unpack_cpu(*_: Any) -> Any:
    def vectorized(out: Any, at: int, count: int, word: Any) -> None:
        if count == 64:
            store_bits(out, at, word)
        else:
            _unpack(out, at, count, word)

    return vectorized


@rule
def fetch_ahead(values: Any, at: int) -> None:
    """On the CPU, start to load 64 elements that a walk from `at` on will soon come to."""


variant(fetch_ahead, "cpu")(lambda *_: lambda values, at: prefetch_row(values, at + _AHEAD, 64))


@rule
def fill_run(out: Any, at: int, end: int, limit: int, value: Any) -> None:
    """``out[at:end] = value``, perhaps on to `limit`: a loop of that length is mispredicted."""
    while at < end and at + _STRETCH <= limit:
        for k in range(_STRETCH):
            out[U(at + k)] = value
        at += _STRETCH
    for k in range(at, end):
        out[U(k)] = value
