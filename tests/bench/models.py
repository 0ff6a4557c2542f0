"""The whole models, from their own packages. Their weights and ONNX files are made once and kept in a cache folder.

    module, x = models.in_pytorch("hifigan")
    path, feeds = models.in_onnx("piper")

`python -m bench.models [NAME...]` fills the cache. A model's package is imported only when the model is built.
"""

import functools
import json
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tenon-bench"
OPSET = 17
# The modules that take longest to import.
PACKAGES = (
    "transformers.models.encodec.modeling_encodec",
    "diffusers.models.autoencoders.autoencoder_kl",
    "dynamic_network_architectures.architectures.unet",
)


@dataclass(frozen=True)
class Model:
    title: str
    build: Callable | str | None = None  # makes the PyTorch module, or names a function of bench.networks that does
    shape: tuple = ()  # of its one input
    free_axes: tuple = ()  # those beside the batch that may have any size
    vocabulary: int = 0  # if the input is of tokens
    pretrained: bool = False
    weights_of: str = ""  # the model whose weights it shares
    exporter: str | None = "torchscript"  # or "dynamo"; None if ONNX cannot hold it


def _one_output(model, method="__call__", key=0):
    import torch

    class OneOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return getattr(self.model, method)(x)[key]

    return OneOutput()


def _transformers(name, config=None, **settings):
    import transformers

    return getattr(transformers, name)(getattr(transformers, config or name.replace("Model", "Config"))(**settings))


def _nnunet(rank, widths):
    from dynamic_network_architectures.architectures.unet import PlainConvUNet
    from torch import nn

    return PlainConvUNet(
        input_channels=1,
        n_stages=len(widths),
        features_per_stage=widths,
        conv_op=getattr(nn, f"Conv{rank}d"),
        kernel_sizes=3,
        strides=[1] + [2] * (len(widths) - 1),
        n_conv_per_stage=2,
        num_classes=3,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=getattr(nn, f"InstanceNorm{rank}d"),
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


def _vae():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).decoder


def _mimi():
    from transformers import MimiModel

    return _one_output(MimiModel.from_pretrained("kyutai/mimi"), "decode")


def _minilm():
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    return _one_output(_transformers("BertModel", **sizes))


def _encodec():
    return _transformers("EncodecModel").decoder


def _oobleck():
    from diffusers import AutoencoderOobleck

    return AutoencoderOobleck().decoder


def _torchvision(name, **settings):
    from torchvision.models import get_model

    return get_model(name, **settings)


def _deeplab():
    return _one_output(_torchvision("deeplabv3_resnet50", weights_backbone=None), key="out")


