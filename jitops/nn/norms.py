"""`BatchNorm` and `LayerNorm`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, detach
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.calls.transfer import duplicate
from jitops._core.checks import as_axis, as_bool, as_finite, as_int, as_real
from jitops._core.interrupts import uninterrupted
from jitops.checkpoint.protocol import overwrite
from jitops.nn.layers import constant, shape_of
from jitops.nn.module import Module
from jitops.stats import batch_norm, layer_norm, moments


@uninterrupted
@op(x=Role.CONSTANT, running_mean=Role.OUT, running_var=Role.OUT)
def _track(x: Array, running_mean: Array, running_var: Array, axis: int, share: float) -> None:
    mean, var = moments(x, (*range(axis), *range(axis + 1, x.ndim)), correction=1)
    for running, value in ((running_mean, mean), (running_var, var)):
        running *= 1 - share
        running += share * value


class BatchNorm(Module):
    """Batch normalization of an input of any rank, as torch's ``BatchNorm1d`` to ``3d``.

    In training it uses the batch's mean and variance, and updates running ones. In evaluation it
    uses the running ones.

    Parameters
    ----------
    num_features : int
    eps : float
    momentum : float or None
        The weight of the newest batch in the running statistics. None weighs all batches alike.
    affine : bool
        Whether to learn a scale and a shift.
    channel_axis : int
    dtype : dtype

    Attributes
    ----------
    weight, bias : Parameter of shape (num_features,), or None
    running_mean, running_var : array of shape (num_features,)
        Buffers. The variance is averaged in its unbiased form.
    num_batches_tracked : int
        A buffer.

    Examples
    --------
    >>> norm = jo.nn.BatchNorm(1, eps=0)
    >>> norm(np.array([[1.0], [3.0]])).array.ravel(), norm.running_mean
    (array([-1.,  1.]), array([0.2], dtype=float32))
    """

    running_mean: Array
    running_var: Array
    num_batches_tracked: int

    def __init__(
        self,
        num_features: int,
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        channel_axis: int = 1,
        dtype: Any = np.float32,
    ) -> None:
        n, affine = as_int("num_features", num_features, minimum=1), as_bool("affine", affine)
        self.eps = as_finite("eps", eps, 0)
        self.momentum = None if momentum is None else as_real("momentum", momentum, 0, 1)
        self.channel_axis = as_int("channel_axis", channel_axis)
        self.weight, self.bias = constant(affine, n, 1, dtype), constant(affine, n, 0, dtype)
        wide = np.promote_types(dtype, np.float32)
        self.register_buffer("running_mean", np.zeros(n, wide))
        self.register_buffer("running_var", np.ones(n, wide))
        self.register_buffer("num_batches_tracked", 0)

    def reset_parameters(self) -> None:
        """Reset the scale, the shift and the running statistics."""
        super().reset_parameters()
        overwrite("running_mean", self.running_mean, np.zeros(()))
        overwrite("running_var", self.running_var, np.ones(()))
        self.num_batches_tracked = 0

    def forward(self, x: Array) -> Array:
        """Normalize `x`, which has `num_features` channels along `channel_axis`."""
        buffers = self._buffers  # as attributes, each is found only after a failed search
        mean, var = buffers["running_mean"].value, buffers["running_var"].value
        shape, channels, tracked = shape_of(x), len(mean), buffers["num_batches_tracked"]
        size: int = math.prod(shape)
        axis = as_axis(self.channel_axis, len(shape), "channel_axis")
        if shape[axis] != channels:
            raise ValueError(f"x must have {channels} channels on axis {axis}, got shape {shape}")
        options: dict[str, Any] = {"channel_axis": axis, "eps": self.eps}
        if not self.training:
            # Copies: a later batch changes them in place, perhaps before this one's backward.
            options.update(mean=duplicate(mean), var=duplicate(var))
        elif size == channels:
            raise ValueError(f"x must have over one value a channel to train, got shape {shape}")
        y = batch_norm(x, self.weight, self.bias, **options)
        if self.training and size:
            count = tracked.value + 1
            share = 1 / count if self.momentum is None else self.momentum
            _track(detach(x), mean, var, axis, share)
            tracked.value = count
        return y


class LayerNorm(Module):
    """Layer normalization over the last axes.

    Parameters
    ----------
    normalized_shape : int or tuple of int
        The lengths of those axes.
    eps : float
    affine : bool
        Whether to learn a scale and a shift.
    bias : bool
        False leaves out the shift.
    dtype : dtype

    Attributes
    ----------
    weight, bias : Parameter of shape `normalized_shape`, or None

    Examples
    --------
    >>> jo.nn.LayerNorm(2, eps=0)(np.array([[1.0, 5.0]])).array
    array([[-1.,  1.]])
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        *,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        dtype: Any = np.float32,
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        shape = tuple(as_int("normalized_shape", n, minimum=1) for n in sizes)
        if not shape:
            raise ValueError("normalized_shape must have at least one axis, got ()")
        self.normalized_shape, self.eps = shape, as_finite("eps", eps, 0)
        self.weight = constant(as_bool("affine", affine), shape, 1, dtype)
        self.bias = constant(as_bool("bias", bias) and affine, shape, 0, dtype)

    def forward(self, x: Array) -> Array:
        """Normalize `x`, whose shape ends in `normalized_shape`."""
        shape, first = shape_of(x), -len(self.normalized_shape)
        axes = first if first == -1 else range(first, 0)
        if shape[first:] != self.normalized_shape:
            raise ValueError(f"the shape of x must end in {self.normalized_shape}, got {shape}")
        return layer_norm(x, self.weight, self.bias, axis=axes, eps=self.eps)
