"""The operators as functions on any DLPack array. They follow PyTorch's conventions and take no part in autograd."""

import importlib
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, Generic, Literal, NamedTuple, TypeVar, overload

from tenon import _core

Array = TypeVar("Array")
Ints = int | Sequence[int]
Layout = Literal["channels_first", "channels_last", "blocked8", "blocked16"]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]
Scope = Literal["plane", "tensor"]

FRESH = (None, None)
_TYPE_CODES = {"float32": "f", "float64": "d", "int8": "b", "uint8": "B", "int64": "q"}


class Blocked(NamedTuple, Generic[Array]):
    """A channel-blocked tensor: `array` has the shape (N, ceil(channels / b), spatial..., b), where b is 8 or 16."""

    array: Array
    channels: int


class Quantization(NamedTuple):
    """What the integers of an int8 or uint8 `conv_transpose` stand for: `scale * (integer - zero_point)`.

    The weight has one value or one for each output channel. Those of y apply if its dtype is int8 or uint8.
    """

    x_scale: float | None = None
    x_zero_point: int | None = None
    weight_scale: Any = None
    weight_zero_point: Any = None
    y_scale: float | None = None
    y_zero_point: int | None = None


class LSTMWeights(NamedTuple):
    """The weights of one layer in one direction, named and shaped as in `torch.nn.LSTM`."""

    weight_ih: Any
    weight_hh: Any
    bias_ih: Any = None
    bias_hh: Any = None
    weight_hr: Any = None
    peephole: Any = None


@cache
def _importer(kind: type) -> Callable[[Any], Any]:
    """Return what adopts a result for the library that made an array type. PyTorch usually allocates its own."""
    for package in (base.__module__.partition(".")[0] for base in kind.__mro__):
        if package == "torch":
            torch = sys.modules[package]
            return lambda result: result if isinstance(result, torch.Tensor) else torch.from_dlpack(result)
        library = sys.modules.get("jax.numpy" if package in ("jax", "jaxlib") else package)
        if package != "__main__" and hasattr(library, "from_dlpack"):
            break
    else:
        library = importlib.import_module("numpy")
    if library is sys.modules.get("numpy"):  # Older releases would make the result of from_dlpack read-only.
        return lambda offer: library.asarray(memoryview(offer))  # type: ignore[union-attr]
    return library.from_dlpack  # type: ignore[union-attr, no-any-return]


def _run(
    name: str, inputs: tuple[Any, ...], outputs: tuple[Any, ...], attrs: dict[str, Any], add_to: bool = False
) -> list[Any]:
    """As `_core.run`, with the fresh outputs as arrays of the first input's library."""
    x = inputs[0]
    adopt = _importer(type(x.array if isinstance(x, Blocked) else x))  # type: ignore[arg-type]
    results = list(_core.run(name, inputs, outputs, attrs, False, add_to))
    for i, result in enumerate(results):
        if type(result) is tuple:
            results[i] = Blocked(adopt(result[0]), result[1])
        elif type(outputs[i]) is tuple:
            results[i] = adopt(result)
    return results


