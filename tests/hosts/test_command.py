"""`tenon run`, `tenon compare` and the report."""

import json
import os
import signal
import subprocess
import sys
import wave

import huggingface_hub
import numpy as np
import onnx
import pytest

from tenon import _command, _compare

TENON = [sys.executable, "-m", "tenon"]
MODEL = """
<ir_version: 10, opset_import: ["": 22]>
g (float[batch, 16, length] x, float[16, 16, 4] w) => (y) {
    [up] z = ConvTranspose<strides = [2]>(x, w)
    [rest] y = Hardmax(z)
}"""
USES = {
    "torch": "import torch.nn.functional as F, torch; F.conv_transpose1d(torch.ones(1, 16, 64), torch.ones(16, 16, 4))",
    "jax": "from jax import lax, numpy as np; lax.conv_transpose(np.ones((1, 64, 16)), np.ones((4, 16, 16)), [2], "
    "'SAME').block_until_ready()",
    "onnxruntime": "import onnxruntime, numpy as np; onnxruntime.InferenceSession('model.onnx', providers="
    "['CPUExecutionProvider']).run(None, {'x': np.ones((1, 16, 64), 'f'), 'w': np.ones((16, 16, 4), 'f')})",
}


@pytest.fixture(autouse=True)
def in_a_folder_with_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")


def tenon_run(*words, **options):
    return subprocess.run([*TENON, "run", *words], capture_output=True, text=True, **options)


def ran(report):
    return report.rpartition("Tenon in process")[2].partition("\n\n")[0]


@pytest.mark.parametrize("host", USES)
def test_run_turns_on_a_host_in_a_child_process_and_imports_no_other(host):
    code = f"{USES[host]}; import sys; print(*{set(USES)} & set(sys.modules))"
    done = tenon_run("--report", "--", "sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", code)
    assert (done.returncode, done.stdout) == (0, f"{host}\n"), done.stderr
    assert "conv_transpose" in ran(done.stderr)


def test_run_with_a_program_that_imports_the_adapter_first_and_then_configures_its_host():
    code = "import tenon.jax, jax; jax.config.update('jax_num_cpu_devices', 3); print(tenon.jax.is_enabled())"
    assert tenon_run(sys.executable, "-c", code).stdout == "True\n"


def test_run_passes_arguments_streams_and_status_through():
    code = "import sys; print(sys.argv[1:], input(), 'tenon' in sys.modules); print('e', file=sys.stderr); sys.exit(7)"
    done = tenon_run("--", sys.executable, "-c", code, "--report", "--", "-h", "$a b", input="in\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, "['--report', '--', '-h', '$a b'] in False\n", "e\n")


@pytest.mark.parametrize("name", ["TERM", "PIPE"])
def test_run_leaves_signals_as_they_are(name):
    assert tenon_run("sh", "-c", f"kill -{name} $$").returncode == -signal.Signals[f"SIG{name}"]


def test_run_keeps_the_environments_own_start_up(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(tmp_path)])
    assert tenon_run(sys.executable, "-c", "", env=os.environ | {"PYTHONPATH": path}).stdout == "own\n" * 2


@pytest.mark.parametrize("host", ["onnxruntime", "jax"])
def test_run_goes_on_without_a_host_that_is_too_old(host, tmp_path):
    (tmp_path / f"{host}.py").write_text("__version__, __version_info__ = '0.4.0', (0, 4, 0)")
    done = tenon_run(sys.executable, "-c", f"import {host}")
    assert done.returncode == 0
    assert f"{host} runs without Tenon" in done.stderr


def test_run_without_a_program():
    assert tenon_run("--").returncode == 2
    done = tenon_run("no-such-program")
    assert done.returncode == 127
    assert "cannot run 'no-such-program'" in done.stderr


