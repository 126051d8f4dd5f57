"""What the asv benchmarks and the race share."""

import abc
import sys

import jitops as jo
from jitops._core import devices

DEVICES = ["cpu", "cuda"]


def place(value, device):
    """NumPy arrays on `device`. Where there is no GPU, asv skips the benchmark."""
    try:
        return jo.to_device(value, device)
    except (ImportError, RuntimeError) as error:
        raise NotImplementedError(str(error)) from None


def finish(device):
    """Wait until the device has done all its work."""
    if device == "cuda":
        import cupy

        cupy.cuda.Device().synchronize()


def free_memory(device):
    if device == "cpu":
        return devices.total_memory(devices.CPU)
    return devices.cupy().cuda.Device().mem_info[0]


def release(device):
    """Give the GPU back what CuPy and torch have cached."""
    if device == "cuda":
        devices.cupy().get_default_memory_pool().free_all_blocks()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()


class Timed(abc.ABC):
    """A base for asv benchmarks of one call, by size and device.

    A subclass sets ``params = (sizes, DEVICES)`` and defines `prepare`.
    """

    param_names = ("size", "device")
    timeout = 300

    @abc.abstractmethod
    def prepare(self, size, put):
        """Return the call to measure; `put` moves NumPy arrays to the device."""

    def setup(self, size, device):
        place([], device)
        self.call = self.prepare(size, lambda value: place(value, device))
        self.time_call(size, device)  # compiles

    def time_call(self, size, device):
        self.call()
        finish(device)

    def peakmem_call(self, size, device):
        self.time_call(size, device)
