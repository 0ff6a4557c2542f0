"""The machine's limit: the plain algorithm's multiply-adds at peak, or memset or memcpy of the larger tensor."""

import ctypes as c

from bench import cases, data
from bench.hosts import BUILD, THREADS

library = c.CDLL(BUILD / "lib/libbench_native.so")
library.limit_multiply_add.argtypes = (c.c_int64, c.c_int)
library.limit_fill.argtypes = (c.c_void_p, c.c_void_p, c.c_int64, c.c_int)
library.limit_multiply_add.restype = library.limit_fill.restype = None


def deconv(case, inputs):
    count = cases.multiply_adds(case)
    yield lambda: library.limit_multiply_add(count, THREADS)


def unpool(case, inputs):
    y = data.empty(case["full"], data.DTYPES[case.dtype])
    arguments = (y.ctypes.data, None, y.nbytes, THREADS)
    yield lambda y=y: library.limit_fill(*arguments)


def convert(case, inputs):
    arguments = (inputs["y"].ctypes.data, inputs["x"].ctypes.data, inputs["x"].nbytes, THREADS)
    yield lambda: library.limit_fill(*arguments)


conv = lstm = deconv
pool = pool_backward = unpool_backward = unpool
