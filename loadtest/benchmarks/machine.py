"""Measures what this processor can do at best: how fast it reads memory, and how fast it multiplies.

Both are bare loops in LLVM's language, which share nothing with our kernels, on all cores at once.
"""

import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from streamsvc_kernels.cpu.target import host_target

_THREADS = len(os.sched_getaffinity(0))
_BYTES_READ = 2**30  # far more than any cache holds
_STREAM_COUNTS = (1, 3, 6)  # how many places a thread reads from in turn. The best number varies.
_PREFETCH_LINES = 4
_CHAINS = 12  # independent sums: enough to hide an instruction's latency
_ITERATIONS = 20_000_000
_TRIES = 5

_LOOP = """
{declarations}
define void @run(i64 %address, i64 %count) {{
entry:
  %base = inttoptr i64 %address to ptr
  {before}
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  {body}
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %loop, label %exit
exit:
  {after}
  ret void
}}"""


class MachineLimits(NamedTuple):
    bytes_per_second: float
    flops: float  # with the instruction that suits bfloat16 weights best

    def seconds(self, bytes_read: float, operations: float) -> float:
        """The least that a step can take, if reading and multiplying overlap perfectly."""
        return max(bytes_read / self.bytes_per_second, operations / self.flops)


def measure_limits() -> MachineLimits:
    memory = np.ones(_BYTES_READ + 64, np.uint8)
    aligned = memory.ctypes.data + -memory.ctypes.data % 64
    return MachineLimits(max(_read_rate(aligned, streams) for streams in _STREAM_COUNTS), _multiply_rate())


def _read_rate(address: int, streams: int) -> float:
    """Each iteration loads a cache line from each stream, and prefetches one that is a little further on."""
    share = _BYTES_READ // _THREADS // 64 * 64
    lines = share // streams // 64
    body = [
        f"%line{n} = add i64 %i, {n * lines}\n"
        f"%place{n} = getelementptr [64 x i8], ptr %base, i64 %line{n}\n"
        f"%ahead{n} = getelementptr [64 x i8], ptr %place{n}, i64 {_PREFETCH_LINES}\n"
        f"call void @llvm.prefetch.p0(ptr %ahead{n}, i32 0, i32 2, i32 1)\n"
        f"%data{n} = load volatile <8 x i64>, ptr %place{n}, align 1"
        for n in range(streams)
    ]
    declarations = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
    source = _LOOP.format(declarations=declarations, before="", body="\n".join(body), after="")
    return (
        _THREADS
        * streams
        * lines
        * 64
        / _best_seconds(source, lambda thread: address + thread * share, lines)
    )


def _multiply_rate() -> float:
    target = host_target()
    floats = f"<{target.lanes} x float>"
    if target.multiplies_bfloat16:
        factor, products = "<32 x bfloat>", 32
        function = "@llvm.x86.avx512bf16.dpbf16ps.512"
        parameters = f"{floats}, {factor}, {factor}"
        arguments = f"{floats} SUM, {factor} %x, {factor} %x"
    else:
        factor, products = floats, target.lanes
        function = f"@llvm.fmuladd.v{target.lanes}f32"
        parameters = f"{floats}, {floats}, {floats}"
        arguments = f"{floats} %x, {floats} %x, {floats} SUM"
    chains = range(_CHAINS)
    loads = [f"%x = load volatile {factor}, ptr %base, align 1"]
    loads += [f"%first{n} = load volatile {floats}, ptr %base, align 1" for n in chains]
    body = [f"%sum{n} = phi {floats} [%first{n}, %entry], [%new{n}, %loop]" for n in chains]
    body += [f"%new{n} = call {floats} {function}({arguments.replace('SUM', f'%sum{n}')})" for n in chains]
    source = _LOOP.format(
        declarations=f"declare {floats} {function}({parameters})",
        before="\n".join(loads),
        body="\n".join(body),
        after="\n".join(f"store volatile {floats} %new{n}, ptr %base, align 1" for n in chains),
    )
    zeros = np.zeros((_THREADS, 64), np.uint8)
    seconds = _best_seconds(source, lambda thread: zeros[thread].ctypes.data, _ITERATIONS)
    return _THREADS * _ITERATIONS * _CHAINS * 2 * products / seconds


def _best_seconds(source: str, address_for: Callable[[int], int], count: int) -> float:
    """The shortest of several times that all threads take to run a loop, each from its own address."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = host_target()
    machine = llvm.Target.from_default_triple().create_target_machine(target.cpu, target.features, opt=3)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(engine.get_function_address("run"))
    times = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for _ in range(_TRIES):
            start = time.perf_counter()
            list(pool.map(lambda thread: run(address_for(thread), count), range(_THREADS)))
            times.append(time.perf_counter() - start)
    return min(times)
