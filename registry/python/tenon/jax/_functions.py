"""The pools and the LSTM as JAX functions. Their backward operators give first derivatives in reverse mode."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from tenon._arrays import Ints, Scope, cell_slots, direction
from tenon.jax._primitive import Arrays, Call, Slot, make_attrs, run

_Reversed = tuple[Arrays, Callable[[Arrays], Arrays]]


def _spatial(channels_last: bool, index_scope: Scope = "plane") -> Slot:
    """Indices over the whole tensor tie the samples together."""
    return Slot("channels_last" if channels_last else "plain", 0 if index_scope == "plane" else None)


def _without(call: Call, *names: str) -> Call:
    return replace(call, attrs=tuple(attr for attr in call.attrs if attr[0] not in names))


def _gradient_slots(call: Call, arrays: Arrays, wanted: Sequence[bool]) -> tuple[Slot | None, ...]:
    triples = zip(call.inputs, arrays, wanted, strict=True)
    return tuple(replace(slot, dtype=array.dtype.name) if slot and want else None for slot, array, want in triples)


def _index_pull_back(backward: Call, indices: Array, absent: int) -> Callable[[Arrays], Arrays]:
    return Partial(lambda indices, gradients: run(backward, [gradients[0], indices]) + [None] * absent, indices)


def _reverse_max_pool(call: Call, arrays: Arrays, wanted: Sequence[bool]) -> _Reversed:
    (data,) = call.inputs
    assert data
    outputs = (data, call.outputs[1] or _index_slot(data, None))
    y, indices = run(replace(call, outputs=outputs), arrays)
    attrs = make_attrs(input_size=data.operator_shape(arrays[0].shape)[2:], index_scope=dict(call.attrs)["index_scope"])
    return [y, indices], _index_pull_back(Call("max_pool_backward", (data, data), (data,), attrs), indices, 0)


def _index_slot(data: Slot, dtype: DTypeLike | None) -> Slot:
    return replace(data, dtype=jnp.dtype(jax.dtypes.canonicalize_dtype(dtype or jnp.int64)).name)


def max_pool(
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    return_indices: bool = True,
    padding_end: Ints | None = None,
    index_dtype: DTypeLike | None = None,
    index_scope: Scope = "plane",
    channels_last: bool = False,
) -> Any:
    """As `tenon.max_pool`. Indices are int32 unless JAX has 64-bit types enabled."""
    attrs = make_attrs(
        kernel=kernel_size,
        stride=stride,
        padding=padding,
        padding_end=padding_end,
        dilation=dilation,
        ceil_mode=bool(ceil_mode),
        index_scope=index_scope,
    )
    data = _spatial(channels_last, index_scope)
    outputs = (data, _index_slot(data, index_dtype) if return_indices else None)
    y, indices = run(Call("max_pool", (data,), outputs, attrs, gradient=_reverse_max_pool), [x])
    return (y, indices) if return_indices else y


def _reverse_max_unpool(call: Call, arrays: Arrays, wanted: Sequence[bool]) -> _Reversed:
    backward = replace(_without(call, "output_size"), name="max_unpool_backward")
    return run(call, arrays), _index_pull_back(backward, arrays[1], 1)


def max_unpool(
    x: ArrayLike, indices: ArrayLike, output_size: Ints, *, index_scope: Scope = "plane", channels_last: bool = False
) -> Array:
    """As `tenon.max_unpool`. If `output_size` is the whole shape, it is in the order of x's axes."""
    data = _spatial(channels_last, index_scope)
    if isinstance(output_size, Sequence) and len(output_size) == jnp.ndim(x) > 2:
        output_size = data.operator_shape(output_size)
        if output_size[:2] == data.operator_shape(jnp.shape(x))[:2]:
            output_size = output_size[2:]  # which stays true when vmap enlarges the batch
    attrs = make_attrs(output_size=output_size, index_scope=index_scope)
    y: Array = run(Call("max_unpool", (data, data), (data,), attrs, gradient=_reverse_max_unpool), [x, indices])[0]
    return y


def _reverse_lstm(call: Call, arrays: Arrays, wanted: Sequence[bool]) -> _Reversed:
    """Both operators start with x, h0, c0, lengths and batch_sizes, and end with the weights."""
    *outputs, saved = run(replace(call, outputs=(*call.outputs, Slot())), arrays)
    slots = _gradient_slots(call, arrays, wanted)
    inputs = (*call.inputs[:5], Slot(), *call.outputs, *call.inputs[5:])
    backward = replace(
        _without(call, "weight_storage"), name="lstm_backward", inputs=inputs, outputs=slots[:3] + slots[5:]
    )

    def pull_back(arrays: Arrays, saved: Array, gradients: Arrays) -> Arrays:
        results = run(backward, [*arrays[:5], saved, *gradients, *arrays[5:]])
        return *results[:3], None, None, *results[3:]

    return outputs, Partial(pull_back, arrays, saved)


def lstm(
    x: ArrayLike,
    weights: Sequence[Sequence[ArrayLike | None]],
    state: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    bidirectional: bool = False,
    reverse: bool = False,
    batch_first: bool = False,
    lengths: ArrayLike | Sequence[int] | None = None,
    batch_sizes: ArrayLike | Sequence[int] | None = None,
    gate_order: str = "ifgo",
    clip: float | None = None,
    weight_storage: Literal["exact", "bf16", "int8"] = "exact",
) -> tuple[Array, tuple[Array, Array]]:
    """As `tenon.lstm`: return `y, (h_n, c_n)`."""
    unbatched = jnp.ndim(x) == 2 and batch_sizes is None
    batch_first = bool(batch_first) and not unbatched
    if unbatched:
        x, state = jax.tree.map(lambda array: jnp.expand_dims(array, 1), (x, state))
    attrs = make_attrs(
        direction=direction(bidirectional, reverse),
        batch_first=batch_first,
        gate_order=gate_order,
        clip=clip,
        weight_storage=weight_storage,
    )
    cells = [array for cell in weights for array in cell_slots(cell)]
    sequence, states = Slot(batch_axis=1 - batch_first if batch_sizes is None else None), Slot(batch_axis=1)
    inputs = (sequence, states, states, Slot(batch_axis=0), Slot(), *[Slot()] * len(cells))
    call = Call("lstm", inputs, (sequence, states, states), attrs, gradient=_reverse_lstm)
    y, h, c = run(call, [x, *(state or (None, None)), lengths, batch_sizes, *cells])
    return (y[:, 0], (h[:, 0], c[:, 0])) if unbatched else (y, (h, c))
