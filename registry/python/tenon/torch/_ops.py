"""The operators as torch.ops.tenon.*, which compilers and exporters keep whole.

Each has a kernel, a description of its results for tracing, and a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_flatten, tree_unflatten

from tenon import _core
from tenon._arrays import convert
from tenon.torch._eager import eager
from tenon.torch._lstm import Network

aten, ops = torch.ops.aten, torch.ops.tenon
_library = torch.library.Library("tenon", "DEF")


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], gradient: Any = None) -> None:
    """The functions get every argument, defaults included; `gradient` gets the results and their gradients first."""
    name = f"tenon::{_library.define(schema, tags=torch.Tag.pt2_compliant_tag)}"
    defaults = [arg.default_value for arg in torch._C.parse_schema(schema).arguments]
    _library.impl(name, eager(lambda *args: kernel(*args, *defaults[len(args) :])), "CompositeExplicitAutograd")
    torch.library.register_fake(name, lambda *args: fake(*args, *defaults[len(args) :]), lib=_library)

    def remember(ctx: Any, inputs: Any, output: Any) -> None:
        leaves, ctx.structure = tree_flatten((output, inputs))
        ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))

    def backward(ctx: Any, *grads: Tensor) -> Any:
        leaves = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        output, inputs = tree_unflatten(leaves, ctx.structure)
        found = gradient(output, *grads, *inputs)
        return *found, *[None] * (len(inputs) - len(found))

    if gradient:
        torch.library.register_autograd(name, backward, setup_context=remember, lib=_library)


def _is_channels_last(x: Tensor) -> bool:
    return suggest_memory_format(x.unsqueeze(2) if x.dim() == 3 else x) != torch.contiguous_format


def _run(name: str, inputs: tuple[Any, ...], count: int = 1, **attrs: Any) -> Any:
    """Run an operator whose `count` results take the layout of its first input."""
    request = (None, "channels_last" if _is_channels_last(inputs[0]) else "channels_first")
    results = _core.run(name, inputs, (request,) * count, attrs)
    return results if count > 1 else results[0]


def _run_with_indices(name: str, values: Tensor, indices: Tensor, **attrs: Any) -> Any:
    """A GPU's operator returns before it has read the indices, so it reports a bad one in a second output."""
    if values.is_cpu:
        return _run(name, (values, indices), **attrs)
    result, status = _run(name, (values, indices), 2, **attrs)
    _core.assert_status(status)
    return result


def _empty(x: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, last: bool | None = None) -> Tensor:
    """A result like those of `_run`, for tracing."""
    last = _is_channels_last(x) if last is None else last and len(shape) > 2
    order = [0, *range(2, len(shape)), 1] if last else list(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype or x.dtype, device=x.device)


def _axes(x: Tensor, *lists: Sequence[int]) -> list[list[int]]:
    """Give each list a value for every spatial axis."""
    return [list(values) * (x.dim() - 2 if len(values) == 1 else 1) for values in lists]


# ---- conv_transpose ----


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    *geometry, residual, activation, alpha = rest
    attrs = dict(zip(("stride", "padding", "output_padding", "dilation", "groups"), geometry, strict=True))
    return _run("conv_transpose", (x, weight, bias, residual), activation=activation, alpha=alpha, **attrs)


