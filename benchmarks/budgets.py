"""The targets that need no peer: start-up, tiny calls, memory, growth and memory traffic."""

import argparse
import collections
import compileall
import functools
import itertools
import math
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc

import numpy as np

import jitops as jo
from benchmarks import boxes, floors, regions, scatter, startup
from benchmarks.race import keep_freed_memory, sample


def report(name, value, unit, limit=math.inf):
    print(
        f"{name:48} {value:8.2f} {unit:3} limit {limit:g}{'  missed' * (value > limit)}", flush=True
    )


def seconds_in_new_process(statement, setup):
    program = f"import timeit; print(timeit.timeit({statement!r}, {setup!r}, number=1))"
    return float(subprocess.check_output([sys.executable, "-c", program]))


def start_up():
    compileall.compile_dir(jo.__path__[0], quiet=1)  # as an installed copy is
    for name, call in startup.FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as folder:
            setup = startup.PREAMBLE.format(folder=folder)
            limit = 6 if name in ("nms", "label") else 3
            report(f"first {name}, cold cache", seconds_in_new_process(call, setup), "s", limit)
            ratios = [
                seconds_in_new_process(setup + call, "import numba")
                / seconds_in_new_process("import numba", "pass")
                for _ in range(5)
            ]
            report(f"import and first {name} / import numba", statistics.median(ratios), "x", 0.6)


def jobs(n):
    """A call of each op on about `n` values; NMS gets a box for every 100."""
    side = round(n**0.5)
    x = scatter.make_data(side, side)
    flat, segments = x.ravel(), max(2, n // 100)
    ids, table = scatter.make_ids(flat.size, segments), np.zeros(segments, np.float32)
    mask = regions.blobs((side, side))
    labels = jo.label(mask)[0]
    corners, scores = boxes.objects(max(4, n // 100))[:2]
    some = boxes.objects(side)[0]
    call = functools.partial
    return {
        "nms": call(jo.nms, corners, scores, 0.5),
        "box_iou": call(jo.box_iou, some, some),
        "label": call(jo.label, mask),
        "region_stats": call(jo.region_stats, labels, x),
        "remove_small_regions": call(jo.remove_small_regions, labels, 3),
        "scatter_add": call(jo.scatter_add, table, ids, flat),
        "scatter_update": call(jo.scatter_update, table, ids, flat),
        "gather": call(jo.gather, table, ids),
        "segment_sum": call(jo.segment_sum, flat, ids, segments),
        "segment_mean": call(jo.segment_mean, flat, ids, segments),
        "segment_var": call(jo.segment_var, flat, ids, segments),
        "segment_softmax": call(jo.segment_softmax, flat, ids, segments),
        "moments": call(jo.moments, x, 1),
        "layer_norm": call(jo.layer_norm, x),
        "softmax": call(jo.softmax, x),
        "polynomial_decay": call(jo.schedules.polynomial_decay(1.0, 100), ids),
        "huber": call(jo.losses.huber, x, x),
        "softmax_cross_entropy": call(jo.losses.softmax_cross_entropy, x, np.arange(side)),
    }


def microseconds(calls, seconds=30):
    """Each call's best batch. They take turns, as a shared core has slow spells of many seconds."""
    best, deadline = dict.fromkeys(calls, math.inf), time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for name, call in calls.items():
            best[name] = min(best[name], 1e6 * timeit.timeit(call, number=200) / 200)
    return best


def tiny_calls():
    schedule, x = jo.schedules.polynomial_decay(1.0, 100, cycle=True), np.ones(16, np.float32)
    variable, ops = jo.Variable(x), jobs(16)
    for call in ops.values():
        call()
    others = {
        "schedule": lambda: schedule(12345),
        "recorded": lambda: variable * variable,
        "plain": lambda: x * x,
    }
    best = microseconds(ops | others)
    report("(NumPy's multiply) on 16 values", best["plain"], "us")
    for name in ops:
        report(f"{name} on 16 values", best[name], "us", 3)
    report("a schedule on an int", best["schedule"], "us", 2)
    report("recording an op", best["recorded"] - best["plain"], "us", 5)


def peak_bytes(call):
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def memory():
    call = functools.partial
    report(
        "nms, 1M boxes", peak_bytes(call(jo.nms, *boxes.objects(10**6)[:2], 0.5)) / 1e6, "MB", 500
    )
    for make in (regions.blobs, regions.noise):
        mask = make((2048, 2048))
        report(
            f"label, {make.__name__}: peak / output",
            peak_bytes(call(jo.label, mask)) / (4 * mask.size),
            "x",
            1.5,
        )
    for order, dtype in itertools.product("CF", ("float32", "float16", "uint8")):
        x = abs(scatter.make_data(2048, 2048)).astype(dtype, order)
        for name, job, output in (
            ("moments", call(jo.moments, x, 1), 0),
            ("layer_norm", call(jo.layer_norm, x), 8 if dtype == "uint8" else 1),
            ("huber", call(jo.losses.huber, x, x), 0),
            ("softmax_cross_entropy", call(jo.losses.softmax_cross_entropy, x, np.arange(2048)), 0),
        ):
            report(
                f"{name}, {dtype}, {order}: temporaries / input",
                peak_bytes(job) / x.nbytes - output,
                "x",
                0.5,
            )


def growth():
    """From 1M to 10M the data leaves the caches; NumPy's rows show what that alone costs."""
    medians = collections.defaultdict(list)
    for n in (10**6, 10**7, 10**8):
        calls = jobs(n)
        table, ids = calls["gather"].args
        calls["(NumPy's copy)"] = calls["softmax"].args[0].copy
        calls["(NumPy's take)"] = functools.partial(table.take, ids)
        for name, call in calls.items():
            call()
            medians[name].append(statistics.median(sample(call, "cpu", 0.4)))
    for name, (small, medium, large) in medians.items():
        limit = math.inf if "NumPy" in name else 13
        report(f"{name}: 10M values / 1M", medium / small, "x", limit)
        report(f"{name}: 100M values / 10M", large / medium, "x", limit)


def traffic():
    for name, milliseconds, ratio in floors.ratios():
        report(f"{name}: {milliseconds:.2f} ms / plain pass", ratio, "x")


def main():
    parts = {part.__name__: part for part in (start_up, tiny_calls, memory, growth, traffic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    keep_freed_memory()
    for part in [parts[only]] if only else parts.values():
        part()


if __name__ == "__main__":
    main()
