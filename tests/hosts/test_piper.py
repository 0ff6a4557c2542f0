"""The manual's examples on the pretrained Piper voice."""

import importlib
import wave
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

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


def test_audio_without_noise_is_the_stock_providers(example):
    piper = example("piper_speak")
    model, settings = piper.load_voice()
    tenon.reset_stats()
    ours, stock = (
        ort.InferenceSession(model, providers=providers).run(None, piper.utterance(settings, noise=0))[0]
        for providers in (tenon.onnxruntime.providers(), ["CPUExecutionProvider"])
    )
    assert list(tenon.stats()) == ["graph"]
    np.testing.assert_allclose(ours, stock, rtol=0, atol=1e-4)
