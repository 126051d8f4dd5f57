"""The columns that describe a region's shape, with scikit-image's definitions."""

from __future__ import annotations

import math
from collections.abc import Set
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.loops.index import Each
from jitops._core.rules.scalar import sqrt
from jitops.regions.bits.source import source_of
from jitops.regions.measure import outline
from jitops.regions.measure.hull import hulls
from jitops.regions.measure.runs import Runs

_OF_ELLIPSE = ("axis_major_length", "axis_minor_length", "eccentricity", "orientation")
_OF_HULL = ("area_convex", "solidity", "feret_diameter_max")
_PERIMETERS = ("perimeter", "perimeter_crofton")
NEEDS = {
    **dict.fromkeys(("equivalent_diameter_area", "euler_number", "surface_area"), "area"),
    **dict.fromkeys(_PERIMETERS, "area"),
    **dict.fromkeys(("extent", *_OF_HULL), "bbox"),
    **dict.fromkeys(_OF_ELLIPSE, "covariance"),
}
"""Each of these properties, and the simpler one that it is made from."""

_DIMENSIONS = dict.fromkeys((*_OF_ELLIPSE[2:], *_OF_HULL, *_PERIMETERS), 2) | {"surface_area": 3}
_NOISE = 1e-12  # of the sum of a region's variances: what rounding may leave of an exact 0
_SWEEPS = 12  # of Jacobi's method, which doubles its correct digits with each


def check_shapes(names: Set[str], spacing: tuple[float, ...]) -> None:
    """Refuse a property that has no meaning in this space."""
    for name in sorted(NEEDS.keys() & names):
        if len(spacing) != (wanted := _DIMENSIONS.get(name, len(spacing) or 1)):
            raise ValueError(
                f"labels must have {wanted} spatial axes for the property {name!r}, got "
                f"{len(spacing)}; for a stack of images, give axes"
            )
        if name in _PERIMETERS and spacing[0] != spacing[1]:
            raise ValueError(
                f"spacing must be the same along both axes for the property {name!r}, got {spacing}"
            )


@Each
def _diagonalize(slot: Any, matrices: Any) -> None:
    """Rotate a symmetric matrix until its eigenvalues are on its diagonal."""
    n, m = len(matrices), matrices
    for _ in range(_SWEEPS):
        for p in range(n):
            for q in range(p):
                off, gap = m[p, q, slot], m[q, q, slot] - m[p, p, slot]
                if not abs(off) > 1e-18 * (abs(m[p, p, slot]) + abs(m[q, q, slot])):
                    continue
                tan = (2 if gap >= 0 else -2) * off / (abs(gap) + sqrt(gap * gap + 4 * off * off))
                cos = 1 / sqrt(1 + tan * tan)
                m[p, p, slot] -= tan * off
                m[q, q, slot] += tan * off
                m[p, q, slot] = m[q, p, slot] = 0.0
                for k in range(n):
                    if k != p and k != q:
                        a, b = m[k, p, slot], m[k, q, slot]
                        m[k, p, slot] = m[p, k, slot] = cos * (a - tan * b)
                        m[k, q, slot] = m[q, k, slot] = cos * (b + tan * a)


def principal_variances(covariance: Array, ndim: int) -> Array:
    """The eigenvalues of a block of covariances, in no order: (axes, slots)."""
    matrices = covariance.copy()
    count = matrices.shape[1]
    _diagonalize.run(count, 20 * ndim**3, matrices.reshape(ndim, ndim, count))
    return matrices[:: ndim + 1]


def _of_ellipse(covariance: Array, ndim: int) -> dict[str, Array]:
    xp, variances = array_module(covariance), principal_variances(covariance, ndim)
    noise = _NOISE * variances.sum(0)

    def clean(x: Array) -> Array:
        return xp.where(abs(x) <= noise, 0.0, x)

    most, least = variances.max(0), clean(variances.min(0))
    # An ellipsoid with a half axis r has a variance of r² / (n + 2) along it.
    found = {"axis_major_length": 2 * xp.sqrt((ndim + 2) * most)}
    found["axis_minor_length"] = 2 * xp.sqrt((ndim + 2) * least)
    if ndim == 2:
        found["eccentricity"] = xp.where(most == 0, 0.0, xp.sqrt(clean(most - least) / most))
        gap, both = clean(covariance[0] - covariance[3]), clean(covariance[1])
        round_ = (gap == 0) & (both == 0)
        found["orientation"] = xp.where(round_, -math.pi / 4, xp.arctan2(2 * both, gap) / 2)
    return found


def shape_columns(
    names: Set[str], runs: Runs, labels: Array, known: dict[str, Array], spacing: tuple[float, ...]
) -> dict[str, Array]:
    """At least those of the `names` that are in `NEEDS`, as blocks.

    `known` has what they need, and ``num_pixels``, in the units of `spacing`. The last axes of
    `labels` are the spatial ones.
    """
    xp, ndim, found = array_module(labels), len(spacing), {}
    pixels, shape = known["num_pixels"][0], runs.shape[-ndim:]
    steps = spacing[::-1] if runs.backwards else spacing
    if "equivalent_diameter_area" in names:
        found["equivalent_diameter_area"] = (2 * ndim / math.pi * known["area"][0]) ** (1 / ndim)
    if "bbox" in known:
        sides = known["bbox"][ndim:] - known["bbox"][:ndim]
        found["extent"] = pixels / sides.prod(0)
    if not names.isdisjoint(_OF_ELLIPSE):
        found |= _of_ellipse(known["covariance"], ndim)
    if not names.isdisjoint(_OF_HULL):
        height = int(sides[int(runs.backwards)].max()) if len(pixels) else 0
        convex, diameters = hulls(runs, height, steps, "feret_diameter_max" in names)
        scaled = known["area"].dtype.kind == "f"
        found["area_convex"] = convex * math.prod(spacing) if scaled else convex
        found["solidity"], found["feret_diameter_max"] = pixels / convex, diameters
    if not names.isdisjoint((*_PERIMETERS, "surface_area", "euler_number")):
        values = source_of(labels.T if runs.backwards else labels, 0)[0]
        if "perimeter" in names:
            found["perimeter"] = outline.perimeters(runs, values, shape) * steps[0]
        if "perimeter_crofton" in names or "surface_area" in names:
            crossed = outline.crofton(runs, values, shape, steps)
            found["perimeter_crofton"] = found["surface_area"] = crossed
        if "euler_number" in names:
            found["euler_number"] = outline.euler_numbers(runs, values, shape)
    counts = ("euler_number", "area_convex")
    return {
        name: (column if name in counts else xp.where(pixels > 0, column, np.nan))[None]
        for name, column in found.items()
        if name in names
    }
