"""NumPy standing in for CuPy, as strict as CuPy is.

Its arrays do not mix with NumPy's and do not convert to them. A function or keyword exists only if
the installed CuPy has it. `empty` returns garbage. Memory is aligned, NaN sorted and an index
wrapped as in CuPy. `waits` counts the calls that would make the host wait for the GPU.
"""

import contextlib
import ctypes
import functools
import inspect
import math
import operator
import re
from types import SimpleNamespace

import cupy as real
import numpy as np

waits = 0
_current = [0]
_WAITING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "compress", "extract"}
_TAKE_HOST_ARRAYS = {"array", "asarray", "asanyarray"}


def aligned_like(x, remainder=None):
    """A copy of `x`, in its order, whose address has the same or the given `remainder` by 256."""
    remainder = x.ctypes.data % 256 if remainder is None else remainder
    raw = np.empty(x.nbytes + 256, np.uint8)
    dense = x.copy("K")
    copy = np.ndarray(x.shape, x.dtype, raw, (remainder - raw.ctypes.data) % 256, dense.strides)
    copy[...] = dense
    return copy


def at_address(address, shape, dtype, strides=None):
    if not math.prod(shape):
        return np.empty(shape, dtype)
    first = np.frombuffer((ctypes.c_char * np.dtype(dtype).itemsize).from_address(address), dtype)
    dense = [first.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return np.lib.stride_tricks.as_strided(first, shape, strides or dense)


def garbage(shape, dtype):
    dtype = np.dtype(dtype)
    return np.full(shape, {"f": np.nan, "b": True}.get(dtype.kind, 0x5A), dtype)


class Stream(contextlib.nullcontext):
    """All work is done at once, so there is nothing to order."""

    ptr = 1

    @classmethod
    def from_external(cls, _):
        return cls()


class Device:
    compute_capability = "90"
    attributes = {"MultiProcessorCount": 1}
    mem_info = (2**34, 2**34)

    def __init__(self, index=None):
        self.id = _current[-1] if index is None else int(index)

    def __enter__(self):
        _current.append(self.id)
        return self

    def __exit__(self, *_):
        _current.pop()

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __hash__(self):
        return self.id

    def synchronize(self):
        _wait()


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=Stream,
    alloc=lambda size: empty(size, np.uint8).data,
    using_allocator=contextlib.nullcontext,
    UnownedMemory=lambda ptr, size, owner, device: SimpleNamespace(ptr=ptr, _owner=owner),
    MemoryPointer=lambda memory, offset: SimpleNamespace(ptr=memory.ptr + offset, mem=memory),
    runtime=SimpleNamespace(
        getDevice=lambda: _current[-1],
        setDevice=lambda device: None,
        getDeviceCount=lambda: 2,
        CUDARuntimeError=RuntimeError,
        memsetAsync=lambda ptr, value, size, stream: ctypes.memset(ptr, value, size),
        memcpyAsync=lambda to, source, size, kind, stream: ctypes.memmove(to, source, size),
        streamIsCapturing=lambda stream: False,
        streamSynchronize=lambda stream: _wait(),
    ),
)


def _wait():
    global waits
    waits += 1


def _to_host(value, lenient=False):
    if isinstance(value, ndarray):
        return value._host
    if isinstance(value, np.ndarray) and not lenient:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (list, tuple):
        return type(value)(_to_host(item, lenient) for item in value)
    return value


def _to_device(value, device=None):
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc" or not value.dtype.isnative:
            raise ValueError(f"Unsupported dtype {value.dtype}")
        array, host = object.__new__(ndarray), np.asarray(value)
        array._host = aligned_like(host, 0) if host.base is None else host
        array.device = device or Device()
        return array
    if type(value) in (list, tuple):
        return type(value)(_to_device(item, device) for item in value)
    return value


def _call(function, args, options, *, lenient=False, device=None):
    with np.errstate(all="ignore"):
        result = function(
            *_to_host(args, lenient), **{k: _to_host(v, lenient) for k, v in options.items()}
        )
    for given in (*args, *options.values()):
        if (
            isinstance(given, ndarray)
            and result is given._host
            and (device or Device()) == given.device
        ):
            return given
    return _to_device(result, device)


def _is_other_library(value):
    return hasattr(value, "__array_ufunc__") and not isinstance(value, ndarray | np.ndarray)


