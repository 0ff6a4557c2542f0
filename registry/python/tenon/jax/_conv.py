"""Convolution and transposed convolution, with derivatives of any order."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad
from jax.typing import ArrayLike

from tenon._arrays import Ints, PaddingMode
from tenon.jax._primitive import Arrays, Attrs, Call, Slot, StandIn, make_attrs, run

# The roles, in the order of the backward operators' inputs.
Y, X, WEIGHT = range(3)
_BIAS, _RESIDUAL = 2, 3  # among the forward operators' inputs


def _leaky_relu(z: Array, alpha: float = 0.01) -> Array:
    return jnp.where(z > 0, z, alpha * z)


def _bounded_relu(z: Array, alpha: float = 6.0) -> Array:
    return jnp.where(z >= alpha, alpha, jax.nn.relu(z))


_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "none": lambda z: z,
    "relu": jax.nn.relu,
    "leaky_relu": _leaky_relu,
    "bounded_relu": _bounded_relu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "gelu": lambda z: jax.nn.gelu(z, approximate=False),
    "elu": jax.nn.elu,
    "silu": jax.nn.silu,
}


def _activate(attrs: Attrs, prefix: str, value: Array, tangent: Array | None) -> Any:
    """Apply a fused activation in JAX, since its derivative needs the value before it."""
    given = dict(attrs)

    def activation(z: Array) -> Array:
        return _ACTIVATIONS[given.get(f"{prefix}activation", "none")](z, *given.get(f"{prefix}alpha", ()))

    return (activation(value), None) if tangent is None else jax.jvp(activation, (value,), (tangent,))


@dataclass(frozen=True)
class Convolution:
    """The sum of `dy * operator(x, weight)` is linear in each of dy, x and weight.

    Its derivative by one of them, `role`, is a product of the other two: the operator itself, dx or dweight. So these
    three are each other's transposes, and give every derivative.
    """

    name: str
    geometry: Attrs
    slots: tuple[Slot, Slot, Slot]
    role: int = Y

    def call(self, like: Any = None, training: bool = False) -> Call:
        """Describe the product. Its result has the dtype of `like`, and unless it is y, the shape too."""
        slots: list[Slot | None] = list(self.slots)
        result = replace(self.slots[self.role], dtype=like.dtype.name if like else "")
        if self.role == Y:
            return Call(self.name, (*slots[X:], Slot(), slots[Y]), (result,), self.geometry, self, training)
        slots[self.role] = None
        stand_in = StandIn(self.role, result.operator_shape(like.shape), batched=self.role == X)
        outputs = (result, None) if self.role == X else (None, result)
        return Call(f"{self.name}_backward", tuple(slots), outputs, self.geometry, self, training, stand_in)

    def product(self, factors: Arrays, like: Any, training: bool) -> Array:
        """Compute it from arrays in the order of the roles, with None for its own."""
        return _only(run(self.call(like, training), [*factors[X:], None, None] if self.role == Y else factors))

    def _by_role(self, arrays: Arrays) -> list[Any]:
        return [None, *arrays[:2]] if self.role == Y else list(arrays)

    def jvp(self, call: Call, arrays: Arrays, tangents: Arrays) -> tuple[list[Array], list[Array]]:
        arrays, tangents = list(arrays), list(tangents)
        arrays[0], tangents[0] = _activate(call.attrs, "input_", arrays[0], tangents[0])
        factors, changes = self._by_role(arrays), self._by_role(tangents)
        training = call.training or changes[WEIGHT] is not None
        result = _only(run(replace(call, attrs=self.geometry, training=training), arrays))
        like = jax.typeof(result)
        terms = [
            self.product([*factors[:role], change, *factors[role + 1 :]], like, training)
            for role, change in enumerate(changes)
            if change is not None
        ]
        if self.role == Y and tangents[_BIAS] is not None:
            # In f32, so that its transpose sums in f32.
            channels = self.slots[Y].axes(like.ndim)[1]
            terms.append(jax.lax.broadcast_in_dim(tangents[_BIAS].astype(jnp.float32), like.shape, (channels,)))
        if self.role == Y and tangents[_RESIDUAL] is not None:
            terms.append(tangents[_RESIDUAL])
        tangent = functools.reduce(operator.add, (term.astype(like.dtype) for term in terms))
        result, tangent = _activate(call.attrs, "", result, tangent)
        return [result], [tangent]

    def transpose(self, call: Call, arrays: Arrays, cotangents: Arrays) -> Arrays:
        factors = self._by_role(arrays)
        unknown = [role for role, factor in enumerate(factors) if ad.is_undefined_primal(factor)]
        if len(unknown) != 1 or call.attrs != self.geometry or (self.role == Y and any(call.inputs[_BIAS:])):
            raise NotImplementedError(f"{self.name}: it is linear only in x or weight, and only with nothing fused")
        (role,) = unknown
        like, factors[role], factors[self.role] = factors[role].aval, None, cotangents[0]
        results: list[Any] = [None] * 3
        results[role] = replace(self, role=role).product(factors, like, call.training)
        return [*results[X:], None, None] if self.role == Y else results


def _only(results: Arrays) -> Array:
    result: Array = next(each for each in results if each is not None)
    return result


def _fused(name: str, arrays: list[Any], geometry: Attrs, fused: Attrs, channels_last: bool, kernel: Slot) -> Array:
    data = Slot("channels_last" if channels_last else "plain", batch_axis=0)
    unbatched = jnp.ndim(arrays[0]) + 1 == jnp.ndim(arrays[1]) > 2
    if unbatched:
        arrays[0], arrays[_RESIDUAL] = jax.tree.map(lambda array: array[None], (arrays[0], arrays[_RESIDUAL]))
    y = _only(run(replace(Convolution(name, geometry, (data, data, kernel)).call(), attrs=geometry + fused), arrays))
    return y[0] if unbatched else y


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    padding_end: Ints | None = None,
    padding_mode: PaddingMode = "zeros",
    residual: ArrayLike | None = None,
    activation: str | None = None,
    alpha: float | None = None,
    input_activation: str | None = None,
    input_alpha: float | None = None,
    channels_last: bool = False,
    lax_kernel: bool = False,
) -> Array:
    """As `tenon.conv`. With `lax_kernel`, weight is Flax's: (taps..., C / groups, out channels), read in place."""
    geometry = make_attrs(
        stride=stride,
        padding=padding,
        padding_end=padding_end,
        padding_mode=padding_mode,
        dilation=dilation,
        groups=groups,
    )
    fused = make_attrs(activation=activation, alpha=alpha, input_activation=input_activation, input_alpha=input_alpha)
    kernel = Slot("lax_kernel" if lax_kernel else "plain")
    return _fused("conv", [x, weight, bias, residual], geometry, fused, channels_last, kernel)


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    padding_end: Ints | None = None,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    alpha: float | None = None,
    input_activation: str | None = None,
    input_alpha: float | None = None,
    channels_last: bool = False,
    lax_kernel: bool = False,
) -> Array:
    """As `tenon.conv_transpose`.

    With `lax_kernel`, weight is what `jax.lax.conv_transpose` and Flax take by default: (taps..., C, out channels /
    groups), with the taps in the opposite order to PyTorch's. It is read in place.
    """
    geometry = make_attrs(
        stride=stride,
        padding=padding,
        padding_end=padding_end,
        output_padding=output_padding,
        dilation=dilation,
        groups=groups,
    )
    fused = make_attrs(activation=activation, alpha=alpha, input_activation=input_activation, input_alpha=input_alpha)
    kernel = Slot("lax_transposed_kernel" if lax_kernel else "plain")
    return _fused("conv_transpose", [x, weight, bias, residual], geometry, fused, channels_last, kernel)
