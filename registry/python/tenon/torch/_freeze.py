"""The promise that a model's weights stay as they are.

It is kept beside the model, by the weights' addresses, and nothing of it is stored in a module. So a copy or a pickle
of a frozen model is an ordinary one, and a model that is dropped is freed at once.
"""

import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook

from tenon import _core

Model = TypeVar("Model", bound=nn.Module)

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_promises: dict[int, Callable[[], Any]] = {}  # What ends each module's, by the module's id.
_normed: dict[tuple[int, int], Tensor] = {}  # Each computed weight_norm, by the addresses of its v and g.


def freeze(model: Model, weights: Literal["exact", "bf16", "int8"] = "exact") -> Model:
    """Promise that the model's weights will not change, so that no call need check them. Returns the model.

    Each `weight_norm` is computed once. `weights` rounds the matrices of LSTMs as they are packed; the parameters
    stay as they are. `unfreeze`, `train()`, `load_state_dict`, `to`, a gradient or an optimizer's step end the promise.
    """
    if weights not in ("exact", "bf16", "int8"):
        raise ValueError(f"freeze: weights is {weights!r}; it must be 'exact', 'bf16' or 'int8'")
    _watch_pytorch()
    unfreeze(model)
    with torch.inference_mode(False), torch.no_grad():
        for module in model.modules():
            _freeze(module, weights)
    return model


def unfreeze(model: Model) -> Model:
    """End the promise of `freeze`. Returns the model."""
    for module in model.modules():
        _thaw(module)
    return model


# ---- One module ----


def _is_plain(tensor: Tensor | None) -> bool:
    return (
        tensor is not None
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.dtype in _DTYPES
    )


def _weights_of(module: nn.Module) -> list[Tensor]:
    """Other buffers may be state that a pass updates."""
    statistics = module.buffers(recurse=False) if isinstance(module, _NormBase) else ()
    return list(filter(_is_plain, (*module.parameters(recurse=False), *statistics)))


def _compute_norms(module: nn.Module) -> dict[tuple[int, int], Tensor]:
    found = []
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            weight = hook.compute_weight(module)
            setattr(module, hook.name, weight)  # as a pass would
            found.append((*_parts(hook, module), weight))
    if isinstance(module, ParametrizationList) and isinstance(module[0], _WeightNorm):
        g, v = getattr(module, "original0"), getattr(module, "original1")  # noqa: B009
        found.append((v, g, module[0](g, v)))
    return {(v.data_ptr(), g.data_ptr()): weight for v, g, weight in found if _is_plain(v) and _is_plain(g)}


def _freeze(module: nn.Module, storage: str) -> None:
    weights, normed = _weights_of(module), _compute_norms(module)
    if not weights:
        return
    # Aliases, which keep the memory even if a parameter is given other data.
    aliases = [weight.detach() for weight in (*weights, *normed.values())]
    for alias in aliases:
        _core.freeze(alias, storage)
    _normed.update(normed)
    key = id(module)
    on_gradient = unserializable_hook(lambda _: _end(key))
    handles = [weight.register_hook(on_gradient) for weight in weights if weight.requires_grad]
    _promises[key] = weakref.finalize(module, _release, key, aliases, list(normed), handles)


def _release(key: int, aliases: list[Tensor], normed: list[tuple[int, int]], handles: list[RemovableHandle]) -> None:
    del _promises[key]
    for alias in aliases:
        _core.thaw(alias)
    for addresses in normed:
        _normed.pop(addresses, None)
    for handle in handles:
        handle.remove()


def _end(key: int) -> None:
    if release := _promises.get(key):
        release()


def _thaw(module: nn.Module) -> None:
    if _promises:
        _end(id(module))
        _thaw_weights(_weights_of(module))  # It may share them with a frozen module.


def _thaw_weights(weights: list[Tensor]) -> None:
    for weight in weights:
        if _is_plain(weight) and _core.frozen(weight):
            _core.thaw(weight)


# ---- weight_norm ----


class _KeptNorm(torch.autograd.Function):
    """Gives a computed weight the gradient of its formula."""

    @staticmethod
    def forward(ctx: Any, v: Tensor, g: Tensor, dim: int, weight: Tensor) -> Tensor:
        ctx.save_for_backward(v, g)
        ctx.dim = dim
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            parts = [part.view_as(part).requires_grad_() for part in ctx.saved_tensors]
            weight = torch._weight_norm(parts[0], parts[1], ctx.dim)
        return *torch.autograd.grad(weight, parts, grad, create_graph=create_graph), None, None


def _parts(hook: WeightNorm, module: nn.Module) -> tuple[Tensor, Tensor]:
    return getattr(module, f"{hook.name}_v"), getattr(module, f"{hook.name}_g")


def weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    """As torch._weight_norm. Whatever traces or transforms the model must see the formula."""
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or not (type(v) is type(g) is nn.Parameter and _core.frozen(v) and _core.frozen(g))
        or (weight := _normed.get((v.data_ptr(), g.data_ptr()))) is None
    ):
        return torch._weight_norm(v, g, dim)
    if torch.is_grad_enabled() and (v.requires_grad or g.requires_grad):
        return _KeptNorm.apply(v, g, dim, weight)  # type: ignore[no-any-return]
    return weight


# ---- What ends a promise ----


def _thaw_before(name: str, changes: Callable[..., bool] = lambda *args, **kwargs: True) -> None:
    method = getattr(nn.Module, name)

    @wraps(method)
    def thawing(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if changes(*args, **kwargs):
            _thaw(module)
        return method(module, *args, **kwargs)

    setattr(nn.Module, name, thawing)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups if _promises else ():
        _thaw_weights(group["params"])


@cache
def _watch_pytorch() -> None:
    """PyTorch has no hooks for these methods, so the first `freeze` wraps them in their classes."""
    _thaw_before("train", lambda mode=True: mode)
    _thaw_before("_apply")
    _thaw_before("_load_from_state_dict")
    register_optimizer_step_pre_hook(_before_step)

    def compute_weight(self: WeightNorm, module: nn.Module) -> Tensor:
        return weight_norm(*_parts(self, module), self.dim)

    def forward(self: _WeightNorm, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_norm(weight_v, weight_g, self.dim)

    WeightNorm.compute_weight = compute_weight  # type: ignore[method-assign]
    _WeightNorm.forward = forward  # type: ignore[method-assign]
