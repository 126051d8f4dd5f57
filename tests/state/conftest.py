import contextlib

import numpy as np
import pytest


@pytest.fixture
def refused(device):
    """A context that expects an error, and that `buffer` is then as it was."""

    def snapshot(buffer):
        state = device.get(buffer.state_dict())
        return {k: x.bit_generator.state if k == "rng" else x for k, x in state.items()}

    @contextlib.contextmanager
    def expect(buffer, error, message):
        before = snapshot(buffer)
        with pytest.raises(error, match=message):
            yield
        np.testing.assert_equal(snapshot(buffer), before)

    return expect
