"""Random cases. A sweep takes its kinds in turn, so that even a short one has them all, and a seed fixes it."""

import itertools
import math
import random

from bench import cases

LAYOUTS = ("cf", "cl")
MOST_CELLS = 4 << 20  # in one tensor of a layer


class Dice(random.Random):
    def spread(self, low, high):
        """A whole number, uniform in its logarithm."""
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def channels(self, low=16, high=1024):
        return self.spread(low, high) if self.random() < 0.3 else 16 * self.spread(low / 16, high / 16)

    def rank(self):
        return self.choices((1, 2, 3), (3, 6, 1))[0]

    def shape(self, channels, rank, sides=None):
        side = self.spread(*sides or {1: (16, 40000), 2: (4, 256), 3: (4, 48)}[rank])
        batch = 1 if self.random() < 0.5 else self.spread(2, 64)
        return [batch, channels, *(self.spread(side * 0.8, side * 1.25) for _ in range(rank))]


def _sweep(draw, kinds, fits, seed, count, layouts=LAYOUTS):
    dice, drawn = Dice(seed), {}
    turns = itertools.cycle(itertools.product(layouts, kinds))
    for layout, kind in itertools.islice(turns, count):
        while not fits(case := draw(dice, kind, layout)) or case.key in drawn:
            pass
        drawn[case.key] = case
    return list(drawn.values())


def _text(shape):
    return "x".join(map(str, shape))


def _layer(kind, x, outputs, kernel, stride=1, dilation=1, groups=1, **per_axis):
    name = f"{kind}_{_text(x)}_o{outputs}_k{kernel}s{stride}d{dilation}g{groups}"
    per_axis |= {"kernel": kernel, "stride": stride, "dilation": dilation}
    spec = {"name": name, "x": x, "out_channels": outputs, "groups": groups}
    return spec | {key: [value] * (len(x) - 2) for key, value in per_axis.items()}


def _layer_fits(least, most):
    def fits(case):
        shapes = (case["x"], cases.y_shape(case), cases.weight_shape(case))
        small = all(min(shape) > 0 and math.prod(shape) <= MOST_CELLS for shape in shapes)
        return small and least <= cases.multiply_adds(case) <= most

    return fits


def _draw_conv(dice, kind, layout):
    inputs, stride, dilation, groups = dice.channels(32, 512), 1, 1, 1
    outputs = inputs if dice.random() < 0.6 else dice.channels(32, 512)
    rank, kernel = {"signal": 1, "image": 2, "volume": 3}.get(kind) or dice.rank(), 3
    match kind:
        case "signal":
            kernel, dilation = dice.choice((3, 5, 7, 7, 9, 11, 11, 13)), dice.choice((1, 1, 1, 2, 3, 5, 9))
        case "image":
            kernel, dilation = dice.choice(((3, 1), (3, 1), (3, 1), (3, 1), (3, 2), (3, 3), (5, 1), (7, 1)))
        case "strided":
            stride = dice.choice((2, 4, 5, 8)) if rank == 1 else 2
            kernel = 2 * stride if rank == 1 else dice.choice((3, 3, 4))
        case "pointwise":
            kernel, outputs = 1, dice.channels()
        case "depthwise":
            kernel, stride, outputs, groups = dice.choice((3, 3, 5, 7)), dice.choice((1, 1, 2)), inputs, inputs
        case "grouped":
            groups = dice.choice((2, 4, 8, 16, 32))
            inputs = outputs = inputs // groups * groups
        case "stem":
            inputs, outputs, kernel = dice.randint(1, 4), dice.channels(16, 128), dice.choice((3, 5, 7))
            stride = dice.randint(1, 2)
        case "head":
            inputs, outputs, kernel = dice.channels(16, 128), dice.randint(1, 4), dice.choice((3, 7))
    padding = (kernel - 1) * dilation // 2
    spec = _layer(kind, dice.shape(inputs, rank), outputs, kernel, stride, dilation, groups, padding=padding)
    return cases.conv_case(spec, layout)


def convs(seed, count):
    """Layers of stride 1, as vocoders, U-Nets and VAEs have them."""
    kinds = ("signal", "image", "signal", "image", "volume")
    return _sweep(_draw_conv, kinds, _layer_fits(1e8, 2e9), seed, count)


def plain_convs(seed, count):
    """Layers with little arithmetic to save."""
    kinds = ("strided", "pointwise", "depthwise", "grouped", "stem", "head")
    return _sweep(_draw_conv, kinds, _layer_fits(3e6, 5e8), seed, count)


