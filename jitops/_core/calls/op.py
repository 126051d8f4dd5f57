"""The decorator of public ops: it hands their bodies plain arrays of one device."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

from numpy import generic, ndarray

from jitops._core import devices, tree
from jitops._core.arrays.crossed import crossed_kinds, layouts_of
from jitops._core.arrays.kinds import (
    PLAIN_DTYPES,
    PLANNED_KINDS,
    TORCH,
    Traced,
    as_array,
    detach,
    is_cupy,
)
from jitops._core.arrays.unwidened import is_half
from jitops._core.arrays.writes import note_written
from jitops._core.calls.boundary import Boundary, Role, is_plain
from jitops._core.calls.declarations import Declaration, Values
from jitops._core.calls.dimensions import by_name
from jitops._core.calls.host_plans import NumPyPlans
from jitops._core.calls.replay import Plans
from jitops._core.jit.threads import get_num_threads
from jitops._core.tracers import in_dual_level, is_compiling, torch_transform

F = TypeVar("F", bound=Callable[..., Any])

_FIRST: Any = object()
_CONSTANT, _NUMBER, _TUPLE, _SEQUENCE, _OUT, _INPLACE = map(
    int, (Role.CONSTANT, Role.NUMBER, Role.TUPLE, Role.SEQUENCE, Role.OUT, Role.INPLACE)
)
_DIRECT = int(Role.DIRECT)
_SEVERAL, _SEQUENCES = _TUPLE | _SEQUENCE, (list, tuple)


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


def _is_ready_on(device: int, x: Any) -> bool:
    return (
        is_cupy(x)
        and x.dtype in PLAIN_DTYPES
        and x.data.device_id == device
        and not x.data.ptr % x.itemsize
    )


def _as_tensors(x: Any) -> Any:
    if isinstance(x, (ndarray, generic)):
        return TORCH.wrap(as_array(x), None)
    return tree.map_leaves(_as_tensors, x) if tree.FORMS[type(x)] else x


class _Crossing:
    """Calls an op's body on anything but plain NumPy arrays."""

    rowwise, pairwise, cpu_plans = False, False, True

    def __init__(
        self, function: Any, roles: dict[str, Role], nullable: tuple[str, ...], narrow: Any
    ) -> None:
        self.function = function
        self.parameters = parameters = inspect.signature(function, follow_wrapped=False).parameters
        names = sorted(roles, key=list(parameters).index)
        self.roles = {name: int(roles[name]) for name in names}
        self.nullable = {*nullable, *(name for name in names if parameters[name].default is None)}
        self.name, self.first = function.__name__.lstrip("_"), names[0]
        self.narrow = self.first if narrow is _FIRST else narrow
        self.writes = max(self.roles.values()) >= _OUT
        self.is_direct = any(role & _DIRECT for role in self.roles.values())
        self.numpy_plans = NumPyPlans(self._by_position)
        # A plan would freeze a random op's draw.
        plans = Plans(function.__name__, self._by_position, self.is_direct)
        self.plans = None if "rng" in self.parameters else plans

    def route(self, values: dict[str, Any]) -> Any:
        """`values` holds every argument by name."""
        try:
            if type(values[self.first]) in (ndarray, list):  # which neither short cut takes
                return self.call(values)
            if self.plans and (result := self.plans.run(tuple(values.values()))) is not None:
                return result
            return self.function(**values) if self._needs_no_boundary(values) else self.call(values)
        except Exception as error:
            devices.name_failure(error, self.function.__name__)
            raise

    def _by_position(self, values: tuple[Any, ...]) -> Any:
        return self.call(dict(zip(self.parameters, values, strict=True)))

    def _needs_no_boundary(self, values: dict[str, Any]) -> bool:
        """Whether all arrays are CuPy's, or Variables of them, on the current GPU."""
        device = None
        for name, role in self.roles.items():
            if (value := values[name]) is None and name in self.nullable:
                continue
            if not (role & _CONSTANT or self.writes):
                value = detach(value)
            if device is None and is_cupy(value):
                device = devices.current_device()
            if role >= _OUT or device is None or not _is_ready_on(device, value):
                return False
        return device is not None

    def _replayed(self, boundary: Boundary, values: Values) -> Any:
        """The result of a plan on half precision of any kind and layout, or None."""
        if not self.plans or self.is_direct or self.writes:
            return None
        if not self.cpu_plans and boundary.device == devices.CPU:
            return None
        if any(r & _SEVERAL and isinstance(values[k], _SEQUENCES) for k, r in self.roles.items()):
            return None
        given, kinds = (*values.values(),), PLANNED_KINDS
        if not boundary.under_torch:
            taken = {k: boundary.take(k, values[k], r | _DIRECT) for k, r in self.roles.items()}
            if not any(map(is_half, given := (*(values | taken).values(),))):
                return None
            kinds = crossed_kinds(given)
        # `route` has offered the tensors as they are, unless this call is a plan's way out.
        for attempt in layouts_of(given, as_given=not boundary.under_torch):
            if (result := self.plans.run(attempt, kinds)) is not None:
                return result if boundary.under_torch else boundary.give(result, self.narrow)
        return None

    def call(self, values: dict[str, Any]) -> Any:
        values = by_name(values, self.roles, self.name, rowwise=self.rowwise)
        arguments, several = [], {}
        for name, role in self.roles.items():
            value = values[name]
            if role & _SEVERAL and isinstance(value, _SEQUENCES if role & _SEQUENCE else tuple):
                several[name] = [(f"{name}[{i}]", item) for i, item in enumerate(value)]
                arguments += several[name]
            elif value is not None or name not in self.nullable:
                arguments.append((name, value))
        for name, value in arguments:
            if value is None:
                raise TypeError(f"{name} must be an array, got None")
        with Boundary(arguments, self.name) as boundary:
            if self.pairwise:
                boundary.count_pairs(arguments[0][1], arguments[1][1])
            if boundary.has_large and (result := self._replayed(boundary, values)) is not None:
                return result
            written = None
            for name, role in self.roles.items():
                if (value := values[name]) is None:
                    continue
                if role & _OUT or (role & _INPLACE and values["inplace"]):
                    written = name
                    values[name] = boundary.take_written(name, value, role)
                elif name in several:
                    values[name] = tuple([boundary.take(*x, role) for x in several[name]])
                    if f"{name}[0]" in boundary.halves:
                        boundary.halves[name] = boundary.halves[f"{name}[0]"]
                else:
                    values[name] = boundary.take(name, value, role)
            if written and boundary.differentiated:
                raise TypeError(
                    f"{written} cannot be changed in place while {boundary.differentiated} is "
                    "being differentiated: drop inplace=True or out=, or use jitops.stop_gradient"
                )
            return boundary.give(self.function(**values), self.narrow)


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


