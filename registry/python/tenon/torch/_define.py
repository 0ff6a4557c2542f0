"""What the operators of torch.ops.tenon share. Each has a kernel, a description of its results, and a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_flatten, tree_unflatten

from tenon import _core
from tenon.torch._eager import eager

_library = torch.library.Library("tenon", "DEF")


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], gradient: Any = None) -> None:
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


def is_channels_last(x: Tensor) -> bool:
    return suggest_memory_format(x.unsqueeze(2) if x.dim() == 3 else x) != torch.contiguous_format


def run(name: str, inputs: tuple[Any, ...], count: int = 1, **attrs: Any) -> Any:
    """Run an operator whose `count` results take the layout of its first input."""
    request = (None, "channels_last" if is_channels_last(inputs[0]) else "channels_first")
    results = _core.run(name, inputs, (request,) * count, attrs)
    return results if count > 1 else results[0]


def empty(x: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, last: bool | None = None) -> Tensor:
    """A result like those of `run`, for tracing."""
    last = is_channels_last(x) if last is None else last and len(shape) > 2
    order = [0, *range(2, len(shape)), 1] if last else list(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype or x.dtype, device=x.device)


def axes(x: Tensor, *lists: Sequence[int]) -> list[list[int]]:
    """Give each list a value for every spatial axis."""
    return [list(values) * (x.dim() - 2 if len(values) == 1 else 1) for values in lists]
