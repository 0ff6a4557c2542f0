"""One wheel, built from a checkout that is then deleted, in a plain virtual environment and in a conda one."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Each imports a host and checks one call of Tenon against it.
USES = {
    "tenon": """
import numpy as np, tenon
x, w = np.ones((1, 32, 8, 8), "f"), np.ones((32, 16, 2, 2), "f")
assert (tenon.conv_transpose(x, w, stride=2) == 32).all()
large = np.ones((16, 64, 64, 64), "f")  # Enough for the plugin to call oneDNN.
assert (tenon.convert(large, "blocked16").array == 1).all()
assert "site-packages" in tenon.__file__
""",
    "onnxruntime": """
import numpy as np, onnxruntime, onnx, tenon
text = '<ir_version: 10, opset_import: ["": 22]> g (float[1,1,length] x) => (y) { y = ConvTranspose(x, x) }'
model = onnx.parser.parse_model(text).SerializeToString()
tenon.reset_stats()
session = onnxruntime.InferenceSession(model, providers=tenon.onnxruntime.providers())
assert session.run(None, {"x": np.float32([[[1, 2]]])})[0].tolist() == [[[1, 4, 4]]]
assert tenon.stats()["conv_transpose"] == 1
""",
    "torch": """
import torch, tenon
layer, x = torch.nn.ConvTranspose2d(32, 16, 4, 2, 1), torch.randn(1, 32, 8, 8)
expected = layer(x)
tenon.torch.enable()
tenon.reset_stats()
torch.testing.assert_close(layer(x), expected)
assert tenon.stats()["conv_transpose"] == 1
""",
    "jax": """
import jax, tenon
x = jax.numpy.ones((1, 32, 8))
assert (x[0].T @ x[0] == 32).all()
tenon.reset_stats()
assert jax.jit(tenon.jax.conv_transpose)(x, x.reshape(32, 8, 1)).min() == 32
assert tenon.stats()["conv_transpose"] == 1
""",
}


OLD_NUMPY = """
import numpy as np, tenon
x, w = np.arange(6, dtype="f").reshape(1, 2, 3)[..., ::-1], np.broadcast_to(np.float32(1), (2, 1, 2))
y = tenon.conv_transpose(x, w, stride=2)
pooled, indices = tenon.max_pool(y, 2)
assert y.flags.writeable and (pooled.tolist(), indices.tolist()) == ([[[7, 5, 3]]], [[[0, 2, 4]]])
assert tenon.max_unpool(pooled, indices, 6, out=y) is y and y.tolist() == [[[7, 0, 5, 0, 3, 0]]]
y.flags.writeable = False
try:
    tenon.max_unpool(pooled, indices, 6, out=y)
except ValueError as error:
    assert "read-only" in str(error)
else:
    raise AssertionError("it wrote to a read-only array")
"""


def run(*command, cwd="/"):
    """Runs with nothing in the environment that could find the package or its libraries."""
    unset = ("PYTHONPATH", "LD_LIBRARY_PATH", "CONDA_PREFIX", "MAKEFLAGS")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(prefix, *packages):
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        prefix / "bin/python",
        "install",
        "--no-deps",
        "--no-compile",
        *packages,
    )


def use(prefix, *hosts):
    run(prefix / "bin/python", "-W", "error::UserWarning", "-c", "".join(USES[host] for host in hosts))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    checkout = folder / "checkout"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, checkout / name)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy"]):
        run("git", *command, cwd=checkout)
    run("make", "wheel", f"SOURCE=git+{checkout.as_uri()}", f"DIST={folder}", cwd=checkout)
    shutil.rmtree(checkout)
    (built,) = folder.glob("tenon_backend-*.whl")
    return built


@pytest.fixture(scope="module")
def plain(wheel, tmp_path_factory):
    """The wheel and the oldest ONNX Runtime, ahead of the other PyPI packages of the tests' own environment."""
    prefix = tmp_path_factory.mktemp("plain")
    run(sys.executable, "-m", "venv", "--without-pip", prefix)
    install(prefix, wheel, "onnxruntime==1.24.*")
    (next(prefix.glob("lib/*/site-packages")) / "hosts.pth").write_text(sysconfig.get_path("purelib"))
    return prefix


