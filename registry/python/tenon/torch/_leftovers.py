"""Small operators between a codec's or a vocoder's layers, which stock runs so far below the speed of memory that they
can outweigh the convolutions. Each runs as a program of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tenon import _core

# Below so many elements, parsing a program costs what it saves.
_LEAST_FOR_ELU, _LEAST_FOR_PAD = 1 << 13, 1 << 16
_MOST_DIMENSIONS = 8


def _run(x: Tensor, node: str) -> Any:
    if x.dtype != torch.float32 or x.dim() > _MOST_DIMENSIONS:
        return None
    return _core.run("graph", (x,), ((None, "channels_first"),), {"program": f"x = input(0); y = {node}; output(y)"})[0]


def _elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    if (
        x.numel() < _LEAST_FOR_ELU
        or not scale == input_scale == 1
        or not (isinstance(alpha, int | float) and 0 < alpha < 1e30)
    ):
        return None
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    in_order = strides == sorted(strides, reverse=True)  # Only then is stock's result contiguous.
    return _run(x, f"elu(x, alpha={float(alpha)})") if in_order else None


def _pad(mode: str, x: Tensor, amounts: list[int]) -> Any:
    if x.numel() < _LEAST_FOR_PAD or x.dim() not in (2, 3) or len(amounts) != 2:
        return None
    inside = all(0 <= amount < x.shape[-1] for amount in amounts)
    return _run(x, f"pad(x, pads={amounts}, axes=-1, mode={mode})") if inside else None


# What returns an operator's result, or None to leave the call to stock.
TAKERS: dict[str, Callable[..., Any]] = {
    "aten::elu": _elu,
    "aten::reflection_pad1d": partial(_pad, "reflect"),
    "aten::replication_pad1d": partial(_pad, "replicate"),
}
