"""The targets, each as a ratio of figures over some of a suite's cases."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from bench.models import EIGHT, SIX, UNSEEN
from bench.suites import PEERS, SIMULATED_WORKERS, named

LEAST_NOISE = 0.05  # Two processes that run the same code differ by this much.


def figure(row, name):
    """`name` is a contender, for its milliseconds, or "contender.figure". None if that was not measured."""
    contender, _, field = name.partition(".")
    return row.get(contender, {}).get(field or "ms")


@dataclass(frozen=True)
class Ratio:
    value: float
    noise: float = 0

    def __str__(self):
        return f"{'≈' * (abs(self.value - 1) < self.noise)}{self.value:.2f}x"


def ratio(row, above, below):
    """The least of the figures `above` over the figure `below`; None if a side is missing."""
    measured = [name for name in above if figure(row, name)]
    if not measured or not figure(row, below):
        return None
    best = min(measured, key=lambda name: figure(row, name))
    noise = sum(figure(row, f"{name}.noise") or 0 for name in (best, below) if "." not in name)
    return Ratio(figure(row, best) / figure(row, below), max(LEAST_NOISE, noise))


@dataclass(frozen=True)
class Measure:
    title: str
    suites: str
    above: tuple = ()  # The least of these is the numerator.
    below: str = "tenon"
    mean: float | None = None  # the target of the geometric mean
    each: float | None = None  # the target of every case
    at_most: bool = False  # whether the targets are ceilings
    cases: str = ""  # a pattern for the cases' keys
    from_ms: float = 0  # leaves out the cases that `below` does faster
    formula: Callable | None = None  # of the figures `above`, in place of a ratio

    def rows(self, results, suffix=""):
        for suite in self.suites.split():
            for key, row in results.get(suite + suffix, {}).items():
                if re.search(self.cases, key):
                    yield key if suite == self.suites else f"{suite} {key}", row

    def of(self, row):
        if self.from_ms and (figure(row, self.below) or 0) < self.from_ms:
            return None
        if not self.formula:
            return ratio(row, self.above, self.below)
        figures = [figure(row, name) for name in self.above]
        return None if None in figures else Ratio(self.formula(*figures))

    def ratios(self, results, suffix=""):
        return {key: value for key, row in self.rows(results, suffix) if (value := self.of(row))}

    def failures(self, results, suffix=""):
        names = {name.partition(".")[0] for name in (*self.above, self.below)}
        return sum(any(figure(row, f"{name}.error") for name in names) for _, row in self.rows(results, suffix))


def ceiling(title, suites, above, below="tenon", **settings):
    return Measure(title, suites, tuple(above.split()), below, at_most=True, **settings)


STOCK, OURS = ("pytorch",), ("tenon",)
ORT, RUNTIMES, COMPILERS = ("onnxruntime",), ("onnxruntime", "openvino"), ("pytorch", "inductor")
CF, CL, SEVEN = "/cf/", "/cl/", named(*SIX, "mimi")
RANDOM, LISTED = r"s\d+d\d+g", r"^(?!.*s\d+d\d+g)"
DENSE = "^(signal|image|volume)"
LONG_1D = r"^(vocoder|signal).*_k([7-9]|\d\d)"
STREAMING_LSTM = "lstm|asr"

# fmt: off
GROUPS = {
    "ONNX models": [
        Measure("The first eight / the better of ONNX Runtime and OpenVINO", "models", RUNTIMES, "tenon_onnx", 2.3, 1.7,
                cases=named(*EIGHT)),
        Measure("Four held-out models / the same", "models_unseen", RUNTIMES, "tenon_onnx", 2.3, 1.7),
        Measure("Voices on sentences / the same", "models_other", RUNTIMES, "tenon_onnx", each=2, cases="sentences"),
        Measure("nnU-Net 2D and the VAE / MNN", "models", ("mnn",), "tenon_onnx", 1.4),
        Measure("ResNet-50 / ONNX Runtime", "models_other", ORT, "tenon_onnx", 1.25, cases=named("resnet50")),
        Measure("MobileNetV2, a transformer, a quantized model / ONNX Runtime", "models_other", ORT, "tenon_onnx",
                each=0.97, cases=named("mobilenetv2", "minilm", "resnet50_int8")),
        ceiling("Error against f64, over 1e-4 or 4 times stock's", "models models_unseen",
                "tenon_onnx.rounding onnxruntime.rounding", each=1,
                formula=lambda ours, stock: ours / max(1e-4, 4 * stock)),
        ceiling("Peak memory, over stock's + 4 times the weights + 50 MB", "models models_unseen",
                "tenon_onnx.peak_mb onnxruntime.peak_mb onnxruntime.weights_mb", each=1,
                formula=lambda ours, stock, weights: ours / (stock + 4 * weights + 50)),
        ceiling("Time to create a session and run it once, over stock's", "models models_unseen", "tenon_onnx.first_ms",
                "onnxruntime.first_ms", each=2),
    ],
    "PyTorch models": [
        Measure("`enable()`, the six / PyTorch", "models", STOCK, "tenon_enable", 2, 1.4, cases=named(*SIX)),
        Measure("`enable()`, four held-out models / PyTorch", "models_unseen", STOCK, "tenon_enable"),
        Measure("`enable()`, ResNet-50, MobileNetV2, a codec's one frame / PyTorch", "models_other", STOCK,
                "tenon_enable", each=1, cases=named("resnet50", "mobilenetv2", "encodec_frame")),
        Measure("Compiled and frozen, the six and Mimi / the better of eager and Inductor", "models", COMPILERS,
                "tenon_compile", 3, 2, cases=SEVEN),
        Measure("The same, four held-out models", "models_unseen", COMPILERS, "tenon_compile",
                cases=named(*UNSEEN)),
        ceiling("Time not frozen, over frozen", "models", "tenon_unfrozen", "tenon_compile", each=1.1),
        ceiling("Time compiled, over Tenon's in ONNX Runtime", "models", "tenon_compile", "tenon_onnx", each=1.1),
        ceiling("Time to the first result, over Inductor's", "models", "tenon_compile.first_ms", "inductor.first_ms",
                each=1),
        ceiling("Time of a transformer, over Inductor's", "models_other", "tenon_compile", "inductor", each=1.03),
        Measure("A training step / PyTorch", "models_train", STOCK, mean=2),
        ceiling("Its peak memory, over PyTorch's", "models_train", "tenon.peak_mb", "pytorch.peak_mb", each=1.1),
    ],
    "JAX models": [
        Measure(f"`enable()`, a Flax U-Net's {name} / JAX", "models_jax", ("jax",), mean=2, cases=name)
        for name in ("inference", "gradient")
    ],
    "Convolution": [
        Measure("Kernel, channels-first / best peer", "conv", PEERS, mean=2.3, each=0.95, cases=CF),
        Measure("Kernel, channels-last / best peer", "conv", PEERS, mean=2.5, each=0.95, cases=CL),
        Measure("Random layers, channels-first", "conv_sweep", PEERS, mean=2.3, each=0.95, cases=f"{DENSE}.*{CF}"),
        Measure("Random layers, channels-last", "conv_sweep", PEERS, mean=2.5, each=0.95, cases=f"{DENSE}.*{CL}"),
        Measure("1D with 7 taps or more", "conv", PEERS, mean=3, cases=LONG_1D),
        Measure("Random 1D with 7 taps or more", "conv_sweep", PEERS, mean=3, cases=LONG_1D),
        Measure("3x3 / MNN", "conv conv_sweep", ("mnn",), mean=1.4),
        Measure("Plain layers / best peer", "conv_plain", PEERS, mean=1.2, each=0.95),
        Measure("Random plain layers", "conv_sweep", PEERS, mean=1.2, each=0.95, cases=f"^(?!{DENSE})"),
        ceiling("Time with two activations and a residual, over without", "conv_fused", "tenon_fused", mean=1.05),
        ceiling("Time with half of x masked, over without", "conv_masked", "tenon_masked", each=1.3),
        ceiling("Time with half of x silent, over without", "conv_masked", "tenon_silent", each=1.3),
        Measure("bf16 / PyTorch", "conv_half", STOCK, mean=2, each=0.95, cases="/bf16"),
        Measure("f16 / PyTorch", "conv_half", STOCK, mean=2, each=0.95, cases="/f16"),
        Measure("Forward and backward / PyTorch", "conv_train", STOCK, mean=2.5, each=0.95, cases=LISTED),
        Measure("The same, random layers", "conv_train", STOCK, mean=2.5, each=0.95, cases=RANDOM),
        Measure("The same, plain layers", "conv_plain_train", STOCK, mean=1.2, each=0.95),
        Measure("Forward and backward / `lax.conv_general_dilated`", "conv_jax", ("jax",), mean=2),
        *(
            Measure(f"Use of {SIMULATED_WORKERS} simulated cores, {way}", "conv_scaling", (f"tenon_{way}.efficiency",),
                    f"tenon_{way}", each=0.75, from_ms=5, formula=float)
            for way in ("forward", "backward")
        ),
    ],
    "Transposed convolution": [
        Measure("Kernel, channels-first / best peer", "deconv", PEERS, mean=2, each=0.95, cases=CF),
        Measure("Kernel, channels-last / best peer", "deconv", PEERS, mean=1.6, each=0.95, cases=CL),
        Measure("Random layers, channels-first", "deconv_sweep", PEERS, mean=2, each=0.9),
        Measure("Awkward layers", "deconv_awkward", PEERS, each=0.9, cases=LISTED),
        Measure("Random awkward layers", "deconv_awkward", PEERS, each=0.9, cases=RANDOM),
        Measure("All threads / one, cases over 1 ms", "deconv", ("tenon_1_thread",), mean=1.8, from_ms=1),
        Measure("int8 / f32, from 64 channels", "deconv_int8", OURS, "tenon_int8", 1.5),
        Measure("`enable()`, channels-first / PyTorch", "deconv_user", STOCK, mean=3.5, cases=CF),
        Measure("`enable()`, channels-last / PyTorch", "deconv_user", STOCK, mean=3.5, cases=CL),
        Measure("Streaming, not frozen / PyTorch", "streaming", STOCK, mean=2, each=0.95,
                cases=f"^(?!.*({STREAMING_LSTM}))"),
        Measure("bf16 / PyTorch", "deconv_half", STOCK, mean=2, each=0.95, cases="/bf16"),
        Measure("f16 / PyTorch", "deconv_half", STOCK, mean=2, each=0.95, cases="/f16"),
        Measure("Forward and backward / PyTorch", "deconv_train", STOCK, mean=2, each=0.95),
        ceiling("Its peak memory, over PyTorch's", "deconv_train", "tenon.peak_mb", "pytorch.peak_mb", each=1),
        ceiling("Time of 100 new lengths, over the same again", "deconv_lengths", "tenon.new_ms", "tenon.repeated_ms",
                mean=1.1),
        Measure("One-node models / ONNX Runtime", "deconv_onnx", ORT, mean=2.5, each=0.95),
        Measure("In JAX / `lax.conv_transpose`", "deconv_jax", ("jax",), mean=2),
    ],
    "LSTM with projection": [
        Measure("Kernel / best peer", "lstm", PEERS, mean=1.25, each=0.95),
        Measure("Random shapes", "lstm_sweep", PEERS, each=0.9, from_ms=0.05),
        Measure("No projection / best peer", "lstm_plain", PEERS, mean=1.1, each=0.95),
        Measure("int8 weights / f32, batch 1", "lstm_int8", OURS, "tenon_int8_weights", 1.7),
        Measure(f"On {SIMULATED_WORKERS} simulated cores / on 4", "lstm_scaling", ("tenon_4_cores.simulated_ms",),
                "tenon_forward.simulated_ms", each=1),
        Measure("`enable()` / PyTorch", "lstm_user", STOCK, mean=5),
        Measure("The same, random shapes", "lstm_user_sweep", STOCK, mean=5, each=2),
        Measure("`enable()` and `freeze()` / PyTorch", "lstm_user", STOCK, "tenon_freeze"),
        Measure("Streaming, not frozen / PyTorch", "streaming", STOCK, each=3, cases=STREAMING_LSTM),
        Measure("Forward and backward / PyTorch", "lstm_train", STOCK, mean=3.5),
        ceiling("Its peak memory, over PyTorch's", "lstm_train", "tenon.peak_mb", "pytorch.peak_mb", each=1),
        Measure("In JAX / `lax.scan`", "lstm_jax", ("jax",), mean=2),
        Measure("The same, random shapes", "lstm_jax_sweep", ("jax",), each=0.9, from_ms=0.05),
        Measure("In ONNX Runtime, random shapes without projection / stock", "lstm_onnx_sweep", ORT, each=0.9,
                from_ms=0.05),
    ],
    "Pooling and conversion": [
        Measure("Unpool kernel, dense / best peer", "unpool", PEERS, mean=2, each=0.95, cases="^(?!.*sparse)"),
        ceiling("Time of a sparse one, over `memset`'s", "unpool", "tenon", "limit", mean=1.05, cases="sparse"),
        Measure("Unpool, `enable()` / PyTorch", "unpool_user", STOCK, mean=3.5),
        Measure("The same, random shapes over 1 MB", "unpool_user_sweep", STOCK, mean=3.5),
        Measure("Pool kernel, channels-first / PyTorch", "pool", STOCK, mean=8, cases=CF),
        Measure("Pool kernel, channels-last / PyTorch", "pool", STOCK, mean=2, cases=CL),
        Measure("Pool kernel / best peer", "pool", PEERS, each=0.95),
        Measure("All five kernels, awkward and random shapes / PyTorch", "pool_sweep", STOCK, each=0.9, from_ms=0.05),
        Measure("Random pools and unpools, `enable()` / PyTorch", "pool_user_sweep", STOCK, each=0.9, from_ms=0.05),
        Measure("The same in ONNX Runtime / stock", "pool_onnx_sweep", ORT, each=0.9, from_ms=0.05),
        Measure("Conversion / best peer", "convert", PEERS, mean=1.5, each=0.95),
        Measure("The same, random shapes", "convert_sweep", PEERS, each=0.9, from_ms=0.05),
        ceiling("Its time, over `memcpy`'s", "convert", "tenon", "limit", mean=2),
    ],
    "Against `--baseline`": [
        Measure(f"`{suite}`", suite, ("baseline",), mean=0.92) for suite in ("conv", "deconv", "deconv_sweep", "lstm")
    ],
}
# fmt: on
