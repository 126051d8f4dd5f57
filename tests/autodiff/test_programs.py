"""Random small programs of NumPy's functions, on awkward values, against torch."""

import functools
import operator

import numpy as np
import pytest

import jitops as jo

torch = pytest.importorskip("torch")

RENAMED = {"power": "pow", "divide": "div"}
UNARY = """negative abs reciprocal square sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan
arctan sinh cosh tanh""".split()
BINARY = "add subtract multiply divide power maximum minimum logaddexp hypot arctan2".split()


def both(f):
    return f, f


# Each takes two (3, 3) arrays, and gives one that broadcasts to that shape: NumPy's, then torch's.
STEPS = {
    **{
        name: [lambda a, b, m=m, name=name: getattr(m, name)(a) for m in (np, torch)]
        for name in UNARY
    },
    **{name: (getattr(np, name), getattr(torch, RENAMED.get(name, name))) for name in BINARY},
    **{
        name: both(lambda a, b, name=name: getattr(a, name)(0))
        for name in ("sum", "mean", "cumsum")
    },
    "max": (lambda a, b: a.max(1), lambda a, b: a.amax(1)),
    "min": (lambda a, b: a.min(), lambda a, b: a.amin()),
    "var": (lambda a, b: a.var(0, ddof=1), lambda a, b: a.var(0)),
    "std": (lambda a, b: a.std(1), lambda a, b: a.std(1, correction=0)),
    "norm": [lambda a, b, m=m: m.linalg.norm(a, None, 0) for m in (np, torch)],
    "where": [lambda a, b, m=m: m.where(a > b, a, b[0]) for m in (np, torch)],
    "stack": [lambda a, b, m=m: m.stack([a[0], b[1], a[0]]) for m in (np, torch)],
    "clip": both(lambda a, b: a.clip(-1, 2)),
    "index": both(lambda a, b: a[[0, 0, 2]].T),
    "cube": both(lambda a, b: a**3),
    "matmul": both(operator.matmul),
}
# Ties, zeros, bounds, tails, a huge offset and infinities.
VALUES = [0, 0, 1, 1, -1, 2, 2, 0.5, -3, 30, -30, 1e9, -1e9, np.inf, -np.inf]


def run(program, module, *arrays):
    arrays = list(arrays)
    for name, first, second in program:
        result = STEPS[name][module is torch](arrays[-first], arrays[-second])
        arrays.append(module.broadcast_to(result, (3, 3)))
    return arrays[-1]


def by_torch(program, arrays, seed):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    value = run(program, torch, *tensors)
    gradients = torch.autograd.grad(value, tensors, torch.tensor(seed), materialize_grads=True)
    return np.stack([x.detach().numpy() for x in (value, *gradients)])


@pytest.mark.parametrize("length", [1, 2, 4])
@np.errstate(all="ignore")
def test_values_and_gradients_equal_torchs(length, rng):
    seed, compared = np.arange(1.0, 10).reshape(3, 3), []
    for _ in range(500):
        program = [(str(name), *rng.integers(1, 4, 2)) for name in rng.choice(list(STEPS), length)]
        arrays = rng.choice(rng.choice(VALUES, rng.integers(2, 6)), (3, 3, 3))
        value, pullback = jo.vjp(functools.partial(run, program, np), *arrays)
        got, want = np.stack([value, *pullback(seed)]), by_torch(program, arrays, seed)
        # Where torch has no answer, or float32 gives it quite another, rounding decides.
        rough = by_torch(program, arrays.astype(np.float32), seed.astype(np.float32))
        settled = np.isclose(rough, want, 1e-2, 1e-6)
        if not np.isfinite(want[0]).all():
            settled[1:] &= np.isfinite(want[1:]) & ~np.isnan(want[0]).any()
        scale = np.abs(want[settled & np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(
            got[settled], want[settled], 1e-6, 1e-6 * scale, err_msg=f"{program} on {arrays}"
        )
        compared.append(settled.mean())
    assert np.mean(compared) > 0.7
