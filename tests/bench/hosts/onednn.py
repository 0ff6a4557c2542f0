"""oneDNN called directly, with its primitives built, weights packed and outputs allocated beforehand."""

import ctypes as c

import numpy as np

from bench import cases, data
from bench.hosts import BUILD, HELD_TO_AVX2
from bench.hosts.dlpack import array_of, borrow

library = c.CDLL(BUILD / "lib/libbench_native.so")
library.chain_create.restype = c.POINTER(c.c_char)
library.chain_add_conv.restype = c.c_bool

CHANNELS_LAST, CHANNELS_FIRST, BLOCKED_16, BLOCKED_8 = range(4)


def _call(chain, *outputs):
    def call():
        library.chain_run(chain)
        return outputs

    return call


def conv(case, inputs):
    """Tries each layout that oneDNN has kernels for, with the reorders from and to the caller's."""
    y, transposed = data.empty(cases.y_shape(case), np.float32, case.layout), case.op == "deconv"
    weight = inputs["weight"].reshape(case["groups"], -1, *inputs["weight"].shape[1:])
    weight = weight.swapaxes(1, 2) if transposed else weight
    weight = weight if case["groups"] > 1 else weight[0]
    pad_end = np.subtract(case["padding"], case.spec.get("output_padding", 0))
    rows = (case["stride"], np.subtract(case["dilation"], 1), case["padding"], pad_end)
    geometry = array_of(c.c_int64 * 12, [tuple(row) for row in rows])
    tensors = [borrow(array) for array in (inputs["x"], weight, inputs["bias"], y)]
    layouts = [CHANNELS_LAST, BLOCKED_8 if HELD_TO_AVX2 else BLOCKED_16]
    for layout in layouts + [CHANNELS_FIRST] * (case.layout == "cf"):
        chain = library.chain_create()
        if library.chain_add_conv(chain, *tensors, geometry, layout, transposed):
            yield _call(chain, y)


deconv = conv


def lstm(case, inputs):
    directions, hidden, x = case["directions"], case["hidden"], inputs["x"]
    h_n, c_n = (data.empty(inputs[name].shape, np.float32) for name in ("h0", "c0"))
    chain = library.chain_create()
    for layer in range(case["layers"]):
        own = slice(layer * directions, (layer + 1) * directions)
        cell = {name: np.stack([cell[name] for cell in inputs["cells"][own]]) for name in inputs["cells"][0]}
        weights = [
            np.moveaxis(cell[name].reshape(1, directions, 4, hidden, -1), -1, 2) for name in ("weight_ih", "weight_hh")
        ]
        weights.append(cell["weight_hr"][None].swapaxes(2, 3) if case["projection"] else None)
        bias = (cell["bias_ih"] + cell["bias_hh"]).reshape(1, directions, 4, hidden)
        y = data.empty((*x.shape[:2], directions * case["output"]), np.float32)
        states = [
            state[own].reshape(1, directions, case["batch"], -1) for state in (inputs["h0"], inputs["c0"], h_n, c_n)
        ]
        library.chain_add_lstm(chain, *map(borrow, (x, *states[:2], *weights, bias, y, *states[2:])))
        x = y
    yield _call(chain, x, h_n, c_n)


def convert(case, inputs):
    if inputs["x"].itemsize == 8:
        return
    chain = library.chain_create()
    library.chain_add_reorder(chain, borrow(inputs["x"]), borrow(inputs["y"]))
    yield _call(chain, inputs["y"])
