"""The manual's examples on the pretrained Piper voice."""

import importlib
import math
import wave
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import tenon
from onnx_models import calls


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples")
    return importlib.import_module


def test_each_layer_matches(example, capsys):
    before = calls("conv_transpose")
    example("piper_layers").main()
    rows = [row.split() for row in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == [f"/dec/ups.{n}/ConvTranspose" for n in range(3)]
    assert all(float(row[-5]) <= 1e-5 for row in rows)
    assert calls("conv_transpose") >= before + 3


def test_it_speaks(example, tmp_path):
    tenon.reset_stats()
    example("piper_speak").main(str(tmp_path / "speech.wav"))
    assert list(tenon.stats()) == ["graph"]
    with wave.open(str(tmp_path / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        assert 2 < len(samples) / file.getframerate() < 10
    assert samples.std() > 300


def along_time(x, w, b, length, pairs):
    """Sums the products of each tap. Its pair is the cells that it reads, and those that it writes."""
    y = np.zeros((w.shape[0], length))
    for tap, (read, written) in enumerate(pairs):
        y[:, written] += w[..., tap] @ x[:, read] if w.shape[1] == len(x) else w[..., tap] * x[:, read]
    return y + (0 if b is None else b[:, None])


class Conv(OpRun):
    """Dense or depthwise, at stride 1. ONNX's own reference is too slow for a voice."""

    def _run(self, x, w, b=None, *, dilations, pads, **_):
        x, (step,) = np.pad(x[0], [(0, 0), pads]), dilations
        length = x.shape[1] - step * (w.shape[2] - 1)
        pairs = [(slice(tap * step, tap * step + length), slice(None)) for tap in range(w.shape[2])]
        return (along_time(x, w, b, length, pairs)[None],)


class ConvTranspose(OpRun):
    def _run(self, x, w, b=None, *, strides, pads, **_):
        span = (x.shape[2] - 1) * strides[0] + 1
        pairs = [(slice(None), slice(tap, tap + span, strides[0])) for tap in range(w.shape[2])]
        y = along_time(x[0], w.swapaxes(0, 1), b, span + w.shape[2] - 1, pairs)
        return (y[None, :, pads[0] : y.shape[1] - pads[1]],)


class Erf(OpRun):
    """ONNX's own gives f32."""

    def _run(self, x):
        return (np.vectorize(math.erf)(x),)


def in_f64(path, feeds):
    model = onnx.load(path)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in [*model.graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(float), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == onnx.TensorProto.FLOAT:
            attribute.i = onnx.TensorProto.DOUBLE
    evaluator = ReferenceEvaluator(model, new_ops=[Conv, ConvTranspose, Erf])
    return evaluator.run(None, feeds | {"scales": feeds["scales"].astype(float)})[0]


def test_audio_without_noise_is_as_exact_as_the_stock_providers(example):
    """The voice's flow magnifies rounding errors some hundred times, so both are measured against f64."""
    piper = example("piper_speak")
    model, settings = piper.load_voice()
    feeds = piper.utterance(settings, noise=0)
    tenon.reset_stats()
    ours, stock = (
        ort.InferenceSession(model, providers=providers).run(None, feeds)[0]
        for providers in (tenon.onnxruntime.providers(), ["CPUExecutionProvider"])
    )
    assert list(tenon.stats()) == ["graph"]
    exact = in_f64(model, feeds)
    stock_error = np.abs(stock - exact).max()
    assert stock_error < 1e-3
    np.testing.assert_allclose(ours, exact, rtol=0, atol=max(1e-4 * np.abs(exact).max(), 4 * stock_error))