def test_pipers_own_command_runs_in_tenon():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, config = (huggingface_hub.hf_hub_download("rhasspy/piper-voices", voice + end) for end in ("", ".json"))
    piper = [sys.executable, "-m", "piper", "-m", model, "-c", config, "--noise-scale", "0", "--noise-w-scale", "0"]
    subprocess.run([*piper, "-f", "stock.wav"], input=b"Hello there.", check=True)
    done = tenon_run("--report", "--", *piper, "-f", "tenon.wav", input="Hello there.")
    assert "conv_transpose" in ran(done.stderr) or "graph" in ran(done.stderr), done.stderr
    with wave.open("stock.wav") as stock, wave.open("tenon.wav") as ours:
        expected, got = (np.frombuffer(each.readframes(each.getnframes()), np.int16) for each in (stock, ours))
    assert expected.size > 10000
    np.testing.assert_allclose(got, expected, atol=8)


def compare(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["tenon", "compare", "--seconds", "0", *words])
    _command.main()


@pytest.mark.parametrize("words", ["--shape x=1x16x200", "--shape batch=1 --shape length=200", "--inputs x.npz"])
def test_compare(words, monkeypatch, capsys):
    np.savez("x.npz", x=np.random.default_rng(0).random((1, 16, 200)))
    compare(monkeypatch, "model.onnx", "--json", *words.split())
    result = json.loads(capsys.readouterr().out)
    assert result["spread"][0] <= result["speedup"] <= result["spread"][1]
    assert result["difference"] == 0
    assert [layer["name"] for layer in result["layers"] if layer["left_because"]] == ["rest"]
    assert len(result["layers"]) == 2


def test_compare_prints_tables(monkeypatch, capsys):
    compare(monkeypatch, "model.onnx", "--shape", "x=1x16x200")
    text = capsys.readouterr().out
    assert all(words in text for words in ("speed-up", "first call", "peak MB", "one rounding", "the host: "))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.onnx", "pass --shape x=<batch>x16x<length>, or --inputs"),
        ("model.onnx --shape 1x16x9", r"NAME=SIZES for an input \(x, w\)"),
        ("model.onnx --shape x=wide", "it must be like"),
        ("model.onnx --shape x=1x3x9", r"fails without Tenon on x \(1, 3, 9\)"),
        ("model.onnx --inputs other.npz", "holds z; save arrays under the inputs' names: x, w"),
        ("model.onnx --inputs model.onnx", "numpy.savez"),
        ("other.npz", "Pass an ONNX model"),
        ("absent.onnx", "is not a file"),
    ],
)
def test_compare_says_what_to_pass(words, message, monkeypatch):
    np.savez("other.npz", z=np.ones(1))
    with pytest.raises(SystemExit, match=message):
        compare(monkeypatch, *words.split())


@pytest.mark.parametrize(
    ("ours", "difference"), [([4, np.nan, 1], 0), ([4, np.nan, 2], 0.25), ([4, 0, 1], np.inf), ([4, np.nan], np.inf)]
)
def test_the_differences(ours, difference):
    x = np.float32([4, np.nan, 1])
    sides = _compare.Side(lambda: x), _compare.Side(lambda: np.float32(ours))
    result = _compare.compare(*sides, nudged=lambda: _compare.nudge(x), outputs=lambda y: [y], layers=list, seconds=0)
    assert result.difference == difference
    assert 2**-24 <= result.own_difference <= 2**-23
    assert json.loads(result.json())["difference"] == (None if difference == np.inf else difference)


def test_the_report_tells_not_attached_from_nothing_to_take():
    code = """
import onnxruntime, tenon
print(tenon.report(), end="@")
tenon.onnxruntime.enable()
print(tenon.report())
"""
    before, after = subprocess.check_output([sys.executable, "-c", code], text=True).split("@")
    assert "ONNX Runtime: not attached" in before
    assert "nothing to take" not in before
    assert "ONNX Runtime: attached" in after
    assert "nothing to take" in after


def test_the_report_keeps_first_calls_out_of_its_means():
    code = """
import numpy as np, tenon
for _ in range(3):
    tenon.conv_transpose(np.ones((4, 64, 32, 32), "f"), np.ones((64, 64, 4, 4), "f"), stride=2)
print(tenon.report())
"""
    row = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[1]
    name, calls, total_ms, first_calls, first_ms, mean_us = row.split()
    assert (name, calls, first_calls) == ("conv_transpose", "3", "1")
    assert float(mean_us) == pytest.approx((float(total_ms) - float(first_ms)) * 1e3 / 2, abs=1)
