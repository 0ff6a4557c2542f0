"""The benchmark's harness, on tiny cases. Nothing here asserts a speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tenon import _core

TESTS = Path(__file__).parents[1]
sys.path.append(str(TESTS))
from bench import data, harness, report, sweeps  # noqa: E402

WORKLOADS = {
    "deconv": [{"name": "tiny", "x": [1, 16, 5, 6], "out_channels": 16, "kernel": [4, 4], "stride": [2, 2]}],
    "lstm": [{"name": "tiny", "steps": 3, "batch": 2, "input": 8, "hidden": 16, "projection": 4, "layers": 2}],
    "unpool": [{"name": "tiny", "x": [1, 4, 9], "kernel": [3], "stride": [2]}],
}


def bench(folder, *arguments):
    (folder / "workloads.json").write_text(json.dumps(WORKLOADS))
    files = ["--workloads", folder / "workloads.json", "--json", folder / "results.json"]
    command = [sys.executable, "-m", "bench", "--build", Path(_core.__file__).parents[2], *files, *arguments]
    env = os.environ | {"PYTHONPATH": str(TESTS), "XDG_CACHE_HOME": str(folder)}
    subprocess.run([*command, "--rounds=1", "--threads=1"], env=env, check=True)
    return json.loads((folder / "results.json").read_text())


def test_runs_merge_and_fill_the_page(tmp_path):
    first = bench(tmp_path, "--suite=deconv|lstm|unpool", "--who=(?!openvino).*")  # The tests do not install it.
    assert set(first["deconv"]["tiny/cl/f32"]) == {"pytorch", "onnxruntime", "onednn", "tenon"}
    second = bench(tmp_path, "--suite=deconv(_avx2)?", "--who=onednn|tenon", "--keep-peers")
    before, after = (results["deconv"]["tiny/cf/f32"] for results in (first, second))
    assert after["onednn"] == before["onednn"]
    assert after["tenon"] != before["tenon"]
    assert set(second["deconv_avx2"]["tiny/cf/f32"]) == {"onednn", "tenon"}
    assert second["lstm"] == first["lstm"]

    page = tmp_path / "performance.md"
    page.write_text((TESTS.parent / "docs/performance.md").read_text())
    report.update_page(page, second, second.pop("machine"))
    assert "| Transposed convolution | Target | Mean | Worst | AVX2 mean | AVX2 worst |" in page.read_text()


def row(**times):
    return {who: {"ms": ms} for who, ms in times.items()}


def test_the_summary_takes_the_best_peer_and_marks_misses_and_failures():
    rows = {"a/cf/f32": row(pytorch=20, onednn=18, limit=1, tenon=2), "b/cf/f32": row(pytorch=1, onednn=3, tenon=2)}
    rows["c/cf/f32"] = row(pytorch=1) | {"tenon": {"error": "wrong"}}
    assert "| 2x, each 0.95x | 2.12x | **0.50x** **(1 failed)** |" in report.summary({"deconv": rows})


def test_a_ratio_within_the_noise_is_marked():
    rows = {"close": row(onednn=1.03, tenon=1), "clear": row(onednn=1.2, tenon=1), "noisy": row(onednn=1.2, tenon=1)}
    rows["noisy"]["tenon"]["noise"] = 0.3
    speed_ups = [line.split("|")[-2].strip() for line in report.by_case("deconv", rows).splitlines()[2:]]
    assert speed_ups == ["≈1.03x", "1.20x", "≈1.20x"]


@pytest.mark.parametrize("fault", [0.5, np.nan])
def test_one_wrong_cell_fails_the_check(fault):
    right = data.noise((2, 33, 50, 51), layout="cl")
    wrong = np.ascontiguousarray(right)
    harness.check([data.digest(wrong, "cl")], [data.digest(right, "cl")], 1e-6)
    wrong[-1, -1, -1, -1] += fault
    with pytest.raises(RuntimeError, match="output 0 is wrong"):
        harness.check([data.digest(wrong, "cl")], [data.digest(right, "cl")], harness.TOLERANCE["f32"])


@pytest.mark.parametrize(
    "name", ["convs", "plain_convs", "deconvs", "unusual_deconvs", "lstms", "pools", "conversions"]
)
def test_a_seed_fixes_a_sweep(name):
    sweep = getattr(sweeps, name)
    assert sweep(1, 20) == sweep(1, 20) != sweep(2, 20)
