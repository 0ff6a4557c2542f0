"""What importing and calling the package does to the process around it."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tenon

X, W = np.ones((1, 32, 64, 64), "f"), np.ones((32, 32, 4, 4), "f")

COUNT_THREADS = """
import os, numpy as np, tenon
{set_up}
before = len(os.listdir("/proc/self/task"))
tenon.conv_transpose(np.ones((4, 32, 64, 64), "f"), np.ones((32, 32, 4, 4), "f"), stride=2)
print(tenon.get_num_threads(), 1 + len(os.listdir("/proc/self/task")) - before)
"""


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("setting", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "cores"}, {"GOMP_CPU_AFFINITY": "0"}])
def test_no_openmp_runtime_pins_the_process(setting):
    code = """
import os, numpy as np
mask = os.sched_getaffinity(0)
import tenon
assert (tenon.convert(np.ones((16, 64, 64, 64), "f"), "blocked16").array == 1).all()  # Large enough for oneDNN.
assert os.sched_getaffinity(0) == mask
print(open("/proc/self/maps").read())
"""
    assert "libgomp" not in python(code, **setting)


@pytest.mark.parametrize(
    ("environment", "set_up", "threads"),
    [({"OMP_NUM_THREADS": "1"}, "", 1), ({}, "tenon.set_num_threads(1)", 1), ({}, "tenon.set_num_threads(3)", 3)],
)
def test_thread_limits_are_obeyed(environment, set_up, threads):
    assert python(COUNT_THREADS.format(set_up=set_up), **environment).split() == [str(threads)] * 2


def test_zero_threads_means_the_default():
    default = tenon.get_num_threads()
    tenon.set_num_threads(default + 1)
    tenon.set_num_threads(0)
    assert tenon.get_num_threads() == default
    with pytest.raises(ValueError, match="count is -1"):
        tenon.set_num_threads(-1)


def test_the_version():
    assert tenon.__version__ == importlib.metadata.version("tenon-backend")


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("method", ["__iter__", "__index__", "__float__", "__dlpack__"])
def test_a_signal_handlers_exception_passes_through(method, error):
    """A handler runs, and may raise, wherever a call runs Python code."""

    def interrupt(*args, **keywords):
        raise error

    argument = type("Interrupted", (), {method: interrupt})()
    with pytest.raises(error):
        tenon.conv_transpose(X, W, **{"bias" if method == "__dlpack__" else "stride": argument})


def test_forked_workers_find_the_weights_packed():
    example = Path(__file__).parents[2] / "docs/examples/serving.py"
    first, workers = subprocess.check_output([sys.executable, example], text=True, timeout=300).splitlines()
    assert not first.endswith(", 0)")
    assert workers == "in the workers: [(12800, 0), (13440, 0)]"
