"""Passing messages on CUDA: by atomics, or for sums that must repeat, in the order of the targets.

Neighbouring threads take neighbouring columns, so rows are read and written whole.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jitops._core.arrays.kinds import Array, array_module
from jitops._core.jit.coded import reads_coded
from jitops._core.jit.cuda import CudaKernel, cuda_kernel
from jitops._core.loops.broadcast import split
from jitops._core.rules.warp import thread_count, thread_index
from jitops.scatter.kernels.accumulate_cuda import sorted_ids, totals_for
from jitops.scatter.kernels.atomic_cuda import committer, words_of
from jitops.scatter.kernels.combine import ADD, Combine, identity
from jitops.scatter.kernels.messages import PASSES, Edges, ends_of, weighted

u64 = np.uint64
CHUNK = 16  # neighbouring edges of one thread, which joins those with one target before it commits


@functools.cache
def _by_atomics(combine: Combine, kind: Any, gated: bool) -> CudaKernel:
    merge, commit, passes = combine.apply, committer(combine, kind), PASSES[gated]

    @reads_coded
    @cuda_kernel
    def pass_chunks(total: int, out: Any, x: Any, weights: Any, graph: Any, gate: Any) -> None:
        width = graph[4]
        for t in range(thread_index(), total, thread_count()):
            chunk, j = split(t, width)
            held, run = np.int64(-1), kind(0)
            for edge in range(chunk * CHUNK, min(chunk * CHUNK + CHUNK, len(graph[0]))):
                source, target, exists = ends_of(graph, edge)
                here, there = source * width + j, target * width + j
                if exists and passes(gate, edge, here, there):
                    message = weighted(x[u64(here)], weights, edge)
                    if there != held and held >= 0:
                        commit(out, held, run)
                    run, held = kind(merge(run, message)) if there == held else message, there
            if held >= 0:
                commit(out, held, run)

    return pass_chunks


@functools.cache
def _in_order(gated: bool) -> CudaKernel:
    passes = PASSES[gated]

    @cuda_kernel
    def sum_targets(
        out: Any, x: Any, weights: Any, graph: Any, gate: Any, order: Any, starts: Any
    ) -> None:
        width = graph[4]
        for there in range(thread_index(), out.size, thread_count()):
            target, j = split(there, width)
            total = np.float64(0)
            for place in range(starts[target], starts[target + 1]):
                source, _, exists = ends_of(graph, order[place])
                if exists and passes(gate, order[place], source * width + j, there):
                    total += weighted(x[u64(source * width + j)], weights, order[place])
            out[u64(there)] = total

    return sum_targets


def pass_messages(out: Array, x: Array, weights: Array, edges: Edges, combine: Combine) -> None:
    """Like `messages_cpu.pass_messages`."""
    edges.check()
    (graph, gate), targets = edges.for_kernels(), edges.targets
    if combine is ADD and targets.deterministic and out.dtype.kind == "f":
        keys, order = sorted_ids(targets)
        starts = np.searchsorted(keys, array_module(x).arange(targets.n + 1, dtype=keys.dtype))
        _in_order(gate is not None).cover(out.size, out, x, weights, graph, gate, order, starts)
        return
    total = -(-targets.ids.size // CHUNK) * graph[4]
    loop = _by_atomics(combine, out.dtype.type, gate is not None)
    with totals_for(out, False) as totals:
        totals.fill(identity(combine, out.dtype))
        loop.cover(total, total, words_of(totals, combine), x, weights, graph, gate)
