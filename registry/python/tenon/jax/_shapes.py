"""The operators' output shapes for symbolic sizes. The plugin checks the call, but can only say "unknown" of those."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

Shape = tuple[Any, ...]


def _axes(attrs: dict[str, Any], sizes: Shape, kernel: Shape, stride: Shape = (1,)) -> Iterator[tuple[Any, ...]]:
    """Yield each spatial axis's size, window, stride, padding at the start and padding in all."""

    def each(values: Shape) -> Shape:
        return values * len(sizes) if len(values) == 1 else values

    start = attrs.get("padding", (0,))
    columns = kernel, attrs.get("dilation", (1,)), attrs.get("stride", stride), start, attrs.get("padding_end", start)
    for size, taps, dilation, step, before, after in zip(sizes, *map(each, columns), strict=True):
        yield size, (taps - 1) * dilation + 1, step, before, before + after


def _conv(attrs: dict[str, Any], x: Shape, weight: Shape) -> Shape:
    axes = _axes(attrs, x[2:], weight[2:])
    return x[0], weight[0], *((size + padding - window) // step + 1 for size, window, step, _, padding in axes)


def _conv_transpose(attrs: dict[str, Any], x: Shape, weight: Shape) -> Shape:
    extra = attrs.get("output_padding", (0,))
    sizes = [(size - 1) * step + window - padding for size, window, step, _, padding in _axes(attrs, x[2:], weight[2:])]
    return (
        x[0],
        weight[1] * attrs.get("groups", (1,))[0],
        *(size + extra[i % len(extra)] for i, size in enumerate(sizes)),
    )


def _max_pool(attrs: dict[str, Any], x: Shape) -> Shape:
    sizes = []
    for size, window, step, before, padding in _axes(attrs, x[2:], attrs["kernel"], attrs["kernel"]):
        last = (size + padding - window) // step
        if attrs["ceil_mode"][0]:  # One more window may run past the end, if it starts inside the input.
            last = jax.core.min_dim((size + padding - window + step - 1) // step, (size + before - 1) // step)
        sizes.append(last + 1)
    return *x[:2], *sizes


def _unpool(size: Shape, x: Shape) -> Shape:
    return size if len(size) == len(x) else (*x[:2], *(size * (len(x) - 2) if len(size) == 1 else size))


def _lstm(attrs: dict[str, Any], x: Shape, known: Sequence[Any], packed: bool) -> list[Any]:
    y, h, c, *saved = known
    batch = h[1] if packed else x[0] if attrs["batch_first"][0] else x[1]
    shapes = [(*x[:-1], y[-1]), (h[0], batch, h[2]), (c[0], batch, c[2])]
    return shapes + [(cells, math.prod(x[:-1]), width) for cells, _, width in saved]


def output_shapes(name: str, attrs: dict[str, Any], inputs: Sequence[Any], known: Sequence[Any]) -> Sequence[Any]:
    """Return a shape for each output. `known` has the plugin's answers, with -1 where it has none."""
    match name:
        case "conv":
            return [_conv(attrs, *inputs[:2])]
        case "conv_transpose":
            return [_conv_transpose(attrs, *inputs[:2])]
        case "conv_backward" | "conv_transpose_backward":
            return inputs[1:]
        case "max_pool":
            return [_max_pool(attrs, inputs[0])] * 2
        case "max_unpool" | "max_pool_backward":
            return [_unpool(attrs.get("output_size") or attrs["input_size"], inputs[0])]
        case "max_unpool_backward":
            return [inputs[1]]
        case "lstm":
            return _lstm(attrs, inputs[0], known, packed=inputs[4] is not None)
        case _:  # lstm_backward: the gradients of x, h0, c0 and the weights
            return [*inputs[:3], *inputs[9:]]
