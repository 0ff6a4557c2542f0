"""enable(): lowers JAX's one convolution primitive to Tenon's operators.

JAX writes the derivatives of a convolution as further convolutions, so all of them arrive here too. On each axis,
output p sums `lhs[j] * rhs[k]` wherever `p * stride + k * rhs_dilation - low == j * lhs_dilation`. Which operator
computes that fastest depends on which of the three arrays is the layer's small kernel.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src.interpreters.mlir import _platform_specific_lowerings
from jax._src.sharding_impls import SPMDAxisContext
from jax.interpreters import mlir

from tenon import _core
from tenon.jax._conv import WEIGHT, Convolution
from tenon.jax._primitive import Slot, make_attrs

Axes = tuple[int, ...]
Vector = np.ndarray[Any, Any]  # one number for each spatial axis

_DTYPES = ("float32", "bfloat16", "float16")
_stock_rule = _platform_specific_lowerings["cpu"][lax.conv_general_dilated_p].rule


@dataclass(frozen=True)
class _Operand:
    """lhs's axes are (batch, summed features, spatial...), and rhs's (result's features, summed features, taps...)."""

    array: Array
    axes: Axes
    dilation: Vector

    @property
    def span(self) -> Vector:
        """From the first cell to the last, once dilated."""
        span: Vector = (np.take(self.array.shape, self.axes[2:]) - 1) * self.dilation
        return span

    def reversed(self) -> "_Operand":
        return replace(self, array=lax.rev(self.array, self.axes[2:]))

    def regrouped(self, groups: int, source: int) -> "_Operand":
        """Move the groups out of the first or the second of `axes`, into the other."""
        return replace(self, array=_move_groups(self.array, groups, self.axes[source], self.axes[1 - source]))


@dataclass(frozen=True)
class _Problem:
    """A convolution. The groups divide rhs's first axis, and either lhs's batch or its features."""

    lhs: _Operand
    rhs: _Operand
    out: Any  # shape and dtype
    out_axes: Axes
    stride: Vector
    low: Vector
    batch_groups: int
    feature_groups: int
    training: bool

    @property
    def groups(self) -> int:
        return self.batch_groups * self.feature_groups

    @property
    def out_span(self) -> Vector:
        span: Vector = (np.take(self.out.shape, self.out_axes[2:]) - 1) * self.stride
        return span


def _swapped(axes: Axes) -> Axes:
    return axes[1], axes[0], *axes[2:]


def _flipped(axes: Axes) -> Axes:
    return *axes[:2], *(~axis for axis in axes[2:])


def _move_groups(array: Array, groups: int, source: int, target: int) -> Array:
    if groups == 1:
        return array
    split = array.reshape(*array.shape[:source], groups, -1, *array.shape[source + 1 :])
    return lax.collapse(jnp.moveaxis(split, source, target), target, target + 2)


def _layer(name: str, axes: Sequence[Axes], **geometry: Any) -> Convolution:
    y, x, weight = map(Slot, axes)
    return Convolution(name, make_attrs(**geometry), (y, x, weight))


def _forward(p: _Problem) -> Array:
    """rhs is the kernel: a layer, or its dx."""
    x, high = p.lhs.regrouped(p.batch_groups, 0), p.out_span + p.rhs.span - p.lhs.span - p.low
    common = {"dilation": p.rhs.dilation, "groups": p.groups}
    if np.all(x.dilation == 1):
        weight, axes = p.rhs, (p.out_axes, x.axes, p.rhs.axes)
        layer = _layer("conv", axes, stride=p.stride, padding=p.low, padding_end=high, **common)
    elif np.all(p.stride == 1):
        weight, axes = p.rhs.regrouped(p.groups, 0), (p.out_axes, x.axes, _flipped(_swapped(p.rhs.axes)))
        crop, crop_end = p.rhs.span - p.low, p.rhs.span - high
        layer = _layer("conv_transpose", axes, stride=x.dilation, padding=crop, padding_end=crop_end, **common)
    else:
        raise ValueError("it has both strides and lhs_dilation")
    return layer.product([None, x.array, weight.array], p.out, p.training)


def _weight_gradient(p: _Problem) -> Array:
    """The result is the kernel, and the summed features are the layer's batch."""
    lhs, shape = p.lhs.regrouped(p.feature_groups, 1), list(p.out.shape)
    transposed = not np.all(lhs.dilation == 1)
    if not transposed:
        x, dy, low, axes = lhs, p.rhs, p.low, _swapped(p.out_axes)
    elif np.all(p.rhs.dilation == 1):  # A transposed layer's: its output plays x, and the taps run backwards.
        x, dy, low, axes = p.rhs, lhs, p.out_span - p.low, _flipped(p.out_axes)
        shape[axes[0]] *= p.groups
        shape[axes[1]] //= p.groups
    else:
        raise ValueError("it is a weight's gradient with both lhs_dilation and rhs_dilation")
    geometry = {"stride": dy.dilation, "padding": low, "padding_end": dy.span + p.out_span - x.span - low}
    layer = _layer("conv", (_swapped(dy.axes), _swapped(x.axes), axes), dilation=p.stride, groups=p.groups, **geometry)
    like = jax.ShapeDtypeStruct(shape, p.out.dtype)
    dweight = replace(layer, role=WEIGHT).product([dy.array, x.array, None], like, training=True)
    return _move_groups(dweight, p.groups, *axes[:2]) if transposed else dweight


def _commuted(p: _Problem) -> _Problem:
    """lhs is the kernel, as in the derivative of a weight's gradient. Without groups, convolution commutes."""
    low = p.low + p.lhs.span - p.rhs.span
    return replace(p, lhs=p.rhs.reversed(), rhs=p.lhs.reversed(), out_axes=_swapped(p.out_axes), low=low)


def _translate(lhs: Array, rhs: Array, *, out: Any, training: bool, **params: Any) -> Array:
    lhs_axes, rhs_axes, out_axes = map(tuple, params["dimension_numbers"])
    p = _Problem(
        _Operand(lhs, lhs_axes, np.array(params["lhs_dilation"], int)),
        _Operand(rhs, rhs_axes, np.array(params["rhs_dilation"], int)),
        out,
        out_axes,
        np.array(params["window_strides"], int),
        np.array([low for low, _ in params["padding"]], int),
        params["batch_group_count"],
        params["feature_group_count"],
        training,
    )
    # Only derivatives have features outside their batch. A layer's own kernel may well be larger than its image.
    if lhs_axes[0] < lhs_axes[1] and out_axes[0] < out_axes[1]:
        return _forward(p)
    arrays = ((lhs, lhs_axes), (rhs, rhs_axes), (out, out_axes))
    lhs_cells, rhs_cells, out_cells = (math.prod(array.shape[axis] for axis in axes[2:]) for array, axes in arrays)
    if out_cells <= min(lhs_cells, rhs_cells):
        return _weight_gradient(p)
    return _forward(_commuted(p) if lhs_cells < rhs_cells and p.groups == 1 else p)


def _obstacle(context: Any) -> str:
    """Return why a convolution stays with XLA whatever its geometry, if it does."""
    module, avals = context.module_context, (*context.avals_in, *context.avals_out)
    if module.lowering_parameters.for_export:
        return "an exported program must run without Tenon"
    axes = module.axis_context
    if isinstance(axes, SPMDAxisContext):
        partitioned = any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    else:
        partitioned = getattr(axes, "num_devices", 1) > 1
    if partitioned:
        return "XLA divides it among devices; Tenon takes it inside shard_map"
    if other := [aval.dtype.name for aval in avals if aval.dtype.name not in _DTYPES]:
        return f"an array is {other[0]}; it must be float32, bfloat16 or float16"
    return "an array is empty" if any(aval.size == 0 for aval in avals) else ""


def _lower(context: Any, lhs: Any, rhs: Any, **params: Any) -> Any:
    if not (reason := _obstacle(context)):
        # Under a derivative the weights are likely to change on every step, and are then not worth a hash.
        training = "jvp(" in str(context.name_stack)
        translated = functools.partial(_translate, out=context.avals_out[0], training=training, **params)
        try:
            return mlir.lower_fun(translated, multiple_results=False)(context, lhs, rhs)
        except ValueError as refusal:
            reason = str(refusal)
    _core.note_declined("lax.conv", reason)
    return _stock_rule(context, lhs, rhs, **params)


def _switch(rule: Any) -> None:
    if _platform_specific_lowerings["cpu"][lax.conv_general_dilated_p].rule is not rule:
        # A cached lowering would be shared between calls with different name stacks.
        mlir.register_lowering(lax.conv_general_dilated_p, rule, platform="cpu", cacheable=False)
        jax.clear_caches()


def enable() -> None:
    """Run `lax.conv_general_dilated`, all that is built on it and all its derivatives in Tenon, on the CPU.

    Functions that were compiled before are compiled again.
    """
    _switch(_lower)


def disable() -> None:
    """Give the convolutions back to XLA, and drop the packed weights that were found by a hash."""
    _switch(_stock_rule)
    _core.forget_hashed()


def is_enabled() -> bool:
    return _platform_specific_lowerings["cpu"][lax.conv_general_dilated_p].rule is _lower
