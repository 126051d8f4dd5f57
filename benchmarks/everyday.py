"""Our side of the race's rows for everyday sizes."""

from benchmarks.races import ROWS, everyday

HEATS = {name: make for name, _, _, make in ROWS if name.startswith(everyday.PREFIX)}


class Everyday:
    params, param_names = (list(HEATS),), ("case",)
    timeout = 300

    def setup(self, case):
        try:
            self.call = HEATS[case]().ours
        except ImportError as error:  # a row makes its data for a peer too
            raise NotImplementedError from error
        for _ in range(10):  # which makes its plan
            self.call()

    def time_call(self, case):
        self.call()
