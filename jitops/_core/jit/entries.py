"""A way into a CPU kernel from compiled code, with its arguments in an array of words."""

from __future__ import annotations

import inspect
import struct
from typing import Any, NamedTuple

from llvmlite import binding

from jitops._core.jit.coded import type_of
from jitops._core.jit.compile import Kernel
from jitops._core.jit.numba_internals import compiler_lock, native_function
from jitops._core.jit.signatures import Signature, addresses_in, example, packer

MOST_WORDS = 512
# It gives 0, 1 if the kernel has returned something true, or 2 if it has raised.
_THUNK = """
define i64 @enter(ptr %words, i64 %lo, i64 %hi) {{
  %result = alloca i64
  %error = alloca ptr
  store i64 0, ptr %result
  {loads}
  %kernel = inttoptr i64 {address} to ptr
  %status = call i32 %kernel(ptr %result, ptr %error, i64 %lo, i64 %hi{args})
  %value = load i64, ptr %result
  %is_true = icmp ne i64 %value, 0
  %answer = zext i1 %is_true to i64
  %has_raised = icmp sgt i32 %status, 0
  %code = select i1 %has_raised, i64 2, i64 %answer
  ret i64 %code
}}
"""
_BYTES = {"ptr": 8, "double": 8, "float": 4, "i64": 8, "i32": 4, "i16": 2, "i8": 1}


class Entry(NamedTuple):
    """``address(words, lo, hi)`` calls ``kernel(lo, hi, *args)``."""

    address: int
    packer: struct.Struct  # of the words, from the numbers that `spread` gives
    places: list[tuple[int, int]]  # of each array's address, among the numbers and the words
    engine: Any  # which owns the code


_entries: dict[tuple[Kernel, Signature], Entry | None] = {}


def entry_of(kernel: Kernel, signature: Signature) -> Entry | None:
    """For the arguments after `lo` and `hi`. None if the kernel cannot be entered this way."""
    if (kernel, signature) not in _entries:
        with compiler_lock:
            _entries.setdefault((kernel, signature), _built(kernel, signature))
    return _entries[kernel, signature]


def _built(kernel: Kernel, signature: Signature) -> Entry | None:
    code, args = kernel.function.__code__, (0, 0, *example(signature))
    if code.co_flags & inspect.CO_VARARGS:
        args = (*args[: code.co_argcount], args[code.co_argcount :])
    if not (found := native_function(kernel.dispatcher, tuple(map(type_of, args)))):
        return None
    address, types = found[0], found[1][2:]
    if len(types) > MOST_WORDS:
        return None
    words = packer(kernel.function.__name__, signature, tuple(_BYTES[name] for name in types))
    loads = [
        f"%at{k} = getelementptr i64, ptr %words, i64 {k}\n  %x{k} = load {name}, ptr %at{k}"
        for k, name in enumerate(types)
    ]
    passed = "".join(f", {name} %x{k}" for k, name in enumerate(types))
    source = _THUNK.format(loads="\n  ".join(loads), address=address, args=passed)
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        opt=0, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(source), machine)
    engine.finalize_object()
    return Entry(engine.get_function_address("enter"), words, addresses_in(signature), engine)
