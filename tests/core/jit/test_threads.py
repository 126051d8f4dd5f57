import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitops as jo
from jitops._core.jit.threads import GRAIN, run_parts, run_ranges, single_threaded
from tests.support import run_python, threads


def test_ranges_cover_everything_once():
    with threads(3):
        spans = run_ranges(lambda lo, hi: range(lo, hi), 1001, 100 * GRAIN)
    assert len(spans) > 1 and [i for span in spans for i in span] == list(range(1001))
    assert run_ranges(lambda lo, hi: (lo, hi), 1001, 10) == [(0, 1001)]


def test_parts_run_at_the_same_time():
    meeting = threading.Barrier(3, timeout=60)
    with threads(3):
        assert sorted(run_parts(lambda _: meeting.wait(), 3)) == [0, 1, 2]


def test_single_threaded_applies_to_one_thread():
    with threads(3), ThreadPoolExecutor(1) as pool:
        with single_threaded():
            assert (jo.get_num_threads(), pool.submit(jo.get_num_threads).result()) == (1, 3)
        assert jo.get_num_threads() == 3


def test_an_error_in_a_part_reaches_the_caller():
    with threads(2), pytest.raises(ZeroDivisionError):
        run_parts(lambda part: 1 // (part - 5), 8)


def test_the_pool_keeps_nothing_alive():
    x = np.zeros(3)
    alive = weakref.ref(x)
    with threads(4):
        run_parts(x.__getitem__, 3)
    del x
    assert alive() is None


def test_concurrent_python_threads():
    rate, steps = jo.schedules.polynomial_decay(1.0, 10**6), np.arange(400_000)
    with threads(3), ThreadPoolExecutor(8) as pool:
        for shift, got in enumerate(pool.map(lambda k: rate(steps + k), range(32))):
            np.testing.assert_allclose(got, 1 - (steps + shift) / 10**6)


WORK = """
    import multiprocessing, os, signal, threading
    import numpy as np
    import jitops as jo

    jo.set_num_threads(2)
    rate, steps = jo.schedules.polynomial_decay(1.0, 10**6), np.arange(10**6)

    def right():
        return np.allclose(rate(steps), 1 - steps / 10**6)

    assert right()
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_after_use_and_while_another_thread_compiles():
    program = """
    threading.Thread(target=jo.elementwise(lambda x: x + 1), args=(steps,)).start()
    child = os.fork()
    if child == 0:
        fine = right() and jo.elementwise(lambda x: x + 2)(1) == 3
        os._exit(0 if fine and threading.active_count() == 2 else 1)
    print(os.waitpid(child, 0)[1], right())
    """
    assert run_python(WORK + program, JITOPS_CACHE_DIR="") == "0 True"


@pytest.mark.slow
def test_spawn_and_ctrl_c():
    program = """
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert np.allclose(pool.apply(rate, (steps,)), 1 - steps / 10**6)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for delay in range(20):
        try:
            threading.Timer(0.01 + delay / 1000, signal.raise_signal, [signal.SIGINT]).start()
            while True:
                rate(steps)
        except KeyboardInterrupt:
            assert right()
    print("done")
    """
    assert run_python(WORK + program) == "done"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_follows_the_environment():
    report = "import jitops; print(jitops.get_num_threads())"
    assert run_python(report, OMP_NUM_THREADS=1) == "1"
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert run_python(pin + report, OMP_NUM_THREADS=8) == "1"


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_bad_thread_count(n, error):
    before = jo.get_num_threads()
    with pytest.raises(error, match="n must be"):
        jo.set_num_threads(n)
    assert jo.get_num_threads() == before
