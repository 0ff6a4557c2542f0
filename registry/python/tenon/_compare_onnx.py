"""`tenon compare`: the inputs, the two sessions and the profile of an ONNX model."""

import itertools
import json
import re
import statistics
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import tenon.onnxruntime
from tenon import _core
from tenon._compare import Comparison, Layer, Outputs, Side, compare, nudge

Feeds = dict[str, np.ndarray[Any, Any]]

_STOCK = ["CPUExecutionProvider"]
_PROFILED_PASSES = 3  # after one that is left out
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_FATAL_ONLY = 4  # ONNX Runtime's log would repeat each error that it raises.


class InputError(Exception):
    """The model or its inputs are at fault, and the message says what to pass."""


def _session(model: Path, providers: Sequence[str], threads: int | None, profile: Path | None = None) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or _core.get_num_threads()
    options.log_severity_level = _FATAL_ONLY
    # Otherwise one session's threads would spin on into the other's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return ort.InferenceSession(model, options, providers=providers, enable_fallback=0)


def _read_arrays(path: Path, names: Sequence[str]) -> Feeds:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} ({error}); pass a file from numpy.savez(file, NAME=array)") from None
    if unknown := sorted(arrays.keys() - names):
        raise InputError(f"{path} holds {', '.join(unknown)}; save arrays under the inputs' names: {', '.join(names)}")
    return arrays


def _read_shapes(words: Sequence[str], inputs: Sequence[Any]) -> dict[str, list[int]]:
    """Map the names of inputs, and of dimensions, to sizes."""
    names = [each.name for each in inputs]
    dimensions = sorted({size for each in inputs for size in each.shape if isinstance(size, str)})
    shapes = {}
    for word in words:
        name, _, sizes = word.rpartition("=")
        if not re.fullmatch(r"\d+([x,]\d+)*", sizes):
            raise InputError(f"--shape is {word}; it must be like NAME=1x3x224x224")
        name = name or (names[0] if len(names) == 1 else "")
        shapes[name] = [int(size) for size in re.split("[x,]", sizes)]
        if name not in names and (name not in dimensions or len(shapes[name]) > 1):
            others = f", or one size for a dimension ({', '.join(dimensions)})" if dimensions else ""
            raise InputError(f"--shape is {word}; pass NAME=SIZES for an input ({', '.join(names)}){others}")
    return shapes


def _dtype(declared: Any) -> np.dtype[Any]:
    name = declared.type.removeprefix("tensor(").removesuffix(")")
    if not re.fullmatch(r"float(16)?|double|u?int(8|16|32|64)|bool|string", name):
        raise InputError(f"the input {declared.name} is {declared.type}; only tensors of NumPy's dtypes can be fed")
    return np.dtype(object if name == "string" else _NUMPY_NAMES.get(name, name))


def _feeds(inputs: Sequence[Any], words: Sequence[str], file: Path | None) -> Feeds:
    given = _read_arrays(file, [each.name for each in inputs]) if file else {}
    shapes, rng, feeds, missing = _read_shapes(words, inputs), np.random.default_rng(0), {}, []
    for declared in inputs:
        dtype = _dtype(declared)
        shape = shapes.get(declared.name) or [shapes.get(size, [size])[0] for size in declared.shape]
        if declared.name in given:
            if not np.can_cast(given[declared.name].dtype, dtype, "same_kind"):
                raise InputError(f"{declared.name} in {file} is {given[declared.name].dtype}; it must be {dtype}")
            feeds[declared.name] = given[declared.name].astype(dtype)
        elif all(isinstance(size, int) for size in shape):
            feeds[declared.name] = np.asarray(
                rng.standard_normal(shape) if dtype.kind == "f" else np.ones(shape), dtype
            )
        else:
            missing.append(
                f"--shape {declared.name}={'x'.join(str(n) if isinstance(n, int) else f'<{n}>' for n in shape)}"
            )
    if missing:
        raise InputError(f"the model leaves sizes open; pass {' '.join(missing)}, or --inputs FILE.npz")
    return feeds


def _checked_feeds(model: Path, shapes: Sequence[str], file: Path | None, threads: int | None) -> Feeds:
    """Also takes ONNX Runtime's own first-time costs, which would otherwise fall to the side that goes first."""
    if not model.is_file():
        raise InputError(f"{model} is not a file; pass the path of an ONNX model")
    try:
        session = _session(model, _STOCK, threads)
    except Exception as error:  # ONNX Runtime's errors have no other common base.
        raise InputError(
            f"ONNX Runtime cannot load {model}: {error}\n"
            "Pass an ONNX model. For one of PyTorch, call tenon.torch.compare(model, *inputs)."
        ) from None
    feeds = _feeds(session.get_inputs(), shapes, file)
    try:
        session.run(None, feeds)
    except Exception as error:
        fed = ", ".join(f"{name} {array.shape}" for name, array in feeds.items())
        raise InputError(
            f"the model fails without Tenon on {fed}: {error}\n"
            "Pass another --shape, or real data with --inputs FILE.npz."
        ) from None
    return feeds


def _arrays(result: Any) -> Outputs:
    """An output may be a sequence or a map."""
    if isinstance(result, list | dict):
        return [array for item in (result.values() if isinstance(result, dict) else result) for array in _arrays(item)]
    return [np.asarray(result)]


def _layers(model: Path, feeds: Feeds, threads: int | None) -> list[Layer]:
    with tempfile.TemporaryDirectory() as folder:
        session = _session(model, tenon.onnxruntime.providers(), threads, Path(folder) / "profile")
        for _ in range(1 + _PROFILED_PASSES):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)
    reasons = defaultdict(list)
    for kind, reason, _, _ in _core.stat_rows():
        if reason:
            reasons[kind].append(reason)
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    passes: dict[tuple[str, str, str], list[float]] = defaultdict(lambda: [0] * len(starts))
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            node = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["args"]["provider"]
            passes[node][np.searchsorted(starts, event["ts"], "right") - 1] += event["dur"] / 1e3

    def left_because(kind: str) -> str:
        """Reasons are kept by the type of node, and ONNX Runtime renames the types that it fuses."""
        return "; or ".join(reasons[kind.removeprefix("Fused")][:2]) or "Tenon has no such operator"

    layers, regions = [], itertools.count(1)
    for (name, kind, provider), ms in passes.items():
        ours = provider == tenon.onnxruntime.NAME
        if ours and kind.startswith(provider):  # ONNX Runtime names a fused region by a hash.
            name, kind = f"region {next(regions)}", "graph"
        layers.append(Layer(name, kind, statistics.median(ms[1:]), "" if ours else left_because(kind)))
    return layers


def compare_model(
    model: Path, shapes: Sequence[str], file: Path | None, threads: int | None, seconds: float
) -> Comparison:
    tenon.onnxruntime.disable()  # Under `tenon run` the stock session would otherwise get Tenon too.
    feeds, sessions = _checked_feeds(model, shapes, file, threads), {}

    def side(name: str, providers: Sequence[str]) -> Side:
        return Side(
            call=lambda: sessions[name].run(None, feeds),
            load=lambda: sessions.update({name: _session(model, providers, threads)}),
        )

    return compare(
        side("stock", _STOCK),
        side("tenon", tenon.onnxruntime.providers()),
        nudged=lambda: sessions["stock"].run(None, {name: nudge(array) for name, array in feeds.items()}),
        outputs=_arrays,
        layers=lambda: _layers(model, feeds, threads),
        seconds=seconds,
    )
