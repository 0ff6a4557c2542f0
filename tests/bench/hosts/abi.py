"""Tenon through its C interface, with constant weights, the library's own threads and outputs allocated."""

import ctypes as c
import os
from pathlib import Path

import numpy as np

from bench import cases, data
from bench.hosts import BUILD, LEAKY_SLOPE, THREADS
from bench.hosts.dlpack import DLTensor, array_of, borrow

CONSTANT = 1
INTS, FLOATS, STRING = 1, 2, 3


class Arg(c.Structure):
    _fields_ = (("tensor", c.POINTER(DLTensor)), ("format", c.c_uint32), ("flags", c.c_uint32), ("channels", c.c_int64))


class Attr(c.Structure):
    _fields_ = (("name", c.c_char_p), ("type", c.c_uint32), ("count", c.c_uint32), ("values", c.c_void_p))


class Call(c.Structure):
    _fields_ = (
        ("size", c.c_size_t),
        ("inputs", c.POINTER(Arg)),
        ("input_count", c.c_size_t),
        ("outputs", c.POINTER(Arg)),
        ("output_count", c.c_size_t),
        ("attrs", c.POINTER(Attr)),
        ("attr_count", c.c_size_t),
    )


class Context(c.Structure):
    _fields_ = (
        ("size", c.c_size_t),
        ("message", c.c_char_p),
        ("message_bytes", c.c_size_t),
        ("parallel_for", c.c_void_p),
        ("pool", c.c_void_p),
        ("concurrency", c.c_int64),
    )


library = c.CDLL(Path(os.environ.get("BENCH_LIBRARIES", BUILD / "lib")) / "libtenon.so")
library.tenon_registry_create.restype = c.POINTER(c.c_char)
library.tenon_cache_bytes.restype = c.c_size_t
registry = library.tenon_registry_create()
if library.tenon_registry_open(registry, None, None):
    raise ImportError("libtenon_cpu.so does not load")


def _attr(name, value):
    if isinstance(value, str):
        kind, values = STRING, array_of(c.c_char, value.encode())
    elif isinstance(value, float):
        kind, values = FLOATS, array_of(c.c_double, [value])
    else:
        kind, values = INTS, array_of(c.c_int64, np.ravel(value))
    return Attr(name.encode(), kind, len(values), c.cast(values, c.c_void_p))


def _simulate(call, context, workers):
    """The time that a call would take on that many cores, and the part of them that it would keep busy."""
    native = c.CDLL(BUILD / "lib/libbench_native.so")
    context.parallel_for, context.concurrency = c.cast(native.simulation_parallel_for, c.c_void_p), workers
    results, work, span = [], c.c_double(), c.c_double()
    for _ in range(3):  # The first touches a larger workspace.
        native.simulation_begin()
        call()
        native.simulation_end(c.byref(work), c.byref(span))
        results.append({"simulated_ms": span.value * 1e3, "efficiency": work.value / span.value / workers})
    return min(results, key=lambda result: result["simulated_ms"])


def _operator(name, inputs, outputs, *, constants=(), threads=THREADS, simulated_workers=0, **attrs):
    """`constants` are the positions of the inputs that never change."""
    lists = (
        array_of(Arg, [Arg(borrow(array), 0, CONSTANT * (i in constants)) for i, array in enumerate(inputs)]),
        array_of(Arg, [Arg(borrow(array)) for array in outputs]),
        array_of(Attr, [_attr(*item) for item in attrs.items()]),
    )
    request = Call(c.sizeof(Call), *(field for items in lists for field in (items, len(items))))
    message = c.create_string_buffer(512)
    context = Context(c.sizeof(Context), c.cast(message, c.c_char_p), len(message), concurrency=threads)
    arguments = (registry, name.encode(), c.byref(request), c.byref(context), 0)

    def call():
        if library.tenon_run(*arguments):
            raise RuntimeError(message.value.decode())
        return outputs

    call.facts = lambda: {"packed_mb": library.tenon_cache_bytes(registry) / 2**20} if constants else {}
    if simulated_workers:
        call.facts = lambda: _simulate(call, context, simulated_workers)
    yield call


def _output(case, shape, dtype=None):
    return data.empty(shape, dtype or data.DTYPES[case.dtype], case.layout)


def _quantized(case, x, weight, bias):
    """u8 data with a zero point, and i8 weights with a scale for each channel."""
    scale = np.abs(weight).max() / 127
    x_u8, weight_i8 = data.empty(x.shape, np.uint8, case.layout), data.empty(weight.shape, np.int8)
    x_u8[...], weight_i8[...] = np.rint(x * 127) + 128, np.rint(weight / scale)
    inputs = {"x": x_u8, "weight": weight_i8, "bias": bias, "residual": None, "weight_scale": np.full_like(bias, scale)}
    return inputs, {"x_scale": 1 / 127, "x_zero_point": 128}


def conv(case, inputs, *, int8=False, **options):
    name, options = "conv" if case.op == "conv" else "conv_transpose", options | cases.geometry(case)
    if "dy" in inputs:
        gradients = [_output(case, case["x"]), *(np.empty_like(inputs[name]) for name in ("weight", "bias"))]
        return _operator(f"{name}_backward", [inputs[name] for name in ("dy", "x", "weight")], gradients, **options)
    if int8:
        inputs, scales = _quantized(case, **inputs)
        options |= scales
    if "fused" in case.spec:
        options |= {"activation": "leaky_relu", "alpha": LEAKY_SLOPE}
        options |= {"input_activation": "leaky_relu", "input_alpha": LEAKY_SLOPE}
    return _operator(name, inputs.values(), [_output(case, cases.y_shape(case))], constants=[1], **options)


deconv = conv


def lstm(case, inputs, **options):
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "peephole")
    arrays = [inputs["x"], inputs["h0"], inputs["c0"], None, None]
    arrays += [cell.get(name) for cell in inputs["cells"] for name in names]
    y_shape = (case["steps"], case["batch"], case["directions"] * case["output"])
    outputs = [_output(case, shape) for shape in (y_shape, inputs["h0"].shape, inputs["c0"].shape)]
    constants = [i for i in range(5, len(arrays)) if arrays[i] is not None]
    direction = "bidirectional" if case["directions"] == 2 else "forward"
    return _operator("lstm", arrays, outputs, constants=constants, direction=direction, **options)


def unpool(case, inputs):
    return _operator("max_unpool", inputs.values(), [_output(case, case["full"])], output_size=case["full"])


def unpool_backward(case, inputs):
    return _operator("max_unpool_backward", inputs.values(), [_output(case, case["x"])])


def pool(case, inputs):
    outputs = [_output(case, case["x"]), _output(case, case["x"], np.int64)]
    return _operator("max_pool", inputs.values(), outputs, kernel=case["kernel"], stride=case["stride"])


def pool_backward(case, inputs):
    return _operator("max_pool_backward", inputs.values(), [_output(case, case["full"])], input_size=case["full"])


def avg_unpool(case, inputs):
    window = {"kernel": case["kernel"], "stride": case["stride"], "output_size": case["full"]}
    return _operator("avg_unpool", inputs.values(), [_output(case, case["full"])], **window)


def convert(case, inputs):
    return _operator("convert", [inputs["x"]], [inputs["y"]])
