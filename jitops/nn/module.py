"""`Module`: a tree of parameters, buffers and other modules."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, overload

import numpy as np

from jitops._core.arrays.kinds import device_of
from jitops._core.checks import as_bool, as_int, one_of
from jitops._core.devices import CPU, device_name, parse_device
from jitops.checkpoint import protocol
from jitops.nn.members import Buffer, registers, stand_ins, value_of, write_all
from jitops.nn.parameter import Parameter

Generator = np.random.Generator


class Module:
    """The base of layers and models. A subclass defines `forward`.

    An attribute that is a `Parameter` or a `Module` registers itself. One that is a
    `numpy.random.Generator`, or has a ``state_dict`` as `jitops.RunningMoments` does, is saved with
    the module. Members are listed by dotted path, in the order of assignment; one that is shared is
    listed once, under its first path.

    Attributes
    ----------
    training : bool
        True unless `eval` has been called.

    Examples
    --------
    >>> class Net(jo.nn.Module):
    ...     def __init__(self):
    ...         self.hidden = jo.nn.Linear(4, 8)
    ...         self.scale = jo.nn.Parameter(np.ones(8, np.float32))
    ...     def forward(self, x):
    ...         return np.tanh(self.hidden(x)) * self.scale
    >>> net = Net()
    >>> [path for path, _ in net.named_parameters()]
    ['hidden.weight', 'hidden.bias', 'scale']
    >>> net(np.ones((5, 4), np.float32)).shape
    (5, 8)
    """

    training = True
    _device: int | None = None  # None until `to` is called

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's result. Calling the module calls this."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def register_buffer(self, name: str, value: Any) -> None:
        """Add an attribute that is moved, copied and saved like a parameter, but not trained.

        `value` is an array or a number. Assigning to the attribute later keeps it a buffer.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        if not name.isidentifier() or hasattr(self, name):
            raise ValueError(f"name must be an identifier that is not yet in use, got {name!r}")
        buffer = Buffer(name, value)
        if self._device is not None and device_of(buffer.value) == CPU:
            buffer.move(self._device)
        vars(self).setdefault("_buffers", {})[name] = buffer

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_buffers", ()):
            return self._buffers[name].value
        if hasattr(type(self), name):  # a property failed: let its own error through
            return object.__getattribute__(self, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_buffers", ()):
            return self._buffers[name].set(name, value)
        if isinstance(value, Parameter | Module):
            self._adopt(name, value)
        elif isinstance(vars(self).get(name), Parameter) and value is not None:
            raise TypeError(
                f"{name} must stay a Parameter, got {type(value).__name__}: to change its values, "
                f"assign to {name}.array[...]"
            )
        elif isinstance(value, list | tuple | dict):
            self._refuse_hidden(name, value.values() if isinstance(value, dict) else value)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if vars(self).get("_buffers", {}).pop(name, None) is None:
            object.__delattr__(self, name)

    def _adopt(self, name: str, member: Parameter | Module) -> None:
        if isinstance(member, Module) and any(each is self for each in member.modules()):
            raise ValueError(f"{name} must not contain the module that it is added to")
        if self._device is not None and member._device is None:
            if isinstance(member, Module):
                member.to(self.device)
            else:
                member._move(self._device)

    def _refuse_hidden(self, name: str, items: Iterable[Any]) -> None:
        held = {id(item) for item in items if isinstance(item, Parameter | Module)}
        if held and held - {id(member) for _, member in self._walk()}:
            raise TypeError(
                f"{name} holds modules or parameters in a plain container, where they would not "
                "be trained or saved: use a ModuleList, or an attribute for each"
            )

    def _members(self) -> list[tuple[str, Any]]:
        attributes = vars(self)
        members = [item for item in attributes.items() if registers(item[1].__class__)]
        return [*members, *self._buffers.items()] if "_buffers" in attributes else members

    def _walk(
        self, kinds: Any = object, prefix: str = "", seen: set[int] | None = None
    ) -> list[tuple[str, Any]]:
        """The members at every depth that are of `kinds`, each once, with their paths."""
        found, seen = [], seen or set()
        for name, member in self._members():
            if id(member) not in seen:
                seen.add(id(member))
                if isinstance(member, kinds):
                    found.append((prefix + name, member))
                if isinstance(member, Module):
                    found += member._walk(kinds, f"{prefix}{name}.", seen)
        return found

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """List ``(path, parameter)`` at every depth, the uninitialised ones included."""
        return self._walk(Parameter)

    def named_buffers(self) -> list[tuple[str, Any]]:
        """List ``(path, value)`` for the buffers at every depth."""
        return [(path, buffer.value) for path, buffer in self._walk(Buffer)]

    def named_modules(self) -> list[tuple[str, Module]]:
        """List ``(path, module)`` for this module, whose path is empty, and all below it."""
        return [("", self), *self._walk(Module)]

    def named_children(self) -> list[tuple[str, Module]]:
        """List ``(name, module)`` for the modules directly below this one."""
        first: dict[int, tuple[str, Module]] = {}
        for name, member in self._members():
            if isinstance(member, Module):
                first.setdefault(id(member), (name, member))
        return list(first.values())

    def parameters(self) -> list[Parameter]:
        """`named_parameters` without the paths."""
        return [parameter for _, parameter in self.named_parameters()]

    def buffers(self) -> list[Any]:
        """`named_buffers` without the paths."""
        return [value for _, value in self.named_buffers()]

    def modules(self) -> list[Module]:
        """`named_modules` without the paths."""
        return [module for _, module in self.named_modules()]

    def children(self) -> list[Module]:
        """`named_children` without the names."""
        return [child for _, child in self.named_children()]

    def count_params(self) -> int:
        """Count the elements of all parameters. Uninitialised ones count 0, with a warning."""
        named = self.named_parameters()
        if waiting := [path for path, parameter in named if not parameter.initialized]:
            warnings.warn(f"not initialized, so not counted: {', '.join(waiting)}", stacklevel=2)
        return sum(parameter.size for _, parameter in named if parameter.initialized)

    def zero_grads(self) -> None:
        """Reset the gradient of every parameter to None, which `backward` takes for zero."""
        for parameter in self.parameters():
            parameter.grad = None

    def zero_grad(self) -> None:
        """`zero_grads`, in torch's spelling."""
        self.zero_grads()

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and, through their own `train`, in all children. Return self."""
        self.training = as_bool("mode", mode)
        for child in self.children():
            child.train(self.training)
        return self

    def eval(self) -> Self:
        """``train(False)``: no dropout, and `BatchNorm` uses its running statistics."""
        return self.train(False)

    @property
    def device(self) -> str:
        """Where `to` last moved it: ``"cpu"``, as at first, or ``"cuda:N"``."""
        return device_name(CPU if self._device is None else self._device)

    def to(self, device: str) -> Self:
        """Move parameters, gradients and buffers to ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.

        Returns this module. Parameters stay the same objects, and arrays that are already there
        stay the same arrays. Children move through their own `to`, so an override is called at
        any depth. Members added or initialised later follow, unless they have been given a device.
        """
        place = parse_device(device)
        for _, member in self._members():
            if isinstance(member, Parameter):
                member._move(place)
            elif isinstance(member, Buffer):
                member.move(place)
        for child in self.children():
            child.to(device_name(place))
        self._device = place
        return self

    def copy(self) -> Self:
        """Return an independent copy on the same device, without the gradients."""
        return copy.deepcopy(self)

    def repeat(self, n: int, mode: str = "init") -> ModuleList:
        """Return a `ModuleList` of `n` new modules like this one.

        Parameters
        ----------
        n : int
        mode : {"init", "copy", "share"}
            With "init" each draws new values, by `reset_parameters`. With "copy" each starts from
            this module's values. With "share" all use this module's own parameters and buffers.
            No two draw the same dropout masks.
        """
        n, mode = as_int("n", n, minimum=0), one_of("mode", mode, ("init", "copy", "share"))
        repeats = ModuleList()
        for _ in range(n):
            twin = copy.deepcopy(self, stand_ins(self._stateful().values(), mode))
            if mode == "init":
                twin.reset_parameters()
            repeats.append(twin)
        repeats._device = self._device
        return repeats

    def reset_parameters(self) -> None:
        """Draw every parameter that has an initializer anew; one made from an array keeps it.

        Children are reset through their own method, which a subclass extends to reset its buffers.
        """
        for _, member in self._members():
            if isinstance(member, Parameter):
                member._reset()
        for child in self.children():
            child.reset_parameters()

    def copy_params_from(self, other: Module, buffers: bool = True) -> None:
        """Overwrite the parameters, and by default the buffers, with those of `other`.

        `other` has the same paths and shapes, and may be on any device. If it does not fit,
        `ValueError` is raised and nothing changes.
        """
        if not isinstance(other, Module):
            raise TypeError(f"other must be a Module, got {type(other).__name__}")
        buffers = as_bool("buffers", buffers)

        def chosen(module: Module) -> dict[str, Any]:
            members = module._stateful() if buffers else dict(module.named_parameters())
            return {path: x for path, x in members.items() if not isinstance(x, Generator)}

        write_all("other", {path: value_of(x) for path, x in chosen(other).items()}, chosen(self))

    def _stateful(self) -> dict[str, Any]:
        return {path: member for path, member in self._walk() if not isinstance(member, Module)}

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of each member's state, by path. An uninitialised parameter is None."""
        return protocol.snapshot({path: value_of(x) for path, x in self._stateful().items()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` returned, from any device and any kind of array.

        Generators may be left out. If `state` does not fit, `ValueError` is raised and nothing
        changes.
        """
        write_all("state", state, self._stateful())

    def __repr__(self) -> str:
        parts = [
            f"{name}={member._layout[0] if isinstance(member, Parameter) else member}"
            for name, member in self._members()
            if isinstance(member, Parameter | Module)
        ]
        return f"{type(self).__name__}({', '.join(parts)})"


class ModuleList(Module):
    """A list of modules, whose paths are their positions. Calling it calls them in turn.

    Parameters
    ----------
    modules : iterable of Module

    Examples
    --------
    >>> stack = jo.nn.ModuleList([jo.nn.Linear(4, 3, bias=False), jo.nn.LayerNorm(3)])
    >>> [path for path, _ in stack.named_parameters()]
    ['0.weight', '1.weight', '1.bias']
    >>> stack(np.ones((2, 4))).shape
    (2, 3)
    """

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._items: list[Module] = []
        self.extend(modules)

    def _checked(self, modules: Any) -> list[Module]:
        if not isinstance(modules, Iterable):
            raise TypeError(f"modules must be an iterable, got {type(modules).__name__}")
        items = list(modules)
        for item in items:
            if not isinstance(item, Module):
                raise TypeError(f"a ModuleList must hold modules, got {type(item).__name__}")
        for item in items:
            self._adopt("a module", item)
        return items

    def append(self, module: Module) -> None:
        """Add a module at the end."""
        self.extend([module])

    def extend(self, modules: Iterable[Module]) -> None:
        """Add modules at the end."""
        self._items.extend(self._checked(modules))

    def insert(self, index: int, module: Module) -> None:
        """Add a module before position `index`."""
        self._items.insert(as_int("index", index), *self._checked([module]))

    def forward(self, x: Any) -> Any:
        """Pass `x` through each module in turn."""
        for module in self._items:
            x = module(x)
        return x

    def _members(self) -> list[tuple[str, Any]]:
        return [(str(i), module) for i, module in enumerate(self._items)] + super()._members()

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> ModuleList: ...
    def __getitem__(self, index: Any) -> Any:
        return ModuleList(self._items[index]) if isinstance(index, slice) else self._items[index]

    def __setitem__(self, index: int, module: Module) -> None:
        (self._items[as_int("index", index)],) = self._checked([module])

    def __delitem__(self, index: int | slice) -> None:
        del self._items[index]

    def __iter__(self) -> Iterator[Module]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)