def _conv_fake(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    per_axis = zip(x.shape[2:], weight.shape[2:], *_axes(x, *rest[:4]), strict=True)
    sizes = [(size - 1) * s - 2 * p + d * (taps - 1) + extra + 1 for size, taps, s, p, extra, d in per_axis]
    return _empty(x, [x.shape[0], weight.shape[1] * rest[4], *sizes])


def _conv_gradient(y: Tensor, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    *geometry, residual, activation, alpha = rest
    if activation in ("gelu", "leaky_relu"):  # Their results need not tell what went in.
        before = ops.conv_transpose(x, weight, bias, *geometry, residual)
        slope = 0.01 if alpha is None else alpha
        dy = aten.gelu_backward(dy, before) if activation == "gelu" else torch.where(before > 0, dy, dy * slope)
    elif activation in ("relu", "bounded_relu"):
        bound = float("inf") if activation == "relu" else 6 if alpha is None else alpha
        dy = aten.hardtanh_backward(dy, y, 0, bound)
    elif activation != "none":
        dy = getattr(aten, f"{activation}_backward")(dy, y)
    stride, padding, extra, dilation = _axes(x, *geometry[:4])
    wanted = [tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
    grads = aten.convolution_backward(
        dy, x, weight, [y.shape[1]], stride, padding, dilation, True, extra, geometry[4], wanted
    )
    return *grads, *[None] * len(geometry), None if residual is None else dy


_define(
    "conv_transpose(Tensor x, Tensor weight, Tensor? bias=None, int[1] stride=1, int[1] padding=0, "
    "int[1] output_padding=0, int[1] dilation=1, int groups=1, Tensor? residual=None, str activation='none', "
    "float? alpha=None) -> Tensor",
    _conv,
    _conv_fake,
    _conv_gradient,
)


# ---- Pooling ----


def _pool(x: Tensor, *windows: Any) -> Any:
    names = ("kernel", "stride", "padding", "dilation", "ceil_mode")
    return _run("max_pool", (x,), 2, **dict(zip(names, windows, strict=True)))


def _pool_fake(x: Tensor, *windows: Any) -> tuple[Tensor, Tensor]:
    shape = getattr(F, f"max_pool{x.dim() - 2}d")(x, *_axes(x, *windows[:4]), ceil_mode=windows[4]).shape
    return _empty(x, shape), _empty(x, shape, torch.int64)


def _unpooled(x: Tensor, indices: Tensor, size: Sequence[int]) -> Tensor:
    return _empty(x, [*x.shape[:2], *size[2 - x.dim() :]])


_define(
    "max_pool(Tensor x, int[1] kernel_size, int[1] stride=[], int[1] padding=0, int[1] dilation=1, "
    "bool ceil_mode=False) -> (Tensor, Tensor)",
    _pool,
    _pool_fake,
    lambda results, dy, _, x, *windows: (ops.max_pool_backward(dy, results[1], x.shape),),
)
_define(
    "max_pool_backward(Tensor dy, Tensor indices, SymInt[] input_size) -> Tensor",
    lambda dy, indices, size: _run("max_pool_backward", (dy, indices), input_size=size),
    _unpooled,
    lambda _, grad, dy, indices, size: (ops.max_unpool_backward(grad, indices),),
)
_define(
    "max_unpool(Tensor x, Tensor indices, SymInt[] output_size) -> Tensor",
    lambda x, indices, size: _run_with_indices("max_unpool", x, indices, output_size=size),
    _unpooled,
    lambda _, dy, x, indices, size: (ops.max_unpool_backward(dy, indices),),
)
_define(
    "max_unpool_backward(Tensor dy, Tensor indices) -> Tensor",
    lambda dy, indices: _run_with_indices("max_unpool_backward", dy, indices),
    lambda dy, indices: _empty(dy, indices.shape),
    lambda _, grad, dy, indices: (ops.max_pool_backward(grad, indices, dy.shape),),
)


def _avg_unpool(x: Tensor, size: Sequence[int], *windows: Any) -> Any:
    names = ("kernel", "stride", "padding", "count_include_pad")
    return _run("avg_unpool", (x,), output_size=size, **dict(zip(names, windows, strict=True)))


def _avg_unpool_gradient(y: Tensor, dy: Tensor, x: Tensor, size: Sequence[int], *windows: Any) -> tuple[Tensor]:
    pooled = getattr(F, f"avg_pool{x.dim() - 2}d")(dy, *_axes(x, *windows[:3]), True, windows[3])
    return (pooled[..., *map(slice, x.shape[2:])],)  # Ceil mode may add a window that x lacks.


_define(
    "avg_unpool(Tensor x, SymInt[] output_size, int[1] kernel_size, int[1] stride=[], int[1] padding=0, "
    "bool count_include_pad=True) -> Tensor",
    _avg_unpool,
    lambda x, size, *windows: _unpooled(x, x, size),
    _avg_unpool_gradient,
)


# ---- convert ----

_define(
    "convert(Tensor x, bool channels_last=False, ScalarType? dtype=None) -> Tensor",
    lambda x, last, dtype: convert(x, "channels_last" if last else "channels_first", dtype),
    lambda x, last, dtype: _empty(x, x.shape, dtype, last),
    lambda _, dy, x, last, dtype: (ops.convert(dy, _is_channels_last(x), x.dtype),),
)


# ---- lstm ----


def _lstm_fake(x: Tensor, h0: Tensor, c0: Tensor, params: list[Tensor], layers: int, bidirectional: bool) -> Any:
    y = x.new_empty(*x.shape[:2], h0.shape[2] * (1 + bidirectional))
    return y, x.new_empty(h0.shape), c0.new_empty(c0.shape)


def _lstm_backward(tensors: list[Tensor], grads: list[Tensor], layers: int, bidirectional: bool) -> list[Tensor]:
    """What the plugin saves has a shape of its own, which tracing cannot know, so the forward pass runs again."""
    return Network(layers, bidirectional).gradients(tensors, None, grads, [True] * len(tensors))


def _lstm_gradient(results: Any, dy: Tensor, dh: Tensor, dc: Tensor, *inputs: Any) -> Any:
    x, h0, c0, params, *network = inputs
    grads = ops.lstm_backward([x, h0, c0, *params], [dy, dh, dc], *network)
    return *grads[:3], grads[3:]


_define(
    "lstm(Tensor x, Tensor h0, Tensor c0, Tensor[] params, int num_layers=1, bool bidirectional=False) "
    "-> (Tensor, Tensor, Tensor)",
    lambda x, h0, c0, params, *network: Network(*network).run([x, h0, c0, *params], training=False),
    _lstm_fake,
    _lstm_gradient,
)
_define(
    "lstm_backward(Tensor[] inputs, Tensor[] grads, int num_layers, bool bidirectional) -> Tensor[]",
    _lstm_backward,
    lambda tensors, *rest: [tensor.new_empty(tensor.shape) for tensor in tensors],
)