def _viewed(crossing: _Crossing, **calls: str) -> str:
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


def _planned(crossing: _Crossing) -> str:
    def key(name: str) -> str:
        if name not in crossing.roles:  # -0.0 equals 0.0
            return (
                f"_type({name}), {name} if _type({name}) is not _float or {name} else f'{{{name}}}'"
            )
        array = f"{name}.shape, {name}.strides, {name}.dtype, {name}.flags.aligned"
        return f"({array}) if _type({name}) is _ndarray else {name} is None or _number({name})"

    names = list(crossing.parameters)
    first, keys = crossing.first, ", ".join(map(key, names))
    several = [name for name, role in crossing.roles.items() if role & _SEVERAL]
    single = "".join(f" and _type({name}) is not tuple" for name in several)
    return _PLANNED.format(first=first, single=single, key=keys, values=", ".join(names))


def _plain_test(name: str, crossing: _Crossing) -> str:
    role = crossing.roles[name]
    array = f"{name}.dtype in _PLAIN" + f" and {name}.flags.carray" * (role >= _OUT)
    others = [f"{name} is None"] if name in crossing.nullable else []
    if role & (_NUMBER | _SEVERAL):
        others.append(f"_passes({name}, {role})")
    if not (role & _CONSTANT or crossing.writes):
        others.append(f"_holds_plain({name})")
    return f"({array} if _type({name}) is _ndarray else {' or '.join(others) or False})"


