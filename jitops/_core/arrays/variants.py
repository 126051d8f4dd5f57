"""The choice between a function's CPU and CUDA variants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from jitops._core import devices
from jitops._core.arrays.kinds import NUMPY, ON_HOST, kind_of

F = TypeVar("F", bound=Callable[..., Any])


class Variants:
    """A function with a CPU and a CUDA variant; the positional arguments' device picks one."""

    def __init__(self, cpu: Callable[..., Any]) -> None:
        self.cpu = self.cuda = cpu

    def defcuda(self, function: F) -> F:
        """Use `function` when the arrays are on a GPU. It receives and returns CuPy arrays."""
        self.cuda = function
        return function

    def __call__(self, *args: Any, **options: Any) -> Any:
        for arg in args:
            if type(arg) in ON_HOST or (kind := kind_of(arg)) is NUMPY:
                break
            if kind is not None:
                if arg.data.device_id == devices.current_device():
                    return self.cuda(*args, **options)
                with arg.device:
                    return self.cuda(*args, **options)
        return self.cpu(*args, **options)
