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
from bench import cases, data, harness, report  # noqa: E402

WORKLOADS = {
    "deconv": [{"name": "tiny", "x": [1, 16, 5, 6], "out_channels": 16, "kernel": [4, 4], "stride": [2, 2]}],
    "lstm": [{"name": "tiny", "steps": 3, "batch": 2, "input": 8, "hidden": 16, "projection": 4, "layers": 2}],
    "unpool": [{"name": "tiny", "x": [1, 4, 9], "kernel": [3], "stride": [2]}],
}


def bench(folder, *arguments):
    (folder / "workloads.json").write_text(json.dumps(WORKLOADS))
    files = ["--workloads", folder / "workloads.json", "--json", folder / "results.json"]
    command = [sys.executable, "-m", "bench", "--build", Path(_core.__file__).parents[2], *files, *arguments]
    subprocess.run([*command, "--rounds=1", "--threads=1"], env=os.environ | {"PYTHONPATH": str(TESTS)}, check=True)
    return json.loads((folder / "results.json").read_text())


def test_runs_merge_and_fill_the_page_and_the_chart(tmp_path):
    pytest.importorskip("matplotlib", reason="needs the bench dependency group")
    bench(tmp_path, "--suite=deconv|lstm|unpool|deconv_train", "--case=/f32")
    results = bench(tmp_path, "--suite=deconv_avx2", "--who=tenon")
    timed = {
        name: {who for who, figures in rows["tiny/cf/f32"].items() if figures["ms"]} for name, rows in results.items()
    }
    assert timed["deconv"] >= {"pytorch", "onnxruntime", "openvino", "onednn", "limit", "tenon"}
    assert timed["deconv_train"] == {"pytorch", "tenon"}
    assert timed["deconv_avx2"] == {"tenon"}
    assert "declined" not in results["deconv_train"]["tiny/cf/f32"]["tenon"]

    page = tmp_path / "performance.md"
    page.write_text((TESTS.parent / "docs/performance.md").read_text())
    report.update_page(page, results, "A machine.")
    report.draw_chart(tmp_path / "speed.svg", results)
    assert "| tiny/cl |" in page.read_text()
    assert "LSTM with projection" in (tmp_path / "speed.svg").read_text()


def test_the_summary_takes_the_best_peer_and_marks_misses_and_failures():
    def row(**times):
        return {who: {"ms": ms} for who, ms in times.items()}

    rows = {"a/cf/f32": row(pytorch=20, onednn=18, limit=1, tenon=2), "b/cf/f32": row(pytorch=1, onednn=3, tenon=2)}
    rows["c/cf/f32"] = row(pytorch=1) | {"tenon": {"error": "wrong"}}
    assert "(**1 cases failed**) | 2.12x | 2x | 0.50x b/cf | 0.95x **missed** |" in report.summary({"deconv": rows})


@pytest.mark.parametrize("fault", [0.5, np.nan])
def test_one_wrong_cell_fails_the_check(fault):
    right = data.noise((2, 33, 50, 51), layout="cl")
    wrong = np.ascontiguousarray(right)
    harness.check([data.digest(wrong, "cl")], [data.digest(right, "cl")], 1e-6)
    wrong[-1, -1, -1, -1] += fault
    with pytest.raises(RuntimeError, match="output 0 is wrong"):
        harness.check([data.digest(wrong, "cl")], [data.digest(right, "cl")], harness.TOLERANCE["f32"])


def test_a_seed_fixes_the_sweep():
    assert cases.random_deconvs(1, 20) == cases.random_deconvs(1, 20) != cases.random_deconvs(2, 20)
