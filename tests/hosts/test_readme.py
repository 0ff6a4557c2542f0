import re
import subprocess
import sys
from pathlib import Path


def test_the_first_python_block_runs_as_it_stands():
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.S)[1]
    report = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert re.search(r"^conv(_transpose)? +1 ", report, re.M)
