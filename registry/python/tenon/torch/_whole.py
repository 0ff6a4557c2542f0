"""Stand-ins for the functions that PyTorch always takes apart as it traces them, into indexing and copies.

They replace those calls in Dynamo's graph, and so reach the translation whole. One that no region takes is then taken
apart after all.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tenon.torch._define import define

ops = torch.ops.tenon
ORIGINALS: dict[Any, Callable[..., Any]] = {}


def _stand_in(schema: str, original: Callable[..., Any]) -> None:
    define(schema, original, original)
    ORIGINALS[getattr(ops, schema.partition("(")[0]).default] = original


_stand_in("_circular_pad(Tensor x, SymInt[] pad) -> Tensor", lambda x, pad: F.pad(x, pad, "circular"))
_stand_in(
    "_instance_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
)
_stand_in(
    "_interpolate(Tensor x, SymInt[]? size, float[]? scales, str mode, bool? align_corners) -> Tensor", F.interpolate
)


def _example(argument: Any) -> Any:
    return map_arg(argument, lambda node: node.meta["example_value"])


def _pad(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    plain = mode == "circular" and all(isinstance(amount, int) and amount >= 0 for amount in _example(pad))
    return (ops._circular_pad, input, pad) if plain else None


def _instance_norm(**given: Any) -> Any:
    if given["running_mean"] is not None or given["running_var"] is not None:
        return None
    return ops._instance_norm, given["input"], given["weight"], given["bias"], float(_example(given["eps"]))


def _interpolate(input: Node, size: Any, scale_factor: Any, mode: str, align_corners: Any, **rest: Any) -> Any:
    if mode not in ("nearest", "nearest-exact", "linear", "bilinear", "trilinear") or any(rest.values()):
        return None
    rank, given = _example(input).dim() - 2, scale_factor if size is None else size
    values = given if isinstance(_example(given), list | tuple) else [given] * rank
    if any(isinstance(value, Tensor) for value in _example(values)):
        return None
    if size is not None:
        return ops._interpolate, input, values, None, mode, align_corners
    # For other scales, stock's kernels disagree among themselves on where some cells come from.
    scales = [float(scale) for scale in _example(values)]
    exact = all(scale.is_integer() or scale in (0.5, 0.25, 0.125) for scale in scales)
    return (ops._interpolate, input, None, scales, mode, align_corners) if exact else None


# What gives the stand-in and its arguments for a call, or None; and the function whose parameters it has.
_REWRITES: dict[Any, tuple[Callable[..., Any], Callable[..., Any]]] = {
    F.pad: (_pad, F.pad),
    torch._C._nn.pad: (_pad, F.pad),
    F.instance_norm: (_instance_norm, F.instance_norm),
    F.interpolate: (_interpolate, F.interpolate),
}


def keep_whole(module: GraphModule) -> None:
    """Put in the stand-ins, where no gradient is needed."""
    for node in module.graph.nodes:
        if node.op != "call_function" or node.target not in _REWRITES:
            continue
        rewrite, function = _REWRITES[node.target]
        call = inspect.signature(function).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        result = _example(node)
        plain = result.is_cpu and type(result).__name__ == "FakeTensor"
        if plain and not result.requires_grad and (found := rewrite(**call.arguments)):
            node.target, node.args, node.kwargs = found[0].default, found[1:], {}
    module.recompile()
