"""A server sees a new image size with every request. Whatever a host or Tenon keeps for a size must stay bounded."""

import ctypes
import gc
import itertools
import random
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from onnx.helper import make_node
from torch import nn

import tenon
import tenon.jax
import tenon.torch
from onnx_models import make_model, tenon_only_session
from torch_support import detach, without_inductor

CHANNELS = 16


def ones(*shape):
    return np.ones(shape, np.float32)


def weight(rank):
    return ones(CHANNELS, CHANNELS, *[3] * rank)


def layers(rank):
    conv, transposed = {2: (nn.Conv2d, nn.ConvTranspose2d), 3: (nn.Conv3d, nn.ConvTranspose3d)}[rank]
    return nn.Sequential(conv(CHANNELS, CHANNELS, 3, padding=1), nn.ReLU(), transposed(CHANNELS, CHANNELS, 3))


def numpy_host(rank):
    w = weight(rank)
    yield lambda x: tenon.conv_transpose(tenon.conv(x, w, padding=1), w)


def torch_host(rank):
    model = layers(rank)
    tenon.torch.enable()
    yield lambda x: model(torch.from_numpy(x)).sum().backward()
    detach()


def compiled_torch_host(rank):
    model = torch.compile(layers(rank), backend="tenon", dynamic=True)
    with without_inductor(), torch.no_grad():
        yield lambda x: model(torch.from_numpy(x))
    torch.compiler.reset()
    detach()


def onnx_host(rank):
    nodes = [
        make_node("Conv", ["x", "w"], ["c"], pads=[1] * 2 * rank),
        make_node("Relu", ["c"], ["r"]),
        make_node("ConvTranspose", ["r", "w"], ["y"]),
    ]
    session = tenon_only_session(make_model(nodes, {"x": ones(*[1] * (rank + 2))}, {"w": weight(rank)}, ["y"]))
    yield lambda x: session.run(None, {"x": x})


def jax_host(rank):
    def call(x):
        jax.jit(lambda x, w: tenon.jax.conv_transpose(tenon.jax.conv(x, w, padding=1), w))(
            x, weight(rank)
        ).block_until_ready()
        jax.clear_caches()  # JAX itself keeps a program for each size.

    yield call


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize(
    ("host", "count"),
    [(numpy_host, 300), (torch_host, 210), (compiled_torch_host, 210), (onnx_host, 300), (jax_host, 18)],
)
def test_new_sizes_leave_memory_flat(host, count, rank):
    sides = range(16, 48) if rank == 2 else range(5, 15)
    sizes = random.Random(0).sample(list(itertools.product(sides, repeat=rank)), count)
    warm = [tuple(sides[-1] + axis for axis in range(rank)), *sizes[: count // 3]]  # The largest sets the arenas.
    for call in host(rank):
        for size in warm:
            call(ones(1, CHANNELS, *size))
        tenon.reset_stats()
        before = resident_bytes()
        for size in sizes[count // 3 :]:
            call(ones(1, CHANNELS, *size))
        growth, calls = resident_bytes() - before, sum(tenon.stats().values())
    assert calls >= count * 2 // 3
    assert growth < 2 << 20
