"""Who is timed on which cases. Every suite has a twin, NAME_avx2, in which all contenders are held to AVX2."""

from dataclasses import replace
from itertools import product

from bench import cases, models, sweeps
from bench.harness import Contender, Suite
from bench.sweeps import LAYOUTS

WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
AVX2 = {
    "TENON_MAX_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
# The twins that a whole run includes.
ON_AVX2 = ("models", "conv", "conv_plain", "conv_sweep", "deconv_sweep", "deconv_awkward")
PEERS = ("pytorch", "onnxruntime", "openvino", "onednn")
SIMULATED_WORKERS = 16
INT8_TOLERANCE = 3e-2
KERNELS = {
    "pytorch": Contender("pytorch"),
    "onnxruntime": Contender("ort", {"kernel": True}),
    "openvino": Contender("ov"),
    "onednn": Contender("onednn"),
    "mnn": Contender("mnn", tolerance=2e-2, cases=r"^(unet|resnet|deeplab|image.*_k3).*/cf/"),
    "limit": Contender("limit"),
    "tenon": Contender("abi"),
    "tenon_1_thread": Contender("abi", {"threads": 1}, cases="/cf/"),
    "tenon_int8": Contender("abi", {"int8": True}, tolerance=INT8_TOLERANCE),
    "tenon_int8_weights": Contender("abi", {"weight_storage": "int8"}, tolerance=INT8_TOLERANCE),
    "tenon_fused": Contender("abi", variant={"fused": True}),
    "tenon_masked": Contender("abi", variant={"half": "masked"}),
    "tenon_silent": Contender("abi", variant={"half": "silent"}),
    "tenon_forward": Contender("abi", {"simulated_workers": SIMULATED_WORKERS}),
    "tenon_4_cores": Contender("abi", {"simulated_workers": 4}),
    "tenon_backward": Contender("abi", {"simulated_workers": SIMULATED_WORKERS}, variant={"backward": True}),
}


def vary(listed, **choices):
    """Each case with every combination of those values of its fields."""
    return [
        replace(case, **dict(zip(choices, values, strict=True)))
        for case in listed
        for values in product(*choices.values())
    ]


def up_to(multiply_adds, listed):
    """For peers that would take seconds on the larger layers."""
    return [case for case in listed if cases.multiply_adds(case) <= multiply_adds]


def named(*names):
    """A pattern for those cases' keys."""
    return f"^({'|'.join(names)})/"


def kernel(listed, names, **settings):
    contenders = {name: KERNELS[name] for name in names.split()}
    settings = {"peers": PEERS, "oracle": KERNELS["pytorch"]} | settings
    return Suite(listed, contenders, WARM_ALLOCATOR, **settings)


def in_pytorch(listed, *more_uses, rounds=5, **options):
    uses = {"pytorch": "stock", "tenon": "enable"} | {f"tenon_{use}": use for use in more_uses}
    contenders = {name: Contender("pytorch_user", {"use": use} | options) for name, use in uses.items()}
    return Suite(listed, contenders, rounds=rounds)


def in_host(listed, name, host, **settings):
    return Suite(listed, {name: Contender(host), "tenon": Contender(host, {"use_tenon": True})}, **settings)


def _model_case(name):
    """A voice's waveform is so sensitive that two stock runtimes differ by 3e-3."""
    voice, _, sentences = name.partition("_")
    spec = {"model": voice, "sentences": bool(sentences), "tolerance": 2e-2} if voice in models.VOICES else {}
    return cases.Case("model", name, spec)


def whole_models(names, who=None):
    def those(test):
        return named(*(name for name in names if test(models.MODELS.get(name) or models.Model(name))))

    onnx, pytorch = those(lambda model: model.exporter), those(lambda model: model.build)
    compiled = named(*models.SIX, "mimi", "minilm", *models.UNSEEN)
    contenders = {
        "onnxruntime": Contender("ort", cases=onnx),
        "openvino": Contender("ov", cases=named(*models.EIGHT, "piper_sentences", *models.UNSEEN)),
        "mnn": Contender("mnn", cases=named("nnunet2d", "vae"), tolerance=2e-2),
        "tenon_onnx": Contender("ort", {"use_tenon": True}, cases=onnx),
        "pytorch": Contender("pytorch_models", cases=pytorch),
        "tenon_enable": Contender("pytorch_models", {"use": "enable"}, cases=pytorch),
        "inductor": Contender("pytorch_models", {"backend": "inductor", "frozen": True}, cases=compiled),
        "tenon_compile": Contender("pytorch_models", {"backend": "tenon", "frozen": True}, cases=compiled),
        "tenon_unfrozen": Contender("pytorch_models", {"backend": "tenon"}, cases=named(*models.SIX, "mimi")),
    }
    contenders = {name: replace(c, tolerance=c.tolerance or 1e-3) for name, c in contenders.items()}
    listed = [_model_case(name) for name in names]
    return Suite(listed, {name: contenders[name] for name in who or contenders}, rounds=15, seconds=0.6)


def _model_suites():
    sentences = [f"{name}_sentences" for name in models.VOICES]
    others = ("resnet50", "mobilenetv2", "minilm", "resnet50_int8", "encodec_frame", "dcgan", "segnet")
    training = [cases.Case("model", name, {"train": True}) for name in ("nnunet3d", "nnunet2d", "hifigan")]
    trainers = {  # A gradient changes where rounding moves a value across a ReLU's kink.
        name: Contender("pytorch_models", {"use": use}, tolerance=3e-2)
        for name, use in (("pytorch", "stock"), ("tenon", "enable"))
    }
    flax = [
        cases.Case("flax_unet", name, {"x": [2, 128, 128, 3], "train": name == "gradient", "tolerance": 1e-2})
        for name in ("inference", "gradient")
    ]
    return {
        "models": whole_models([*models.EIGHT, "mimi"]),
        "models_other": whole_models([*sentences, *others, "acoustic_model"]),
        "models_unseen": whole_models(models.UNSEEN),
        "models_train": Suite(training, trainers, rounds=3),
        "models_jax": in_host(flax, "jax", "xla", seconds=0.6),
        "models_sizes": in_host([cases.Case("model", "nnunet_small", {"sizes": 1000})], "onnxruntime", "ort"),
    }


def _conv_suites(workloads, drawn):
    conv, plain, peers = workloads["conv"], workloads["conv_plain"], " ".join(PEERS)
    random_layers = drawn(sweeps.convs, 20) + drawn(sweeps.plain_convs, 12)
    with_dy = [case.with_spec(backward=True) for case in up_to(2e9, conv + plain)]
    large = [case for case in conv + workloads["deconv"] if cases.multiply_adds(case) >= 1e9]
    return {
        "conv": kernel(vary(conv, layout=LAYOUTS), f"{peers} mnn tenon"),
        "conv_plain": kernel(vary(plain, layout=LAYOUTS), f"{peers} tenon"),
        "conv_sweep": kernel(random_layers, f"{peers} mnn tenon"),
        "conv_fused": kernel(vary(conv[::2], layout=LAYOUTS), "tenon tenon_fused", rounds=15, seconds=0.2),
        "conv_masked": kernel(conv[1::2] + workloads["deconv"][::2], "tenon tenon_masked tenon_silent"),
        "conv_scaling": kernel(large[::2], "tenon_forward tenon_backward", rounds=1),
        "conv_half": in_pytorch(vary(up_to(7e8, conv + plain), dtype=("bf16", "f16")), rounds=3),
        "conv_train": in_pytorch(conv + drawn(sweeps.convs, 10), train=True, rounds=3),
        "conv_plain_train": in_pytorch(plain, train=True, rounds=3),
        "conv_jax": in_host(vary(with_dy, layout=["cl"]), "jax", "xla", rounds=3),
    }


def _deconv_suites(workloads, drawn):
    deconv, awkward, peers = workloads["deconv"], workloads["deconv_awkward"], " ".join(PEERS)
    wide = [case for case in deconv if min(case["x"][1], case["out_channels"]) >= 64 * case["groups"]]
    few_pixels = [case for case in awkward if case.name.startswith("few_pixels")]
    return {
        "deconv": kernel(vary(deconv, layout=LAYOUTS), f"{peers} tenon tenon_1_thread"),
        "deconv_sweep": kernel(drawn(sweeps.deconvs, 30), f"{peers} tenon"),
        "deconv_awkward": kernel(vary(awkward, layout=LAYOUTS) + drawn(sweeps.unusual_deconvs, 20), f"{peers} tenon"),
        "deconv_int8": kernel(wide, "tenon tenon_int8", rounds=3),
        "deconv_user": in_pytorch(vary(deconv, layout=LAYOUTS), rounds=3),
        "deconv_half": in_pytorch(vary(up_to(6e8, deconv), dtype=("bf16", "f16")), rounds=3),
        "deconv_train": in_pytorch(deconv + few_pixels, train=True, rounds=3),
        "deconv_lengths": in_pytorch([case for case in deconv if len(case["x"]) == 3][:2], rounds=1, lengths=True),
        "deconv_onnx": in_host(deconv, "onnxruntime", "ort", rounds=3),
        "deconv_jax": in_host(vary(up_to(1e9, deconv), layout=["cl"]), "jax", "xla", rounds=3),
        "streaming": in_pytorch(workloads["streaming"], "freeze"),
    }


def _lstm_suites(workloads, drawn):
    lstm = workloads["lstm"]
    without_projection = up_to(2e9, [cases.lstm_case(case.spec | {"projection": 0}) for case in lstm])
    large_weights = [case for case in lstm if case["batch"] == 1 and cases.lstm_weight_count(case) * 4 > 4 << 20]
    large_steps = [case.with_spec(steps=min(case["steps"], 10)) for case in lstm if case["batch"] > 1]
    random_plain = [cases.lstm_case(case.spec | {"projection": 0}) for case in drawn(sweeps.lstms, 12)]
    return {
        "lstm": kernel(lstm, "pytorch onednn tenon"),
        "lstm_sweep": kernel(drawn(sweeps.lstms, 20), "pytorch onednn tenon", rounds=3),
        "lstm_plain": kernel(without_projection, f"{' '.join(PEERS)} tenon"),
        "lstm_int8": kernel(large_weights, "tenon tenon_int8_weights"),
        "lstm_scaling": kernel(large_steps, "tenon_forward tenon_4_cores", rounds=1),
        "lstm_user": in_pytorch(lstm, "freeze", rounds=3),
        "lstm_user_sweep": in_pytorch(drawn(sweeps.lstms, 20), rounds=3),
        "lstm_train": in_pytorch(up_to(2e9, lstm), train=True, rounds=3),
        "lstm_jax": in_host(lstm, "jax", "xla", rounds=3),
        "lstm_jax_sweep": in_host(drawn(sweeps.lstms, 12), "jax", "xla", rounds=3),
        "lstm_onnx_sweep": in_host(random_plain, "onnxruntime", "ort", rounds=3),
    }


def _pool_suites(workloads, drawn):
    unpool, awkward = vary(workloads["unpool"], layout=LAYOUTS), vary(workloads["pool_awkward"], layout=LAYOUTS)
    over_1_mb = drawn(sweeps.pools, 20, ops=["unpool"], least_cells=1 << 19)
    forward = drawn(sweeps.pools, 24, ops=["pool", "unpool"])
    in_onnx = [replace(case, layout="cf", dtype="f32") for case in forward if "nans" not in case.spec]
    every_peer = {"rounds": 3, "peers": ()}
    return {
        "unpool": kernel(unpool, "pytorch onnxruntime limit tenon", **every_peer),
        "unpool_user": in_pytorch(unpool),
        "unpool_user_sweep": in_pytorch(over_1_mb),
        "pool": kernel(vary(unpool, op=["pool"]), "pytorch onnxruntime tenon", **every_peer),
        "pool_sweep": kernel(awkward + drawn(sweeps.pools, 50), "pytorch tenon", rounds=3),
        "pool_user_sweep": in_pytorch(forward, rounds=3),
        "pool_onnx_sweep": in_host(in_onnx, "onnxruntime", "ort", rounds=3),
        "convert": kernel(vary(workloads["reorder"], layout=LAYOUTS), "pytorch onednn limit tenon", **every_peer),
        "convert_sweep": kernel(drawn(sweeps.conversions, 20), "pytorch onednn tenon", rounds=3),
    }


def build(workloads, seed, count=None, baseline=None):
    """`count` replaces each sweep's own. `baseline` is the lib folder of another build, to time beside this one."""

    def drawn(sweep, usual_count, **options):
        return sweep(seed, count or usual_count, **options)

    suites = _model_suites()
    for family in (_conv_suites, _deconv_suites, _lstm_suites, _pool_suites):
        suites |= family(workloads, drawn)
    for suite in suites.values():
        if baseline and suite.contenders.get("tenon") == KERNELS["tenon"] and "pytorch" in suite.contenders:
            suite.contenders["baseline"] = Contender("abi", env={"BENCH_LIBRARIES": str(baseline.resolve())})
    twins = {f"{name}_avx2": replace(suite, env=suite.env | AVX2) for name, suite in suites.items()}
    uncompiled = ("onnxruntime", "openvino", "mnn", "tenon_onnx", "pytorch", "tenon_enable")
    twins["models_avx2"] = replace(whole_models(models.EIGHT, uncompiled), env=AVX2)
    return suites | twins


def in_whole_run(name):
    return not name.endswith("_avx2") or name.removesuffix("_avx2") in ON_AVX2
