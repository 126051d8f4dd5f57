"""`Conv2d` and `ConvTranspose2d`: their parameters, and the sizes of their results."""

from __future__ import annotations

import abc
import math
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array
from jitops._core.calls.op import op
from jitops._core.checks import as_bool, as_int, one_of
from jitops.nn.filters import convolve, spread
from jitops.nn.layers import as_size, constant, shape_of, sized
from jitops.nn.module import Module
from jitops.nn.parameter import Parameter, fan_in_uniform
from jitops.nn.patches import Axis
from jitops.stats import weight_norm as normalized

Pair = int | tuple[int, int]


def _as_pair(name: str, value: Any, minimum: int) -> tuple[int, int]:
    both = value if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise ValueError(f"{name} must be an integer or a pair of them, got {value!r}")
    first, second = (as_int(name, n, minimum=minimum, maximum=2**31) for n in both)
    return first, second


class _Convolution(Module, abc.ABC):
    """What the two directions share: sizes, parameters and weight normalization."""

    def __init__(
        self,
        channels: tuple[Any, Any],
        sliding: tuple[Any, Any, Any],
        groups: int,
        bias: bool,
        weight_norm: bool,
        dtype: Any,
        rng: Any,
    ) -> None:
        inputs = as_size("in_channels", channels[0])
        self.out_channels = as_int("out_channels", channels[1], minimum=1)
        self.kernel_size = _as_pair("kernel_size", sliding[0], 1)
        self.stride = _as_pair("stride", sliding[1], 1)
        self.dilation = _as_pair("dilation", sliding[2], 1)
        self.groups = as_int("groups", groups, minimum=1)
        self.weight_norm = as_bool("weight_norm", weight_norm)
        self._require_groups("out_channels", self.out_channels)
        shape = self._filter_shape(inputs and self._require_groups("in_channels", inputs))
        filters = Parameter(shape=shape, initializer=fan_in_uniform, dtype=dtype, rng=rng)
        if self.weight_norm:
            self.weight_v = filters
            self.weight_g = constant(True, self._gain_shape(), 1, dtype)
        else:
            self.weight = filters
        self.bias = constant(as_bool("bias", bias), self.out_channels, 0, dtype)

    def _require_groups(self, name: str, channels: int) -> int:
        if channels % self.groups or not channels:
            raise ValueError(f"{name} must be a multiple of groups={self.groups}, got {channels}")
        return channels

    def _span(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel_size[axis] - 1) + 1

    @abc.abstractmethod
    def _filter_shape(self, in_channels: Any) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def _gain_shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def _apply(self, x: Array, sizes: tuple[int, ...]) -> Array: ...

    def forward(self, x: Array) -> Array:
        """Map ``(n, in_channels, height, width)`` to ``(n, out_channels, height', width')``."""
        shape, filters = shape_of(x), self.weight_v if self.weight_norm else self.weight
        if len(shape) != 4:
            raise ValueError(f"x must have shape (n, channels, height, width), got shape {shape}")
        needed = self._filter_shape(self._require_groups("the channels of x", shape[1]))
        if not filters.initialized:
            with sized([filters], needed):
                return self._apply(x, shape[2:])
        if needed != filters.shape:
            raise ValueError(
                f"x must have the channels for filters of shape {filters.shape} in "
                f"{self.groups} group(s), got shape {shape}"
            )
        return self._apply(x, shape[2:])


