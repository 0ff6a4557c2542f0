"""Small nodes that Dynamo leaves to eager PyTorch between graph breaks, and that stock runs far below the speed of
memory. In a compiled function each runs as a program of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tenon import _core

_LEAST_ELEMENTS = 1 << 16  # Below this, parsing a program costs what it saves.


def _run(x: Tensor, node: str) -> Any:
    if x.dtype != torch.float32 or x.numel() < _LEAST_ELEMENTS:
        return None
    return _core.run("graph", (x,), ((None, "channels_first"),), {"program": f"x = input(0); y = {node}; output(y)"})[0]


def _elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    in_order = strides == sorted(strides, reverse=True)  # Only then is stock's result contiguous.
    return _run(x, f"elu(x, alpha={float(alpha)})") if in_order and scale == input_scale == 1 else None


def _reflect(x: Tensor, amounts: list[int]) -> Any:
    allowed = x.dim() in (2, 3) and len(amounts) == 2 and all(0 <= amount < x.shape[-1] for amount in amounts)
    return _run(x, f"pad(x, pads={amounts}, axes=-1, mode=reflect)") if allowed else None


# What returns an operator's result, or None to leave the call to stock.
TAKERS: dict[str, Callable[..., Any]] = {"aten::elu": _elu, "aten::reflection_pad1d": _reflect}
