"""The function that callers of an op get, generated with the op's own parameters."""

from __future__ import annotations

import builtins
import functools
import sys
from types import CodeType, FunctionType
from typing import Any, cast

from numpy import generic, ndarray

from jitops._core import tree
from jitops._core.arrays.kinds import (
    PLAIN_DTYPES,
    PLANNED_KINDS,
    TORCH,
    Traced,
    as_array,
)
from jitops._core.arrays.writes import note_written
from jitops._core.calls.boundary import Role, is_plain
from jitops._core.calls.declarations import Declaration
from jitops._core.jit.threads import get_num_threads
from jitops._core.tracers import in_dual_level, is_compiling, torch_transform
from jitops._core.untraced import eagerly

_CONSTANT, _NUMBER, _OUT, _INPLACE = map(int, (Role.CONSTANT, Role.NUMBER, Role.OUT, Role.INPLACE))
_SEVERAL = int(Role.TUPLE | Role.SEQUENCE)


def _passes(value: Any, role: int) -> bool:
    """Whether `value` is a number, or a tuple of plain arrays, that its role lets through."""
    if type(value) is not tuple or not role & _SEVERAL:
        return bool(role & _NUMBER) and type(value) in (bool, int, float)
    for item in value:
        if not (is_plain(item) or _passes(item, role & _NUMBER)):
            return False
    return True


def _holds_plain(x: Any) -> bool:
    return isinstance(x, Traced) and is_plain(x.array)


def _as_tensors(x: Any) -> Any:
    if isinstance(x, (ndarray, generic)):
        return TORCH.wrap(as_array(x), None)
    return tree.map_leaves(_as_tensors, x) if tree.FORMS[type(x)] else x


# Plain NumPy arrays, and Variables of them, need no conversion either way. A wrapper with the op's
# own parameters finds that out in half the time of one that takes ``*args`` and ``**kwargs``.
_WRAPPER = """
def public({parameters}):
    if "torch._dynamo" in _modules and _is_compiling():  # it takes NumPy's arrays for its own
        return {enter}{planned}
    if {all_plain}:
        _result = _function({passed})
{noted}        return _result{viewed}
    return {enter}
"""
# What stands there until the first call, since compiling every op's would slow the import.
_STUB = """
def public({parameters}):
    if "torch._dynamo" in _modules and _is_compiling():
        return {enter}
    return (_whole or _eagerly(_complete))({passed})
"""
_PLANNED = """
    if _type({first}) is _ndarray{single}:
        try:
            _replay = _find(_key := (_threads(), {key}), _missing)
        except TypeError:  # an option that cannot be hashed
            _replay = None
        if _replay and (_result := _replay(_key, {values})) is not None:
            return _result"""

# A tensor on the CPU that has neither a gradient nor half precision goes on as NumPy's view of it.
_VIEWABLE = (
    "_kind(_type({0})) is _TORCH and {0}.is_cpu and not {0}.requires_grad and {0}.itemsize != 2"
)
_VIEWED = """
    if {all_viewable} and not (_transform() or _in_dual_level()):
        try:
            _views = {views},
        except (TypeError, RuntimeError):  # the boundary converts it, or says why not
            return {enter}
        {arrays}, = _views
        return _as_tensors(_public({passed}))"""


def _viewed(crossing: Any, **calls: str) -> str:
    if any(role & _INPLACE for role in crossing.roles.values()):
        return ""
    names = [name for name, role in crossing.roles.items() if role < _OUT]
    optional = crossing.nullable & {*names[1:]}
    tests = [f"({f'{x} is None or ' * (x in optional)}{_VIEWABLE.format(x)})" for x in names]
    tests += [f"{x} is None" for x in crossing.roles if x not in names]
    views = [f"{f'None if {x} is None else ' * (x in optional)}{x}.numpy()" for x in names]
    listed = {"views": ", ".join(views), "arrays": ", ".join(names)}
    return _VIEWED.format(all_viewable=" and ".join(tests), **listed, **calls)


def _number(value: Any) -> Any:
    """The key for what stands in place of an array; ``...`` if no plan may take it."""
    return (type(value), str(value)) if type(value) in (bool, int, float) else ...


