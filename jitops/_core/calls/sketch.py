"""Stand-ins for arrays that have a layout and no memory.

Code that runs on them has its allocations and launches written down in a `Recording`. Whatever else
it tries, such as reading a value or calling most of NumPy, raises `Unrecordable`. So a recording
that completes holds all that the code does for any arrays of those layouts.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import as_strided

from jitops._core import devices, tree
from jitops._core.arrays.kinds import PLAIN_DTYPES, Traced, like_cupy
from jitops._core.arrays.layout import is_permuted_dense, unexpanded
from jitops._core.jit.compile import rule
from jitops._core.jit.cuda import CudaKernel, cuda_kernel, diverted
from jitops._core.jit.driver import Dimensions, read_words
from jitops._core.loops.broadcast import Shape
from jitops._core.loops.elementwise import map_rule
from jitops._core.rules.scalar import itself, sqrt
from jitops._core.rules.warp import thread_count, thread_index

_ALIGNMENT = 256  # of each buffer in the scratch
_TO_DEVICE = 3  # cudaMemcpyDeviceToDevice
# Those that give CuPy's bits in a kernel of ours.
_OPERATORS: dict[Any, Any] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.negative: operator.neg,
    np.sqrt: sqrt,
}


class Unrecordable(Exception):
    """The code needs real arrays."""


class CheckFailed(Exception):
    """The data is not what the recording expects, so the rest of it does not apply."""


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Unrecordable


class Address:
    """A place in one of the buffers of a recording."""

    __slots__ = ("buffer", "offset")

    def __init__(self, buffer: int, offset: int = 0) -> None:
        self.buffer, self.offset = buffer, offset

    def __mod__(self, itemsize: int) -> int:
        return self.offset % itemsize


class Step(NamedTuple):
    """On a GPU, ``run(stream, numbers)`` queues work. It may return numbers that it has read."""

    run: Any  # on the CPU: the kernel's entry, its range, and the parts that it is worth
    numbers: list[Any]  # with an `Address` for each pointer


class Launch(NamedTuple):
    """A kernel's call, before it is compiled. ``build(args)`` gives its `Step`."""

    kernel: Any
    args: tuple[Any, ...]
    build: Callable[[tuple[Any, ...]], Step]


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_dense(shape: Shape, strides: Shape, itemsize: int) -> bool:
    steps = zip(shape, strides, dense_strides(shape, itemsize), strict=True)
    return 0 in shape or all(n == 1 or stride == dense for n, stride, dense in steps)


def _shape_of(shape: Any) -> Shape:
    return tuple(map(int, shape)) if isinstance(shape, tuple | list) else (int(shape),)


@cuda_kernel
def _fill(out: Any, value: Any) -> None:
    for i in range(thread_index(), out.size, thread_count()):
        out[np.uint64(i)] = value


def _clear(stream: int, numbers: Sequence[int]) -> None:
    devices.cupy().cuda.runtime.memsetAsync(numbers[0], 0, numbers[1], stream)


def _copy(stream: int, numbers: Sequence[int]) -> None:
    devices.cupy().cuda.runtime.memcpyAsync(*numbers, _TO_DEVICE, stream)


def _expect_zero(stream: int, numbers: Sequence[int]) -> None:
    if any(read_words(numbers[0], 1, stream)):
        raise CheckFailed


def _read(stream: int, numbers: Sequence[int]) -> tuple[int, ...]:
    return read_words(numbers[0], numbers[1], stream)


class Pending:
    """An op's result that is ``finish(*arrays, words)``, once the words have been read."""

    __bool__ = _refuse

    def __init__(self, finish: Callable[..., Any], arrays: Sequence[Sketch]) -> None:
        self.finish, self.arrays = finish, arrays


@functools.cache
def _in_type(ufunc: np.ufunc, kind: Any) -> Any:
    function = _OPERATORS[ufunc]
    return rule(
        (lambda a: function(kind(a))) if ufunc.nin == 1 else lambda a, b: function(kind(a), kind(b))
    )


@functools.cache
def _choice_in_type(kind: Any) -> Any:
    return rule(lambda condition, a, b: kind(a) if condition else kind(b))


def _promoted(*operands: Any) -> tuple[Any, list[Any]]:
    """The scalar type in which NumPy would combine sketches and numbers, and them for a kernel."""
    arrays = [x._dense() for x in operands if isinstance(x, Sketch)]
    numbers = [x for x in operands if isinstance(x, int | float | np.generic)]
    if len(arrays) + len(numbers) < len(operands):
        _refuse()
    dtype = np.result_type(*[x.dtype for x in arrays], *numbers)
    if dtype not in PLAIN_DTYPES or dtype.kind == "b":
        _refuse()
    return dtype.type, [x if isinstance(x, Sketch) else dtype.type(x) for x in operands]


