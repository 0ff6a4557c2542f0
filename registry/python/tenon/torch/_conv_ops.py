"""Convolution, plain and transposed, as torch.ops.tenon.*, with fused activations and a residual."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tenon import _core
from tenon.torch._define import axes, define, empty, is_channels_last, run

aten, ops = torch.ops.aten, torch.ops.tenon

# ---- Activations, as the plugin defines them ----

_ALPHAS = {"leaky_relu": 0.01, "bounded_relu": 6.0, "elu": 1.0}


def _activate(x: Tensor, name: str, alpha: float | None) -> Tensor:
    if name == "none":
        return x
    if name not in _ALPHAS:
        return getattr(aten, name)(x)  # type: ignore[no-any-return]
    alpha = _ALPHAS[name] if alpha is None else alpha
    return F.hardtanh(x, 0, alpha) if name == "bounded_relu" else getattr(F, name)(x, alpha)


def _through(grad: Tensor, x: Tensor, name: str, alpha: float | None) -> Any:
    """Take a gradient back through the activation of x."""
    if name in ("sigmoid", "tanh"):
        return getattr(aten, f"{name}_backward")(grad, _activate(x, name, None))
    alpha = _ALPHAS.get(name, float("inf")) if alpha is None or name not in _ALPHAS else alpha
    match name:
        case "relu" | "bounded_relu":
            return aten.hardtanh_backward(grad, x, 0, alpha)
        case "leaky_relu":
            return aten.leaky_relu_backward(grad, x, alpha, False)
        case "elu":
            return aten.elu_backward(grad, alpha, 1, 1, False, x)
        case "gelu":
            return aten.gelu_backward(grad, x)
        case "silu":
            return grad * x.sigmoid() * (1 + x * (-x).sigmoid())  # ATen's own has no second derivative.
    return grad


# ---- Both operators ----

_FUSED = (
    "Tensor? residual=None, str activation='none', float? alpha=None, str input_activation='none', "
    "float? input_alpha=None"
)
_FUSED_ATTRS = ("activation", "alpha", "input_activation", "input_alpha")


class _Convolution:
    """Defines an operator of (x, weight, bias, *geometry, residual, *activations), and the one for its gradients."""

    def __init__(self, name: str, geometry: str) -> None:
        self.name = name
        required = [argument.partition("=")[0] for argument in geometry.split(", ")]
        self.geometry = [argument.split()[1] for argument in required]
        schema = f"{name}(Tensor x, Tensor weight, Tensor? bias=None, {geometry}, {_FUSED}) -> Tensor"
        define(schema, self.forward, self.fake, self.gradient)
        schema = (
            f"{name}_backward(Tensor dy, Tensor x, Tensor weight, bool[] wanted, {', '.join(required)}) -> Tensor[]"
        )
        define(schema, self.backward, self.backward_fake, self.backward_gradient)

    def fake(self, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        raise NotImplementedError

    def linear(self, x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> Any:
        return getattr(ops, self.name)(x, weight, None, *geometry)

    def gradients(self, dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool], geometry: Sequence[Any]) -> Any:
        found = iter(getattr(ops, f"{self.name}_backward")(dy, x, weight, wanted, *geometry) if any(wanted) else ())
        return [next(found) if want else None for want in wanted]

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
        *geometry, residual = rest[: -len(_FUSED_ATTRS)]
        attrs = dict(zip((*self.geometry, *_FUSED_ATTRS), (*geometry, *rest[-len(_FUSED_ATTRS) :]), strict=True))
        return run(self.name, (x, weight, bias, residual), **attrs)

    def gradient(self, y: Tensor, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
        *geometry, residual, activation, alpha, before, before_alpha = rest
        if activation in ("relu", "bounded_relu"):  # These results tell as much as what went in.
            dy = _through(dy, y, activation, alpha)
        elif activation in ("sigmoid", "tanh"):
            dy = getattr(aten, f"{activation}_backward")(dy, y)
        elif activation != "none":
            sums = getattr(ops, self.name)(x, weight, bias, *geometry, residual, "none", None, before, before_alpha)
            dy = _through(dy, sums, activation, alpha)
        wanted = [tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
        active = _activate(x, before, before_alpha) if wanted[1] else x
        dx, dweight, dbias = self.gradients(dy, active, weight, wanted, geometry)
        dx = None if dx is None else _through(dx, x, before, before_alpha)
        return dx, dweight, dbias, *[None] * len(geometry), None if residual is None else dy

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool], *geometry: Any) -> list[Tensor]:
        """Return those of dx, dweight and dbias that are wanted."""
        if wanted[1]:
            _core.thaw(weight)  # An optimizer is about to change it.
        layouts = ("channels_last" if is_channels_last(x) else "channels_first", "channels_first", None)
        requests = tuple((None, layout) if want else None for layout, want in zip(layouts, wanted, strict=True))
        attrs = dict(zip(self.geometry, geometry, strict=True))
        results = _core.run(f"{self.name}_backward", (dy, x, weight), requests, attrs, wanted[1])
        return [result for result in results if result is not None]

    def backward_fake(self, dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool], *_: Any) -> list[Tensor]:
        results = (empty(x, x.shape), weight.new_empty(weight.shape), dy.new_empty(dy.shape[1]))
        return [result for result, want in zip(results, wanted, strict=True) if want]

    def backward_gradient(
        self, _: Any, grads: list[Tensor], dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool], *geometry: Any
    ) -> Any:
        """Each of dx and dweight is linear in dy, and in the other of x and the weight."""
        given = iter(grads)
        of_dx, of_dweight, of_dbias = (next(given) if want else None for want in wanted)
        terms, for_x, for_weight = [], None, None
        if of_dx is not None:
            terms.append(self.linear(of_dx, weight, geometry))
            for_weight = self.gradients(dy, of_dx, weight, [False, True, False], geometry)[1]
        if of_dweight is not None:
            terms.append(self.linear(x, of_dweight, geometry))
            for_x = self.gradients(dy, x, of_dweight, [True, False, False], geometry)[0]
        if of_dbias is not None:
            terms.append(of_dbias.view(-1, *[1] * (dy.dim() - 2)).expand_as(dy))
        return sum(terms), for_x, for_weight


class _Plain(_Convolution):
    def fake(self, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        _, stride, padding, dilation, _, padding_end, *_ = rest
        lists = axes(x, stride, padding, padding_end or padding, dilation)
        per_axis = zip(x.shape[2:], weight.shape[2:], *lists, strict=True)
        sizes = [(size + start + end - d * (taps - 1) - 1) // s + 1 for size, taps, s, start, end, d in per_axis]
        return empty(x, [x.shape[0], weight.shape[0], *sizes])


class _Transposed(_Convolution):
    def fake(self, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        per_axis = zip(x.shape[2:], weight.shape[2:], *axes(x, *rest[1:5]), strict=True)
        sizes = [(size - 1) * s - 2 * p + d * (taps - 1) + extra + 1 for size, taps, s, p, extra, d in per_axis]
        return empty(x, [x.shape[0], weight.shape[1] * rest[5], *sizes])


_Plain(
    "conv",
    "int[1] stride=1, int[1] padding=0, int[1] dilation=1, int groups=1, int[1] padding_end=[], "
    "str padding_mode='zeros'",
)
_Transposed(
    "conv_transpose", "int[1] stride=1, int[1] padding=0, int[1] output_padding=0, int[1] dilation=1, int groups=1"
)
