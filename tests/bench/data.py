"""A case's inputs, the same in every process, and the digest by which results are compared."""

import math

import ml_dtypes
import numpy as np

from bench import cases, models

DTYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16, "f64": np.float64}
FILLS = {"masked": -1e9, "silent": 0}

# Tensors repeat this, which costs less than drawing them and leaves no large freed block in malloc's history.
_NOISE = np.empty(1_000_003, np.float32)
np.random.default_rng(0).random(dtype=np.float32, out=_NOISE)
_NOISE -= 0.5
_NOISE *= 2
_PIECE = 16384


def physical(array, layout):
    """The view whose axes are in memory's order."""
    return np.moveaxis(array, 1, -1) if layout == "cl" and array.ndim > 2 else array


def logical(array, layout):
    return np.moveaxis(array, -1, 1) if layout == "cl" and array.ndim > 2 else array


def empty(shape, dtype, layout="cf"):
    """Aligned to a cache line, as a framework's tensors are."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.empty(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    order = (shape[0], *shape[2:], shape[1]) if layout == "cl" and len(shape) > 2 else shape
    return logical(block[start : start + size].view(dtype).reshape(order), layout)


def noise(shape, dtype=np.float32, layout="cf", *, seed=0, scale=1.0):
    """Uniform within `scale` of zero."""
    array = empty(shape, dtype, layout)
    flat = physical(array, layout).reshape(-1)
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        source = (start + seed * 77_773) % (_NOISE.size - _PIECE)
        piece[:] = _NOISE[source : source + piece.size] * np.float32(scale)
    return array


def conv(case):
    """A case's `half` names what fills the second half of x; `fused` adds a residual, and `backward` a gradient."""
    dtype, scale = DTYPES[case.dtype], (case["x"][1] / case["groups"]) ** -0.5
    inputs = {
        "x": noise(case["x"], dtype, case.layout),
        "weight": noise(cases.weight_shape(case), dtype, seed=1, scale=scale),
        "bias": noise([case["out_channels"]], dtype, seed=2),
    }
    if half := case.spec.get("half"):
        inputs["x"][:, :, case["x"][2] // 2 :] = FILLS[half]
    for option, name in (("fused", "residual"), ("backward", "dy")):
        if option in case.spec:
            inputs[name] = noise(cases.y_shape(case), dtype, case.layout, seed=3)
    return inputs


deconv = conv


def lstm(case):
    """`cells` has the weights of each layer and direction."""
    count, batch, scale = case["layers"] * case["directions"], case["batch"], case["hidden"] ** -0.5
    shapes = [cases.lstm_weight_shapes(case, cell // case["directions"]).items() for cell in range(count)]
    return {
        "x": noise((case["steps"], batch, case["input"])),
        "h0": noise((count, batch, case["output"]), seed=1),
        "c0": noise((count, batch, case["hidden"]), seed=2),
        "cells": [
            {name: noise(shape, seed=3 + 5 * cell + i, scale=scale) for i, (name, shape) in enumerate(shapes[cell])}
            for cell in range(count)
        ],
    }


def _pooled_planes(case, count):
    """Max-pools that many planes of noise, and returns the maxima and their indices."""
    sizes, axes = case["full"][2:], tuple(range(1, len(case["kernel"]) + 1))
    planes = noise([count, *sizes])
    windows = np.lib.stride_tricks.sliding_window_view(planes, case["kernel"], axes)
    windows = windows[:, *(slice(None, None, stride) for stride in case["stride"])]
    taps = np.unravel_index(windows.reshape(count, *case["x"][2:], -1).argmax(-1), case["kernel"])
    cells = [i * stride + tap for i, stride, tap in zip(np.indices(case["x"][2:]), case["stride"], taps, strict=True)]
    indices = np.ravel_multi_index(cells, sizes)
    return np.take_along_axis(planes.reshape(count, -1), indices.reshape(count, -1), 1).reshape(indices.shape), indices


def unpool(case):
    """Pools a million taps, or seven planes if that is more, and repeats them."""
    batch, channels = case["x"][:2]
    count = min(batch * channels, max(7, _NOISE.size // math.prod(case["x"][2:] + case["kernel"])))
    maxima, places = _pooled_planes(case, count)
    x, indices = empty(case["x"], DTYPES[case.dtype], case.layout), empty(case["x"], np.int64, case.layout)
    planes = np.arange(batch * channels).reshape(batch, channels) % count
    x[...], indices[...] = maxima[planes], places[planes]
    return {"x": x, "indices": indices}


def pool(case):
    """A case's `nans` is the part of the cells that are NaN."""
    x = noise(case["full"], DTYPES[case.dtype], case.layout)
    if "nans" in case.spec:
        x[np.abs(noise(x.shape, layout=case.layout, seed=1)) < case["nans"]] = np.nan
    return {"x": x}


def avg_unpool(case):
    return {"x": noise(case["x"], DTYPES[case.dtype], case.layout)}


def unpool_backward(case):
    return {"dy": pool(case)["x"], "indices": unpool(case)["indices"]}


def pool_backward(case):
    return dict(zip(("dy", "indices"), unpool(case).values(), strict=True))


def convert(case):
    dtype, source = DTYPES[case.dtype], "cf" if case.layout == "cl" else "cl"
    return {"x": noise(case["x"], dtype, source), "y": empty(case["x"], dtype, case.layout)}


def model(case):
    return {}


def flax_unet(case):
    return {"x": noise(case["x"])}


def error_of(case, y):
    """The fact of a whole model's error against f64, as a part of the largest output."""
    if case.op != "model" or case.spec or (exact := models.exact_output(case.name)) is None:
        return {}
    return {"rounding": float(np.abs(y - exact).max() / np.abs(exact).max())}


def digest(array, layout, nans=False):
    """The shape, and a random projection of each run of cells, so that every cell counts and little is sent.
    Where `nans` are expected, each counts as a value that noise does not have."""
    flat = np.ascontiguousarray(physical(array, layout)).reshape(-1)
    run = min(4096, max(1, flat.size // 256))
    step = _PIECE // run * run
    parts = []
    for start in range(0, flat.size, step):
        piece = flat[start : start + step].astype(np.float32)
        piece = np.nan_to_num(piece, nan=3) if nans else piece
        whole = piece.size // run * run
        parts += [piece[:whole].reshape(-1, run) @ _NOISE[:run], [piece[whole:] @ _NOISE[: piece.size - whole]]]
    return array.shape, np.concatenate(parts)