class Conv2d(_Convolution):
    """A two-dimensional cross-correlation, as torch's ``Conv2d`` with zero padding.

    Parameters
    ----------
    in_channels : int or None
        None takes it from the first input.
    out_channels : int
    kernel_size, stride, dilation : int or pair of int
    padding : int, pair of int, "valid" or "same"
        "same" gives ``ceil(size / stride)`` outputs, with any odd zero at the end.
    groups : int
        Splits the input and output channels into this many separate convolutions.
    bias : bool
    weight_norm : bool
        Learn each filter's direction and length apart (Salimans and Kingma, 2016).
    dtype, rng
        As for `Linear`.

    Attributes
    ----------
    weight : Parameter of shape (out_channels, in_channels // groups, kernel height, kernel width)
    weight_v, weight_g : Parameter
        With `weight_norm`, in place of `weight`: the directions, of that shape, and the lengths,
        of shape (out_channels, 1, 1, 1) and at first 1.
    bias : Parameter of shape (out_channels,), or None

    Examples
    --------
    >>> conv = jo.nn.Conv2d(3, 8, 3, stride=2, padding=1, weight_norm=True)
    >>> conv(np.ones((2, 3, 10, 10), np.float32)).shape
    (2, 8, 5, 5)
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        *,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        weight_norm: bool = False,
        dtype: Any = np.float32,
        rng: Any = None,
    ) -> None:
        if isinstance(padding, str):
            padding = "same" if one_of("padding", padding, ("same", "valid")) == "same" else 0
        self.padding: Any = padding if padding == "same" else _as_pair("padding", padding, 0)
        channels, sliding = (in_channels, out_channels), (kernel_size, stride, dilation)
        super().__init__(channels, sliding, groups, bias, weight_norm, dtype, rng)

    def _filter_shape(self, in_channels: Any) -> tuple[Any, ...]:
        return (self.out_channels, in_channels and in_channels // self.groups, *self.kernel_size)

    def _gain_shape(self) -> tuple[int, ...]:
        return (self.out_channels, 1, 1, 1)

    def _axis(self, axis: int, size: int) -> Axis:
        span, stride = self._span(axis), self.stride[axis]
        if self.padding == "same":
            positions = -(-size // stride)
            before = max(0, (positions - 1) * stride + span - size) // 2
        else:
            before = self.padding[axis]
            positions = (size + 2 * before - span) // stride + 1
        if positions < 1:
            raise ValueError(
                f"x, once padded, must be at least as {('high', 'wide')[axis]} as the kernel, "
                f"{span}, got {size} pixels"
            )
        return Axis(size, self.kernel_size[axis], stride, self.dilation[axis], before, positions)

    def _apply(self, x: Array, sizes: tuple[int, ...]) -> Array:
        window = self._axis(0, sizes[0]), self._axis(1, sizes[1])
        weight = normalized(self.weight_v, self.weight_g) if self.weight_norm else self.weight
        return convolve(x, weight, self.bias, window, self.groups)


@op("v", "g")
def _normalized_by_output(v: Array, g: Array, groups: int) -> Array:
    """Weight normalization of transposed filters, where an output channel is a group's column."""
    inputs, outputs, taps = len(v) // groups, v.shape[1], math.prod(v.shape[2:])
    rows = v.reshape(groups, inputs, outputs, taps).swapaxes(1, 2).reshape(g.size, inputs * taps)
    rows = normalized(rows, g.reshape(g.size))
    return rows.reshape(groups, outputs, inputs, taps).swapaxes(1, 2).reshape(v.shape)


class ConvTranspose2d(_Convolution):
    """The transpose of `Conv2d`, which enlarges an image, as torch's ``ConvTranspose2d``.

    An axis of length ``size`` becomes
    ``(size - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1``.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, dilation, groups, bias, dtype, rng
        As for `Conv2d`.
    padding : int or pair of int
        Pixels cut from each side of the result.
    output_padding : int or pair of int
        Pixels added at its end. Less than `stride` or `dilation`.
    weight_norm : bool
        Normalizes the weights of each output channel, as ``dim=1`` does in torch.

    Attributes
    ----------
    weight : Parameter of shape (in_channels, out_channels // groups, kernel height, kernel width)
    weight_v, weight_g : Parameter
        With `weight_norm`, in place of `weight`: the directions, of that shape, and the lengths,
        of shape (1, out_channels, 1, 1) and at first 1.
    bias : Parameter of shape (out_channels,), or None

    Examples
    --------
    >>> up = jo.nn.ConvTranspose2d(8, 3, 4, stride=2, padding=1)
    >>> up(np.ones((2, 8, 5, 5), np.float32)).shape
    (2, 3, 10, 10)
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        *,
        output_padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        weight_norm: bool = False,
        dtype: Any = np.float32,
        rng: Any = None,
    ) -> None:
        self.padding = _as_pair("padding", padding, 0)
        self.output_padding = _as_pair("output_padding", output_padding, 0)
        channels, sliding = (in_channels, out_channels), (kernel_size, stride, dilation)
        super().__init__(channels, sliding, groups, bias, weight_norm, dtype, rng)
        if any(self.output_padding[i] >= max(self.stride[i], self.dilation[i]) for i in (0, 1)):
            raise ValueError(
                f"output_padding must be less than stride or dilation, got {output_padding}"
            )

    def _filter_shape(self, in_channels: Any) -> tuple[Any, ...]:
        return (in_channels, self.out_channels // self.groups, *self.kernel_size)

    def _gain_shape(self) -> tuple[int, ...]:
        return (1, self.out_channels, 1, 1)

    def _axis(self, axis: int, positions: int) -> Axis:
        stride, before = self.stride[axis], self.padding[axis]
        size = (positions - 1) * stride - 2 * before + self._span(axis) + self.output_padding[axis]
        if min(size, positions) < 1:
            raise ValueError(
                f"x must be {('high', 'wide')[axis]} enough to leave a result after "
                f"padding={before}, got {positions} pixels"
            )
        return Axis(size, self.kernel_size[axis], stride, self.dilation[axis], before, positions)

    def _apply(self, x: Array, sizes: tuple[int, ...]) -> Array:
        window = self._axis(0, sizes[0]), self._axis(1, sizes[1])
        if self.weight_norm:
            weight = _normalized_by_output(self.weight_v, self.weight_g, self.groups)
        else:
            weight = self.weight
        return spread(x, weight, self.bias, window, self.groups)
