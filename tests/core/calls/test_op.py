"""What `op` does for every public function, shown on two small ones."""

import collections
import sys

import numpy as np
import pandas as pd
import pytest

import jitops as jo
from jitops._core.arrays import allocation, layout
from jitops._core.calls.boundary import Role
from jitops._core.calls.op import op
from jitops._core.jit import cubins


@op("a", "b", narrow=("a", None))
def both(a, b=None):
    assert a.dtype.isnative and a.dtype != np.float16
    return a * 2, a + (0 if b is None else b)


@op("amount", target=Role.INPLACE)
def bump(target, amount, *, inplace=False):
    assert target.dtype.isnative and target.dtype != np.float16
    if not inplace:
        return target + amount
    target += amount
    return target


def test_lists_scalars_and_pandas_follow_the_other_arguments(device):
    for other in ([1, 2], pd.Series([1, 2]), range(1, 3)):
        assert device.get(both(device.put(np.zeros(2)), other))[1].tolist() == [1, 2]
    assert device.get(both(device.put(np.ones(1)), b=np.float32(3)))[1] == 4
    assert type(both([1.0])[0]) is np.ndarray


def test_two_gpus_are_two_devices(cuda):
    if not cuda.simulated and cuda.xp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    first, second = (jo.to_device(np.ones(2), f"cuda:{i}") for i in range(2))
    with pytest.raises(
        TypeError, match="a and b must be on the same device, got cuda:0 and cuda:1"
    ):
        both(first, second)
    assert jo.schedules.cosine_decay(1, 5)(second).device.id == 1
    assert jo.to_device(second, "cuda:0").device.id == 0


def test_half_precision_comes_back_where_it_should():
    doubled, wide = both(np.float16([3]))
    assert (doubled.dtype, wide.dtype) == (np.float16, np.float32)
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    assert both(np.ones(2, bfloat16))[0].dtype == bfloat16


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (None, TypeError, "a must be an array, got None"),
        ("text", TypeError, "a must hold booleans, integers or floats"),
        ({"x": 1}, TypeError, "a must hold booleans"),
        ([[1], [2, 3]], ValueError, "a must be rectangular"),
        (np.ones(1, "m8[s]"), TypeError, "timedelta"),
        (np.ma.ones(2), TypeError, "a must not be a masked array"),
        (type("Foreign", (), {"__cuda_array_interface__": {}})(), TypeError, "cupy.asarray"),
    ],
)
def test_refused(value, error, message):
    with pytest.raises(error, match=message):
        both(value)


def test_an_op_that_declares_no_results_is_eager_only():
    jax = pytest.importorskip("jax")
    assert isinstance(both(jax.numpy.ones(2))[0], jax.Array)
    for transform in (jax.jit, jax.grad, jax.vmap):
        with pytest.raises(TypeError, match="both cannot run under JAX's transforms"):
            transform(lambda x: both(x)[0].sum())(jax.numpy.ones(2))
    with pytest.raises(TypeError, match="target is written to"):
        bump(jax.numpy.ones(2), 1, inplace=True)


@pytest.mark.parametrize("dtype", ["f4", ">f4", "f2"])
def test_writing_in_place(dtype):
    whole = np.zeros(4, dtype)
    view = whole[::2]
    assert bump(view, [1, 2], inplace=True) is view
    assert whole.tolist() == [1, 0, 2, 0]


def test_what_cannot_be_written():
    with pytest.raises(TypeError, match="target is written to.*got list"):
        bump([1.0], 1, inplace=True)
    with pytest.raises(ValueError, match="must be writable"):
        bump(np.broadcast_to(1.0, 3), 1, inplace=True)
    target = np.zeros(1)
    with pytest.raises(TypeError, match="while amount is being differentiated"):
        bump(target, jo.Variable(np.ones(1)), inplace=True)
    assert target == 0


def test_torch_shares_memory_and_sees_writes():
    torch = pytest.importorskip("torch")
    x = torch.zeros(3)
    assert op("x")(lambda x: x)(x).data_ptr() == x.data_ptr()
    product = (torch.ones(3, requires_grad=True) * x).sum()
    assert bump(x, 1, inplace=True) is x and x.tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    half = torch.zeros(2, dtype=torch.bfloat16)
    assert bump(half, 2, inplace=True) is half and half.tolist() == [2, 2]
    for odd in (torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
        with pytest.raises(TypeError, match="under torch's meta" if odd.is_meta else "a must be"):
            both(odd)


def test_to_device_and_get_array_module(cuda):
    pair = collections.namedtuple("pair", "x n")
    tree = {"a": [np.arange(3, dtype=">i4")], "b": pair(np.ones(1), 3)}
    moved = jo.to_device(tree, "cuda")
    assert jo.get_array_module(moved["a"][0], 2.0) is cuda.xp and moved["b"].n == 3
    assert jo.to_device(moved, "cuda")["b"].x is moved["b"].x
    assert jo.to_device(tree, "cpu")["b"].x is tree["b"].x
    np.testing.assert_equal(jo.to_device(moved, "cpu"), tree)
    assert jo.get_array_module() is np
    for name in ("gpu", "cuda:99", "cuda:-1"):
        with pytest.raises(ValueError, match="device must be"):
            jo.to_device(tree, name)


def test_a_missing_compiler_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "_numba_cuda_redirector", None)
    with pytest.raises(ImportError, match="numba-cuda.*cuda12"):
        cubins.compiler.__wrapped__()


def test_dense_does_not_copy_a_read_only_array():
    x = np.frombuffer(bytes(16))
    assert np.shares_memory(layout.dense(x), x) and not x.flags.writeable


def test_a_result_too_large_is_refused(device):
    with pytest.raises(MemoryError, match=r"the result of shape \(1125899906842624,\)"):
        allocation.empty(device.put(np.ones(1)), (2**50,), np.float32)
