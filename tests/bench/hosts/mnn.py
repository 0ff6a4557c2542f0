"""MNN, held to f32. It has Winograd's algorithm, which the other peers lack."""

import os
import tempfile
from pathlib import Path

import numpy as np

from bench import models
from bench.hosts import THREADS, graphs, hide_avx512

hide_avx512()
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # MNN talks much, from C.
import _tools  # noqa: E402  The converter itself: its wrapper reports each use over the network.
import MNN  # noqa: E402


def _convert(source, path):
    _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", str(source), "--MNNModel", str(path)])


def _load(path, x):
    """Returns a call that runs the model on x and gives its output."""
    interpreter = MNN.Interpreter(str(path))
    session = interpreter.createSession({"numThread": THREADS, "precision": "high"})
    own_x, own_y = interpreter.getSessionInput(session), interpreter.getSessionOutput(session)
    given, result = (
        MNN.Tensor(array.shape, MNN.Halide_Type_Float, array, MNN.Tensor_DimensionType_Caffe)
        for array in (x, np.zeros(own_y.getShape(), np.float32))
    )

    def call():
        own_x.copyFrom(given)
        interpreter.runSession(session)
        own_y.copyToHostTensor(result)
        return result.getNumpyData()

    return call


def _prepare(model, feeds, outputs):
    with tempfile.TemporaryDirectory() as name:
        source, path = Path(name, "layer.onnx"), Path(name, "layer.mnn")
        source.write_bytes(model)
        _convert(source, path)
        return _load(path, feeds["x"])


conv = graphs.contender(graphs.conv, _prepare)


def model(case, inputs):
    source, feeds = models.in_onnx(case.name)
    run = _load(models.cached(f"{case.name}.mnn", lambda path: _convert(source, path)), feeds["x"])
    yield lambda: [run()]
