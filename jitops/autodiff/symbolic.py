"""Differentiates a formula of numbers once, into a rule that a kernel can call.

The formula runs on `Term`s, which write each step down as a line of Python. The tape's own rules
then run backwards on them, so a kernel and the tape agree on every tie and singular point.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jitops._core.jit.compile import rule
from jitops._core.jit.generate import generate
from jitops._core.rules import scalar
from jitops.autodiff.arithmetic import UFUNC_RULES, WHERE_RULES

_SOURCE: dict[Any, str] = {
    np.add: "{} + {}",
    np.subtract: "{} - {}",
    np.multiply: "{} * {}",
    np.divide: "{} / {}",
    np.negative: "-{}",
    np.absolute: "abs({})",
    np.sign: "select({0} > 0, one, select({0} < 0, -one, {0}))",
    np.minimum: "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    np.maximum: "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    np.where: "select({}, {}, {})",
    np.arctan2: "atan2({}, {})",
    **{getattr(np, name): name + "({})" for name in ("exp", "log", "sqrt", "sin", "cos")},
    np.less: "{} < {}",
    np.less_equal: "{} <= {}",
    np.greater: "{} > {}",
    np.greater_equal: "{} >= {}",
    np.equal: "{} == {}",
    np.not_equal: "{} != {}",
    np.bitwise_and: "{} & {}",
    np.bitwise_or: "{} | {}",
}
_RULES: dict[Any, Any] = {**UFUNC_RULES, np.where: WHERE_RULES}


class Term(NDArrayOperatorsMixin):
    """A number in a `_Listing`."""

    def __init__(self, listing: _Listing, name: str) -> None:
        self.listing, self.name = listing, name

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any) -> Term:
        return self.listing.apply(ufunc, args)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Term:
        return self.listing.apply(function, args)

    def __bool__(self) -> bool:
        raise TypeError("a formula must not branch on its arguments: use select")

    def astype(self, dtype: Any) -> Term:
        """A formula that widens its arguments is computed in float64 throughout."""
        self.listing.widens = True
        return self


class _Listing:
    def __init__(self) -> None:
        self.terms: dict[str, Term] = {}  # by their expressions, in the order of evaluation
        self.steps: list[tuple[Any, Term, list[Term]]] = []
        self.widens = self.backwards = False

    def term(self, expression: str) -> Term:
        return self.terms.setdefault(expression, Term(self, f"t{len(self.terms)}"))

    def number(self, x: Any) -> Term:
        return x if isinstance(x, Term) else self.term(f"like(one, {float(x)})")

    def apply(self, function: Any, args: Sequence[Any]) -> Term:
        terms = list(map(self.number, args))
        # Forwards, a fused multiply-add could decide a tie differently on the two devices.
        exact = function is np.multiply and not self.backwards
        source = "rounded_product({}, {})" if exact else _SOURCE[function]
        known = len(self.terms)
        out = self.term(source.format(*(x.name for x in terms)))
        if len(self.terms) > known and function in _RULES and not self.backwards:
            self.steps.append((function, out, terms))
        return out

    def pull_back(self, seeds: Sequence[tuple[Any, Term]], inputs: Sequence[Term]) -> list[Term]:
        self.backwards, varying, found = True, {x.name for x in inputs}, dict[str, Term]()

        def deliver(x: Term, g: Term) -> None:
            found[x.name] = found[x.name] + g if x.name in found else g

        for _, out, args in self.steps:
            if any(x.name in varying for x in args):
                varying.add(out.name)
        for out, g in seeds:
            deliver(self.number(out), g)
        for function, out, args in reversed(self.steps):
            for slope, x in zip(_RULES[function], args, strict=True):
                if slope and out.name in found and x.name in varying:
                    deliver(x, slope(found[out.name], out, *args))
        return [self.number(found.get(x.name, 0)) for x in inputs]

    def lines(self, results: Sequence[Term]) -> list[str]:
        """Those that `results` need."""
        needed, lines = {x.name for x in results}, []
        for expression, term in reversed(self.terms.items()):
            if term.name in needed:
                needed.update(re.findall(r"\bt\d+", expression))
                lines.append(f"{term.name} = {expression}")
        return lines[::-1]


def gradient_rule(formula: Callable[..., Any], width: int, options: int | None) -> Any:
    """The rule ``(a, b, options, g)`` that gives the gradients of `formula` in `a` and in `b`.

    ``formula(a, b, options)`` takes two tuples of `width` floats, and so many `options`, or a
    number if that is None. `g` is a tuple with the gradient of each value that it returns.
    """
    listing = _Listing()

    def read(name: str, count: int) -> tuple[Term, ...]:
        return tuple(listing.term(f"like(one, {name}[{k}])") for k in range(count))

    a, b = read("a", width), read("b", width)
    given = listing.term("like(one, options)") if options is None else read("options", options)
    value = formula(a, b, given)
    values = value if isinstance(value, tuple) else (value,)
    slopes = listing.pull_back(list(zip(values, read("g", len(values)), strict=True)), a + b)
    names = [f"like(a[0], {x.name})" for x in slopes]
    body = [
        "one = 1.0" if listing.widens else "one = like(a[0], 1)",
        *listing.lines(slopes),
        f"return ({', '.join(names[:width])}), ({', '.join(names[width:])})",
    ]
    known = {**vars(scalar), "atan2": math.atan2, "nan": math.nan, "inf": math.inf}
    return rule(generate("\n    ".join(["def slopes(a, b, options, g):", *body]), known))
