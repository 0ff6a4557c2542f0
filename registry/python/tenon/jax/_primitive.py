"""One JAX primitive that runs any operator through the XLA FFI handler."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from tenon import _core
from tenon.jax._shapes import output_shapes

_library = ctypes.CDLL(str(Path(_core.__file__).parent / "libtenon_jax.so"))
_library.tenon_jax_use_registry(ctypes.c_void_p(_core.registry))
jax.ffi.register_ffi_target("tenon", jax.ffi.pycapsule(_library.tenon_jax_handler), platform="cpu")

Arrays = Sequence[Any]  # in the order of a schema, with None for an absent one
Attrs = tuple[tuple[str, Any], ...]

_ABSENT, _STAND_IN = -1, -2  # in the handler's lists of arguments
_SIZE_ATTRS = ("output_size", "input_size")  # Each gives the shape of the first output.


@dataclass(frozen=True)
class Slot:
    """How an array stands for one of an operator's arguments."""

    order: Literal["plain", "channels_last", "lax_kernel", "lax_transposed_kernel"] | tuple[int, ...] = "plain"
    batch_axis: int | None = None  # Along it, samples are independent.
    dtype: str = ""  # of an output, if it is not the operator's choice

    def axes(self, rank: int) -> list[int]:
        """Return the array's axis for each of the operator's dimensions, as ~axis if it runs backwards."""
        if isinstance(self.order, tuple):
            return list(self.order)
        if self.order == "plain" or rank < 3:
            return list(range(rank))
        if self.order == "channels_last":
            return [0, rank - 1, *range(1, rank - 1)]
        if self.order == "lax_kernel":
            return [rank - 1, rank - 2, *range(rank - 2)]
        return [rank - 2, rank - 1, *(~axis for axis in range(rank - 2))]

    def operator_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape[max(axis, ~axis)] for axis in self.axes(len(shape)))

    def array_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        sizes = {max(axis, ~axis): size for axis, size in zip(self.axes(len(shape)), shape, strict=True)}
        return tuple(sizes[axis] for axis in range(len(shape)))


class StandIn(NamedTuple):
    """An input of which the operator needs only the shape, which is that of the call's one output. It has no array."""

    position: int
    shape: tuple[Any, ...]
    batched: bool  # Its batch is that of the first input, which vmap may enlarge.


class Linear(Protocol):
    """The rules of an operator that has derivatives of any order. A tangent that is zero is None."""

    def jvp(self, call: "Call", arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]: ...
    def transpose(self, call: "Call", arrays: Arrays, cotangents: Arrays) -> Arrays: ...


@dataclass(frozen=True, repr=False)
class Call:
    """All of a call but its arrays. A slot is None where an argument is absent."""

    name: str
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot | None, ...]
    attrs: Attrs
    linear: Linear | None = None
    training: bool = False
    stand_in: StandIn | None = None
    gradient: "Gradient | None" = None  # for an operator that is not `linear`

    def __repr__(self) -> str:
        return self.name


# Takes a call, its inputs and whether each needs a gradient. Returns the outputs, and a jax.tree_util.Partial that
# maps their gradients to those of the inputs.
Gradient = Callable[[Call, Arrays, Sequence[bool]], tuple[Arrays, Callable[[Arrays], Arrays]]]


def make_attrs(**attrs: Any) -> Attrs:
    """Make attributes hashable, and leave out those that are None or empty, as both mean the default."""
    given = ((name, value) for name, value in attrs.items() if value is not None and np.size(value))
    return tuple((name, v if isinstance(v, str) else tuple(np.ravel(v).tolist())) for name, v in given)


def _present(values: Sequence[Any], slots: Sequence[Any]) -> list[Any]:
    return [value for value, slot in zip(values, slots, strict=True) if slot]


def _spread(values: Sequence[Any], slots: Sequence[Any]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if slot else None for slot in slots]


