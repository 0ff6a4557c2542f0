"""The manual's C program, on the ONNX Runtime library that the build found."""

import os
import subprocess

import numpy as np
import onnx

import tenon
from onnx_models import make_model, one_node


def run_host(model, folder):
    """Returns what the program prints, and what Tenon logs."""
    library = tenon.onnxruntime.library_path().resolve()
    onnx.save(model, folder / "model.onnx")
    command = [library.parents[1] / "bin" / "onnxruntime_host", library, folder / "model.onnx"]
    run = subprocess.run(command, env=os.environ | {"TENON_VERBOSE": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.split(), run.stderr


def test_a_c_program_registers_the_provider(tmp_path):
    inputs = {"x": np.float32([[[0, 0]]]), "w": np.float32([[[3]]]), "b": np.float32([0.5])}
    printed, log = run_host(one_node("ConvTranspose", inputs, "y", ["w", "b"], strides=[3])[0], tmp_path)
    assert printed == ["3.5", "0.5", "0.5", "6.5"]
    assert "conv_transpose" in log


def test_it_gets_regions_too(tmp_path):
    nodes = [
        onnx.helper.make_node("Conv", ["x", "w"], ["c"], pads=[1, 0]),
        onnx.helper.make_node("LeakyRelu", ["c"], ["a"], alpha=0.5),
        onnx.helper.make_node("Add", ["a", "x"], ["y"]),
    ]
    model = make_model(nodes, {"x": np.float32([[[0, 0]]])}, {"w": np.float32([[[8, -1]]])}, ["y"])
    printed, log = run_host(model, tmp_path)
    assert printed == ["0.5", "8"]
    assert "Tenon runs 3 of 3 nodes" in log
