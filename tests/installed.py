"""One op of each family, for a read-only install with nothing but its runtime dependencies."""

import os

import numpy as np

import jitops as jo

assert "site-packages" in jo.__file__
assert not any(os.access(folder, os.W_OK) for folder in (*jo.__path__, os.path.expanduser("~")))
assert jo.nms([[0, 0, 2, 2], [0, 0, 2, 2]], [0.5, 0.9], 0.5).tolist() == [1]
assert jo.label(np.eye(3))[1] == 3
assert jo.segment_sum([1.0, 2.0, 4.0], [0, 1, 0]).tolist() == [5, 2]
assert jo.moments([1.0, 3.0]) == (2, 1)
assert jo.schedules.polynomial_decay(1.0, 10)([5]) == 0.5
assert jo.grad(jo.losses.huber)(3.0, 0.0) == 1
assert jo.metrics.accuracy([1, 2], [1, 3]) == 0.5
assert jo.random.categorical([0, 1]) == 1
assert jo.nn.Linear(2, 3)(np.ones((1, 2), np.float32)).shape == (1, 3)
print("the installed package works")