def _planned(crossing: Any) -> str:
    def key(name: str) -> str:
        if name not in crossing.roles:  # -0.0 equals 0.0
            value = f"{name} if _type({name}) is not _float or {name} else f'{{{name}}}'"
            return f"{name} is _default_{name} or (_type({name}), {value})"
        array = f"{name}.shape, {name}.strides, {name}.dtype, {name}.flags.aligned"
        return f"{name} is None or (({array}) if _type({name}) is _ndarray else _number({name}))"

    names = list(crossing.parameters)
    first, keys = crossing.first, ", ".join(map(key, names))
    several = [name for name, role in crossing.roles.items() if role & _SEVERAL]
    single = "".join(f" and _type({name}) is not tuple" for name in several)
    return _PLANNED.format(first=first, single=single, key=keys, values=", ".join(names))


def _plain_test(name: str, crossing: Any) -> str:
    role = crossing.roles[name]
    array = f"{name}.dtype in _PLAIN" + f" and {name}.flags.carray" * (role >= _OUT)
    others = [f"{name} is None"] if name in crossing.nullable else []
    if role & (_NUMBER | _SEVERAL):
        others.append(f"_passes({name}, {role})")
    if not (role & _CONSTANT or crossing.writes):
        others.append(f"_holds_plain({name})")
    return f"({array} if _type({name}) is _ndarray else {' or '.join(others) or False})"


def _source(crossing: Any, takes_any: bool, calls: dict[str, str]) -> str:
    is_planned = crossing.plans and crossing.cpu_plans and not takes_any
    return _WRAPPER.format(
        planned=_planned(crossing) if is_planned else "",
        all_plain=" and ".join(_plain_test(name, crossing) for name in crossing.roles),
        viewed=_viewed(crossing, **calls),
        noted="".join(
            f"        if {name + ' is not None' if role & _OUT else 'inplace'}: _note({name})\n"
            for name, role in crossing.roles.items()
            if role >= _OUT
        ),
        **calls,
    )


@functools.cache
def _compiled(source: str) -> CodeType:
    # Named as a part of the package, so that the search for the user's own frame passes over it.
    return cast(CodeType, compile(source, f"{__file__}:wrapper", "exec").co_consts[0])


def wrapper_of(crossing: Any, declaration: Declaration, prepare: Any) -> Any:
    """The public function of an op, given its `op._Crossing`."""
    function, parameters = crossing.function, crossing.parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    rest = [f"**{p.name}" for p in parameters if p.kind is p.VAR_KEYWORD]
    named = ", ".join([*(f"{name!r}: {name}" for name in positional + keywords), *rest])
    calls = {
        "passed": ", ".join([*positional, *(f"{name}={name}" for name in keywords), *rest]),
        "enter": f"_enter(_prepare({{{named}}}))" if prepare else f"_enter({{{named}}})",
    }
    calls["parameters"] = ", ".join([*positional, *"*" * bool(keywords), *keywords, *rest])

    def defined(source: str) -> FunctionType:
        code = _compiled(source).replace(co_name=function.__name__)
        made = FunctionType(code, namespace, None, function.__defaults__)
        made.__kwdefaults__ = function.__kwdefaults__
        return made

    def complete() -> FunctionType:
        namespace.update({f"_default_{p.name}": p.default for p in parameters})
        whole = namespace["_whole"] = defined(_source(crossing, bool(rest), calls))
        if "torch._dynamo" not in sys.modules:  # which would compile its callers again
            public.__code__ = whole.__code__
        return whole

    namespace: dict[str, Any] = {
        "__builtins__": builtins,  # torch.compile expects every function's globals to have it
        "_function": function,
        "_whole": None,
        "_complete": complete,
        "_eagerly": eagerly,
        "_enter": declaration.enter,
        "_prepare": prepare,
        "_modules": sys.modules,
        "_is_compiling": is_compiling,
        "_find": crossing.numpy_plans.get,
        "_missing": crossing.numpy_plans.missing,
        "_threads": get_num_threads,
        "_number": _number,
        "_float": float,
        "_note": note_written,
        "_passes": _passes,
        "_holds_plain": _holds_plain,
        "_type": type,
        "_ndarray": ndarray,
        "_PLAIN": PLAIN_DTYPES,
        "_kind": PLANNED_KINDS.get,
        "_TORCH": TORCH,
        "_transform": torch_transform,
        "_in_dual_level": in_dual_level,
        "_as_tensors": _as_tensors,
    }
    public = namespace["_public"] = defined(_STUB.format(**calls))
    return functools.update_wrapper(public, function)