class ndarray:
    __array_priority__ = 100

    def __init__(self, shape, dtype, memptr=None, strides=None):
        self.device = Device()
        if memptr is None:
            self._host = aligned_like(garbage(shape, dtype), 0)
        else:  # the view keeps its memory alive
            holder = SimpleNamespace(memptr=memptr)
            holder.__array_interface__ = at_address(
                memptr.ptr, shape, dtype, strides
            ).__array_interface__
            self._host = np.asarray(holder)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real.ndarray, name):
            raise AttributeError(f"cupy.ndarray has no attribute {name!r}")
        value = getattr(self._host, name)
        if not callable(value):
            return _to_device(value, self.device)
        if name in _WAITING or name in ("item", "tolist"):
            _wait()
        method = getattr(np.ndarray, name)

        def call(*args, **options):
            # A compiled method has its signature as the first line of its docstring.
            known = re.findall(r"\w+", getattr(real.ndarray, name).__doc__.partition("\n")[0])
            if not options.keys() <= set(known):
                raise TypeError(f"cupy.ndarray.{name} does not take {list(options)}")
            return _call(method, (self, *args), options, device=self.device)

        return call

    @property
    def base(self):
        return self._host.base

    @property
    def data(self):
        root = self._host
        while isinstance(root.base, np.ndarray):
            root = root.base
        lent = getattr(root.base, "memptr", None)
        memory = SimpleNamespace(ptr=lent.mem.ptr if lent else root.ctypes.data, host=self._host)
        return SimpleNamespace(ptr=self._host.ctypes.data, device_id=self.device.id, mem=memory)

    @property
    def _c_contiguous(self):
        return self._host.flags.c_contiguous

    @property
    def flags(self):
        flags = self._host.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def get(self, order="C"):
        _wait()
        return self._host.copy(order)

    def set(self, host):
        assert (host.shape, host.dtype) == (self.shape, self.dtype)
        self._host[...] = host

    def _key(self, key):
        parts = key if type(key) is tuple else (key,)
        if any(getattr(part, "dtype", None) == np.bool_ for part in parts):
            _wait()
        parts = _to_host(parts, lenient=True)
        return parts if any(part is ... for part in parts) else (*parts, ...)  # x[0] is a view

    def __getitem__(self, key):
        key = self._key(key)
        try:
            return _to_device(self._host[key], self.device)
        except IndexError as error:  # CuPy wraps an index in an array
            found = re.match(
                r"index (-?\d+) is out of bounds for axis \d+ with size (\d+)", str(error)
            )
            index, size = map(int, found.groups()) if found else (0, 0)
            holds = [isinstance(part, np.ndarray) and (part == index).any() for part in key]
            if not (size and any(holds)):
                raise
            parts = zip(key, holds, strict=True)
            return self[tuple(np.where(x == index, x % size, x) if it else x for x, it in parts)]

    def __setitem__(self, key, value):
        self._host[self._key(key)] = _to_host(value)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *args, **options):
        if any(map(_is_other_library, args)):
            return NotImplemented
        function = _function(ufunc.__name__)
        return (function if method == "__call__" else getattr(function, method))(*args, **options)

    def __array_function__(self, function, types, args, options):
        if not all(issubclass(each, ndarray | np.ndarray) for each in types):
            return NotImplemented
        if function.__module__ != "numpy":
            return _call(function, args, options)
        return _function(function.__name__)(*args, **options)

    def __dlpack__(self, *, stream=None, **options):
        # CuPy has no read-only arrays. The copy must outlive the export, as CuPy's memory would.
        self._exported = self._host if self._host.flags.writeable else self._host.copy()
        return self._exported.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._host.__dlpack_device__()

    def __reduce__(self):
        return array, (self._host,)

    def __repr__(self):
        return f"cupy.{self._host!r}"

    __hash__ = None


def _operator(function, reflected=False):
    def method(self, *others):
        if any(map(_is_other_library, others)):
            return NotImplemented
        if any(isinstance(other, list | tuple) for other in others):
            raise TypeError("Unsupported type <class 'list'>")
        return _call(
            function, (*others, self) if reflected else (self, *others), {}, device=self.device
        )

    return method


def _conversion(kind):
    return lambda self: (_wait(), kind(self._host.item()))[1]


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    setattr(ndarray, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(ndarray, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), True))
    setattr(ndarray, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in "lt le gt ge eq ne neg pos abs invert".split():
    setattr(ndarray, f"__{_name}__", _operator(getattr(operator, _name)))
for _kind in (bool, int, float):
    setattr(ndarray, f"__{_kind.__name__}__", _conversion(_kind))


def empty(shape, dtype=float, order="C"):
    return _to_device(np.asarray(garbage(shape, dtype), order=order))


def empty_like(x, dtype=None):
    return empty(x.shape, dtype or x.dtype)


def array(x, dtype=None, order="K", copy=True):
    same = isinstance(x, ndarray) and x.device == Device() and not copy
    return _call(
        np.array,
        (x,),
        {"dtype": dtype, "order": order, "copy": None if same else True},
        lenient=True,
    )


def asarray(x, dtype=None, order="K"):
    return array(x, dtype, order, copy=False)


def asnumpy(x):
    return x.get() if isinstance(x, ndarray) else np.asarray(x)


@functools.cache
def _function(name):
    theirs, ours = getattr(real, name), getattr(np, name)
    if isinstance(ours, type) or not callable(ours):
        return ours
    signature = inspect.signature(theirs) if inspect.isfunction(theirs) else None

    def function(*args, **options):
        if name in globals():
            return globals()[name](*args, **options)
        if signature:
            signature.bind(*args, **options)
        if isinstance(ours, np.ufunc) and not options.keys() <= {"out", "dtype", "casting"}:
            raise TypeError(f"cupy.{name} does not take {list(options)}")
        if name in _WAITING:
            _wait()
        if name in ("sort", "argsort"):
            options["kind"] = "stable"
            if args[0].ndim == 1 and args[0].dtype.kind == "f":
                host = args[0]._host
                order = np.lexsort([host, ~(np.isnan(host) & np.signbit(host))])
                return _to_device(order if name == "argsort" else host[order])
        if name == "may_share_memory":  # it tells by the allocation, which an import hides
            return args[0].base is args[1].base and ours(*_to_host(args))
        return _call(ours, args, options, lenient=name in _TAKE_HOST_ARRAYS)

    if isinstance(ours, np.ufunc):
        function.at = lambda *args: _call(ours.at, args, {})
    return function


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _function(name)
