"""Who is timed on which cases. The first contender of a suite gives the result that the others are checked against."""

from dataclasses import dataclass, field, replace
from itertools import product

from bench import cases
from bench.harness import Contender

WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
AVX2 = {"TENON_MAX_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
LAYOUTS = ("cf", "cl")
PEERS = ("pytorch", "onnxruntime", "openvino", "onednn")
MODELS = {
    "dcgan": "DCGAN generator",
    "encodec": "EnCodec-style decoder, 4 frames",
    "hifigan": "HiFi-GAN generator",
    "nnunet3d": "3D U-Net",
    "segnet": "SegNet",
    "acoustic_model": "Projected-LSTM acoustic model, 1 frame",
}
VOICES = {
    "piper": {
        "repository": "rhasspy/piper-voices",
        "file": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        "phonemes": 100,
    },
    "kokoro": {
        "repository": "onnx-community/Kokoro-82M-v1.0-ONNX",
        "file": "onnx/model.onnx",
        "phonemes": 16,
        # Its waveform hangs on phases at the cut of atan, and changes wholly with the last bit of an input.
        "checked": "/decoder/decoder/generator/ups.0/ConvTranspose_output_0",
    },
}
VOICES["kokoro_sentence"] = VOICES["kokoro"] | {"phonemes": 64}


@dataclass(frozen=True)
class Suite:
    cases: list
    contenders: dict
    env: dict = field(default_factory=dict)
    rounds: int = 5


def vary(listed, **choices):
    """Each case with every combination of those values of its fields."""
    return [
        replace(case, **dict(zip(choices, values, strict=True)))
        for case in listed
        for values in product(*choices.values())
    ]


def kernel(listed, names, env=None, **settings):
    contenders = {
        "pytorch": Contender("pytorch"),
        "onnxruntime": Contender("ort", {"kernel": True}),
        "openvino": Contender("ov"),
        "onednn": Contender("onednn"),
        "limit": Contender("limit"),
        "tenon": Contender("abi"),
        "tenon_1_thread": Contender("abi", {"threads": 1}),
        "tenon_int8": Contender("abi", {"int8": True}, tolerance=3e-2),
        "tenon_int8_weights": Contender("abi", {"weight_storage": "int8"}, tolerance=3e-2),
    }
    return Suite(listed, {name: contenders[name] for name in names.split()}, WARM_ALLOCATOR | (env or {}), **settings)


def in_pytorch(listed, *more_uses, rounds=5, **options):
    uses = {"pytorch": "stock", "tenon": "enable"} | {f"tenon_{use}": use for use in more_uses}
    contenders = {name: Contender("pytorch_user", {"use": use} | options) for name, use in uses.items()}
    return Suite(listed, contenders, rounds=rounds)


def in_host(listed, name, host, **settings):
    return Suite(listed, {name: Contender(host), "tenon": Contender(host, {"use_tenon": True})}, **settings)


def build(workloads, seed, sweep_count):
    deconv, lstm, unpool, streaming = (workloads[name] for name in ("deconv", "lstm", "unpool", "streaming"))
    peers = " ".join(PEERS)
    every_form = {"layout": LAYOUTS, "dtype": ("f32", "bf16")}
    wide = [case for case in deconv if min(case["x"][1], case["out_channels"]) >= 64 * case["groups"]]
    without_projection = [cases.lstm_case(case.spec | {"projection": 0}) for case in lstm]
    large_weights = [case for case in lstm if case["batch"] == 1 and cases.lstm_weight_count(case) * 4 > 4 << 20]
    sparse_f16 = vary([case for case in unpool if "sparse" in case.name], layout=LAYOUTS, dtype=["f16"])
    return {
        "deconv": kernel(vary(deconv, layout=LAYOUTS), f"{peers} limit tenon tenon_1_thread", rounds=9),
        "deconv_avx2": kernel(vary(deconv, layout=LAYOUTS), "onednn tenon", AVX2),
        "deconv_int8": kernel(vary(wide, layout=LAYOUTS), "tenon tenon_int8"),
        "deconv_user": in_pytorch(vary(deconv, layout=LAYOUTS), "functions"),
        "deconv_half": in_pytorch(vary(deconv, dtype=("bf16", "f16"))),
        "deconv_train": in_pytorch(deconv, train=True),
        "deconv_lengths": in_pytorch([case for case in deconv if len(case["x"]) == 3], rounds=1, facts="lengths"),
        "streaming": in_pytorch(streaming, "freeze"),
        "lstm": kernel(lstm, "pytorch onednn limit tenon"),
        "lstm_plain": kernel(without_projection, f"{peers} tenon"),
        "lstm_int8": kernel(large_weights, "tenon tenon_int8_weights"),
        "lstm_user": in_pytorch(lstm, "freeze", "functions"),
        "lstm_train": in_pytorch(lstm, train=True),
        "unpool": kernel(vary(unpool, **every_form) + sparse_f16, "pytorch onnxruntime limit tenon"),
        "unpool_user": in_pytorch(vary(unpool, **every_form), "functions", rounds=9),
        "unpool_backward": kernel(vary(unpool, op=["unpool_backward"], **every_form), "pytorch tenon", rounds=3),
        "pool": kernel(vary(unpool, op=["pool"], **every_form), "pytorch onnxruntime tenon", rounds=3),
        "pool_backward": kernel(vary(unpool, op=["pool_backward"], **every_form), "pytorch tenon", rounds=3),
        "convert": kernel(vary(workloads["reorder"], **every_form), "pytorch onednn limit tenon"),
        "onnxruntime": in_host(deconv, "onnxruntime", "ort"),
        "jax": in_host(vary(deconv, layout=["cl"]) + lstm, "jax", "xla"),
        "models": in_pytorch([cases.Case("model", name, {}) for name in MODELS], rounds=40, facts="share"),
        "voices": in_host([cases.Case("model", *item) for item in VOICES.items()], "onnxruntime", "ort", rounds=25),
        "sweep": kernel(cases.random_deconvs(seed, sweep_count), f"{peers} tenon", rounds=7),
    }
