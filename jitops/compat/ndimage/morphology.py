"""Binary morphology and the distance transform."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitops import regions
from jitops._core.arrays.kinds import Array, array_module, kind_of
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.results import Spec
from jitops._core.calls.transfer import to_host
from jitops._core.checks import as_axes, as_bool, as_int, as_real
from jitops.compat._masks import fill_ends, written
from jitops.compat.ndimage.labeling import UsageError, generate_binary_structure
from jitops.regions.labeling.components import spatial_axes

Axes = int | Sequence[int] | None
_ERODE, _DILATE = True, False


class _Element(NamedTuple):
    structure: np.ndarray  # odd along each axis, with its origin in the middle
    axes: tuple[int, ...]


def _element_of(structure: Any, origin: Any, axes: Axes, ndim: int) -> _Element:
    """As in SciPy, the origins follow `axes`, but the structure follows the array's order."""
    given = spatial_axes(axes, ndim) if axes is not None else tuple(range(ndim))
    if structure is None:
        structure = generate_binary_structure(len(given), 1)
    structure = to_host("structure", structure) != 0
    if structure.ndim != len(given) or not structure.size:
        raise UsageError(
            f"structure must have {len(given)} axes and not be empty, got shape {structure.shape}"
        )
    origins = list(origin) if np.ndim(origin) else [origin] * len(given)
    if len(origins) != len(given):
        raise UsageError(f"origin must be one integer or {len(given)}, got {origin}")
    pads = []
    for axis, n in zip(sorted(given), structure.shape, strict=True):
        shift = as_int("origin", origins[given.index(axis)], minimum=-(n // 2), maximum=n // 2)
        excess = 2 * (n // 2 + shift) + 1 - n  # of the elements before the origin over those after
        pads.append((max(-excess, 0), max(excess, 0)))
    return _Element(np.pad(structure, pads) if pads else structure, as_axes(axes, ndim, "axes"))


def _step(x: Array, element: _Element, erodes: bool, border: bool, mask: Array) -> Array:
    structure, axes = element
    result = (regions.erode if erodes else regions.dilate)(x, structure=structure, axes=axes)
    if border != erodes and structure.any():  # then the outside reaches in
        steps = (np.argwhere(structure) - np.array(structure.shape) // 2) * (1 if erodes else -1)
        for axis, moves in zip(axes, steps.T.tolist(), strict=True):
            fill_ends(result, axis, -min(moves), max(moves), border)
    return result if mask is None else array_module(x).where(mask, result, x)


def _settled(x: Array, element: _Element, erodes: bool, border: bool, mask: Array) -> Array:
    """Step until nothing changes. For a structure that `label` takes, one labeling does it."""
    (structure, axes), xp = element, array_module(x)
    step = functools.partial(_step, element=element, erodes=erodes, border=border, mask=mask)
    small = structure.shape == (3,) * len(axes) and structure[(1,) * len(axes)]
    if small and np.array_equal(structure, np.flip(structure)):
        spreading = step(x) != erodes
        inside = xp.ones(x.shape, np.bool_) if mask is None else mask
        parts, _ = regions.label(inside, structure, axes=axes, unique=True)
        return (spreading | (regions.keep_labels(parts, parts[spreading]) != 0)) != erodes
    earlier, count = x, 0
    while not (x == (following := step(x))).all():
        if (following == earlier).all():
            raise UsageError("iterations must be at least 1 for a structure that never settles")
        x, count = following, count + 1
        earlier = earlier if count & (count - 1) else x  # Brent's way to find a cycle
    return x


@op(
    input=Role.CONSTANT,
    mask=Role.CONSTANT,
    output=Role.OUT | Role.KEEP_HALF,
    nullable=("mask", "output"),
    narrow=None,
    results=lambda input, output: output or Spec(input.shape, np.bool_),
)
def _morph(
    input: Array,
    mask: Array,
    output: Array,
    structure: Any,
    origin: Any,
    axes: Axes,
    iterations: int,
    border_value: Any,
    turns: tuple[bool, ...],
) -> Array:
    element = _element_of(structure, origin, axes, input.ndim)
    iterations = as_int("iterations", iterations)
    border = bool(
        border_value
        if isinstance(border_value, bool | np.bool_)
        else as_real("border_value", border_value)
    )
    if mask is not None and mask.shape != input.shape:
        raise UsageError(f"mask must have the input's shape {input.shape}, got {mask.shape}")
    xp = array_module(input)
    x, mask = xp.asarray(input != 0), None if mask is None else xp.asarray(mask != 0)
    if not turns:  # the holes are what a flood from the outside does not reach
        x = xp.asarray(~_settled(xp.zeros_like(x), element, _DILATE, True, xp.asarray(~x)))
    for erodes in turns:
        if iterations < 1:
            x = _settled(x, element, erodes, border, mask)
        for _ in range(iterations):
            x = _step(x, element, erodes, border, mask)
    return written(x, "output", output)


def _array(output: Any) -> Array:
    """SciPy takes anything else, such as a dtype, for None."""
    return None if kind_of(output) is None else output


def binary_erosion(
    input: Array,
    structure: Array = None,
    iterations: int = 1,
    mask: Array = None,
    output: Array = None,
    border_value: int = 0,
    origin: int | Sequence[int] = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Erode so many times, or until nothing changes if `iterations` is below 1.

    Only elements in `mask` change. The outside has `border_value`, so by default the edge erodes,
    unlike in `jitops.erode`. `brute_force` makes no difference.

    Examples
    --------
    >>> from jitops.compat import ndimage
    >>> ndimage.binary_erosion([1, 1, 1, 0]).astype(int)
    array([0, 1, 0, 0])
    """
    how = structure, origin, axes, iterations, border_value
    return _morph(input, mask, _array(output), *how, (_ERODE,))


def binary_dilation(
    input: Array,
    structure: Array = None,
    iterations: int = 1,
    mask: Array = None,
    output: Array = None,
    border_value: int = 0,
    origin: int | Sequence[int] = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Dilate, with the arguments of `binary_erosion`."""
    how = structure, origin, axes, iterations, border_value
    return _morph(input, mask, _array(output), *how, (_DILATE,))


def binary_opening(
    input: Array,
    structure: Array = None,
    iterations: int = 1,
    output: Array = None,
    origin: int | Sequence[int] = 0,
    mask: Array = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Apply `binary_erosion` and then `binary_dilation`, each `iterations` times."""
    how = structure, origin, axes, iterations, border_value
    return _morph(input, mask, _array(output), *how, (_ERODE, _DILATE))


def binary_closing(
    input: Array,
    structure: Array = None,
    iterations: int = 1,
    output: Array = None,
    origin: int | Sequence[int] = 0,
    mask: Array = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Array:
    """Apply `binary_dilation` and then `binary_erosion`, each `iterations` times."""
    how = structure, origin, axes, iterations, border_value
    return _morph(input, mask, _array(output), *how, (_DILATE, _ERODE))


def binary_propagation(
    input: Array,
    structure: Array = None,
    mask: Array = None,
    output: Array = None,
    border_value: int = 0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Dilate within `mask` until nothing changes.

    For a centred, symmetric structure of size 3, the time does not depend on how far it spreads.
    """
    return binary_dilation(input, structure, 0, mask, output, border_value, origin, axes=axes)


def binary_fill_holes(
    input: Array,
    structure: Array = None,
    output: Array = None,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """Fill the parts of the background that `structure` does not connect to the outside."""
    return _morph(input, None, _array(output), structure, origin, axes, 0, 1, ())


def _edt_results(input: Spec, distances: Any, indices: Any, wanted: tuple[bool, bool]) -> Any:
    found = distances or Spec(input.shape, np.float64, constant=True)
    return (found, indices or Spec((input.ndim, *input.shape), np.int32)) if wanted[1] else (found,)


@op(
    input=Role.CONSTANT,
    distances=Role.OUT,
    indices=Role.OUT,
    nullable=("distances", "indices"),
    narrow=None,
    results=_edt_results,
)
def _edt(
    input: Array, distances: Array, indices: Array, sampling: Any, wanted: tuple[bool, bool]
) -> tuple[Array, ...]:
    targets = [
        ("distances", distances, input.shape, np.dtype(np.float64)),
        ("indices", indices, (input.ndim, *input.shape), np.dtype(np.int32)),
    ]
    for (name, out, shape, dtype), returned in zip(targets, wanted, strict=True):
        if out is not None and not returned:
            raise UsageError(f"return_{name} must be True if {name} is given, got False")
        if out is not None and (out.shape, out.dtype) != (shape, dtype):
            raise UsageError(
                f"{name} must have shape {shape} and dtype {dtype}, got {out.shape} and {out.dtype}"
            )
    found = regions.distance_transform(
        input, spacing=sampling, return_indices=wanted[1], dtype=np.float64
    )
    pairs = zip(found if wanted[1] else [found], targets, strict=False)
    return tuple(written(result, name, out) for result, (name, out, *_) in pairs)


def distance_transform_edt(
    input: Array,
    sampling: float | Sequence[float] | None = None,
    return_distances: bool = True,
    return_indices: bool = False,
    distances: Array = None,
    indices: Array = None,
) -> Any:
    """Return the distance to the nearest zero in float64, or its position, or both.

    A result for which an array is given is written there, and not returned.

    Examples
    --------
    >>> from jitops.compat import ndimage
    >>> ndimage.distance_transform_edt([0, 1, 1, 1, 0], sampling=2)
    array([0., 2., 4., 2., 0.])
    """
    wanted = (
        as_bool("return_distances", return_distances),
        as_bool("return_indices", return_indices),
    )
    if not any(wanted):
        raise UsageError("return_distances or return_indices must be True, got neither")
    found = zip(
        _edt(input, distances, indices, sampling, wanted),
        wanted,
        (distances, indices),
        strict=False,
    )
    results = tuple(result for result, returned, out in found if returned and out is None)
    return results if len(results) == 2 else results[0] if results else None