MODELS = {
    "piper": Model("Piper, 100 phonemes"),
    "kokoro": Model("Kokoro, 64 phonemes"),
    "hifigan": Model("HiFi-GAN", lambda: _transformers("SpeechT5HifiGan", "SpeechT5HifiGanConfig"), (1, 125, 80), (1,)),
    "encodec": Model("EnCodec decoder", _encodec, (1, 128, 225), (2,)),
    "dac": Model("DAC decoder", lambda: _transformers("DacModel").decoder, (1, 1024, 43), (2,)),
    "nnunet3d": Model("nnU-Net 3D", lambda: _nnunet(3, (32, 64, 128, 256, 320)), (1, 1, 64, 64, 64), (2, 3, 4)),
    "nnunet2d": Model("nnU-Net 2D", lambda: _nnunet(2, (32, 64, 128, 256, 512, 512)), (1, 1, 384, 384), (2, 3)),
    "vae": Model("VAE decoder", _vae, (1, 4, 16, 16), (2, 3)),
    "mimi": Model("Mimi decoder", _mimi, (1, 8, 25), (2,), vocabulary=2048, pretrained=True, exporter="dynamo"),
    "oobleck": Model("Stable Audio's decoder", _oobleck, (1, 64, 10), (2,)),
    "deeplab": Model("DeepLabV3", _deeplab, (1, 3, 192, 192), (2, 3)),
    "vgg16": Model("VGG-16's features", lambda: _torchvision("vgg16").features, (1, 3, 224, 224), (2, 3)),
    "video_resnet": Model("3D ResNet-18", lambda: _torchvision("r3d_18"), (1, 3, 8, 112, 112), (2, 3, 4)),
    "resnet50": Model("ResNet-50", lambda: _one_output(_transformers("ResNetModel")), (1, 3, 224, 224), (2, 3)),
    "mobilenetv2": Model("MobileNetV2", lambda: _one_output(_transformers("MobileNetV2Model")), (1, 3, 224, 224)),
    "minilm": Model("MiniLM, a transformer", _minilm, (1, 128), (1,), vocabulary=30522),
    "resnet50_int8": Model("ResNet-50, quantized"),
    "encodec_frame": Model("EnCodec decoder, one frame", _encodec, (1, 128, 1), weights_of="encodec"),
    "dcgan": Model("DCGAN generator", "dcgan", (16, 100, 1, 1)),
    "segnet": Model("SegNet", "segnet", (1, 3, 96, 128), exporter=None),
    "acoustic_model": Model("Projected-LSTM acoustic model, one frame", "acoustic_model", (1, 320, 1), exporter=None),
    "nnunet_small": Model("A two-stage nnU-Net", lambda: _nnunet(2, (32, 64)), (1, 1, 66, 66), (2, 3)),
}
SIX = ("hifigan", "encodec", "dac", "nnunet3d", "nnunet2d", "vae")
EIGHT = ("piper", "kokoro", *SIX)
UNSEEN = ("oobleck", "deeplab", "vgg16", "video_resnet")  # kept out of tuning

VOICES = {
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
# Kokoro's waveform hangs on phases at the cut of atan, and changes wholly with the last bit of an input. Compare this.
KOKORO_CHECKED = "/decoder/decoder/generator/ups.0/ConvTranspose_output_0"
# "Good morning." "The joint holds without a nail." "A tenon fits into a mortise, and it stays there."
SENTENCES = (
    "ɡˈʊd mˈɔːɹnɪŋ.",  # noqa: RUF001
    "ðə dʒˈɔɪnt hˈoʊldz wɪðˌaʊt ɐ nˈeɪl.",  # noqa: RUF001
    "ɐ tˈɛnən fˈɪts ˌɪntʊ ɐ mˈɔːɹtɪs, ænd ɪt stˈeɪz ðˈɛɹ.",  # noqa: RUF001
)


def cached(name, make):
    """`make` writes the path that it is given, so that no reader sees half a file."""
    path = CACHE / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{os.getpid()}.{path.name}")
        make(partial)
        partial.rename(path)
    return path


def example(name, shape=None):
    """The model's input, or one like it of another shape."""
    model, rng = MODELS[name], np.random.default_rng(0)
    shape = shape or model.shape
    return rng.integers(model.vocabulary, size=shape) if model.vocabulary else rng.standard_normal(shape, np.float32)


def _build(model):
    from bench import networks

    return (getattr(networks, model.build) if isinstance(model.build, str) else model.build)().eval()


def _save_random_weights(name, path):
    """Each layer is scaled to give unit variance, or activations would sink into denormals. Vectors are disturbed,
    since a runtime may drop a bias of zeros or a scale of ones."""
    import torch
    from torch import nn

    def to_unit_variance(layer, _, y):
        deviation = y.std()
        names = dict(layer.named_parameters())  # Under weight_norm, of either API, a factor carries the scale.
        names.get("parametrizations.weight.original0", names.get("weight_g", layer.weight)).div_(deviation)
        if layer.bias is not None:
            layer.bias.div_(deviation)
        return y / deviation

    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        module = _build(MODELS[name])
        for parameter in module.parameters():
            if parameter.squeeze().ndim <= 1:
                parameter += 0.05 * torch.randn_like(parameter)
        for layer in module.modules():
            if isinstance(layer, nn.modules.conv._ConvNd | nn.Linear):
                layer.register_forward_hook(to_unit_variance)
        module(torch.from_numpy(example(name)))
    torch.save(module.state_dict(), path)


def _weights(name):
    owner = MODELS[name].weights_of or name
    return cached(f"{owner}.pt", functools.partial(_save_random_weights, owner))


def in_pytorch(name):
    """The module, in eval mode, and its input."""
    import torch
    from transformers.initialization import no_init_weights

    model, x = MODELS[name], torch.from_numpy(example(name))
    if model.pretrained:
        return _build(model), x
    with no_init_weights():
        module = _build(model)
    module.load_state_dict(torch.load(_weights(name), mmap=True))
    return module, x


def _export(name, dynamic, dynamo, path):
    import torch

    module, x = in_pytorch(name)
    axes = {axis: f"axis{axis}" for axis in (0, *MODELS[name].free_axes)}
    sizes = (
        {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.AUTO)]} if dynamo else {"dynamic_axes": {"x": axes}}
    )
    settings = {"external_data": False, "verbose": False} if dynamo else {"opset_version": OPSET}
    settings |= {"input_names": ["x"], "output_names": ["y"]} | (sizes if dynamic else {})
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), path, dynamo=dynamo, **settings)