@functools.cache
def _compiled(source: str) -> CodeType:
    # Named as a part of the package, so that the search for the user's own frame passes over it.
    return cast(CodeType, compile(source, f"{__file__}:wrapper", "exec").co_consts[0])


def _wrapper(crossing: _Crossing, declaration: Declaration, prepare: Any) -> Any:
    function, parameters = crossing.function, crossing.parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    rest = [f"**{p.name}" for p in parameters if p.kind is p.VAR_KEYWORD]
    named = ", ".join([*(f"{name!r}: {name}" for name in positional + keywords), *rest])
    calls = {
        "passed": ", ".join([*positional, *(f"{name}={name}" for name in keywords), *rest]),
        "enter": f"_enter(_prepare({{{named}}}))" if prepare else f"_enter({{{named}}})",
    }
    source = _WRAPPER.format(
        parameters=", ".join([*positional, *"*" * bool(keywords), *keywords, *rest]),
        planned=_planned(crossing) if crossing.plans and crossing.cpu_plans and not rest else "",
        all_plain=" and ".join(_plain_test(name, crossing) for name in crossing.roles),
        viewed=_viewed(crossing, **calls),
        noted="".join(
            f"        if {name + ' is not None' if role & _OUT else 'inplace'}: _note({name})\n"
            for name, role in crossing.roles.items()
            if role >= _OUT
        ),
        **calls,
    )
    namespace = {
        "__builtins__": builtins,  # torch.compile expects every function's globals to have it
        "_function": function,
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
    code = _compiled(source).replace(co_name=function.__name__)
    public = namespace["_public"] = FunctionType(code, namespace, None, function.__defaults__)
    public.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(public, function)


def op(
    *arrays: str,
    narrow: Any = _FIRST,
    nullable: tuple[str, ...] = (),
    rowwise: bool = False,
    pairwise: bool = False,
    cpu_plans: bool = True,
    prepare: Callable[[Values], Values] | None = None,
    results: Callable[..., Any] | None = None,
    stacks: tuple[str, ...] = (),
    autocast: tuple[str, ...] = (),
    onnx: Callable[..., Any] | None = None,
    **roles: Role,
) -> Callable[[F], F]:
    """Make a function a public op. Name its array arguments, with a `Role` where they have one.

    The body receives NumPy or CuPy arrays, or Variables of them, on one device (the current one),
    in native byte order, with half precision widened to float32. They may have any layout. Its
    results go back in the caller's kind. `narrow` is explained at `Boundary.give`; the default is
    the first array argument. An argument may be None if that is its default or it is `nullable`.
    `rowwise` is explained at `by_name`, and `pairwise` at `Boundary.count_pairs`. An op whose CPU
    variant reads its data, and so cannot be replayed, saves the search for a plan with
    ``cpu_plans=False``. `prepare` may change the arguments by name, as the caller gave them, of any
    call whose arrays need converting. It is for what depends on half precision, and rules out plans
    on NumPy arrays.

    The other options are for torch's and JAX's transforms: see "Declaring results" in the manual.
    """

    def decorate(function: F) -> F:
        crossing = _Crossing(function, dict.fromkeys(arrays, Role.ARRAY) | roles, nullable, narrow)
        crossing.rowwise, crossing.cpu_plans = rowwise, cpu_plans and prepare is None
        crossing.pairwise = pairwise
        defaults = {
            name: p.default
            for name, p in crossing.parameters.items()
            if p.kind is not p.VAR_KEYWORD
        }
        known = function, crossing.route, crossing.roles, crossing.narrow, defaults
        declaration = Declaration(*known, results, stacks, autocast, onnx)
        return cast(F, _wrapper(crossing, declaration, prepare))

    return decorate
