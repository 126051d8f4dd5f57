"""Counts the calls with which the host waits for a real GPU, whichever library makes them.

NVIDIA's profiling library, CUPTI, reports each call of the driver. It comes with torch.
"""

import contextlib
import ctypes
import functools
import re
import threading

from cuda.pathfinder import load_nvidia_dynamic_lib

_DRIVER_CALLS, _ENTERING = 1, 0
_WAITING = re.compile(rb"cu(Stream|Ctx|Event)Synchronize|cuMemcpy(DtoH)?(_v2)?(_ptds)?$")


class _Call(ctypes.Structure):
    """The start of a CUpti_CallbackData."""

    _fields_ = (("site", ctypes.c_int), ("name", ctypes.c_char_p))


_Callback = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(_Call)
)


@functools.cache
def _cupti():
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
    except (RuntimeError, OSError):
        return None


@contextlib.contextmanager
def watching():
    """Gives a list that gains the name of each wait of this thread; None if there is no telling."""
    waits, thread, subscriber = [], threading.get_ident(), ctypes.c_void_p()

    @_Callback
    def note(_, domain, number, call):
        if call[0].site == _ENTERING and threading.get_ident() == thread:
            waits.extend([call[0].name] * bool(_WAITING.match(call[0].name)))

    if not _cupti() or _cupti().cuptiSubscribe(ctypes.byref(subscriber), note, None):
        yield None  # it is missing, or a profiler or the sanitizer has it
        return
    try:
        assert not _cupti().cuptiEnableDomain(1, subscriber, _DRIVER_CALLS)
        yield waits
    finally:
        _cupti().cuptiUnsubscribe(subscriber)
