"""The translation of ATen graphs for torch.compile(backend="tenon"). What is left runs as it is, without Inductor's
C++ compiler, so that many graphs can be tried."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tenon
from random_graphs import random_graph
from torch_support import assert_same, left_to_inductor, without_inductor


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    with without_inductor(), torch.no_grad():
        yield


class Random(nn.Module):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph
        self.weights = nn.ParameterDict({name: torch.from_numpy(array) for name, array in graph.weights.items()})

    def forward(self, x):
        return self.graph.evaluate(x, dict(self.weights.items()))


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    graph, dynamic = random_graph(seed), seed % 4 == 0
    model = Random(graph)
    compiled = torch.compile(model, backend="tenon", fullgraph=True, dynamic=dynamic)
    for batch, size in [(2, 12), (5, 28)][: 1 + dynamic]:
        x = torch.from_numpy(graph.example(batch, size))
        for got, stock, exact in zip(compiled(x), model(x), graph.in_f64(x.numpy()), strict=True):
            exact = torch.from_numpy(exact)
            assert_same(got, stock, tolerance=1e9)  # its dtype and strides
            assert (got - exact).abs().max() <= max(1e-4 * exact.abs().max(), 4 * (stock - exact).abs().max())
    assert set(tenon.stats()) == {"graph"}
    assert all("no convolution" in why for op, why in left_to_inductor().items() if op not in ("amax", "softmax"))


class After(nn.Module):
    """A convolution, and then each of some functions."""

    def __init__(self, rank, functions):
        super().__init__()
        self.conv, self.functions = getattr(nn, f"Conv{rank}d")(3, 8, 1), functions
        self.modules_too = nn.ModuleList(each for each in functions if isinstance(each, nn.Module))
        for tensor in (*self.modules_too.parameters(), *self.modules_too.buffers()):
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def forward(self, x):
        y = self.conv(x)
        return [function(y) + 0.5 for function in self.functions]


def normed(layer):
    return nn.utils.parametrizations.weight_norm(layer)


class PerPixel(nn.Sequential):
    def forward(self, y):
        return super().forward(y.movedim(1, -1)).movedim(-1, 1)


KINDS = {
    "elementwise": lambda: [
        *(F.silu, F.hardswish, F.hardsigmoid, F.relu6, F.selu, torch.cos, torch.square, nn.PReLU(8)),
        lambda y: F.gelu(y, approximate="tanh"),
        lambda y: F.leaky_relu_(y * 2, 0.3).add_(y, alpha=3).clamp_(min=-1),
        lambda y: torch.minimum(1 - y, (y.abs() + 1).rsqrt()),
        lambda y: F.glu(y, 1) / y.shape[-1],
        lambda y: y.half().float(),
    ],
    "layout": lambda: [
        lambda y: y[:, -1, 1:-2, ::2],
        lambda y: y.transpose(1, -1).flatten(1),
        lambda y: y.mean((2, 3), keepdim=True).expand_as(y).unsqueeze(-1).squeeze(-1),
        lambda y: torch.cat(y.chunk(3, 1)[::-1], 1).flip(2, 3),
        lambda y: F.pad(y, (2, -1, 0, 3), value=-2.5),
        *(lambda y, mode=mode: F.pad(y, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
        nn.PixelShuffle(2),
    ],
    "resize": lambda: [
        nn.Upsample(scale_factor=3),
        nn.Upsample(scale_factor=0.5, mode="bilinear"),
        *(nn.Upsample((11, 23), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")),
        lambda y: F.interpolate(y, [2 * y.shape[2] + 1, 4], mode="bilinear", align_corners=True),
    ],
    "norms": lambda: [
        *(nn.BatchNorm2d(8), nn.InstanceNorm2d(8), nn.InstanceNorm2d(8, affine=True), nn.GroupNorm(2, 8)),
        lambda y: F.layer_norm(y.permute(0, 2, 3, 1), [8]),
        lambda y: y.var(1) + y.sum(1),
        lambda y: sum(torch.var_mean(y, (2, 3), correction=0)),
    ],
    "layers": lambda: [
        normed(nn.Conv2d(8, 4, (3, 2), 2, 1, groups=2)),
        normed(nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1)),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        lambda y: F.max_unpool2d(*F.max_pool2d(y, 2, return_indices=True), 2, output_size=y.shape),
        lambda y: F.max_pool1d(y.flatten(2), 2),
    ],
    "linear": lambda: [
        PerPixel(nn.LayerNorm(8), nn.Linear(8, 40), nn.GELU(), nn.Linear(40, 8, bias=False)),
        PerPixel(normed(nn.Linear(8, 1))),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    ],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_node_joins_the_region(kind, dynamic):
    model = After(2, KINDS[kind]()).eval()
    compiled = torch.compile(model, backend="tenon", fullgraph=True, dynamic=dynamic)
    for shape in [(2, 3, 6, 7), (4, 3, 10, 13)][: 1 + dynamic]:
        x = torch.randn(shape)
        assert_same(compiled(x), model(x), tolerance=1e-3 if kind == "elementwise" else None)
    assert left_to_inductor() == {}
    assert tenon.stats() == {"graph": 1 + dynamic}


def test_what_is_left_is_right_and_has_its_reason():
    functions = [
        lambda y: y + torch.ones(1, dtype=torch.float64),
        lambda y: y.abs() ** 1.7,
        lambda y: F.interpolate(F.instance_norm(F.pad(y.softmax(1), (1, 1), "circular")), scale_factor=2),
        lambda y: torch.native_layer_norm(y, [7], None, None, 1e-5)[1],
        lambda y: y[0] @ y[1].T,
    ]
    model, x = After(1, functions), torch.randn(2, 3, 7)
    assert_same(torch.compile(model, backend="tenon", fullgraph=True)(x), model(x), tolerance=1e-4)
    left = left_to_inductor()
    assert "float64" in left["add"]
    assert "exponent" in left["pow"]
    assert "no convolution" in left["interpolate"]
    assert "no weight" in left["mm"]
    assert "statistics" in left["native_layer_norm"]
    assert "with 1 convolution" in tenon.report()


# ---- Faults that other graph compilers have shipped ----


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def batch_norm():
    layer = nn.BatchNorm2d(136)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.uniform_(0.5, 2)
    return layer


def over_live_data(x, conv):
    a = x.tanh()
    return conv(a) + a, a * 2, conv(a.transpose(2, 3)).add_(a.transpose(2, 3))


CONSTANT = torch.randn(1, 136, 10, 10)
FAULTS = {
    "a fused add is lost": lambda: (lambda x, conv: conv(x) + CONSTANT, nn.Conv2d(136, 136, 1, groups=4)),
    "a residual is summed over live data": lambda: (over_live_data, nn.Conv2d(136, 136, 3, padding=1)),
    "a promotion is dropped": lambda: (lambda x, conv: (conv(x) + CONSTANT.double()).float(), nn.Conv2d(136, 136, 1)),
    "folding forgets the bias": lambda: (lambda x, a, b: b(a(x)), nn.Conv2d(136, 136, 3, groups=136), batch_norm()),
    "a negative pad is folded in": lambda: (lambda x, conv: conv(F.pad(x, [-1] * 4)), nn.Conv2d(136, 8, 3)),
    "same with an even kernel": lambda: (
        lambda x, conv: conv(x),
        nn.Conv2d(136, 8, 4, padding="same", dilation=(1, 2)),
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", FAULTS)
def test_faults(name):
    model, x = Function(*FAULTS[name]()).eval(), torch.randn(1, 136, 10, 10)
    assert_same(torch.compile(model, backend="tenon", fullgraph=True)(x), model(x))
    assert set(tenon.stats()) == {"graph"}
