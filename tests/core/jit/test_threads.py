import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitops as jo
from jitops._core.jit.compile import kernel
from jitops._core.jit.cores import usable_cores
from jitops._core.jit.crew import _load, _swap
from jitops._core.jit.threads import GRAIN, map_ranges, run_parts, run_ranges, single_threaded
from tests.support import run_python, threads


def test_ranges_cover_everything_once():
    with threads(3):
        spans = map_ranges(lambda lo, hi: range(lo, hi), 1001, 100 * GRAIN)
    assert len(spans) > 1 and [i for span in spans for i in span] == list(range(1001))
    assert map_ranges(lambda lo, hi: (lo, hi), 1001, 10) == [(0, 1001)]


@kernel
def _count(lo, hi, visits, numbers, nothing, flagged):
    for i in range(lo, hi):
        visits[i] += numbers[0] * numbers[1][0] + numbers[2]
    if flagged < 0:
        raise ValueError("a negative position")
    return lo <= flagged < hi


def counted(n, flagged):
    visits, numbers = np.zeros(n), (np.float32(0.5), (np.int8(-4), True), 3.0)
    answer = run_ranges(_count, n, 100 * GRAIN, visits, numbers, None, flagged)
    assert (visits == 1).all()
    return answer


@pytest.mark.parametrize("count", [2, 3, 9])
def test_compiled_workers_cover_everything_once(count):
    with threads(count):
        for n in (2, 3, 50, 1001) * 50:
            assert counted(n, n - 1) and not counted(n, n)
        with pytest.raises(ValueError, match="a negative position"):
            counted(50, -1)


@kernel
def _meet(lo, hi, flags):
    """Whether this part has given up waiting for the other to start."""
    _swap((np.int64(flags.ctypes.data) + 8 * lo, 1))
    for _ in range(10**10):
        if _load((np.int64(flags.ctypes.data) + 8 * (1 - lo),)):
            return False
    return True


def test_a_sleeping_worker_is_woken_and_uses_no_cpu():
    with threads(2):
        for _ in range(2):
            time.sleep(0.2)
            assert not run_ranges(_meet, 2, 100 * GRAIN, np.zeros(2, np.int64))
    time.sleep(0.5)
    clocks = [
        time.pthread_getcpuclockid(x.ident) for x in threading.enumerate() if x.name == "jitops"
    ]
    before = sum(map(time.clock_gettime, clocks))
    time.sleep(0.2)
    assert sum(map(time.clock_gettime, clocks)) - before < 0.01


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


@pytest.mark.parametrize(
    ("groups", "files", "want"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/elsewhere", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "200000"}, 2),
        ("4:cpu,cpuacct:/\n3:cpuset:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_a_control_groups_quota(groups, files, want, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    files = {"cpu,cpuacct/cpu.cfs_period_us": "100000", **files}
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **texts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == want


@pytest.mark.slow
def test_loaders_workers_and_threadpoolctl():
    pytest.importorskip("torch")
    program = """
        import jitops as jo, threadpoolctl, torch
        from jitops._core.jit import threads
        threads.usable_cores = lambda: 4
        def in_worker(**options):
            count = lambda _: jo.get_num_threads()
            loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=count, **options)
            return next(iter(loader))
        with threadpoolctl.threadpool_limits(2):
            print(jo.get_num_threads())
        print(jo.get_num_threads(), in_worker())
        print(in_worker(worker_init_fn=lambda _: jo.set_num_threads(3)))
    """
    assert run_python(program).split() == ["2", "4", "1", "3"]
