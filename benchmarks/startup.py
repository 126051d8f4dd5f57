"""Import, cold-compile and warm-start times, each in a fresh process."""

import subprocess
import sys
import tempfile

FIRST_CALLS = {
    "nms": "jo.nms(np.hstack([x[:, :2], x[:, :2] + 0.01]), x[:, 2].copy(), 0.5)",
    "label": "jo.label(x > 0.5)",
    "segment_sum": "jo.segment_sum(x, np.arange(len(x)) % 7)",
    "polynomial_decay": "jo.schedules.polynomial_decay(1.0, 10)(np.arange(20))",
    "moments": "jo.moments(x, 1)",
    "huber": "jo.losses.huber(x, x)",
}
PREAMBLE = """
import os
os.environ["JITOPS_CACHE_DIR"] = {folder!r}
import numpy as np
import jitops as jo
x = np.random.default_rng(0).random((3000, 64), np.float32)
"""


def timeraw_import_numba():
    return "import numba"


def timeraw_import_jitops_after_numba():
    return "import jitops", "import numba"


class FirstCall:
    params = (list(FIRST_CALLS), ["cold", "warm"])
    param_names = ("op", "cache")
    number, repeat, rounds, timeout = 1, 2, 1, 300

    def setup(self, op, cache):
        self.folder = tempfile.TemporaryDirectory()
        self.start = PREAMBLE.format(folder=self.folder.name if cache == "warm" else "")
        if cache == "warm":
            subprocess.run([sys.executable, "-c", self.start + FIRST_CALLS[op]], check=True)

    def teardown(self, op, cache):
        self.folder.cleanup()

    def timeraw_first_call(self, op, cache):
        return FIRST_CALLS[op], self.start
