"""What a session takes of the machine: threads and packed weights."""

import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import tenon
from onnx_models import floats, make_model, one_node, session_options, tenon_session

MEGABYTE = 1 << 20

# A census misses threads that are late, so on a busy machine it may take a few.
COUNT_WORKERS = """
import os, sys, time
import numpy as np
from onnx_models import one_node, session_options, tenon_session

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
options = session_options()
options.intra_op_num_threads = int(sys.argv[1])
model, feeds = one_node("MaxPool", {"x": np.zeros((8, 32, 64, 64), np.float32)}, "yi", kernel_shape=[2, 2])
session = tenon_session(model, options)
for line in sys.stdin:
    session.run(None, feeds)
    time.sleep(0.05)
"""


@pytest.mark.parametrize("threads", [1, 3])
def test_workers_follow_the_sessions_pool_and_not_the_cpus(threads):
    command = [sys.executable, "-c", COUNT_WORKERS, str(threads)]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(
        command, cwd=Path(__file__).parent, env=os.environ | {"TENON_VERBOSE": "1"}, **pipes
    ) as child:
        counts = []
        while len(counts) < 200 and counts[-3:] != [threads] * 3:
            print(file=child.stdin)
            line = next(line for line in child.stderr if "worker" in line)
            counts.append(int(re.search(r"workers=(\d+)", line)[1]))
        child.stdin.close()
    assert max(counts) == counts[-1] == threads


@pytest.fixture
def cached():
    """The bytes of plans made since the test began."""
    gc.collect()
    before = tenon.cache_bytes()
    return lambda: tenon.cache_bytes() - before


def layer(op, x, weight, **attributes):
    """A ConvTranspose alone is a kernel, and a Conv a region."""
    nodes = [onnx.helper.make_node(op, ["x", "w"], ["y"], **attributes)]
    return make_model(nodes, {"x": x}, {"w": weight}, ["y"])


@pytest.mark.parametrize("op", ["ConvTranspose", "Conv"])
def test_packs_are_counted_bounded_and_freed(cached, op):
    rng = np.random.default_rng(0)
    x, weight = floats(rng, 1, 128, 12, 12, 12), floats(rng, 128, 64, 4, 4, 4)
    if op == "Conv":
        weight = weight.swapaxes(0, 1).copy()
    session = tenon_session(layer(op, x, weight, strides=[2] * 3, pads=[1] * 6))
    for depth, height, width in rng.integers(2, 13, (80, 3)):
        session.run(None, {"x": x[..., :depth, :height, :width].copy()})
        assert weight.nbytes <= cached() <= weight.nbytes + 17 * MEGABYTE
    del session
    assert cached() == 0


@pytest.mark.parametrize("op", ["ConvTranspose", "Conv"])
def test_sessions_that_share_a_weight_share_its_pack(cached, op):
    rng = np.random.default_rng(0)
    x, weight = floats(rng, 1, 128, 16, 16), floats(rng, 128, 128, 4, 4)
    model, shared = layer(op, x, weight, strides=[2, 2]), ort.OrtValue.ortvalue_from_numpy(weight)
    sessions, sizes = [], []
    for _ in range(4):
        options = session_options()
        options.add_initializer("w", shared)
        sessions.append(tenon_session(model, options))
        sessions[-1].run(None, {"x": x})
        sizes.append(cached())
    assert sizes == [sizes[0]] * 4
    assert sizes[0] >= 2 * weight.nbytes
    del sessions[1:]
    assert cached() == sizes[0]
    sessions.clear()
    assert cached() == 0


def test_disable_frees_the_packs_of_fed_weights(cached):
    rng = np.random.default_rng(0)
    inputs = {"x": floats(rng, 2, 64, 24, 24), "w": floats(rng, 64, 64, 4, 4)}
    model, feeds = one_node("ConvTranspose", inputs, strides=[2, 2])
    tenon_session(model).run(None, feeds)
    assert cached() > 0
    tenon.onnxruntime.disable()
    assert cached() <= 0
