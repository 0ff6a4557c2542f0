"""Turns each host on as the program imports it. `tenon run` puts this folder first in PYTHONPATH.

Any Python that the command starts runs this file, so it imports no host, and Tenon only after one.
"""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_HOSTS = ("torch", "onnxruntime", "jax")
_OLDEST_PYTHON = 0x030B0000
_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _imported(name: str) -> None:
    """A host brings in its adapter, which is then turned on. This holds too if the program began with the adapter."""
    try:
        if sys.hexversion < _OLDEST_PYTHON:
            raise ImportError("Tenon needs Python 3.11 or later")
        if name in _HOSTS:
            importlib.import_module(f"tenon.{name}")
        else:
            sys.modules[name].enable()
    except (ImportError, AttributeError) as error:  # The adapter does not fit this release of the host.
        print(f"tenon: {name} runs without Tenon: {error}", file=sys.stderr)


class _Finder:
    """Finds the hosts and the adapters as usual, and calls `_imported` once each has run."""

    def find_spec(self, name: str, path: list[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "tenon":  # The program may have an environment of its own.
            return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(_FOLDER))])
        if name not in _HOSTS and name not in [f"tenon.{host}" for host in _HOSTS]:
            return None
        after = sys.meta_path[sys.meta_path.index(self) + 1 :]  # type: ignore[arg-type]
        later = (finder for finder in after if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_attach(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve several modules.
                    _imported(name)

            spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


def _report(first_process: str) -> None:
    """Other processes than the command's own speak only if something reached Tenon in them."""
    core = sys.modules.get("tenon._core")
    if str(os.getpid()) == first_process or (core and core.stat_rows()):
        text = importlib.import_module("tenon").report()
        print(f"\nTenon in process {os.getpid()}\n{text}", file=sys.stderr)


def _run_the_hidden_one() -> None:
    """The environment may have a sitecustomize of its own."""
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
if "TENON_REPORT_PID" in os.environ and sys.hexversion >= _OLDEST_PYTHON:
    atexit.register(_report, os.environ["TENON_REPORT_PID"])
_run_the_hidden_one()
