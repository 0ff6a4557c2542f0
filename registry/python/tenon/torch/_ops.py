"""Pooling, conversion and the LSTM as torch.ops.tenon.*, which compilers and exporters keep whole."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tenon import _core
from tenon._arrays import convert
from tenon.torch._define import axes, define, empty, is_channels_last, run
from tenon.torch._lstm import Network

ops = torch.ops.tenon


# ---- Pooling ----


def _run_with_indices(name: str, values: Tensor, indices: Tensor, **attrs: Any) -> Any:
    """A GPU's operator returns before it has read the indices, so it reports a bad one in a second output."""
    if values.is_cpu:
        return run(name, (values, indices), **attrs)
    result, status = run(name, (values, indices), 2, **attrs)
    _core.assert_status(status)
    return result


def _pool(x: Tensor, *windows: Any) -> Any:
    names = ("kernel", "stride", "padding", "dilation", "ceil_mode")
    return run("max_pool", (x,), 2, **dict(zip(names, windows, strict=True)))


def _pool_fake(x: Tensor, *windows: Any) -> tuple[Tensor, Tensor]:
    shape = getattr(F, f"max_pool{x.dim() - 2}d")(x, *axes(x, *windows[:4]), ceil_mode=windows[4]).shape
    return empty(x, shape), empty(x, shape, torch.int64)


def _unpooled(x: Tensor, indices: Tensor, size: Sequence[int]) -> Tensor:
    return empty(x, [*x.shape[:2], *size[2 - x.dim() :]])


define(
    "max_pool(Tensor x, int[1] kernel_size, int[1] stride=[], int[1] padding=0, int[1] dilation=1, "
    "bool ceil_mode=False) -> (Tensor, Tensor)",
    _pool,
    _pool_fake,
    lambda results, dy, _, x, *windows: (ops.max_pool_backward(dy, results[1], x.shape),),
)
define(
    "max_pool_backward(Tensor dy, Tensor indices, SymInt[] input_size) -> Tensor",
    lambda dy, indices, size: run("max_pool_backward", (dy, indices), input_size=size),
    _unpooled,
    lambda _, grad, dy, indices, size: (ops.max_unpool_backward(grad, indices),),
)
define(
    "max_unpool(Tensor x, Tensor indices, SymInt[] output_size) -> Tensor",
    lambda x, indices, size: _run_with_indices("max_unpool", x, indices, output_size=size),
    _unpooled,
    lambda _, dy, x, indices, size: (ops.max_unpool_backward(dy, indices),),
)
define(
    "max_unpool_backward(Tensor dy, Tensor indices) -> Tensor",
    lambda dy, indices: _run_with_indices("max_unpool_backward", dy, indices),
    lambda dy, indices: empty(dy, indices.shape),
    lambda _, grad, dy, indices: (ops.max_pool_backward(grad, indices, dy.shape),),
)


def _avg_unpool(x: Tensor, size: Sequence[int], *windows: Any) -> Any:
    names = ("kernel", "stride", "padding", "count_include_pad")
    return run("avg_unpool", (x,), output_size=size, **dict(zip(names, windows, strict=True)))


def _avg_unpool_gradient(y: Tensor, dy: Tensor, x: Tensor, size: Sequence[int], *windows: Any) -> tuple[Tensor]:
    pooled = getattr(F, f"avg_pool{x.dim() - 2}d")(dy, *axes(x, *windows[:3]), True, windows[3])
    return (pooled[..., *map(slice, x.shape[2:])],)  # Ceil mode may add a window that x lacks.


define(
    "avg_unpool(Tensor x, SymInt[] output_size, int[1] kernel_size, int[1] stride=[], int[1] padding=0, "
    "bool count_include_pad=True) -> Tensor",
    _avg_unpool,
    lambda x, size, *windows: _unpooled(x, x, size),
    _avg_unpool_gradient,
)


# ---- convert ----

define(
    "convert(Tensor x, bool channels_last=False, ScalarType? dtype=None) -> Tensor",
    lambda x, last, dtype: convert(x, "channels_last" if last else "channels_first", dtype),
    lambda x, last, dtype: empty(x, x.shape, dtype, last),
    lambda _, dy, x, last, dtype: (ops.convert(dy, is_channels_last(x), x.dtype),),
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


define(
    "lstm(Tensor x, Tensor h0, Tensor c0, Tensor[] params, int num_layers=1, bool bidirectional=False) "
    "-> (Tensor, Tensor, Tensor)",
    lambda x, h0, c0, params, *network: Network(*network).run([x, h0, c0, *params], training=False),
    _lstm_fake,
    _lstm_gradient,
)
define(
    "lstm_backward(Tensor[] inputs, Tensor[] grads, int num_layers, bool bidirectional) -> Tensor[]",
    _lstm_backward,
    lambda tensors, *rest: [tensor.new_empty(tensor.shape) for tensor in tensors],
)
