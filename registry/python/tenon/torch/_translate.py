"""ATen's operators as the nodes of a program, one to one. All fusion is the plugin's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tenon.torch import _whole  # noqa: F401
from tenon.torch._program import Left, Program, Rule, Value

aten, prims, ops = torch.ops.aten, torch.ops.prims, torch.ops.tenon

FLOATS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
RULES: dict[Any, Rule] = {}
KEPT: set[Any] = set()  # Inductor would take these apart before Tenon saw them.
LAYERS: set[Any] = set()  # A region is worth its call if it has one of these.
PRODUCTS: set[Any] = set()  # These are taken only where their second factor is a weight.
_FAR = 2**53  # past the end of any axis, and exact in a known value


def rule(*operators: Any, sets: Sequence[set[Any]] = ()) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        overloads = [getattr(operator, "default", operator) for operator in operators]
        RULES.update(dict.fromkeys(overloads, function))
        for members in sets:
            members.update(overloads)
        return function

    return register


kept = partial(rule, sets=[KEPT])


def _same(kind: str, *attributes: str, **fixed: Any) -> Rule:
    """The rule for an operator whose arguments are the node's operands and then its attributes."""

    def write(program: Program, *args: Any) -> Any:
        count = len(args) - len(attributes)
        return program.write(kind, *args[:count], **dict(zip(attributes, args[count:], strict=True)), **fixed)

    return write


# ---- Elementwise ----

for _name in ("neg", "abs", "sqrt", "rsqrt", "reciprocal", "exp", "sin", "cos", "erf", "tanh", "sigmoid", "relu"):
    rule(getattr(aten, _name))(_same(_name))
rule(aten.mul.Tensor, aten.mul.Scalar)(_same("mul"))
rule(aten.div.Tensor, aten.div.Scalar)(_same("div"))
rule(aten.maximum, aten.clamp_min.Tensor)(_same("max"))
rule(aten.minimum, aten.clamp_max.Tensor)(_same("min"))
rule(aten.pow.Tensor_Scalar)(_same("pow"))
rule(aten.clamp_min)(_same("clip", "min"))
rule(aten.clamp_max)(_same("clip", "max"))
kept(aten.hardtanh)(_same("clip", "min", "max"))
kept(aten.silu)(_same("silu"))
kept(aten.hardswish)(_same("hard_swish"))
kept(aten.hardsigmoid)(_same("hard_sigmoid", alpha=1 / 6))
kept(aten.leaky_relu)(_same("leaky_relu", "alpha"))
kept(aten.gelu)(_same("gelu", "approximate"))
kept(aten._prelu_kernel)(_same("prelu"))


