"""Each op gives the same for a narrow dtype, whether it reads that directly or from a wide copy.

It compiles most kernels three more times. `tests/core/arrays/test_unwidened.py` is the short form.
"""

import functools

import numpy as np
import pytest

from jitops._core import tree
from jitops._core.arrays import unwidened
from jitops._core.calls import replay
from tests.test_cases import has_floats, in_dtype, on_arrays, rows

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.huge


def both_ways(monkeypatch, call):
    try:
        with monkeypatch.context() as patch:
            patch.setattr(replay.Plans, "run", lambda *_: None)
            want = call()
    except (TypeError, ValueError, IndexError):
        pytest.skip("the op refuses these values")
    monkeypatch.setattr(unwidened, "LARGE", 1)
    return tree.leaves(call()), tree.leaves(want)


def assert_alike(got, want, bound):
    for a, b in zip(got, want, strict=True):
        assert type(a) is type(b)
        if isinstance(a, torch.Tensor):
            torch.testing.assert_close(a, b, rtol=bound, atol=bound, equal_nan=True)
        elif isinstance(a, np.ndarray) and a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, bound, bound, strict=True)
        else:
            np.testing.assert_equal(a, b)


@rows(has_floats)
def test_float16_in_fortran_order(case, device, monkeypatch, rng):
    args = on_arrays(lambda x: x.copy("F"), in_dtype(case.inputs(rng), "float16"))
    assert_alike(*both_ways(monkeypatch, lambda: device.call(case, *args)), 2e-3)


@rows(has_floats)
def test_bytes(case, device, monkeypatch, rng):
    def small(x):
        return (np.nan_to_num(abs(x), posinf=9) % 250).astype("u1") if x.dtype.kind == "f" else x

    args = on_arrays(small, case.inputs(rng))
    assert_alike(*both_ways(monkeypatch, lambda: device.call(case, *args)), 1e-9)


@rows(has_floats)
@pytest.mark.parametrize("planned", [True, False])
def test_bfloat16_and_its_gradients(case, planned, device, tensor_on, monkeypatch, rng):
    def tensor(x):
        return tensor_on(x).bfloat16() if x.dtype.kind == "f" else tensor_on(x)

    def call():
        args = on_arrays(tensor, given)
        results = tree.leaves(case(*args))
        if not (varied := [x.requires_grad_() for k in case.grad for x in tree.leaves(args[k])]):
            return results
        outputs = [y for y in tree.leaves(case(*args)) if getattr(y, "requires_grad", False)]
        seeds = [y.detach().nan_to_num(1, 1, 1).cos() for y in outputs]
        pull = functools.partial(torch.autograd.grad, allow_unused=True, retain_graph=True)
        slopes = [x for x in pull(outputs, varied, seeds, create_graph=True) if x is not None]
        curved = [x.float().sum() for x in slopes if x.requires_grad]
        return results, pull(outputs, varied, seeds), curved and pull(curved, varied)

    if not planned:
        monkeypatch.setattr(replay.Plans, "run", lambda *_: None)
    given = case.inputs(rng)
    assert_alike(*both_ways(monkeypatch, call), 2e-2)
