"""Seeded random graphs of convolutions and the nodes around them, for any host.

    graph = random_graph(seed)
    x = graph.example(batch=2, size=12)
    expected = graph.in_f64(x)

Nodes have ONNX's names and attributes. `graph.evaluate` runs them as plain PyTorch calls, which a compiler can trace.
A graph suits any batch, and any size that is a multiple of 4 from 8 on.
"""

from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F


def _pad(x, pads, mode="constant"):
    starts, ends = pads[: x.ndim], pads[x.ndim :]
    amounts = [amount for axis in range(x.ndim - 1, 1, -1) for amount in (starts[axis], ends[axis])]
    return F.pad(x, amounts, {"edge": "replicate"}.get(mode, mode))


def _of_rank(name, x):
    return getattr(F, f"{name}{x.ndim - 2}d")


def _conv(x, w, b=None, *, strides, pads, dilations, group):
    return _of_rank("conv", x)(x, w, b, strides, pads[: len(strides)], dilations, group)


def _conv_transpose(x, w, b=None, *, strides, pads):
    return _of_rank("conv_transpose", x)(x, w, b, strides, pads[: len(strides)])


def _resize(x, roi, scales, *, mode, **_):
    linear = ["linear", "bilinear", "trilinear"][x.ndim - 3]
    return F.interpolate(x, scale_factor=scales[2:], mode=linear if mode == "linear" else mode)


def _slice(x, starts, ends, axes, steps):
    if steps == [-1]:
        return x.flip(axes)
    return x[(slice(None),) * axes[0] + (slice(starts[0], ends[0]),)]


OPERATORS = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Max": torch.maximum,
    "Pow": torch.pow,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Sin": torch.sin,
    "Exp": torch.exp,
    "Erf": torch.erf,
    "Neg": torch.neg,
    "Abs": torch.abs,
    "Sqrt": torch.sqrt,
    "Reciprocal": torch.reciprocal,
    "Gelu": F.gelu,
    "HardSwish": F.hardswish,
    "Clip": torch.clamp,
    "Elu": lambda x, alpha: F.elu(x, alpha),
    "LeakyRelu": lambda x, alpha: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: F.prelu(x, slope.flatten()),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": lambda x, kernel_shape, strides: _of_rank("max_pool", x)(x, kernel_shape, strides),
    "AveragePool": lambda x, kernel_shape, strides: _of_rank("avg_pool", x)(x, kernel_shape, strides),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "ReduceMean": lambda x, axes: x.mean(axes, keepdim=True),
    "BatchNormalization": lambda x, scale, bias, mean, variance: F.batch_norm(x, mean, variance, scale, bias),
    "InstanceNormalization": lambda x, scale, bias: F.instance_norm(x, weight=scale, bias=bias),
    "Pad": _pad,
    "Slice": _slice,
    "Split": lambda x, sizes, axis: x.split(sizes, axis),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Resize": _resize,
    "DepthToSpace": lambda x, blocksize, mode: F.pixel_shuffle(x, blocksize),
    "Shape": lambda x: list(x.shape),
    "Reshape": lambda x, shape: x.reshape([x.shape[0], *shape[1:]]),
    "Softmax": lambda x, axis: x.softmax(axis),
}


@dataclass
class Node:
    op: str
    inputs: list  # A string names a value or a weight. Anything else is a constant: a number, a list or None.
    outputs: list
    attributes: dict


@dataclass
class Graph:
    """Its input is named "x"."""

    rank: int
    channels: int
    nodes: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)

    def example(self, batch=1, size=8):
        shape = (batch, self.channels, *[size * 4 if self.rank == 1 else size] * self.rank)
        return np.random.default_rng(size).standard_normal(shape, np.float32)

    def evaluate(self, x, weights):
        values = {"x": x, **weights}
        for node in self.nodes:
            operands = [values[item] if isinstance(item, str) else item for item in node.inputs]
            results = OPERATORS[node.op](*operands, **node.attributes)
            for name, result in zip(node.outputs, results if len(node.outputs) > 1 else [results], strict=True):
                values[name] = result
        return [values[name] for name in self.outputs]

    def in_f64(self, x):
        weights = {name: torch.from_numpy(array).double() for name, array in self.weights.items()}
        return [y.numpy() for y in self.evaluate(torch.from_numpy(x).double(), weights)]


@dataclass(frozen=True)
class Value:
    """Each spatial axis has `scale` times the input's size, plus `extra`."""

    name: str
    channels: int
    scale: Fraction = Fraction(1)
    extra: int = 0