def _quantize(name, path):
    from onnxruntime import quantization

    source, feeds = in_onnx(name)

    class Samples(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter([feeds]), None)

    quantization.quantize_static(source, path, Samples(), activation_type=quantization.QuantType.QUInt8)


def _voice_feeds(name, ids):
    """Piper's noise is off, so that its audio can be compared. Kokoro's style is random."""
    ids = np.int64([ids])
    if name == "piper":
        return {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0, 1, 0])}
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def _download(repository, file):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    return Path(try_to_load_from_cache(repository, file) or hf_hub_download(repository, file))


def sentences(name):
    """A voice's feeds for real sentences of several lengths."""
    repository, file = VOICES[name]
    if name == "piper":
        table = json.loads(_download(repository, f"{file}.json").read_bytes())["phoneme_id_map"]
        return [_voice_feeds(name, [table[s][0] for s in f"^_{'_'.join(text)}_$"]) for text in SENTENCES]
    table = json.loads(_download(repository, "tokenizer.json").read_bytes())["model"]["vocab"]
    return [_voice_feeds(name, [table[s] for s in f"${text}$"]) for text in SENTENCES]


def in_onnx(name, *, dynamic=False, dynamo=False):
    """The file's path, and its feeds. `dynamic` frees the batch and the sizes; `dynamo` picks the newer exporter."""
    if name in VOICES:
        ids = np.random.default_rng(0).integers(14, 60, {"piper": 100, "kokoro": 64}[name])
        return _download(*VOICES[name]), _voice_feeds(name, ids)
    if (source := name.removesuffix("_int8")) != name:
        return cached(f"{name}.onnx", functools.partial(_quantize, source)), {"x": example(source)}
    dynamo |= MODELS[name].exporter == "dynamo"
    file = f"{name}{'.dynamic' * dynamic}{'.dynamo' * dynamo}.onnx"
    return cached(file, functools.partial(_export, name, dynamic, dynamo)), {"x": example(name)}


def exact_output(name):
    """The output in f64, of a model that both PyTorch and ONNX have."""

    def compute(path):
        import torch

        module, x = in_pytorch(name)
        with torch.no_grad():
            np.save(path, module.double()(x.double() if x.is_floating_point() else x).numpy())

    if MODELS[name].build and MODELS[name].exporter:
        return np.load(cached(f"{name}.f64.npy", compute), mmap_mode="r")


def prepare(name):
    """Makes all that a timing would otherwise wait for."""
    if not MODELS[name].exporter:
        return _weights(name)
    exact_output(name)
    return in_onnx(name, dynamic=name == "nnunet_small")[0]


if __name__ == "__main__":
    for chosen in sys.argv[1:] or MODELS:
        prepare(chosen)
