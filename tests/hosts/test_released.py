"""The examples of 0.1.0, taken from the history and compiled against its headers, on today's build."""

import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tenon

RELEASE = "2fe295f"
BUILD = Path(tenon.__file__).parents[2]
PLUGIN = BUILD / "lib/libtenon_cpu.so"
RESULT = "3.5 0.5 0.5 6.5"


def cached(name):
    return re.search(rf"^{name}:\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.M)[1]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a command among the release's examples."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode != 0:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

    def run(*command):
        done = subprocess.run(command, cwd=folder / "docs/examples", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def build(run, name, *flags):
    folders = [
        "../../plugin/include",
        "../../registry/include",
        *map(cached, ["DLPACK_INCLUDE_DIR", "ONNXRUNTIME_INCLUDE_DIR"]),
    ]
    run("cc", f"{name}.c", "-o", name, *(f"-I{folder}" for folder in folders), *flags, "-lm")
    return f"./{name}"


def link(library):
    return library, f"-Wl,-rpath,{Path(library).parent}", "-Wl,--allow-shlib-undefined"


def test_a_host_of_the_plugins_table(run):
    assert "conv_transpose" in run(build(run, "demo"), PLUGIN)  # It checks its own results.
    assert RESULT in run(sys.executable, "ctypes_host.py", PLUGIN)


def test_a_host_on_libtenon(run):
    assert RESULT in run(build(run, "host", *link(BUILD / "lib/libtenon.so")))


def test_a_plugin(run):
    assert "passes" in run(BUILD / "bin/tenon", "check", build(run, "scale_plugin", "-shared", "-fPIC"))


def test_a_host_on_onnx_runtime(run, tmp_path):
    text = """<ir_version: 10, opset_import: ["": 22]>
    g (float[1,1,n] x) => (y) <float[1,1,1] w = {3}, float[1] b = {0.5}>
    { y = ConvTranspose<strides = [3]>(x, w, b) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    host = build(run, "onnxruntime_host", *link(cached("ONNXRUNTIME_LIBRARY")))
    assert run(host, BUILD / "lib/libtenon_onnxruntime.so", tmp_path / "model.onnx").split() == RESULT.split()


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("jax_flax_style", r"difference: (\S+e-0[5-9]|0.0e)"),
        ("mxnet_lstm", r"\(50, 1, 16\)"),
        ("numpy_arrays", "conv_transpose"),
        ("piper_layers", "ups.2"),
        ("piper_speak", r"(?m)^(conv_transpose|graph) "),
        ("pytorch_model", "conv_transpose_backward"),
        ("streaming", r"difference: (\S+e-0[6-9]|0.0e)"),
    ],
)
def test_a_python_example(run, name, pattern):
    assert re.search(pattern, run(sys.executable, f"{name}.py"))
