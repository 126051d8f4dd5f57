"""What users get from a release of Numba that lacks one of the private parts in use."""

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow

PROGRAM = """
    import sys, warnings
    import numba, numpy as np
    from numba.core import compiler, compiler_lock, cpu, registry, serialize, target_extension
    numba.njit(lambda: 0)()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            exec(sys.argv[1])
            import jitops as jo
            exec(sys.argv[2])
            print(jo.softmax(np.zeros(2)), *(each.message for each in caught))
        except ImportError as error:
            print("refused:", error)
"""
RENAMED = "import pkgutil; real = pkgutil.resolve_name; pkgutil.resolve_name = lambda name: "
RENAMED += "real(name + '_gone' * name.endswith({!r}))"


def without(before, after="", *, folder):
    return run_python(PROGRAM, before, after, JITOPS_CACHE_DIR=folder)


@pytest.mark.parametrize(
    ("change", "consequence"),
    [
        ("del compiler.CompileResult._rebuild", "compiled anew in every process"),
        ("del compiler.CompileResult._reduce", "compiled anew in every process"),
        (RENAMED.format(":dumps"), "compiled anew in every process"),
        (RENAMED.format("._nrt"), "kernels are slower"),
        (RENAMED.format("global_compiler_lock"), "a fork while another thread compiles"),
    ],
)
def test_a_slower_route_and_one_warning(change, consequence, tmp_path):
    printed = without(change, folder=tmp_path)
    assert printed.startswith("[0.5 0.5] jitops is tested with Numba 0.63 to")
    assert printed.count(consequence) == 1


def test_no_warning_with_this_release(tmp_path):
    assert without("", folder=tmp_path) == "[0.5 0.5]"
    assert list(tmp_path.glob("*.kernel"))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("current_target", ""),
        ("cpu_target", "f = lambda x: x; jo.elementwise(lambda x: f(x))([1.])"),
    ],
)
def test_an_error_that_names_the_tested_releases(name, call, tmp_path):
    printed = without(RENAMED.format(name), call, folder=tmp_path)
    assert printed.startswith("refused: jitops is tested with Numba 0.63 to") and name in printed


def test_without_a_way_to_call_a_build_directly(tmp_path):
    call = """
from jitops._core.jit import numba_internals
numba_internals.ir = None
jo.set_num_threads(2)
assert all(jo.softmax(np.zeros((900, 512))).max() == 1 / 512 for _ in range(10))
"""
    printed = without("", call, folder=tmp_path)
    assert printed.startswith("[0.5 0.5]") and printed.count("small calls are slower") == 1