def _dtype_name(dtype: Any) -> str:
    """Take a name, or a dtype of any library."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]


def _output(x: Any, out: Any = None, dtype: Any = None, layout: str | None = None) -> Any:
    """Return `out`, or ask for a fresh output, blocked if x is."""
    if out is not None:
        if type(out) is tuple:
            raise ValueError("out is a tuple; it must be an array or a Blocked")
        return out
    if layout is None and isinstance(x, Blocked):
        layout = "blocked8" if x.array.shape[-1] == 8 else "blocked16"
    return None if dtype is None else _dtype_name(dtype), layout


def _as_array(name: str, numbers: Any, dtype: Any = "int64") -> Any:
    """Let plain numbers stand for a small array."""
    if numbers is None or hasattr(numbers, "__dlpack__"):
        return numbers
    dtype = _dtype_name(dtype)
    try:
        values = array(_TYPE_CODES[dtype], numbers if isinstance(numbers, Iterable) else [numbers])
    except (KeyError, OverflowError, TypeError):
        raise ValueError(f"{name} is {numbers!r:.80}; it must be an array, or numbers that fit {dtype}") from None
    return _core.vector(values.tobytes(), dtype)


def _with_batch(x: Any, axis: int = 0) -> Any:
    return None if x is None else x[(slice(None),) * axis + (None,)]


def _convolve(name: str, inputs: tuple[Any, ...], attrs: dict[str, Any], dtype: Any, out: Any, accumulate: bool) -> Any:
    if accumulate and out is None:
        raise ValueError(f"{name}: accumulate is set but out is None; there must be an array to add to")
    x, weight, bias, residual = inputs[:4]
    unbatched = getattr(x, "ndim", 0) + 1 == getattr(weight, "ndim", 0) > 2
    x, residual, given = map(_with_batch, (x, residual, out)) if unbatched else (x, residual, out)
    (y,) = _run(name, (x, weight, bias, residual, *inputs[4:]), (_output(x, given, dtype),), attrs, accumulate)
    return out if out is not None else y[0] if unbatched else y


def conv(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    padding_end: Ints | None = None,
    padding_mode: PaddingMode = "zeros",
    residual: Any = None,
    activation: str | None = None,
    alpha: float | None = None,
    input_activation: str | None = None,
    input_alpha: float | None = None,
    dtype: Any = None,
    out: Any = None,
    accumulate: bool = False,
) -> Array:
    """Convolution in 1D, 2D or 3D: `activation(conv(pad(input_activation(x)), weight) + bias + residual)`.

    x is (N, C, spatial...) or (C, spatial...), and weight is (out channels, C / groups, taps...). `padding_end` pads
    the end of each axis if that differs from the start; a negative padding crops. An activation is relu, leaky_relu
    (of slope `alpha`), bounded_relu (at most `alpha`), sigmoid, tanh, gelu, elu or silu. The result has x's layout
    and, unless `dtype` is given, its dtype. Or it is written to `out`, or with `accumulate` added to it.
    """
    attrs = {
        "stride": stride,
        "padding": padding,
        "padding_end": padding_end,
        "padding_mode": padding_mode,
        "dilation": dilation,
        "groups": groups,
        "activation": activation,
        "alpha": alpha,
        "input_activation": input_activation,
        "input_alpha": input_alpha,
    }
    y: Array = _convolve("conv", (x, weight, bias, residual), attrs, dtype, out, accumulate)
    return y


def conv_transpose(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    padding_end: Ints | None = None,
    residual: Any = None,
    activation: str | None = None,
    alpha: float | None = None,
    input_activation: str | None = None,
    input_alpha: float | None = None,
    quantization: Quantization | None = None,
    dtype: Any = None,
    out: Any = None,
    accumulate: bool = False,
) -> Array:
    """Transposed convolution in 1D, 2D or 3D, with the fused steps and the result of `conv`.

    weight is (C, out channels / groups, taps...). `padding` crops the start of each axis, and `padding_end` the end if
    that differs. For an int8 or uint8 x the result is float32, unless `dtype` is given.
    """
    attrs: dict[str, Any] = {
        "stride": stride,
        "padding": padding,
        "padding_end": padding_end,
        "output_padding": output_padding,
        "dilation": dilation,
        "groups": groups,
        "activation": activation,
        "alpha": alpha,
        "input_activation": input_activation,
        "input_alpha": input_alpha,
    }
    inputs: tuple[Any, ...] = (x, weight, bias, residual)
    if quantization is not None:
        attrs |= quantization._asdict()
        scale = _as_array("weight_scale", attrs.pop("weight_scale"), "float32")
        inputs += (scale, _as_array("weight_zero_point", attrs.pop("weight_zero_point"), weight.dtype))
    y: Array = _convolve("conv_transpose", inputs, attrs, dtype, out, accumulate)
    return y


@overload
def max_pool(
    x: Array,
    kernel_size: Ints,
    stride: Ints | None = ...,
    padding: Ints = ...,
    dilation: Ints = ...,
    ceil_mode: bool = ...,
    *,
    return_indices: Literal[True] = ...,
    padding_end: Ints | None = ...,
    index_dtype: Any = ...,
    index_scope: Scope = ...,
) -> tuple[Array, Array]: ...
@overload
def max_pool(
    x: Array,
    kernel_size: Ints,
    stride: Ints | None = ...,
    padding: Ints = ...,
    dilation: Ints = ...,
    ceil_mode: bool = ...,
    *,
    return_indices: Literal[False],
    padding_end: Ints | None = ...,
) -> Array: ...
def max_pool(
    x: Any,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    return_indices: bool = True,
    padding_end: Ints | None = None,
    index_dtype: Any = None,
    index_scope: Scope = "plane",
) -> Any:
    """Return the maximum of each window of x, (N, C, spatial...), and its index.

    Indices are int64 or int32, and count the cells of a plane as in PyTorch or of the whole tensor as in ONNX.
    """
    attrs = {
        "kernel": kernel_size,
        "stride": stride,
        "padding": padding,
        "padding_end": padding_end,
        "dilation": dilation,
        "ceil_mode": bool(ceil_mode),
        "index_scope": index_scope,
    }
    outputs = (_output(x), _output(x, dtype=index_dtype) if return_indices else None)
    y, indices = _run("max_pool", (x,), outputs, attrs)
    return (y, indices) if return_indices else y


def max_unpool(x: Array, indices: Any, output_size: Ints, *, index_scope: Scope = "plane", out: Any = None) -> Array:
    """Put each value of x, (N, C, spatial...), in the cell that its index names, and zero elsewhere.

    `output_size` is the spatial sizes or the whole shape. Of duplicate indices the last wins. The result has x's
    layout, or is written to `out`.
    """
    attrs = {"output_size": output_size, "index_scope": index_scope}
    y: Array = _run("max_unpool", (x, indices), (_output(x, out),), attrs)[0]
    return y


def avg_unpool(
    x: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    *,
    output_size: Ints | None = None,
    padding_end: Ints | None = None,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    out: Any = None,
) -> Array:
    """Share each value of x, (N, C, spatial...), among its window: the gradient of average pooling."""
    attrs = {
        "kernel": kernel_size,
        "stride": stride,
        "padding": padding,
        "padding_end": padding_end,
        "output_size": output_size,
        "count_include_pad": bool(count_include_pad),
        "divisor": divisor_override,
    }
    y: Array = _run("avg_unpool", (x,), (_output(x, out),), attrs)[0]
    return y


def cell_slots(weights: Sequence[Any]) -> tuple[Any, ...]:
    """Spread one cell's weights over the operator's six slots. PyTorch's lists leave out what a cell lacks."""
    if len(weights) == 3:
        return weights[0], weights[1], None, None, weights[2], None
    if not 2 <= len(weights) <= 6:
        raise ValueError(f"lstm: a cell has {len(weights)} weights; it must have 2 to 6, in the order of LSTMWeights")
    return (*weights, None, None, None, None)[:6]


