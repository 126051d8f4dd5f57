"""The disk cache never serves wrong code, and never stops a call."""

import os
import pickle
import textwrap

import numpy as np
import pytest

from jitops._core.jit import cache
from jitops._core.jit.compile import REORDER, kernel, rule
from jitops._core.jit.fingerprint import OpaqueError, fingerprint
from tests.support import output_of, python_process

pytestmark = pytest.mark.slow

PROGRAM = """
    import sys
    import numpy as np
    from numba.core import event
    from jitops._core.jit.compile import kernel, rule
    import helper

    def adder(amount):
        @rule(inline=False)
        def add(x):
            return x + amount
        return add

    def caller(function):
        return kernel(lambda x: function(x))

    with event.install_recorder("numba:compile") as compiles:
        one, two = adder(1), adder(2)
        results = [int(eval(expression)) for expression in sys.argv[1:]]
    print(results, "compiled" if compiles.buffer else "cached")
"""


@pytest.fixture
def folder(tmp_path):
    write_helper(tmp_path, 10)
    return tmp_path


def write_helper(folder, constant):
    source = f"""
        from jitops._core.jit.compile import rule
        CONSTANT = {constant}
        @rule
        def scaled(x):
            return x * CONSTANT
    """
    (folder / "helper.py").write_text(textwrap.dedent(source))


def start(folder, *expressions, **environment):
    settings = {"JITOPS_CACHE_DIR": folder / "cache", "PYTHONDONTWRITEBYTECODE": 1, **environment}
    return python_process(PROGRAM, *expressions, PYTHONPATH=str(folder), **settings)


def run(*args, **environment):
    return output_of(start(*args, **environment))


def test_closures_of_one_factory_cached_by_different_processes(folder):
    assert run(folder, "caller(one)(1)") == "[2] compiled"
    assert run(folder, "caller(two)(1)") == "[3] compiled"
    assert run(folder, "caller(one)(1)", "caller(two)(1)") == "[2, 3] cached"


def test_an_edit_in_another_file_and_a_damaged_file(folder):
    call = "kernel(lambda x: helper.scaled(x))(2)"
    assert run(folder, call) == "[20] compiled"
    write_helper(folder, 11)
    assert run(folder, call) == "[22] compiled"
    for file in (folder / "cache").iterdir():
        stored = bytearray(file.read_bytes())
        stored[len(stored) // 2] ^= 0xFF
        file.write_bytes(stored)
    assert run(folder, call) == "[22] compiled"
    assert run(folder, call) == "[22] cached"


def test_processes_fill_a_cold_cache_together(folder):
    calls = [
        f"caller(one)(np.{dtype}({i}))" for i, dtype in enumerate(["int8", "int64", "float32"])
    ]
    processes = [start(folder, *calls[i:], *calls[:i]) for i in range(3)]
    assert [output_of(p).rpartition(" ")[0] for p in processes] == [
        "[1, 2, 3]",
        "[2, 3, 1]",
        "[3, 1, 2]",
    ]
    assert run(folder, *calls) == "[1, 2, 3] cached"


def test_no_writable_folder(folder):
    assert (
        run(folder, "caller(one)(1)", JITOPS_CACHE_DIR=folder / "helper.py" / "x") == "[2] compiled"
    )


def test_options_and_closed_over_arrays_are_in_the_key():
    def reader(table):
        return lambda i: table[i]

    same = reader(np.arange(3))
    assert fingerprint(same) == fingerprint(reader(np.arange(3)))
    keys = {
        fingerprint(same),
        fingerprint(same, REORDER),
        fingerprint(reader(np.arange(1, 4))),
        fingerprint(reader(np.arange(3.0))),
    }
    assert len(keys) == 4
    exact, loose = rule(lambda x: x), rule(fastmath=REORDER)(lambda x: x)
    assert fingerprint(reader(exact)) != fingerprint(reader(loose))


def test_what_cannot_be_hashed_is_not_cached(tmp_path, monkeypatch):
    from numba.extending import overload

    def stub(x): ...

    overload(stub)(lambda x: lambda x: x + 5)
    with pytest.raises(OpaqueError):
        fingerprint(lambda x: stub(x))
    monkeypatch.setenv("JITOPS_CACHE_DIR", str(tmp_path))
    assert kernel(lambda x: stub(x))(1) == 6
    assert not list(tmp_path.iterdir())


def test_the_builds_used_least_recently_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("JITOPS_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.kernel").write_bytes(bytes(9000))
    for age, name in enumerate("abc"):
        cache.store(name, pickle.dumps(name * 1000))
        os.utime(cache._path(name), (age, age))
    cache.load("a")
    monkeypatch.setattr(cache, "LIMIT", 3500)
    monkeypatch.setattr(cache, "_PRUNE_EVERY", 1)
    cache.store("d", pickle.dumps("d" * 1000))
    assert [name for name in "abcd" if cache.load(name)] == ["a", "c", "d"]
    assert (tmp_path / "notes.kernel").exists()
