"""The `tenon` command of the Python package: `run` and `compare` are here, and the rest is a C program."""

import argparse
import math
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_PACKAGE = Path(__file__).absolute().parent
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell exits


def _become(program: str | Path, arguments: Sequence[str]) -> NoReturn:
    """With no process in between, the streams, signals and exit status are the program's own."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(program, list(arguments))
    except (OSError, ValueError) as error:
        print(f"tenon: cannot run {str(program)!r}: {getattr(error, 'strerror', error)}", file=sys.stderr)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)


def _run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "tenon run",
        "%(prog)s [--report] -- COMMAND...",
        "Run a program with Tenon turned on in PyTorch, ONNX Runtime and JAX, as it or its children import them.",
    )
    parser.add_argument("--report", action="store_true", help="at exit, print what ran and what was declined")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("a command is needed, such as: tenon run -- python script.py")
    folders = [str(_PACKAGE / "_startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if options.report:
        os.environ["TENON_REPORT_PID"] = str(os.getpid())
    _become(command[0], command)


def _compare(arguments: Sequence[str]) -> None:
    from tenon._compare import DEFAULT_SECONDS

    parser = argparse.ArgumentParser(
        "tenon compare", description="Time an ONNX model with and without Tenon, and compare the results."
    )
    parser.add_argument("model", metavar="MODEL.onnx", type=Path)
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]1x3x224x224",
        help="an input's shape, or as in batch=1 a named dimension's size; floats are then random, and integers 1",
    )
    parser.add_argument("--inputs", type=Path, metavar="FILE.npz", help="arrays saved under the inputs' names")
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each CPU that the process may use")
    parser.add_argument("--seconds", type=float, default=DEFAULT_SECONDS, metavar="S", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every layer")
    options = parser.parse_args(arguments)
    if options.threads is not None and options.threads < 1:
        parser.error(f"--threads is {options.threads}; it must be at least 1")
    if not 0 <= options.seconds < math.inf:
        parser.error(f"--seconds is {options.seconds}; it must be 0 or more")
    try:
        from tenon._compare_onnx import InputError, compare_model
    except ImportError as error:
        sys.exit(f"tenon: compare needs ONNX Runtime (pip install 'onnxruntime>=1.24'): {error}")
    try:
        comparison = compare_model(options.model, options.shape, options.inputs, options.threads, options.seconds)
    except InputError as error:
        sys.exit(f"tenon: {error}")
    print(comparison.json() if options.json else comparison)


def main() -> None:
    match sys.argv[1:]:
        case ["run", *arguments]:
            _run(arguments)
        case ["compare", *arguments]:
            _compare(arguments)
        case arguments:
            _become(_PACKAGE / "bin" / "tenon", ["tenon", *arguments])
