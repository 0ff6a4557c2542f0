"""The contenders, one module for each framework.

A module has one generator for each operator, `op(case, data, **options)`, which yields a function that makes one call
and returns its outputs. It may yield several set-ups, of which the fastest is timed, or none if it cannot run the case.
A call may have a `facts` attribute: a function that returns more figures, run after the timing.
A plain function may do what is no part of the first call's time, such as loading a model, and then return a generator.
"""

import ctypes
import os
import sys
from pathlib import Path

BUILD = Path(os.environ["BENCH_BUILD"])
THREADS = len(os.sched_getaffinity(0))
HELD_TO_AVX2 = os.environ.get("TENON_MAX_ISA") == "avx2"
LEAKY_SLOPE = 0.1  # of both activations of a fused layer


def hide_avx512():
    """For the libraries that have no switch for it. Call it before they are imported."""
    if HELD_TO_AVX2 and not ctypes.CDLL(BUILD / "lib/libbench_cpuid.so").hide_avx512():
        raise ImportError("this contender cannot be held to AVX2 here: the CPU lacks cpuid_fault")


def declined(use_tenon):
    """The fact that a host ran its own kernels although it had Tenon."""
    return {"declined": True} if use_tenon and not sys.modules["tenon"].stats() else {}
