"""Runs the code that numba-cuda generates for a kernel on the host, in the simulator's threads.

Plain Python hides Numba's typing: a uint64 that became a float64, or an int32 that was widened.
With ``JITOPS_TEST_CUDA=native`` the kernel's NVVM IR is compiled for this processor instead, and
its barriers and warp operations call back into the simulator. Indices are not checked in this mode.
"""

import ctypes
import ctypes.util
import functools
import re

import llvmlite.binding as llvm
import numpy as np
from numba.cuda.cudadrv import nvvm

from jitops._core.jit.signatures import SLOT
from tests.support.gpu import code_of

_REGISTERS = [f"{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
_REGISTERS += ["laneid", "warpsize"]
_registers = (ctypes.c_int32 * len(_REGISTERS))()
_KINDS = {"float": ctypes.c_float, "double": ctypes.c_double}  # an integer has a whole register
_libm = ctypes.CDLL(ctypes.util.find_library("m"))

_ASSEMBLY = {
    r"mov.u32 \$0, %lanemask_lt": ("i32", "@host.lanemask_lt", ""),
    "cvt.f32.f16": ("float", "@host.cvt.f32.f16", "i16"),
    "cvt.rn.f16.f32": ("i16", "@host.cvt.rn.f16.f32", "float"),
}
_PRELUDE = """
declare i64 @host.collective(i32, i32, i64, i32)
declare i32 @llvm.cttz.i32(i32, i1)
declare i64 @llvm.cttz.i64(i64, i1)
define void @host.membar.gl() { ret void }
define void @host.membar.cta() { ret void }
define void @host.barrier0() { call i64 @host.collective(i32 0, i32 0, i64 0, i32 0)  ret void }
define void @host.bar.warp.sync(i32 %m) { call i64 @host.collective(i32 4, i32 %m, i64 0, i32 0)
  ret void }
define i32 @host.lanemask_lt() {
  %l = call i32 @host.read.ptx.sreg.laneid()  %b = shl i32 1, %l  %r = sub i32 %b, 1  ret i32 %r }
define {i32, i1} @host.shfl.sync.i32(i32 %m, i32 %mode, i32 %v, i32 %at, i32 %clamp) {
  %k = add i32 %mode, 8  %w = zext i32 %v to i64
  %r = call i64 @host.collective(i32 %k, i32 %m, i64 %w, i32 %at)  %t = trunc i64 %r to i32
  %s = insertvalue {i32, i1} zeroinitializer, i32 %t, 0  ret {i32, i1} %s }
define {i32, i1} @host.vote.sync(i32 %m, i32 %mode, i1 %p) {
  %k = add i32 %mode, 12  %w = zext i1 %p to i64
  %r = call i64 @host.collective(i32 %k, i32 %m, i64 %w, i32 0)
  %t = trunc i64 %r to i32  %b = trunc i64 %r to i1
  %s = insertvalue {i32, i1} undef, i32 %t, 0  %u = insertvalue {i32, i1} %s, i1 %b, 1
  ret {i32, i1} %u }
define i32 @host.match.any.sync.i64(i32 %m, i64 %v) {
  %r = call i64 @host.collective(i32 5, i32 %m, i64 %v, i32 0)
  %t = trunc i64 %r to i32
  ret i32 %t }
define i32 @host.match.any.sync.i32(i32 %m, i32 %v) {
  %w = zext i32 %v to i64  %r = call i32 @host.match.any.sync.i64(i32 %m, i64 %w)  ret i32 %r }
define float @host.cvt.f32.f16(i16 %h) {
  %w = zext i16 %h to i64  %r = call i64 @host.collective(i32 6, i32 0, i64 %w, i32 0)
  %t = trunc i64 %r to i32  %f = bitcast i32 %t to float  ret float %f }
define i16 @host.cvt.rn.f16.f32(float %f) {
  %b = bitcast float %f to i32  %w = zext i32 %b to i64
  %r = call i64 @host.collective(i32 7, i32 0, i64 %w, i32 0)  %t = trunc i64 %r to i16
  ret i16 %t }
define i32 @__nv_ffsll(i64 %x) {
  %z = call i64 @llvm.cttz.i64(i64 %x, i1 0)  %t = trunc i64 %z to i32  %p = add i32 %t, 1
  %none = icmp eq i64 %x, 0  %r = select i1 %none, i32 0, i32 %p  ret i32 %r }
define i32 @__nv_ffs(i32 %x) { %w = zext i32 %x to i64
  %r = call i32 @__nv_ffsll(i64 %w)
  ret i32 %r }
"""
for _k, _name in enumerate(_REGISTERS):
    _PRELUDE += f"""define i32 @host.read.ptx.sreg.{_name}() {{
  %r = load volatile i32, ptr inttoptr (i64 {ctypes.addressof(_registers) + 4 * _k} to ptr)
  ret i32 %r }}
"""
for _k, _name in enumerate(("popc", "and", "or"), 1):
    _PRELUDE += f"""define i32 @host.barrier0.{_name}(i32 %p) {{ %w = zext i32 %p to i64
  %r = call i64 @host.collective(i32 {_k}, i32 0, i64 %w, i32 0)
  %t = trunc i64 %r to i32
  ret i32 %t }}
"""
for _type, _bits, _letter in (("float", "f32", "f"), ("double", "f64", "d")):
    _finite = "finitef" if _letter == "f" else "isfinited"
    _PRELUDE += f"""
define {_type} @host.atomic.load.add.{_bits}.p0{_bits}(ptr %p, {_type} %v) {{
  %r = atomicrmw fadd ptr %p, {_type} %v monotonic  ret {_type} %r }}
define {_type} @__nv_{_letter}mul_rn({_type} %a, {_type} %b) {{ %r = fmul {_type} %a, %b
  ret {_type} %r }}
define i32 @__nv_isnan{_letter}({_type} %x) {{ %c = fcmp uno {_type} %x, %x
  %r = zext i1 %c to i32
  ret i32 %r }}
define i32 @__nv_{_finite}({_type} %x) {{
  %d = fsub {_type} %x, %x  %c = fcmp ord {_type} %d, %d  %r = zext i1 %c to i32  ret i32 %r }}
define i32 @__nv_isinf{_letter}({_type} %x) {{ %n = call i32 @__nv_isnan{_letter}({_type} %x)
  %f = call i32 @__nv_{_finite}({_type} %x)  %o = or i32 %n, %f  %r = xor i32 %o, 1  ret i32 %r }}
"""


class Native:
    def __init__(self, simulator):
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.simulator = s = simulator
        self.operations = {
            0: lambda mask, value, at: s.syncthreads(),
            1: lambda mask, value, at: s.syncthreads_count(value),
            2: lambda mask, value, at: s.syncthreads_and(value),
            3: lambda mask, value, at: s.syncthreads_or(value),
            4: lambda mask, value, at: s.syncwarp(mask),
            5: lambda mask, value, at: s.match_any_sync(mask, value),
            6: lambda mask, value, at: np.uint16(value).view("f2").astype("f4").view("u4"),
            7: lambda mask, value, at: np.uint32(value).view("f4").astype("f2").view("u2"),
            8: s.shfl_sync,
            9: s.shfl_up_sync,
            10: s.shfl_down_sync,
            11: s.shfl_xor_sync,
            12: lambda mask, value, at: s.all_sync(mask, value),
            13: lambda mask, value, at: s.any_sync(mask, value),
            15: lambda mask, value, at: s.ballot_sync(mask, value),
        }
        i32, i64 = ctypes.c_int32, ctypes.c_int64
        self.callback = ctypes.PYFUNCTYPE(i64, i32, i32, i64, i32)(self._collective)
        llvm.add_symbol("host.collective", ctypes.cast(self.callback, ctypes.c_void_p).value)

    def _load_registers(self):
        s = self.simulator
        _registers[:] = (*s.threadIdx, *s.blockDim, *s.blockIdx, *s.gridDim, s.laneid, s.warpsize)

    def _collective(self, operation, mask, value, at):
        result = self.operations[operation](mask, value, at)
        self._load_registers()  # other threads have run since
        return int(result or 0)

    def thread(self, kernel, signature, packed):
        """What one GPU thread runs, given the parameters as they are packed for the driver."""
        engine, entry, kinds = _compiled(kernel, signature)
        values = [kind.from_buffer_copy(packed, SLOT * k) for k, kind in enumerate(kinds)]
        function = ctypes.PYFUNCTYPE(None, *kinds)(engine.get_function_address(entry))

        def run():
            self._load_registers()
            function(*values)

        return run


def _for_host(text):
    text = re.sub(r"^(target |!nvvm|!\d+ = .*@).*$", "", nvvm.llvm_replace(text), flags=re.M)
    text = text.replace("llvm.nvvm.", "host.")
    for instruction, (result, name, takes) in _ASSEMBLY.items():
        text, found = re.subn(rf'asm\s+(sideeffect )?"{instruction}[^"]*", "[^"]*"', name, text)
        text += f"\ndeclare {result} {name}({takes})" * bool(found)
    return re.sub(r"^(@\S+ = )(addrspace\(3\))", r"\1internal \2", text, flags=re.M)


@functools.cache
def _compiled(kernel, signature):
    ptx, _, modules = code_of(kernel, signature)
    entry, module = re.search(r"\.entry (\w+)", ptx)[1], llvm.parse_assembly(_PRELUDE)
    for text in dict.fromkeys(modules):
        module.link_in(llvm.parse_assembly(_for_host(text)))
    for function in module.functions:
        name = function.name
        if function.is_declaration and not name.startswith(("llvm.", "host.collective")):
            # Any other name would crash the process, so it has to be one of libdevice's.
            address = ctypes.cast(getattr(_libm, name.removeprefix("__nv_")), ctypes.c_void_p)
            llvm.add_symbol(name, address.value)
    kinds = [_KINDS.get(str(x.type), ctypes.c_int64) for x in module.get_function(entry).arguments]
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine, entry, kinds
