"""What the tests of torch's and JAX's transforms share."""

import numpy as np

from jitops._core import tree
from tests.test_cases import arrays_in, in_dtype, keyed, rows

UNTRACED = {"optim.sdca"}  # whose results are no arrays
traced_rows = rows(lambda case: case.op not in UNTRACED)
smooth_rows = rows(lambda case: case.grad)


def inputs(case, seed, dtype="float32"):
    return in_dtype(case.inputs(np.random.default_rng(seed)), dtype)


def like(args, case, seed):
    """Other inputs of the shapes of `args`, even if the row draws its sizes or nothing at all."""
    other = inputs(
        case, seed, next((x.dtype for x in arrays_in(args) if x.dtype.kind == "f"), None)
    )
    pairs = list(zip(arrays_in(args), arrays_in(other), strict=True))
    if all(x.shape == y.shape for x, y in pairs) and any((x != y).any() for x, y in pairs):
        return other
    return with_arrays(args, [np.flip(x, 0).copy() if x.ndim else x for x in arrays_in(args)])


def with_arrays(args, arrays):
    supply = iter(arrays)
    return tree.map_leaves(lambda x: next(supply) if isinstance(x, np.ndarray) else x, args)


def of_arrays(case, args):
    """The row's call as a function of its arrays alone, in a form that torch.compile can read."""
    function, options = case.call or case.function, case.options
    numbers = iter(range(len(arrays_in(args))))
    places = tree.map_leaves(lambda x: next(numbers) if isinstance(x, np.ndarray) else None, args)

    def filled(x, place, arrays):
        if isinstance(place, list | tuple):
            return type(x)(filled(a, b, arrays) for a, b in zip(x, place, strict=True))
        return x if place is None else arrays[place]

    rest = tree.map_leaves(lambda x: None if isinstance(x, np.ndarray) else x, args)
    return lambda *arrays: function(*filled(rest, places, arrays), **options)


def positions(case, args):
    """Those of the differentiable arrays, among all the arrays."""
    wanted = [id(x) for k in case.grad for x in arrays_in([args[k]])]
    return tuple(k for k, x in enumerate(arrays_in(args)) if id(x) in wanted)


def energy(result, where):
    """A number that depends on every finite float in `result`, and not linearly."""
    floats = [y for y in tree.leaves(result) if "float" in str(getattr(y, "dtype", ""))]
    finite = [where(abs(y) < np.inf, y, 0.0) for y in floats]
    return sum((y * (y * y / 16 + 1)).sum() for y in finite)


def assert_same(got, want, tolerance=1e-4):
    got, want = keyed(got), keyed(want)
    assert got.keys() == want.keys()
    for key, expected in want.items():
        actual, expected = (
            x.detach().cpu().numpy() if hasattr(x, "detach") else np.asarray(x)
            for x in (got[key], expected)
        )
        assert actual.shape == expected.shape and actual.dtype.kind == expected.dtype.kind, key
        scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, err_msg=str(key))