def _gathered(array: Any) -> Any:
    """Outside shard_map the handler sees whole arrays, and explicit mesh axes want that said."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


def run(call: Call, arrays: Arrays) -> list[Any]:
    """Run a call. The slots of the arrays that are None count as absent."""
    call = replace(call, inputs=tuple(None if a is None else s for s, a in zip(call.inputs, arrays, strict=True)))
    operands = [_gathered(jnp.asarray(array)) for array in _present(arrays, call.inputs)]
    # In shard_map all must vary along the same mesh axes. The cast's transpose sums a shared weight's gradient.
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    for i, own in enumerate(varying):
        if missing := frozenset().union(*varying) - own:
            operands[i] = jax.lax.pcast(operands[i], tuple(missing), to="varying")
    return _spread(_primitive.bind(*operands, call=call), call.outputs)


def _is_symbolic(values: Sequence[Any]) -> bool:
    return any(map(jax.export.is_symbolic_dim, values))


def _infer(*avals: Any, call: Call) -> list[Any]:
    given = zip(call.inputs, _spread(avals, call.inputs), strict=True)
    inputs: list[Any] = [(aval.dtype.name, slot.operator_shape(aval.shape)) if slot else None for slot, aval in given]
    requests = tuple(slot.dtype if slot else None for slot in call.outputs)
    if call.stand_in:
        position, shape, batched = call.stand_in
        inputs[position] = (*filter(None, requests), (inputs[0][1][0], *shape[1:]) if batched else shape)
    attrs = dict(call.attrs)
    unknown_size = {name: 1 for name in _SIZE_ATTRS if _is_symbolic(attrs.get(name, ()))}
    known = tuple(i and (i[0], tuple(-1 if jax.export.is_symbolic_dim(n) else n for n in i[1])) for i in inputs)
    outputs = _core.infer(call.name, known, requests, attrs | unknown_size)
    shapes: Sequence[Any] = [output and output[1] for output in outputs]
    if unknown_size or any(i and _is_symbolic(i[1]) for i in inputs):
        shapes = output_shapes(call.name, attrs, [i and i[1] for i in inputs], shapes)
    like = functools.partial(avals[0].update, sharding=avals[0].sharding.update(spec=jax.P()), weak_type=False)
    return [
        like(dtype=jnp.dtype(output[0]), shape=slot.array_shape(shape))
        for slot, output, shape in zip(call.outputs, outputs, shapes, strict=True)
        if slot and output
    ]


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    def views(slots: Sequence[Slot | None], avals: Sequence[Any]) -> list[list[int]]:
        pairs = zip(slots, _spread(avals, slots), strict=True)
        return [[aval.ndim, *slot.axes(aval.ndim)] if slot else [_ABSENT] for slot, aval in pairs]

    if context.module_context.lowering_parameters.for_export:
        # JAX exports only custom calls whose form will be kept, and has no public way to say that of one.
        from jax._src.export._export import _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE

        _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add("tenon")
    inputs, outputs = views(call.inputs, context.avals_in), views(call.outputs, context.avals_out)
    if call.stand_in:
        inputs[call.stand_in.position] = [_STAND_IN]
    attrs = {name: () if name in _SIZE_ATTRS and _is_symbolic(value) else value for name, value in call.attrs} | {
        "tenon_operator": call.name,
        "tenon_flags": [call.training],  # TENON_RUN_WEIGHTS_CHANGE
        "tenon_inputs": np.concatenate(inputs),
        "tenon_outputs": np.concatenate(outputs),
    }
    for name, value in attrs.items():
        if not isinstance(value, str):
            attrs[name] = np.array(value, np.float64 if any(isinstance(v, float) for v in value) else np.int64)
    return jax.ffi.ffi_lowering("tenon")(context, *operands, **attrs)


def _batch(operands: Arrays, mapped_axes: Sequence[int | None], *, call: Call) -> tuple[list[Any], list[int]]:
    """Join the mapped axis to the operator's own batch where that gives the same result, and otherwise loop."""
    size = next(a.shape[axis] for a, axis in zip(operands, mapped_axes, strict=True) if axis is not None)
    mapped = [axis is not None for axis in mapped_axes]
    operands = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(operands, mapped_axes, strict=True)]
    in_axes, out_axes = ([slot.batch_axis for slot in slots if slot] for slots in (call.inputs, call.outputs))

    def one(items: Arrays) -> Any:
        pairs = zip(_spread(items, mapped), operands, strict=True)
        return _primitive.bind(*(shared if item is None else item for item, shared in pairs), call=call)

    def join(array: Any, is_mapped: bool, axis: int | None) -> Any:
        if axis is None:
            return array
        array = jnp.moveaxis(array if is_mapped else jnp.broadcast_to(array, (size, *array.shape)), 0, axis)
        return jax.lax.collapse(array, axis, axis + 2)

    def split(array: Any, axis: Any) -> Any:
        return array.reshape(*array.shape[:axis], size, array.shape[axis] // size, *array.shape[axis + 1 :])

    if size == 0 or None in out_axes or None in _present(in_axes, mapped):
        return jax.lax.map(one, _present(operands, mapped)), [0] * len(out_axes)
    results = _primitive.bind(*map(join, operands, mapped, in_axes), call=call)
    return list(map(split, results, out_axes)), [axis or 0 for axis in out_axes]


def _differentiate(operands: Arrays, tangents: Arrays, *, call: Call) -> Any:
    """Defer to a custom_vjp only here, so that vmap sees the primitive and a shared weight gets a single gradient."""
    wanted = [not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0 for tangent in tangents]
    if call.linear:
        changes = _spread(_present(tangents, wanted), wanted)
        return call.linear.jvp(call, _spread(operands, call.inputs), _spread(changes, call.inputs))
    if not call.gradient:
        raise NotImplementedError(f"{call.name}: tenon.jax has first derivatives only")

    def with_constants(*variables: Any) -> Any:
        pairs = zip(_spread(variables, wanted), operands, strict=True)
        return _reversible(call, tuple(wanted), *(constant if v is None else v for v, constant in pairs))

    return jax.jvp(with_constants, _present(operands, wanted), _present(tangents, wanted))


def _transpose(cotangents: Arrays, *operands: Any, call: Call) -> Arrays:
    if not call.linear:
        raise NotImplementedError(f"{call.name}: it has no transpose")
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    return _present(call.linear.transpose(call, _spread(operands, call.inputs), cotangents), call.inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _reversible(call: Call, wanted: Sequence[bool], *operands: Any) -> Any:
    return _primitive.bind(*operands, call=call)


def _forward(call: Call, wanted: Sequence[bool], *operands: Any) -> Any:
    assert call.gradient
    training = replace(call, gradient=None, training=True)
    outputs, pull_back = call.gradient(training, _spread(operands, call.inputs), _spread(wanted, call.inputs))
    return _present(outputs, call.outputs), pull_back


def _backward(call: Call, wanted: Sequence[bool], pull_back: Callable[[Arrays], Arrays], gradients: Arrays) -> Any:
    return tuple(_present(pull_back(_spread(gradients, call.outputs)), call.inputs))


_reversible.defvjp(_forward, _backward)
_primitive = Primitive("tenon")
_primitive.multiple_results = True
_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(_infer)
mlir.register_lowering(_primitive, _lower, platform="cpu")
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