def _draw_deconv(dice, kind, layout):
    rank = 3 if kind == "volume" else dice.rank()
    stride = dice.randint(2, 10) if rank == 1 else dice.choice((2, 2, 2, 2, 2, 3, 4, 8) if rank == 2 else (2, 2, 2, 3))
    inputs, outputs, kernel, groups, sides = dice.channels(), dice.channels(), 2 * stride, 1, None
    match kind:
        case "shuffle":
            kernel = stride
        case "odd":
            kernel = dice.choice((stride + 1, 2 * stride + 1))
        case "thin":
            outputs, kernel = dice.randint(1, 4), stride * dice.randint(2, 4)
        case "depthwise":
            outputs = groups = inputs
        case "grouped":
            groups = dice.choice((2, 4, 8))
            inputs, outputs = inputs // groups * groups, outputs // groups * groups
        case "stride1":
            stride, kernel = 1, dice.choice((1, 3, 3, 5, 7))
        case "large":
            stride, kernel = dice.randint(1, 2), dice.randint(*{1: (15, 255), 2: (9, 31), 3: (5, 9)}[rank])
            outputs, groups = (inputs, inputs) if dice.random() < 0.5 else (dice.channels(16, 64), 1)
        case "stem":
            inputs, stride, kernel = dice.randint(1, 4), dice.randint(1, 2), dice.randint(3, 7)
        case "tiny":
            sides, kernel = (1, 6), dice.choice((stride, stride + 1, 2 * stride))
        case "volume":
            kernel = dice.randint(stride, 2 * stride)
    extra = (kernel - stride) % 2 if stride > 1 else 0
    edges = {"padding": (kernel - stride + extra) // 2, "output_padding": extra}
    spec = _layer(kind, dice.shape(inputs, rank, sides), outputs, kernel, stride, groups=groups, **edges)
    return cases.deconv_case(spec, layout)


def deconvs(seed, count):
    """Channels-first upsampling layers. The kernel is twice the stride, equal to it, or one over a multiple of it."""
    kinds = ("double", "shuffle", "odd", "thin", "double", "grouped", "shuffle", "double", "odd", "depthwise")
    return _sweep(_draw_deconv, kinds, _layer_fits(5e6, 1e9), seed, count, ["cf"])


def unusual_deconvs(seed, count):
    """Stride 1, large kernels, up to four input channels, a few pixels, and 3D."""
    return _sweep(_draw_deconv, ("stride1", "large", "stem", "tiny", "volume"), _layer_fits(5e6, 5e8), seed, count)


def _draw_lstm(dice, kind, layout):
    hidden, layers, both = dice.channels(32, 2048), dice.randint(1, 3), dice.random() < 0.25
    spec = {
        "steps": 1 if kind == "step" else dice.spread(2, 400),
        "batch": {"step": dice.spread(1, 16), "single": 1, "batch": dice.spread(2, 128)}[kind],
        "input": dice.channels(16, 768),
        "hidden": hidden,
        "projection": dice.spread(hidden / 8, hidden / 2),
        "layers": layers,
    }
    name = f"{kind}_{_text(spec.values())}{'_both' * both}"
    return cases.lstm_case(spec | {"name": name, "bidirectional": both})


def lstms(seed, count):
    """Projected LSTMs, named by steps, batch, input, hidden size, projection and layers."""

    def fits(case):
        return 5e5 <= cases.multiply_adds(case) <= 1e9 and cases.lstm_weight_count(case) <= 3 * MOST_CELLS

    return _sweep(_draw_lstm, ("step", "single", "batch", "batch"), fits, seed, count, ["cf"])


def _any_shape(dice, rank):
    """From very many tiny planes to a few large ones."""
    side = dice.spread(1, {1: 30000, 2: 400, 3: 48}[rank])
    channels = dice.spread(1, 15) if dice.random() < 0.3 else dice.channels()
    batch = dice.spread(1, dice.choice((4, 64, 100000)))
    return [batch, channels, *(dice.spread(side * 0.7, side * 1.4) for _ in range(rank))]


def _draw_pool(dice, op, layout):
    rank, dtype = dice.rank(), dice.choice(("f32", "f32", "f32", "bf16", "f16", "f64"))
    kernel, stride = dice.choice(((2, 2), (2, 2), (2, 2), (3, 2), (3, 2), (3, 3), (4, 4), (3, 1), (5, 1), (8, 8)))
    if op == "avg_unpool" and rank == 3 and dtype != "f64":
        dtype = "f32"  # PyTorch has no narrower one.
    x, nans = _any_shape(dice, rank), {"nans": 0.01} if op == "pool" and dice.random() < 0.25 else {}
    spec = {"name": f"{op}_{_text(x)}_k{kernel}s{stride}{'_nans' * bool(nans)}", "op": op, "dtype": dtype, "x": x}
    return cases.pool_case(spec | {"kernel": [kernel] * rank, "stride": [stride] * rank} | nans, layout)


def pools(seed, count, ops=("pool", "unpool", "pool_backward", "unpool_backward", "avg_unpool"), least_cells=2e4):
    def fits(case):
        taps = math.prod(case["x"] + case["kernel"])
        return least_cells <= math.prod(case["full"]) <= 2 * MOST_CELLS and taps <= 4 * MOST_CELLS

    return _sweep(_draw_pool, ops, fits, seed, count)


def _draw_conversion(dice, dtype, layout):
    x = _any_shape(dice, dice.rank())
    return cases.Case("convert", f"convert_{_text(x)}", {"x": x}, layout, dtype)


def conversions(seed, count):
    def fits(case):
        return 2e4 <= math.prod(case["x"]) <= 4 * MOST_CELLS

    return _sweep(_draw_conversion, ("f32", "bf16", "f32", "f16", "f64"), fits, seed, count)