def _scaled(program: Program, x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else program.write("mul", x, factor)


rule(aten.add.Tensor, aten.add.Scalar)(lambda p, a, b, alpha: p.write("add", a, _scaled(p, b, alpha)))
rule(aten.sub.Tensor, aten.sub.Scalar)(lambda p, a, b, alpha: p.write("sub", a, _scaled(p, b, alpha)))
rule(aten.clone)(lambda p, x, memory_format: p.write("identity", x))


@kept(aten.elu)
def _elu(program: Program, x: Value, alpha: float, scale: float, input_scale: float) -> Any:
    if input_scale != 1:
        raise Left("it scales its input")
    return _scaled(program, program.write("elu", x, alpha=alpha), scale)


@rule(aten.glu)
def _glu(program: Program, x: Value, dim: int) -> Any:
    values, gates = program.write("split", x, results=2, axis=dim)
    return program.write("mul", values, program.write("sigmoid", gates))


@rule(prims.convert_element_type)
def _cast(program: Program, x: Value, dtype: torch.dtype) -> Any:
    return program.write("identity", x) if dtype == torch.float32 else program.write("cast", x, dtype=FLOATS[dtype])


# ---- Layout ----

rule(aten.view, aten.reshape, aten._unsafe_view)(lambda p, x, _: p.write("reshape", x, shape=p.result.shape))
rule(aten.expand)(lambda p, x, *_: p.write("expand", x, shape=p.result.shape))
rule(aten.permute)(lambda p, x, dims: p.write("transpose", x, perm=[dim % len(dims) for dim in dims]))
rule(aten.unsqueeze)(_same("unsqueeze", "axes"))
rule(aten.select.int)(lambda p, x, dim, index: p.write("gather", x, index, axis=dim))
rule(aten.cat)(lambda p, parts, dim: p.write("concat", *parts, axis=dim))
kept(aten.pixel_shuffle)(_same("pixel_shuffle", "factor"))


@rule(aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(program: Program, x: Value, dims: Any) -> Any:
    dims = [dims] if isinstance(dims, int) else dims
    if x.like.dim() - len(dims) != program.result.dim():  # PyTorch passes over an axis whose size is not 1.
        return program.write("reshape", x, shape=program.result.shape)
    return program.write("squeeze", x, axes=dims)


@rule(aten.slice.Tensor)
def _slice(program: Program, x: Value, dim: int, start: Any, end: Any, step: Any) -> Any:
    end = _FAR if end is None else min(end, _FAR) if isinstance(end, int) else end
    return program.write("slice", x, starts=0 if start is None else start, ends=end, axes=dim, steps=step)


@rule(prims.rev)
def _flip(program: Program, x: Value, dims: list[int]) -> Any:
    ones = len(dims)
    return program.write("slice", x, starts=[-1] * ones, ends=[-_FAR] * ones, axes=dims, steps=[-1] * ones)


@rule(aten.split.Tensor, aten.split_with_sizes)
def _split(program: Program, x: Value, _: Any, dim: int) -> Any:
    sizes = [part.shape[dim] for part in program.result]
    return program.write("split", x, results=len(sizes), axis=dim, sizes=sizes)


def _pad(mode: str, program: Program, x: Value, amounts: list[Any], value: Any = None) -> Any:
    """PyTorch gives a start and an end for each axis, from the last."""
    axes = [-1 - i for i in range(len(amounts) // 2)]
    return program.write("pad", x, pads=[*amounts[::2], *amounts[1::2]], axes=axes, mode=mode, value=value)


rule(aten.constant_pad_nd)(partial(_pad, "constant"))
kept(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(partial(_pad, "reflect"))
kept(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(partial(_pad, "replicate"))
kept(ops._circular_pad)(partial(_pad, "circular"))


@kept(ops._interpolate)
def _resize(program: Program, x: Value, _: Any, scales: list[float] | None, mode: str, corners: bool | None) -> Any:
    how: dict[str, Any] = {}
    if mode == "nearest-exact":
        how = {"coordinates": "half_pixel", "rounding": "round_prefer_ceil"}
    elif mode != "nearest":
        how = {"mode": "linear", "coordinates": "align_corners" if corners else "half_pixel"}
    return program.write("resize", x, sizes=program.result.shape[2:], scales=scales, reciprocal=1, **how)


# ---- Sums and norms. A rule names only the results that the plugin has. ----


def _reduce(kind: str, program: Program, x: Value, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return program.write(kind, x, axes=dims or None, keepdims=keepdim)


rule(aten.mean.dim)(partial(_reduce, "mean"))
rule(aten.sum.dim_IntList)(partial(_reduce, "sum"))


@rule(aten.var.correction)
def _variance(program: Program, x: Value, dims: Any, correction: Any, keepdim: bool) -> Any:
    correction = 1 if correction is None else correction
    return program.write("variance", x, axes=dims or None, keepdims=keepdim, correction=correction)


@rule(aten.var_mean.correction)
def _moments(program: Program, x: Value, dims: Any, correction: Any, keepdim: bool) -> Any:
    return [_variance(program, x, dims, correction, keepdim), _reduce("mean", program, x, dims, keepdim)]


@kept(aten._native_batch_norm_legit_no_training)
def _batch_norm(program: Program, *args: Any) -> Any:
    *operands, _, epsilon = args
    return [program.write("batch_norm", *operands, epsilon=epsilon)]


@kept(aten.native_group_norm)
def _group_norm(program: Program, *args: Any) -> Any:
    return [program.write("group_norm", *args[:3], groups=args[-2], epsilon=args[-1])]


@kept(aten.native_layer_norm)
def _layer_norm(program: Program, x: Value, shape: list[Any], scale: Any, bias: Any, epsilon: float) -> Any:
    return [program.write("layer_norm", x, scale, bias, axis=-len(shape), epsilon=epsilon)]


kept(ops._instance_norm)(_same("instance_norm", "epsilon"))
kept(aten._weight_norm_interface)(lambda p, v, g, dim: [p.write("weight_norm", v, g, axis=dim)])


# ---- Layers ----


@rule(aten.convolution, sets=[LAYERS])
def _convolution(program: Program, *args: Any) -> Any:
    *operands, stride, padding, dilation, transposed, extra, groups = args
    # This fixes any that is symbolic, as Inductor would.
    stride, padding, dilation, extra = ([*map(int, values)] for values in (stride, padding, dilation, extra))
    geometry: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": int(groups)}
    if transposed:
        return program.write("conv_transpose", *operands, output_padding=extra, **geometry)
    return program.write("conv", *operands, **geometry)


def _linear(program: Program, x: Value, weight: Any, bias: Value | None = None) -> Any:
    """A pointwise convolution along the rows of a matrix, or of a batch of them."""
    if x.like.dtype != torch.float32:
        raise Left("stock may multiply this dtype without widening it")
    batched = x.like.dim() == 3
    rows = program.write("transpose", x if batched else program.write("unsqueeze", x, axes=0), perm=[0, 2, 1])
    taps = program.write("unsqueeze", program.write("transpose", weight), axes=2)
    y = program.write("transpose", program.write("conv", rows, taps, bias), perm=[0, 2, 1])
    return y if batched else program.write("squeeze", y, axes=0)


rule(aten.mm, sets=[PRODUCTS])(_linear)


@rule(aten.addmm, sets=[PRODUCTS])
def _linear_with_bias(program: Program, bias: Value, x: Value, weight: Value, beta: Any, alpha: Any) -> Any:
    if not beta == alpha == 1 or str(bias.like.shape) != str(weight.like.shape[1:]):  # Text, to add no guard.
        raise Left("it is more than a linear layer")
    return _linear(program, x, weight, bias)


@rule(aten.bmm, sets=[PRODUCTS])
def _batched_linear(program: Program, x: Value, weights: Value) -> Any:
    """What a linear layer becomes where its rows cannot be viewed as one matrix."""
    if str(weights.like.stride(0)) != "0" and str(weights.like.shape[0]) != "1":
        raise Left("each matrix has a weight of its own")
    return _linear(program, x, program.write("gather", weights, 0, axis=0))


def _pool(kind: str, rank: int, program: Program, x: Value, *operands: Any, **attributes: Any) -> Any:
    if x.like.dim() != rank + 2:
        raise Left("it has no batch dimension")
    return program.write(kind, x, *operands, **attributes)


def _max_pool(rank: int, program: Program, x: Value, kernel: Any, stride: Any, *rest: Any) -> Any:
    windows = dict(zip(("padding", "dilation", "ceil_mode"), rest, strict=True))
    return _pool("max_pool", rank, program, x, results=2, kernel=kernel, stride=stride or None, **windows)


def _avg_pool(rank: int, program: Program, x: Value, kernel: Any, stride: Any, *rest: Any) -> Any:
    windows = dict(zip(("padding", "ceil_mode", "count_include_pad", "divisor"), rest, strict=True))
    return _pool("avg_pool", rank, program, x, kernel=kernel, stride=stride or None, **windows)


def _max_unpool(rank: int, program: Program, x: Value, indices: Value, size: Any, *_: Any) -> Any:
    return _pool("max_unpool", rank, program, x, indices, output_size=size)


for _rank in (2, 3):
    rule(getattr(aten, f"max_pool{_rank}d_with_indices"), sets=[KEPT, LAYERS])(partial(_max_pool, _rank))
    rule(getattr(aten, f"max_unpool{_rank}d"), sets=[KEPT, LAYERS])(partial(_max_unpool, _rank))
    rule(getattr(aten, f"avg_pool{_rank}d"))(partial(_avg_pool, _rank))