def _mapped(function: Any, dtype: Any, *operands: Any) -> Sketch:
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    return map_rule(function, shape, dtype, *operands)


@like_cupy
class Sketch(NDArrayOperatorsMixin):
    """An array in a recording, with CuPy's views and some of its simplest arithmetic."""

    __getattr__ = __array__ = __bool__ = _refuse
    base = None  # a plan refuses results that share memory

    def __init__(
        self, recording: Recording, address: Address, dtype: Any, shape: Shape, strides: Shape
    ) -> None:
        self.recording, self.device, self.data = recording, recording.device, SimpleNamespace()
        self.data.ptr, self.data.device_id = address, self.device.id
        self.dtype, self.shape, self.strides = dtype, shape, strides
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self._c_contiguous = _is_dense(shape, strides, self.itemsize)
        self.flags = SimpleNamespace(
            c_contiguous=self._c_contiguous,
            f_contiguous=_is_dense(shape[::-1], strides[::-1], self.itemsize),
        )

    def _view(self, shape: Shape, strides: Shape, dtype: Any = None, offset: int = 0) -> Sketch:
        address = Address(self.data.ptr.buffer, self.data.ptr.offset + offset)
        dtype = self.dtype if dtype is None else dtype
        return type(self)(self.recording, address, dtype, shape, strides)

    def _dense(self) -> Sketch:
        return self if self._c_contiguous else _refuse()

    def _broadcast(self, shape: Shape) -> Sketch:
        steps = (step * (n != 1) for n, step in zip(self.shape, self.strides, strict=True))
        new = (0,) * (len(shape) - self.ndim)
        return self if shape == self.shape else self._view(shape, (*new, *steps))

    def _expanded(self) -> Sketch:
        """A dense copy of a broadcast view."""
        return map_rule(itself, self.shape, self.dtype, unexpanded(self)._dense())

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        if any(isinstance(x, Traced) for x in args):
            return NotImplemented
        if ufunc not in _OPERATORS or method != "__call__" or options:
            _refuse()
        kind, operands = _promoted(*args)
        *taken, dtype = ufunc.resolve_dtypes((*[np.dtype(kind)] * ufunc.nin, None))
        if taken[0] != kind:
            _refuse()
        return _mapped(_in_type(ufunc, kind), dtype, *operands)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        if any(isinstance(x, Traced) for x in args):
            return NotImplemented
        if function is np.zeros_like and len(args) == 1 and not options:
            return self.recording.zeros(self.shape, self.dtype)
        if function is np.broadcast_to and len(args) == 2 and not options:
            return self._broadcast(np.broadcast_to(np.broadcast_to(0, self.shape), args[1]).shape)
        if function is not np.where or len(args) != 3 or not isinstance(args[0], Sketch):
            _refuse()
        kind, choices = _promoted(*args[1:])
        return _mapped(_choice_in_type(kind), kind, args[0]._dense(), *choices)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else _refuse()

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Sketch:
        """Integers and slices along the leading axes, and new axes among those."""
        shape, strides, offset, axis = [], [], 0, 0
        chosen: Any
        parts = key if isinstance(key, tuple) else (key,)
        for part in parts[:-1] if parts and parts[-1] is ... else parts:
            if part is None:
                chosen, stride = range(1), 0
            elif type(part) in (int, slice):
                chosen, stride, axis = range(self.shape[axis])[part], self.strides[axis], axis + 1
            else:
                _refuse()
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
            offset += stride * (chosen.start if isinstance(chosen, range) else chosen)
        return self._view(
            (*shape, *self.shape[axis:]), (*strides, *self.strides[axis:]), None, offset
        )

    def reshape(self, *sizes: Any) -> Sketch:
        shape = np.broadcast_to(0, self.shape).reshape(*sizes).shape
        if shape == self.shape:
            return self
        if self._c_contiguous:
            return self._view(shape, dense_strides(shape, self.itemsize))
        # NumPy finds the strides, or raises. It reads nothing, as there is nothing to read.
        hollow = as_strided(np.empty(1, self.dtype), self.shape, self.strides)
        return self._view(shape, np.reshape(hollow, shape, copy=False).strides)

    def ravel(self) -> Sketch:
        return self._dense()._view((self.size,), (self.itemsize,))

    def transpose(self, axes: Sequence[int]) -> Sketch:
        return self._view(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    @property
    def T(self) -> Sketch:
        return self._view(self.shape[::-1], self.strides[::-1])

    def view(self, dtype: Any) -> Sketch:
        same_size = np.dtype(dtype).itemsize == self.itemsize
        return self._view(self.shape, self.strides, np.dtype(dtype)) if same_size else _refuse()

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> Sketch:
        if order == "C" and not self._c_contiguous:
            return self._expanded().astype(dtype, order, False)
        if order not in "KC" or not self._c_contiguous:
            _refuse()
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self.copy() if copy else self
        if not (
            {dtype, self.dtype} <= PLAIN_DTYPES and np.can_cast(self.dtype, dtype, "same_kind")
        ):
            _refuse()
        return _mapped(itself, dtype, self)

    def repeat(self, count: int, axis: int | None = None) -> Sketch:
        x, axis = (self.ravel(), 0) if axis is None else (self, axis)
        before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
        copies = x.reshape(*before, 1, *after)._broadcast((*before, count, *after))
        return copies._expanded().reshape(*before[:-1], before[-1] * count, *after)

    def copy(self) -> Sketch:
        out = self.recording.empty(self.shape, self.dtype)
        self.recording.steps.append(Step(_copy, [out.data.ptr, self._dense().data.ptr, out.nbytes]))
        return out

    def fill(self, value: Any) -> None:
        element, flat = self.dtype.type(value), self.ravel()
        if any(element.tobytes()):
            _fill.cover(flat.size, flat, element)
        elif flat.size:
            self.recording.steps.append(Step(_clear, [flat.data.ptr, flat.nbytes]))

    def expect_zero(self) -> None:
        """Note that the rest of the recording applies only if this int64 turns out to be 0."""
        self.recording.steps.append(Step(_expect_zero, [self.data.ptr]))

    def read_for(self, finish: Callable[..., Any], arrays: Sequence[Sketch]) -> Pending:
        self.recording.steps.append(Step(_read, [self._dense().data.ptr, self.size]))
        return Pending(finish, arrays)


class Recording:
    """The buffers and steps of one call on the current device. It stands in for ``cupy`` too.

    Enter it to have this thread's launches written down instead of run.
    """

    __getattr__ = _refuse
    sketch: type[Sketch] = Sketch
    diverted = diverted

    def __init__(self) -> None:
        self.device: Any = devices.cupy().cuda.Device()
        self.sizes: list[int] = []  # the bytes in each buffer; -1 if the caller owns it
        self.steps: list[Launch | Step] = []
        self.conversions: list[Any] = []  # see `widening`: a launch, a dtype's name, two sides

    def __enter__(self) -> Self:
        self._token = self.diverted.set(self._note_launch)
        return self

    def __exit__(self, *_: object) -> None:
        self.diverted.reset(self._token)

    def given(self, dtype: np.dtype[Any], shape: Shape, strides: Shape) -> Sketch:
        """An argument of the call."""
        self.sizes.append(-1)
        return self.sketch(self, Address(len(self.sizes) - 1), dtype, shape, strides)

    def empty(self, shape: Any, dtype: Any = float) -> Sketch:
        shape, dtype = _shape_of(shape), np.dtype(dtype)
        out = self.given(dtype, shape, dense_strides(shape, dtype.itemsize))
        self.sizes[-1] = out.nbytes
        return out

    def whole(self, buffer: int) -> Sketch:
        return self.sketch(self, Address(buffer), np.dtype(np.uint8), (self.sizes[buffer],), (1,))

    def full(self, shape: Any, value: Any, dtype: Any) -> Sketch:
        out = self.empty(shape, dtype)
        out.fill(value)
        return out

    def zeros(self, shape: Any, dtype: Any = float) -> Sketch:
        return self.full(shape, 0, dtype)

    def _note_launch(self, kernel: CudaKernel, size: Dimensions | int, args: Any) -> None:
        def build(args: Any) -> Step:
            program, dimensions, flat = kernel.prepared(size, args)
            return Step(functools.partial(program, dimensions), flat)

        if any(isinstance(x, devices.cupy().ndarray) for x in tree.leaves(args)):
            _refuse()  # its address will not last
        self.steps.append(Launch(kernel, args, build))


def buffer_of(x: Sketch) -> int:
    return x.data.ptr.buffer


def buffers_in(steps: Sequence[Step]) -> set[int]:
    return {x.buffer for step in steps for x in step.numbers if type(x) is Address}


def place_buffers(
    recording: Recording, steps: Sequence[Step], given: Sequence[int], outputs: Sequence[Any]
) -> tuple[dict[int, tuple[int, int]], int]:
    """Which of a run's addresses each buffer starts from, with an offset; and the scratch's size.

    A run has the address of each `given` buffer, then of each output, then of the scratch.
    """
    for x in outputs:
        whole = isinstance(x, Sketch) and not x.data.ptr.offset and is_permuted_dense(x)
        if not whole or recording.sizes[buffer_of(x)] != x.nbytes:
            raise Unrecordable
    buffers, scratch = [*given, *map(buffer_of, outputs)], 0
    places = {buffer: (k, 0) for k, buffer in enumerate(buffers)}
    if len(places) < len(buffers):
        raise Unrecordable
    for buffer in sorted(buffers_in(steps) - places.keys()):
        places[buffer] = len(buffers), scratch
        scratch += -(-(recording.sizes[buffer] or 1) // _ALIGNMENT) * _ALIGNMENT
    return places, scratch
