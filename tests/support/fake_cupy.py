"""NumPy standing in for CuPy, as strict as CuPy is.

Its arrays do not mix with NumPy's and do not convert to them. A function or keyword exists only if
the installed CuPy has it. `empty` returns garbage. `waits` counts the calls that would make the
host wait for the GPU.
"""

import functools
import inspect
import operator
import re
from types import SimpleNamespace

import cupy as real
import numpy as np

from tests.support.simulator import garbage

waits = 0
_current = [0]
_WAITING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "compress", "extract"}
_TAKE_HOST_ARRAYS = {"array", "asarray", "asanyarray"}


class Device:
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
    get_current_stream=lambda: SimpleNamespace(ptr=0),
    runtime=SimpleNamespace(
        getDevice=lambda: _current[-1], getDeviceCount=lambda: 2, CUDARuntimeError=RuntimeError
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
        return ndarray(np.asarray(value), device or Device())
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

    def __init__(self, host, device):
        self._host, self.device = host, device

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
        return SimpleNamespace(ptr=self._host.ctypes.data)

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
        return _to_device(self._host[self._key(key)], self.device)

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
        return _call(ours, args, options, lenient=name in _TAKE_HOST_ARRAYS)

    if isinstance(ours, np.ufunc):
        function.at = lambda *args: _call(ours.at, args, {})
    return function


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _function(name)
