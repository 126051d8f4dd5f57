"""The decorator of public ops: it hands their bodies plain arrays of one device."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from numpy import ndarray

from jitops._core import devices
from jitops._core.arrays.crossed import crossed_kinds, layouts_of
from jitops._core.arrays.kinds import (
    PLAIN_DTYPES,
    PLANNED_KINDS,
    detach,
    is_cupy,
)
from jitops._core.arrays.unwidened import is_half
from jitops._core.calls.boundary import Boundary, Role
from jitops._core.calls.declarations import Declaration, Values
from jitops._core.calls.dimensions import by_name
from jitops._core.calls.host_plans import NumPyPlans
from jitops._core.calls.replay import Plans
from jitops._core.calls.wrappers import wrapper_of

F = TypeVar("F", bound=Callable[..., Any])

_FIRST: Any = object()
_CONSTANT, _DIRECT, _TUPLE, _SEQUENCE, _OUT, _INPLACE = map(
    int, (Role.CONSTANT, Role.DIRECT, Role.TUPLE, Role.SEQUENCE, Role.OUT, Role.INPLACE)
)
_SEVERAL, _SEQUENCES = _TUPLE | _SEQUENCE, (list, tuple)


def _is_ready_on(device: int, x: Any) -> bool:
    return (
        is_cupy(x)
        and x.dtype in PLAIN_DTYPES
        and x.data.device_id == device
        and not x.data.ptr % x.itemsize
    )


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
        self.numpy_plans = NumPyPlans(self._by_position, self.is_direct)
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
        return cast(F, wrapper_of(crossing, declaration, prepare))

    return decorate