def direction(bidirectional: bool, reverse: bool) -> str:
    if bidirectional and reverse:
        raise ValueError("lstm: bidirectional and reverse are both set; at most one may be")
    return "bidirectional" if bidirectional else "reverse" if reverse else "forward"


def lstm(
    x: Array,
    weights: Sequence[Sequence[Any]],
    state: tuple[Any, Any] | None = None,
    *,
    bidirectional: bool = False,
    reverse: bool = False,
    batch_first: bool = False,
    lengths: Any = None,
    batch_sizes: Any = None,
    gate_order: str = "ifgo",
    clip: float | None = None,
    weight_storage: Literal["exact", "bf16", "int8"] = "exact",
    update_state: bool = False,
) -> tuple[Array, tuple[Array, Array]]:
    """Run stacked LSTM layers as `torch.nn.LSTM` does, and return `y, (h_n, c_n)`.

    `weights` has an `LSTMWeights` for each layer and direction; `torch.nn.LSTM.all_weights` will do too. `state` is
    (h0, c0), zero by default, which `update_state` overwrites with the final one. x is (steps, batch, input), where
    `lengths` may give each sample's own steps; or (steps, input); or with `batch_sizes` a packed sequence's data.
    """
    if update_state and state is None:
        raise ValueError("lstm: update_state is set but state is None; there must be arrays to update")
    unbatched = getattr(x, "ndim", 0) == 2 and batch_sizes is None
    attrs = {
        "direction": direction(bidirectional, reverse),
        "batch_first": bool(batch_first) and not unbatched,
        "gate_order": gate_order,
        "clip": clip,
        "weight_storage": weight_storage,
    }
    h0, c0 = (None, None) if state is None else state
    if unbatched:
        x, h0, c0 = (_with_batch(each, 1) for each in (x, h0, c0))
    cells = [slot for cell in weights for slot in cell_slots(cell)]
    inputs = (x, h0, c0, _as_array("lengths", lengths), _as_array("batch_sizes", batch_sizes), *cells)
    y, h, c = _run("lstm", inputs, (FRESH, h0, c0) if update_state else (FRESH,) * 3, attrs)
    return (y[:, 0], (h[:, 0], c[:, 0])) if unbatched else (y, (h, c))


def convert(
    x: Any,
    layout: Layout = "channels_first",
    dtype: Any = None,
    *,
    scale: Any = None,
    zero_point: Any = None,
    axis: int = 1,
    divide: bool = False,
    out: Any = None,
) -> Any:
    """Copy x into another layout and dtype, or into those of `out`. The shape stays (N, C, spatial...).

    With a `scale`, one number or one for each position on `axis`, floats become int8 or uint8 as
    `round(x * (1 / scale)) + zero_point`, or the reverse. `divide` takes `x / scale` instead, as ONNX does.
    """
    inputs = (x, _as_array("scale", scale, "float64"), _as_array("zero_point", zero_point))
    return _run("convert", inputs, (_output(x, out, dtype, layout),), {"axis": axis, "divide": bool(divide)})[0]
