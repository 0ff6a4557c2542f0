"""Times a model on its host's own kernels and in Tenon, and compares the results. Each host supplies the two sides."""

import ctypes
import json
import mmap
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

Outputs = Sequence[np.ndarray[Any, Any]]

DEFAULT_SECONDS = 5.0
_LEAST_TURNS, _MOST_TURNS = 5, 25
_MEMORY_SAMPLE_SECONDS = 0.002
_LAYERS_SHOWN = 20


@dataclass(frozen=True)
class Side:
    """One way to run the model. Only `call` is timed."""

    call: Callable[[], Any]
    active: Callable[[], AbstractContextManager[Any]] = nullcontext  # Entered around each turn.
    load: Callable[[], Any] = lambda: None  # Runs once before the first call, and counts towards the memory.


@dataclass(frozen=True)
class Cost:
    """What one side takes. `peak_bytes` is the rise of the resident set while it loads and makes two calls."""

    median_ms: float
    first_ms: float
    peak_bytes: int


@dataclass(frozen=True)
class Layer:
    """A layer's time in one pass with Tenon on. `left_because` is empty if Tenon ran it."""

    name: str
    kind: str
    ms: float
    left_because: str = ""


@dataclass(frozen=True)
class Comparison:
    """The result of a comparison. Printing it gives the tables.

    `speedup` is the median over the turns, and `spread` their quartiles. Both differences are the largest of any
    output, as a part of that output's largest value: Tenon's from stock, and stock's from itself after `nudge`.
    """

    speedup: float
    spread: tuple[float, float]
    turns: int
    stock: Cost
    tenon: Cost
    difference: float
    own_difference: float
    layers: list[Layer]

    def json(self) -> str:
        """Return all fields as strict JSON, where an infinite difference is null."""
        fields = {name: None if value == np.inf else value for name, value in asdict(self).items()}
        return json.dumps(fields)

    def __str__(self) -> str:
        low, high = self.spread
        verdict = ": within the noise" if low <= 1 <= high else ""
        lines = [
            f"speed-up {self.speedup:.2f}x (the middle half of {self.turns} turns: {low:.2f}x to {high:.2f}x){verdict}",
            "",
            f"{'':<8}{'median ms':>12}{'first call ms':>16}{'peak MB':>10}",
            *(
                f"{name:<8}{cost.median_ms:>12.3f}{cost.first_ms:>16.3f}{cost.peak_bytes / 2**20:>10.0f}"
                for name, cost in (("stock", self.stock), ("Tenon", self.tenon))
            ),
            "",
            "largest difference, as a part of the largest value",
            f"  Tenon from stock                                        {self.difference:.1e}",
            f"  stock from itself, with inputs moved by one rounding    {self.own_difference:.1e}",
        ]
        return "\n".join([*lines, "", *_layer_table(self.layers)] if self.layers else lines)


def _layer_table(layers: Sequence[Layer]) -> list[str]:
    """Show the slowest layers, and sum the others by where they ran."""
    rows = [(layer.ms, layer.kind, layer.name, layer.left_because) for layer in layers[:_LAYERS_SHOWN]]
    for left, where in ((False, ""), (True, "see --json or .layers")):
        if rest := [layer.ms for layer in layers[_LAYERS_SHOWN:] if bool(layer.left_because) == left]:
            rows.append((sum(rest), "", f"{len(rest)} more", where))
    total = sum(layer.ms for layer in layers) or 1
    return [f"{'ms':>10}{'share':>7}  {'kind':<22}{'layer':<42}runs in"] + [
        f"{ms:>10.3f}{ms / total:>7.0%}  {kind[:21]:<22}{name[-40:]:<42}{f'the host: {why}' if why else 'Tenon'}"
        for ms, kind, name, why in rows
    ]