class Builder:
    """Each `add_` method appends a few nodes after a value, and returns the last one's."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.rank = self.pick(1, 1, 2, 2, 3)
        self.graph = Graph(self.rank, self.pick(1, 3, 16))
        self.values = [Value("x", self.graph.channels)]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weight(self, *shape, mean=0.0, spread=1.0):
        name = f"w{len(self.graph.weights)}"
        self.graph.weights[name] = (mean + spread * self.rng.uniform(-1, 1, shape)).astype(np.float32)
        return name

    def per_channel(self, x, **size):
        return self.weight(*self.pick((), (1,)), x.channels, *[1] * self.rank, **size)

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [f"{op}{len(self.graph.nodes)}_{i}" for i in range(outputs)]
        operands = [item.name if isinstance(item, Value) else item for item in inputs]
        self.graph.nodes.append(Node(op, operands, names, attributes))
        like = next(item for item in inputs if isinstance(item, Value))
        results = [replace(like, name=name) for name in names]
        return results if outputs > 1 else results[0]

    def partner(self, x, same_channels=True):
        """An earlier value of the same size, which is thus used twice."""
        fitting = [v for v in self.values if (v.scale, v.extra) == (x.scale, x.extra)]
        return self.pick(*[v for v in fitting if v.channels == x.channels or not same_channels] or [x])

    def add_conv(self, x, channels=None, weight=None):
        channels = channels or self.pick(x.channels, x.channels, 8, 16, 20, 32)
        kernel = self.pick(*[(1, 3, 3, 5, 7, 11), (1, 3, 3, 3, 5), (1, 3, 3)][self.rank - 1]) if not weight else 3
        dilation = self.pick(1, 1, 1, 2, 3) if self.rank < 3 else 1
        halves = x.scale > Fraction(1, 2) and not x.extra and not weight and self.pick(True, *[False] * 5)
        group = self.pick(1, 1, 1, int(np.gcd(channels, x.channels))) if not weight else 1
        shape = (channels, x.channels // group, *[kernel] * self.rank)
        weight = weight or self.weight(*shape, spread=np.sqrt(3 / np.prod(shape[1:])))
        bias = self.pick([], [self.weight(channels)], [self.weight(channels)])
        sizes = {"strides": [1 + halves] * self.rank, "pads": [dilation * (kernel // 2)] * 2 * self.rank}
        y = self.node("Conv", x, weight, *bias, dilations=[dilation] * self.rank, group=group, **sizes)
        return replace(y, channels=channels, scale=x.scale / (1 + halves))

    def add_twins(self, x):
        """Two layers of one shape, whose weights may be the very same."""
        shape = (x.channels, x.channels, *[3] * self.rank)
        first, second = (self.weight(*shape, spread=np.sqrt(3 / np.prod(shape[1:]))) for _ in range(2))
        y = self.add_activation(self.add_conv(x, x.channels, first))
        return self.node("Add", self.add_conv(y, x.channels, self.pick(first, second)), x)

    def add_upsampling(self, x):
        if x.scale > 1 or (x.scale == 1 and self.rank == 3):
            return self.add_pool(x)
        kind, channels, scales = self.pick("transposed", "nearest", "linear", "shuffle"), x.channels, [2.0] * self.rank
        if kind == "shuffle" and self.rank == 2 and channels % 4 == 0:
            y, channels = self.node("DepthToSpace", x, blocksize=2, mode="CRD"), channels // 4
        elif kind == "nearest":
            rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            y = self.node("Resize", x, None, [1.0, 1.0, *scales], mode=kind, **rounding)
        elif kind == "linear" and self.rank > 1:
            y = self.node("Resize", x, None, [1.0, 1.0, *scales], mode=kind)
        else:
            kernel, channels = self.pick(2, 4), self.pick(8, 16)
            weight = self.weight(x.channels, channels, *[kernel] * self.rank, spread=x.channels**-0.5)
            sizes = {"strides": [2] * self.rank, "pads": [kernel // 2 - 1] * 2 * self.rank}
            y = self.node("ConvTranspose", x, weight, self.weight(channels), **sizes)
        return replace(y, channels=channels, scale=x.scale * 2, extra=x.extra * 2)

    def add_pool(self, x):
        if x.scale <= Fraction(1, 2) or x.extra:
            return self.node("Mul", x, self.node("Sigmoid", self.node("GlobalAveragePool", x)))
        two = [2] * self.rank
        y = self.node(self.pick("MaxPool", "AveragePool"), x, kernel_shape=two, strides=two)
        return replace(y, scale=x.scale / 2)

    def add_activation(self, x):
        plain = self.pick("Relu", "Sigmoid", "Tanh", "Gelu", "HardSwish", "Neg", "Abs", "Erf")
        return self.pick(
            lambda: self.node(plain, x),
            lambda: self.node(plain, x),
            lambda: self.node(self.pick("LeakyRelu", "Elu"), x, alpha=0.25),
            lambda: self.node("Clip", x, -0.5, 2.0),
            lambda: self.node("PRelu", x, self.weight(x.channels, *[1] * self.rank)),
            lambda: self.node("Mul", x, self.node("Sigmoid", x)),
            lambda: self.node("Exp", self.node("Tanh", x)),
            lambda: self.node("Div", x, self.node("Sqrt", self.node("Add", self.node("Mul", x, x), 1.0))),
        )()

    def add_snake(self, x):
        alpha = replace(x, name=self.per_channel(x, mean=1, spread=0.5))
        wave = self.node("Pow", self.node("Sin", self.node("Mul", alpha, x)), 2.0)
        return self.node("Add", x, self.node("Mul", self.node("Reciprocal", alpha), wave))

    def add_gate(self, x):
        a, b = self.node("Split", self.add_conv(x, 16), [8, 8], outputs=2, axis=1)
        return replace(self.node("Mul", self.node("Tanh", a), self.node("Sigmoid", b)), channels=8)

    def add_arithmetic(self, x):
        other = self.pick(
            lambda: self.partner(x),
            lambda: self.partner(x),
            lambda: self.per_channel(x),
            lambda: self.node("ReduceMean", self.partner(x, same_channels=False), [1]).name,
            lambda: self.weight(1),
        )()
        y = self.node(self.pick("Add", "Add", "Sub", "Mul", "Max"), *self.pick((x, other), (other, x)))
        return replace(x, name=y.name)

    def add_norm(self, x):
        """After a convolution, so that no channel is constant; often on a mean far above the spread."""
        x = self.add_conv(x, self.pick(8, 16))
        x = self.pick(lambda: x, lambda: self.node("Add", x, self.per_channel(x, mean=60, spread=0.5)))()
        affine = self.weight(x.channels, mean=1, spread=0.5), self.weight(x.channels)
        kind = self.pick("batch", "instance", "group", "adaptive", "layer")
        if kind == "batch":
            moments = self.weight(x.channels), self.weight(x.channels, mean=900, spread=100)
            return self.node("BatchNormalization", x, *affine, *moments)
        if kind == "instance":
            return self.node("InstanceNormalization", x, *affine)
        if kind == "group":
            plain = self.weight(4, mean=1, spread=0), self.weight(4, spread=0)
            y = self.node("InstanceNormalization", self.node("Reshape", x, [0, 4, -1]), *plain)
            y = self.node("Reshape", y, self.node("Shape", x))
        else:
            axes = [1] if kind == "layer" else list(range(2, 2 + self.rank))
            centred = self.node("Sub", x, self.node("ReduceMean", x, axes))
            variance = self.node("ReduceMean", self.node("Mul", centred, centred), axes)
            y = self.node("Div", centred, self.node("Sqrt", self.node("Add", variance, 1e-3)))
        return self.node("Add", self.node("Mul", y, self.per_channel(x, mean=1, spread=0.5)), self.per_channel(x))

    def add_layout(self, x):
        kind = self.pick("pad", "pad", "concat", "concat", "flip", "channels")
        if kind == "pad" and abs(x.extra) < 2:
            mode = self.pick("constant", "reflect", "edge")
            start, end = self.pick((1, 1), (2, 0), (0, 1), (-1, 1) if mode == "constant" else (1, 0))
            y = self.node("Pad", x, [0, 0, *[start] * self.rank, 0, 0, *[end] * self.rank], mode=mode)
            return self.add_conv(replace(y, extra=x.extra + start + end))
        if kind == "concat" and x.channels <= 32:
            other = self.partner(x, same_channels=False)
            return replace(self.node("Concat", x, other, axis=1), channels=x.channels + other.channels)
        if kind == "channels" and x.channels > 4:
            return replace(self.node("Slice", x, [1], [-2], [1], [1]), channels=x.channels - 3)
        return self.node("Slice", x, [-1], [-(2**63) + 1], [self.pick(1, 2)], [-1])

    def add_foreign(self, x):
        """A node that may stay with the host, on a path that leaves a region and comes back."""
        return self.node("Add", x, self.node("Softmax", x, axis=1))


def random_graph(seed, steps=8):
    builder = Builder(seed)
    kinds = ["conv"] * 3 + ["activation", "arithmetic", "norm", "layout"] * 2
    kinds += ["twins", "upsampling", "pool", "snake", "gate", "foreign"]
    values = builder.values
    values.append(builder.add_conv(values[0], 16))
    for _ in range(steps):
        source = builder.pick(values[-1], values[-1], values[-1], builder.pick(*values))
        values.append(getattr(builder, f"add_{builder.pick(*kinds)}")(source))
    graph = builder.graph
    read = {item for node in graph.nodes for item in node.inputs if isinstance(item, str)}
    also_read = builder.pick(*values[1:])
    graph.outputs = [value.name for value in values[1:] if value.name not in read or value is also_read]
    graph.weights = {name: array for name, array in graph.weights.items() if name in read}
    return graph
