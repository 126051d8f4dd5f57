"""Differentiation to any order, for NumPy, CuPy and torch."""

# Importing the rule modules fills the table that Variable's operators and NumPy's functions read.
from jitops.autodiff import arithmetic, plans, reductions, shapes, torch_bridge  # noqa: F401
from jitops.autodiff.checker import check_grads
from jitops.autodiff.primitive import primitive
from jitops.autodiff.transforms import grad, jvp, stop_gradient, value_and_grad, vjp
from jitops.autodiff.ufunc import elementwise
from jitops.autodiff.variable import Variable, no_grad

__all__ = [
    "Variable",
    "check_grads",
    "elementwise",
    "grad",
    "jvp",
    "no_grad",
    "primitive",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