def nudge(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Move each finite, non-zero float to one of its two neighbours, at random."""
    if array.dtype.kind != "f":
        return array
    towards = np.where(np.random.default_rng(0).random(array.shape) < 0.5, -np.inf, np.inf).astype(array.dtype)
    with np.errstate(over="ignore"):
        moved = np.nextafter(array, towards)
    return np.where(np.isfinite(array) & np.isfinite(moved) & (array != 0), moved, array)


def _difference(got: Outputs, expected: Outputs) -> float:
    """Outputs that differ in shape, or in where they are not finite, are infinitely far apart."""
    if [a.shape for a in got] != [b.shape for b in expected]:
        return np.inf
    largest = 0.0
    for a, b in zip(got, expected, strict=True):
        if b.dtype.kind not in "biufc":
            largest = largest if np.array_equal(a, b) else np.inf
            continue
        a, b = (each.astype(np.promote_types(each.dtype, np.float64)) for each in (a, b))
        finite = np.isfinite(a) & np.isfinite(b)
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return np.inf
        scale = np.abs(b[finite]).max(initial=0) or 1
        largest = max(largest, float(np.abs(a[finite] - b[finite]).max(initial=0) / scale))
    return largest


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@contextmanager
def _sampled_memory() -> Iterator[list[int]]:
    """The kernel's own peak covers the life of the process, so a thread samples the resident set."""
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the second side would use what the first one freed, unseen.
    samples, done = [_resident_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(_MEMORY_SAMPLE_SECONDS):
            samples.append(_resident_bytes())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
        samples.append(_resident_bytes())


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return (time.perf_counter() - start) * 1e3, result


def _turn(side: Side, seconds: float) -> float:
    """Return the median time of the calls that fill a turn, in ms."""
    with side.active():
        side.call()  # The other side has had the caches, and its threads may still spin.
        end, times = time.perf_counter() + seconds, [_timed(side.call)[0]]
        while time.perf_counter() < end:
            times.append(_timed(side.call)[0])
    return statistics.median(times)


def compare(
    stock: Side,
    tenon: Side,
    *,
    nudged: Callable[[], Any],
    outputs: Callable[[Any], Outputs],
    layers: Callable[[], Sequence[Layer]],
    seconds: float = DEFAULT_SECONDS,
) -> Comparison:
    """Time the two sides in turns for about `seconds`, with a progress bar if standard error is a terminal.

    `nudged` is stock's call on inputs moved by one rounding, and runs while stock is active. `outputs` copies a call's
    result into NumPy arrays. `layers` profiles a pass, and runs last, while Tenon is active.
    """
    from tqdm import tqdm  # Not at the top: `tenon run` brings the adapters into environments that lack it.

    first_ms, peak_bytes, results, warm_ms = [], [], [], 0.0
    for side in tqdm((stock, tenon), "first calls", leave=False, disable=None):
        with side.active(), _sampled_memory() as samples:
            side.load()
            first_ms.append(_timed(side.call)[0])
            ms, result = _timed(side.call)
        warm_ms += ms
        peak_bytes.append(max(samples) - samples[0])
        results.append(outputs(result))
    with stock.active():
        own_difference = _difference(outputs(nudged()), results[0])

    turns = int(np.clip(seconds * 1e3 / (2 * warm_ms), _LEAST_TURNS, _MOST_TURNS))
    times = np.zeros((turns, 2))
    for turn in tqdm(range(turns), "timing", leave=False, disable=None):
        for i in (0, 1) if turn % 2 else (1, 0):
            times[turn, i] = _turn((stock, tenon)[i], seconds / (2 * turns) - warm_ms / 2e3)
    low, speedup, high = np.percentile(times[:, 0] / times[:, 1], (25, 50, 75)).tolist()
    costs = map(Cost, np.median(times, axis=0).tolist(), first_ms, peak_bytes)

    with tenon.active():
        by_time = sorted(layers(), key=lambda layer: -layer.ms)
    difference = _difference(results[1], results[0])
    return Comparison(speedup, (low, high), turns, next(costs), next(costs), difference, own_difference, by_time)