def test_contents(wheel):
    assert "-cp311-abi3-manylinux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        notices = {name.split("/licenses/")[1]: archive.read(name) for name in names if "/licenses/" in name}
    assert {"tenon/py.typed", "tenon/_core.pyi"} <= set(names)
    assert all(name.startswith(("tenon/", "tenon_backend-")) for name in names)
    assert b"Apache License" in notices["oneDNN/LICENSE"]
    assert b"XByak" in notices["oneDNN/THIRD-PARTY-PROGRAMS"]
    assert b"SUCH DAMAGE" in notices["xxHash/LICENSE"]


def test_the_command(plain):
    assert "conv_transpose" in run(plain / "bin/tenon", "list")


def test_run_reaches_an_environment_without_tenon(plain):
    code = "import onnxruntime, tenon; print(tenon.__file__, tenon.onnxruntime.is_enabled())"
    path, enabled = run(plain / "bin/tenon", "run", sys.executable, "-c", code).split()
    assert (Path(path).is_relative_to(plain), enabled) == (True, "True")


def test_importing_loads_no_host_and_no_openmp(plain):
    code = "import sys, tenon; print(*sys.modules, open('/proc/self/maps').read())"
    words = run(plain / "bin/python", "-c", code).split()
    assert not {"torch", "jax", "onnxruntime"} & set(words)
    assert not [word for word in words if re.search(r"/lib[gi]?omp", word)]


def test_a_cpp_host_builds_against_the_wheel(plain, tmp_path):
    (package,) = plain.glob("lib/*/site-packages/tenon")
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", package / "pkgconfig/tenon.pc"))
    run("c++", "-x", "c++", ROOT / "docs/examples/host.c", "-o", tmp_path / "host", *flags, f"-Wl,-rpath,{package}")
    assert run(tmp_path / "host") == "3.5 0.5 0.5 6.5\n"


def test_numpy_without_versioned_dlpack(wheel, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    install(tmp_path, wheel, "numpy==1.26.*")
    run(tmp_path / "bin/python", "-c", OLD_NUMPY)


def test_what_is_missing_is_named(tmp_path):
    off = ["-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    command = ["cmake", "-S", ROOT, "-B", tmp_path, f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", *off]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert all(words in error for words in ("oneDNN 3", "DLPack 1", "Python 3.10"))


@pytest.mark.parametrize("order", ["tenon jax onnxruntime torch", "torch onnxruntime jax tenon"])
def test_beside_the_hosts_from_pypi(plain, order):
    use(plain, *order.split())


def test_the_provider_on_the_oldest_onnx_runtime(plain):
    python = plain / "bin/python"
    assert run(python, "-c", "import onnxruntime; print(onnxruntime.__version__)").startswith("1.24.")
    files = [ROOT / "tests/hosts" / f"test_onnx_{name}.py" for name in ("backend", "export", "operators", "provider")]
    run(python, "-m", "pytest", "-p", "no:cacheprovider", *files)


def test_beside_condas_jax_and_its_own_onednn(wheel, tmp_path):
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda is None:
        pytest.skip("needs micromamba, mamba or conda")
    prefix, packages = tmp_path / "conda", ["python=3.12", "jax=0.10.*", "jaxlib=0.10.*=cpu*"]
    run(conda, "create", "--yes", "--prefix", prefix, "--override-channels", "--channel", "conda-forge", *packages)
    assert list(prefix.glob("lib/libdnnl.so.3"))
    install(prefix, wheel)
    use(prefix, "tenon", "jax")
    use(prefix, "jax", "tenon")
    assert "conv_transpose" in run(prefix / "bin/tenon", "list")
